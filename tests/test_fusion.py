"""What is fused with what. `check` compares the values with eager first."""

import re

import pytest
import torch
import torch.nn.functional as F

from subgraph_lower import associative_scan, lower
from subgraph_lower.testing import check

randn = torch.randn


def affine(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


def bytes_of(*tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def traffic(graph):
    return sum(kernel.bytes_moved for kernel in graph.kernels)


def test_a_chain_with_a_shared_costly_value_touches_memory_once():
    def gate(x, bias):
        y = (x + bias).tanh()
        return y * y.sigmoid() + y

    x, bias = randn(64, 300), randn(300)
    graph = check(gate, x, bias, nests=1, fallbacks=0)
    assert traffic(graph) == bytes_of(x, bias, x) and graph.ir().count("tanh") == 2  # and its name


def test_a_costly_value_is_not_recomputed_for_each_row_that_it_is_broadcast_to():
    graph = check(lambda x, scale: x * scale.exp(), randn(200, 128), randn(128), nests=2)
    assert "= exp" not in graph.ir().split("nest")[-1]


def test_cat_is_cut_into_pieces_that_need_no_mask():
    def rotate(x, cos, sin):
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    graph = check(rotate, randn(4, 50, 32), randn(50, 32), randn(50, 32), nests=1)
    assert " if " in graph.ir(after="inline") and " if " not in graph.ir()


def test_the_backward_of_a_chunked_cell_is_one_pass():
    def cell(gates, state):
        i, f, g, o = gates.chunk(4, 1)
        state = f.sigmoid() * state + i.sigmoid() * g.tanh()
        return o.sigmoid() * state.tanh(), state

    check(cell, randn(40, 512), randn(40, 128), nests=(1, 1), grad=True)


def test_a_reshape_leaves_no_division_in_an_index():
    graph = check(lambda x: (x.transpose(0, 1) + 1).reshape(-1).sin(), randn(6, 5, 16), nests=1)
    assert "//" in graph.ir(after="inline") and "//" not in graph.ir() and " % " not in graph.ir()


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: (x * w).softmax(-1),
        lambda x, w: F.layer_norm(x, (300,), w, w),
        lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w,
        lambda x, w: F.layer_norm(x.view(-1, 300), (300,), w).view(4, -1, 300) + x,
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_row_is_read_from_memory_once(norm, dynamic):
    x, w = randn(4, 32, 300), randn(300)
    assert traffic(check(norm, x, w, nests=1, dynamic=dynamic)) == bytes_of(x, w, x)


def test_a_weights_gradient_is_summed_in_the_pass_that_gives_the_inputs():
    norm = lambda x, w, b: F.layer_norm(x, (256,), w, b)
    x = randn(600, 256)
    graph = check(norm, x, randn(256), randn(256), kernels=(1, 1), grad=True)
    assert traffic(graph.backward) < 3.1 * bytes_of(x)


def test_cross_entropy_stores_nothing_as_large_as_the_logits_but_their_gradient():
    logits, target = randn(64, 1000), torch.randint(1000, (64,))
    graph = check(F.cross_entropy, logits, target, fallbacks=0, grad=True)
    assert traffic(graph) < 1.1 * bytes_of(logits)
    assert traffic(graph.backward) < 2.1 * bytes_of(logits)


def test_a_full_reduction_and_its_consumer_stay_apart_so_that_both_are_threaded():
    graph = check(lambda x: x / x.amax(), torch.rand(200_003) + 1, kernels=1, nests=2)
    assert graph.kernels[0].plan.count(", threads") == 2


def test_a_reversed_scan_with_its_producer_and_consumer_is_one_pass():
    def discounted(reward, done):
        return associative_scan(affine, (0.9 * (done < 1), reward), 1, reverse=True)[1].tanh()

    reward, done = randn(6, 100, 40), randn(6, 100, 40)
    assert traffic(check(discounted, reward, done, nests=1)) == bytes_of(reward, done, reward)


@pytest.mark.parametrize("by_product", [False, True])
def test_a_state_space_layer_never_stores_its_state(by_product):
    def layer(x, rate, write, read):
        decay, drive = (x.sigmoid()[..., None] * rate).exp(), x[..., None] * write[:, :, None]
        state = associative_scan(affine, (decay, drive), 1)[1]
        return (
            (state @ read[..., None])[..., 0] if by_product else (state * read[:, :, None]).sum(-1)
        )

    x = randn(2, 64, 96)
    graph = check(layer, x, -torch.rand(96, 16), randn(2, 64, 16), randn(2, 64, 16), fallbacks=0)
    assert traffic(graph) < 8 * bytes_of(x)


def test_a_state_space_layers_backward_reads_the_state_once_and_stores_nothing_like_it():
    def layer(x, rate, write, read):
        decay, drive = (x.sigmoid()[..., None] * rate).exp(), x[..., None] * write[:, :, None]
        return (associative_scan(affine, (decay, drive), 1)[1] * read[:, :, None]).sum(-1)

    x = randn(2, 64, 96)
    args = x, -torch.rand(96, 16), randn(2, 64, 16), randn(2, 64, 16)
    check(layer, *args, grad=True)
    # A larger cache would hold this state, and reading it twice would then cost little.
    graph = lower(layer, *(each.requires_grad_() for each in args), machine="avx2")
    assert traffic(graph.backward) < 2 * 16 * bytes_of(x)
    assert not re.search(r"(local|buffer) .*\[.*64, .*96, 16\]", graph.backward.ir())


def test_work_is_fused_across_an_unrelated_call():
    def program(x, w):
        y = x.exp()
        return y, y + x @ w

    check(program, randn(32, 32), randn(32, 32), kernels=1, nests=1, fallbacks={"mm"})


def test_repeated_layers_share_one_kernel():
    def layers(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    graph = lower(layers, randn(8, 16), [randn(16, 16) for _ in range(4)])
    assert len(graph.kernels) == 4 and len({kernel.name for kernel in graph.kernels}) == 1


def test_a_chain_of_stencils_does_not_grow_exponentially():
    def smooth(x):
        for _ in range(24):
            x = (x[1:] + x[:-1]).sin()
        return x

    assert check(smooth, randn(100)).ir().count("= sin") == 24


@pytest.mark.parametrize("activation", [F.mish, F.silu, F.gelu])
def test_training_does_not_write_a_sum_whose_operands_it_has(activation):
    x, bias = randn(64, 300, requires_grad=True), randn(300, requires_grad=True)
    graph = check(lambda x, bias: activation(x + bias), x, bias)
    assert traffic(graph) == bytes_of(x, bias, x)


def test_training_keeps_what_came_of_an_input_that_then_changes():
    def step(weight, state):
        y = F.mish(weight + state)
        state.mul_(2)
        return y

    check(step, randn(300, requires_grad=True), randn(64, 300))
