"""Inputs are updated in place where that is safe, and rightly everywhere."""

import pytest
import torch

import subgraph_lower
from subgraph_lower.testing import check

randn = torch.randn


def traffic(graph):
    return sum(kernel.bytes_moved for kernel in graph.kernels)


def test_an_optimizer_step_is_one_kernel_that_allocates_nothing():
    def step(params, grads, means, squares):
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.99)
        torch._foreach_addcmul_(squares, grads, grads, 0.01)
        torch._foreach_addcdiv_(params, means, torch._foreach_sqrt(squares), -0.1)

    lists = [[torch.rand(s) + 0.1 for s in [(40, 9), (7,), (40, 9), ()]] for _ in range(4)]
    graph = check(step, *lists, kernels=1, nests=4, fallbacks=0)
    assert "_empty" not in graph.host_source


@pytest.mark.parametrize("foreach", [False, True])
def test_torchs_own_adam_compiles_to_one_kernel(foreach):
    ours, theirs = [[torch.ones(s, requires_grad=True) for s in [(9, 5), (3,)]] for _ in "ab"]
    for mine, other in zip(ours, theirs):
        mine.grad = other.grad = torch.randn_like(mine)
    step = torch.compile(torch.optim.AdamW(ours, foreach=foreach).step, backend="subgraph_lower")
    with subgraph_lower.capture() as graphs:
        step()
    torch.optim.AdamW(theirs, foreach=foreach).step()
    torch.testing.assert_close(ours, theirs)
    assert [(len(graph.kernels), graph.fallbacks) for graph in graphs] == [(1, ())]


def test_a_large_result_overwrites_a_dead_operand_only_where_that_is_safe(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "aten")

    def program(a, b):
        first = ((a @ b).tanh() + 1).softmax(1)
        second, third = a @ (b + 1), a @ (b + 2)
        return first, second + second.flip(0), third, third * 2

    graph = check(program, randn(2048, 2), randn(2, 1024))
    assert graph.host_source.count("= _empty_large(") == 5  # three products, and two results


def by_slice(cache, new, where):
    cache[:, :, 100:102] = new
    return cache[:, :, :4].sum()


def by_index(cache, new, where):
    cache[:, :, where] = new
    return cache[:, :, :4].sum()


def by_index_copy(cache, new, where):
    cache.index_copy_(2, where, new)


def by_select(cache, new, where):
    cache[1, :, 7] = new[0, :, 0]


@pytest.mark.parametrize("write", [by_slice, by_index, by_index_copy, by_select])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(4)
def test_writing_rows_of_a_cache_costs_what_is_written(write, dynamic):
    cache, new = randn(3, 4, 512, 16), randn(3, 4, 2, 16)
    graph = check(write, cache, new, torch.tensor([300, 1]), fallbacks=0, dynamic=dynamic)
    assert traffic(graph) < 8 * new.numel() * 4


def test_a_position_that_changes_between_calls_is_written_in_place():
    def write(cache, new, position):
        cache[:, position : position + 2] = new

    compiled = torch.compile(write, backend="subgraph_lower", dynamic=True)
    cache = randn(3, 50, 8)
    expected = cache.clone()
    for position in (5, 17, 48, 2):
        new = randn(3, 2, 8)
        compiled(cache, new, position)
        write(expected, new, position)
        assert torch.equal(cache, expected)


def shift(x, y):
    x[3:] = x[:-3].clone()


def mirror(x, y):
    x.sub_(x.flip(0))


def swap(x, y):
    saved = x.clone()
    x.copy_(y)
    y.copy_(saved)


def normalise(x, y):
    x.div_(x.abs().sum(1, keepdim=True) + x[0, 0].abs())


def read_late(x, y):
    old = x * 2
    x.add_(1)
    return (x @ y.t()).sum() + old


def scatter_own_rows(x, y):
    x[torch.tensor([1, 2, 3])] = x[:3] + 1


@pytest.mark.parametrize("update", [shift, mirror, swap, normalise, read_late, scatter_own_rows])
def test_reads_see_the_old_values(update):
    check(update, randn(700, 130), randn(700, 130))


def test_the_last_of_several_writes_to_one_row_wins_on_any_number_of_threads():
    def scatter(table, rows, values):
        return table.index_put((rows,), values)

    rows, values = torch.arange(4000) % 3, randn(4000, 200)
    result = torch.compile(scatter, backend="subgraph_lower")(torch.zeros(3, 200), rows, values)
    assert torch.equal(result, values[[3999, 3997, 3998]])


def test_a_complex_input_is_updated_by_aten():
    def rotate(z, x):
        z.mul_(1j)
        return x + 1

    z = randn(5, dtype=torch.complex64)
    expected = z * 1j
    torch.compile(rotate, backend="subgraph_lower")(z, randn(5))
    assert torch.equal(z, expected)


@pytest.mark.parametrize(
    "replace", [lambda x: x[:2].clone(), torch.Tensor.half, lambda x: x.t().contiguous().t()]
)
def test_optimizer_state_that_no_longer_fits_is_an_error(replace):
    layer = torch.nn.Linear(64, 64)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.randn(3, 64)).sum().backward()
    step = torch.compile(optimizer.step, backend="subgraph_lower")
    step(), step()
    state, weight = optimizer.state[layer.weight]["exp_avg"], layer.weight.detach().clone()
    state.data = replace(state.data)
    with pytest.raises(RuntimeError, match="data was replaced"):
        step()
    assert layer.weight.equal(weight)
