"""A write into part of a large tensor costs what it touches, by the bytes that kernels move."""

import pytest
import torch
import torch.nn.functional as F
import triton_support

import subgraph_lower
from subgraph_lower.testing import check

randn = torch.randn


def traffic(graph):
    return sum(kernel.bytes_moved for kernel in graph.kernels)


def at_a_place(cache, new, place, where):
    cache[:, :, :, place : place + 1] = new[:1]
    return cache[:, :, :, : place + 1].sum()


def from_the_end(cache, new, place, where):
    cache[-1, :, :, -place] = new[0, :, 0]


def into_each_layer(cache, new, place, where):
    for layer in range(3):
        cache[layer, : len(new), :, where] = new
        new = (new + cache[layer, : len(new), :, :4].mean(2, keepdim=True)).tanh()
    return new


def into_a_box(cache, new, place, where):
    cache[1:, place - 6 : place - 4, :, place : place + 4 : 2, 1:] = new[..., 1:]


def through_other_shapes(cache, new, place, where):
    cache[1].transpose(0, 2)[place] = new[0]
    cache[2].flatten(0, 1)[3 : 3 + len(new)].mT[..., where] = new[:, 0].mT
    cache.view(-1, 8)[place * 3] = 7.0
    cache.unbind(1)[2].narrow(2, place, 1).index_fill_(0, where // 40, -1.0)
    cache[0, 0].diagonal(1, 1, 2).zero_()


def onto_what_is_there(cache, new, place, where):
    cache[1, :2, :, place : place + 1] += new
    cache[0, :2].index_add_(2, where, new)
    cache[2, :2, :, torch.cat([where, where])] *= 2  # which doubles once
    cache[0, 1].scatter_(1, where.expand(4, 1, 8), new[0])


def from_its_own_elements(cache, new, place, where):
    cache[..., 1:4, :] = cache[..., :3, :] * 0.5
    cache[0].index_add_(2, torch.cat([where, where + 1]), cache[0, :, :, 39:41].sin())


def keeping_what_was_there(cache, new, place, where):
    before = cache[:, :, :, place] * 2
    total = cache[:, :, :, place].sum(-1, keepdim=True)
    cache[:, :, :, place] = new[0, :, 0]
    return before + total + cache[:, :, :, place]


def many_times(cache, new, place, where):
    for step in range(10):
        cache[step % 3, step % 2, :, 3 * step] = new[0, :, 0] * step


WRITES = [
    at_a_place,
    from_the_end,
    into_each_layer,
    into_a_box,
    through_other_shapes,
    onto_what_is_there,
    from_its_own_elements,
    keeping_what_was_there,
    many_times,
]


def operands():
    return randn(3, 5, 4, 1000, 8), randn(2, 4, 1, 8), 7, torch.tensor([40])


@pytest.mark.parametrize(
    "write, dynamic", [(each, False) for each in WRITES] + [(each, True) for each in WRITES[:5]]
)
@pytest.mark.sampled(8)
def test_a_write_costs_what_it_touches(write, dynamic):
    graph = check(write, *operands(), fallbacks=0, dynamic=dynamic)
    assert traffic(graph) < 4 * 1000 * 8 * 4 / 4  # a quarter of one layer of one sequence


def test_attention_reads_a_cache_where_it_was_written():
    def step(cache, q):
        cache[:, :, 100:101] = q
        return subgraph_lower.flex_attention(
            q, cache, cache, lambda s, b, h, i, j: s + cache[b, h, j, 0]
        )

    graph = check(step, randn(1, 2, 256, 16), randn(1, 2, 1, 16), fallbacks=0)
    assert graph.kernels[0].bytes_moved == 2 * 2 * 16 * 4 and len(graph.kernels) == 2


def test_a_result_that_is_filled_row_by_row_is_written_once():
    def fill(x):
        out = x.new_zeros(24, 3000)
        for step in range(24):
            x = x.sin() + out[step - 1]
            out[step] = x
        return out

    assert traffic(check(fill, randn(3000), fallbacks=0)) < 8 * 24 * 3000 * 4


def test_a_few_writes_into_a_temporary_fuse():
    def border(x):
        x = x.exp()
        x[0], x[:, -1] = 0, 1
        return x.sum(1)

    check(border, randn(300, 200), nests=1)


def test_a_value_that_is_still_needed_is_not_overwritten():
    def program(x, y, where):
        first = x.index_fill(0, where, 1.0)
        second = first.index_fill(0, where + 1, 2.0)
        y.copy_(second.index_fill(1, where, 3.0))
        late = (first + x).cumsum(0)
        x[2] = 5.0
        return second, late, F.pad(x, (0, 1))

    check(program, randn(60, 70), randn(60, 70), torch.tensor([3, 9]))


def test_a_misfit_of_symbolic_sizes_stays_inside_the_tensor():
    def write(x, part, start):
        x.copy_(x.slice_scatter(part, 0, start))

    compiled = torch.compile(write, backend="subgraph_lower", dynamic=True)
    compiled(torch.zeros(50), torch.ones(5), 45)
    memory = torch.zeros(100)
    compiled(memory[:50], torch.ones(9), 45)
    assert not memory[50:].any()


def test_a_new_value_that_takes_back_part_of_the_old_one():
    def program(x, y):
        new = y.cumsum(1)
        new[torch.arange(3)] = x[:3]
        x.copy_(new)

    check(program, randn(60, 70), randn(60, 70))


def test_a_lone_copy_has_no_masks_along_its_rows():
    graph = check(lambda a, b: torch.cat([b, a, b], 1), randn(300, 200), randn(300, 1), nests=1)
    assert "nonnegative" not in graph.ir("fuse")


def test_triton_writes_in_place_too():
    graph = triton_support.check(from_its_own_elements, *operands())
    assert traffic(graph) < 4 * 1000 * 8
