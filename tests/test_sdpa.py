"""`scaled_dot_product_attention`, which runs on the kernels of flex attention when it is large."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from subgraph_lower import capture
from subgraph_lower.testing import check


def qkv(queries, keys, heads=6, key_heads=6, batch=2, grad=True):
    """Laid out as a model's projections leave them."""
    sizes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [torch.randn(batch, *each, 40).transpose(1, 2).requires_grad_(grad) for each in sizes]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(400, 130), (130, 400)])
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


def test_a_small_one_stays_in_aten():
    check(lambda q, k, v: sdpa(q, k, v), *qkv(20, 20, grad=False), fallbacks=1, kernels=0)


def test_training_under_a_mask_stays_in_aten():
    mask = torch.zeros(200, 200).index_fill(0, torch.tensor(3), -1e9)
    compiled = torch.compile(lambda *args: sdpa(*args), backend="subgraph_lower")
    args = qkv(200, 200)
    got, want = (torch.autograd.grad(f(*args, mask).sum(), args) for f in (compiled, sdpa))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
