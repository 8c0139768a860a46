"""`scaled_dot_product_attention`, which runs on the kernels of flex attention where they win."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from subgraph_lower import capture, lower
from subgraph_lower.testing import check


def qkv(queries, keys, heads=6, key_heads=6, batch=2, grad=True):
    """Laid out as a model's projections leave them."""
    sizes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [torch.randn(batch, *each, 40).transpose(1, 2).requires_grad_(grad) for each in sizes]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(400, 130), (130, 400)])
@pytest.mark.sampled(2)
def test_training(queries, keys, is_causal):
    attend = lambda q, k, v: sdpa(q, k, v, is_causal=is_causal)
    check(attend, *qkv(queries, keys), fallbacks=0)


def test_one_graph_serves_every_length():
    attend = lambda x: sdpa(*x.transpose(2, 3), is_causal=True)
    compiled = torch.compile(attend, backend="subgraph_lower")
    with capture() as graphs:
        for length in 300, 5, 128, 513:
            x = torch.randn(3, 2, length, 6, 40, requires_grad=True)
            torch._dynamo.mark_dynamic(x, 2)
            got, want = (torch.autograd.grad(f(x).sum(), x) for f in (compiled, attend))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert [(graph.fallbacks, graph.backward.fallbacks) for graph in graphs] == [((), ())]


@pytest.mark.parametrize("queries, keys", [(200, 200), (1, 9000)])
@pytest.mark.sampled(1)
def test_grouped_heads_and_a_scale(queries, keys):
    attend = lambda q, k, v: sdpa(q, k, v, scale=0.3, enable_gqa=True)
    check(attend, *qkv(queries, keys, heads=24, key_heads=3), fallbacks=0)


@pytest.mark.parametrize("hidden", [None, -1e9, torch.finfo(torch.float32).min])
def test_a_mask_that_hides_a_whole_row(hidden):
    keep = torch.rand(2, 1, 200, 210) < 0.5
    keep[0, 0, 3] = False
    mask = keep if hidden is None else torch.where(keep, torch.randn(210), hidden)
    attend = lambda q, k, v, mask: sdpa(q, k, v, mask)
    check(attend, *qkv(200, 210, grad=False), mask, fallbacks=0)


@pytest.mark.parametrize("machine", ["avx2", "avx512"])
def test_a_small_one_stays_in_aten(machine):
    graph = lower(lambda q, k, v: sdpa(q, k, v), *qkv(20, 20, grad=False), machine=machine)
    assert len(graph.fallbacks) == 1 and not graph.kernels


@pytest.mark.parametrize("hidden", [-1e9, -torch.inf])
def test_training_under_a_mask_gives_what_aten_gives(hidden):
    mask = torch.randn(200, 200).index_fill(0, torch.tensor(3), hidden)
    check(lambda q, k, v, mask: sdpa(q, k, v, mask), *qkv(200, 200), mask, fallbacks=0)


def test_bfloat16_with_padding():
    keep = torch.arange(150) < torch.tensor([150, 40]).view(2, 1, 1, 1)
    args = [x.detach().bfloat16().requires_grad_() for x in qkv(150, 150)]
    run = torch.compile(lambda *xs: sdpa(*xs), backend="subgraph_lower")
    got, want = run(*args, keep), sdpa(*args, keep)
    got, want = ([x, *torch.autograd.grad(x, args, want.detach())] for x in (got, want))
    torch.testing.assert_close(got, want, rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("machine, stays", [("zen4", False), ("sapphire-rapids", True)])
def test_bfloat16_stays_with_the_matrix_units(machine, stays):
    args = [x.bfloat16() for x in qkv(200, 200, grad=False)]
    assert bool(lower(lambda *xs: sdpa(*xs), *args, machine=machine).fallbacks) == stays


def test_a_long_mask_becomes_lists_of_blocks():
    gap = torch.arange(300)[:, None] * 7 - torch.arange(2100)
    keep = (gap >= 0) & (gap < 200) & (torch.arange(300)[:, None] < 250)
    args = qkv(300, 2100, heads=1, key_heads=1, batch=1)
    check(lambda q, k, v, keep: sdpa(q, k, v, keep), *args, keep, fallbacks=0)
    assert "blocks 128 x 128" in str(lower(lambda *xs: sdpa(*xs), *args, keep).ir())


def in_groups(x, copies):
    batch, heads, *rest = x.shape
    return x[:, :, None].expand(batch, heads, copies, *rest).reshape(batch, heads * copies, *rest)


REPEATS = [
    in_groups,
    lambda x, copies: x.repeat_interleave(copies, 1),
    lambda x, copies: x[:, None].expand(-1, copies, -1, -1, -1).flatten(1, 2),  # in turns
    lambda x, copies: (
        x[:, :, :, None].expand(-1, -1, -1, copies, -1).reshape_as(in_groups(x, copies))
    ),
    lambda x, copies: in_groups(x.mT.contiguous().mT, copies),
    lambda x, copies: in_groups(x[:, :, :1].expand_as(x), copies),
    lambda x, copies: in_groups(x, copies).contiguous().mul_(0.5),
]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(40))
def test_drawn_ways_of_repeating_heads(seed):
    choose = random.Random(seed).choice
    heads, copies, groups = choose([1, 2, 3]), choose([2, 3]), choose([1, 1, 2])
    q, k, v = qkv(choose([1, 40]), choose([3, 300]), heads * copies * groups, heads, grad=False)
    is_grouped = groups > 1
    for_keys, for_values = (choose(REPEATS[:2] * 4 + REPEATS) for _ in range(2))
    mask, overwrites = choose([None, torch.randn(q.size(1), 1, k.size(2))]), choose([False, True])

    def attend(q, k, v):
        keys, values = for_keys(k, copies), for_values(v, copies)
        if overwrites:
            k.add_(1)
        return sdpa(q, keys, values, mask, enable_gqa=is_grouped), values.sum()

    for each in (k, v) * (seed % 3 == 0 and mask is None):
        torch._dynamo.mark_dynamic(each, 2)
    check(attend, q, k, v, dynamic=seed % 8 == 0, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("repeat", REPEATS[:2])
def test_repeated_heads_are_not_copied(repeat):
    attend = lambda q, k, v: sdpa(q, repeat(k, 3), repeat(v, 3))
    check(attend, *qkv(1, 3000, key_heads=2, grad=False), kernels=1, fallbacks=0)
