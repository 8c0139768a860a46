"""Attention that is written out runs on the attention kernels, and gives eager's answers."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from attention_support import qkv, randn
from torch.utils.checkpoint import checkpoint

import subgraph_lower
from subgraph_lower.frontend.rewrites import written_attention
from subgraph_lower.ir.evaluate.program import evaluate
from subgraph_lower.lowering.attention import blocks as attention_blocks
from subgraph_lower.machine import Machine
from subgraph_lower.pipeline import CompiledGraph

INF = math.inf


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(written_attention, "_FEWEST_PRODUCTS", 0)


def with_gradients(run, args):
    torch.manual_seed(1)
    out = run(*args)
    after = torch.rand(3)  # the generator is left as eager leaves it
    inputs = [x for x in args if x.requires_grad]
    seed = torch.randn(out.shape).to(out.dtype)
    return out, after, torch.autograd.grad(out, inputs, seed) if inputs else ()


def check(fn, *args, fused=True, target=None, tolerance=2e-4, dynamic=False):
    """With no target, the kernels run on the evaluator, which builds nothing."""
    with subgraph_lower.capture() as graphs, pytest.MonkeyPatch.context() as patch:
        if target is None:
            patch.setattr(CompiledGraph, "load", evaluated)
        options = {"target": target or "cpp"}
        run = torch.compile(fn, backend="subgraph_lower", dynamic=dynamic, options=options)
        got, want = (with_gradients(each, args) for each in (run, fn))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert got[0].stride() == want[0].stride()
    (graph,) = graphs
    for each in filter(None, (graph, graph.backward)):
        has_kernel = "= attention" in each.ir()
        assert has_kernel == fused
    return graph


def evaluated(compiled, *_):
    return lambda args: evaluate(compiled.program, args)


def causal(scores):
    return scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -INF)


def by_einsum(q, k, v, bias):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 3
    scores += bias
    return torch.einsum("bkhd,bhqk->bqhd", v, F.softmax(scores, dim=3))


def by_baddbmm(q, k, v, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(bias[0], q, k.mT, beta=0.5, alpha=0.3).softmax(-1).bmm(v)


def grouped(q, k, v, bias):
    scores = q.unflatten(1, (2, 2)) @ k[:, :2, None].mT
    return (scores * bias[:2, :1, :1] + bias.unflatten(0, (2, 2))).softmax(-1) @ v[:, :2, None]


def recomputed(q, k, v, bias):
    attend = lambda q, k, v: F.dropout((q @ k.mT + bias).softmax(-1), 0.3) @ v
    return checkpoint(attend, q, k, v, use_reentrant=False).sin()


def with_empty_rows_zeroed(q, k, v, bias):
    keep = (bias > 0) & (bias[..., :1] > 0)
    weights = (q @ k.mT + bias).masked_fill(~keep, -INF).softmax(-1)
    return weights.masked_fill(~keep, 0) @ v


SPELLINGS = [
    with_empty_rows_zeroed,
    by_einsum,
    by_baddbmm,
    grouped,
    recomputed,
    lambda q, k, v, bias: causal(3 * (q @ k.mT / 5 + bias).tanh()).softmax(-1) @ v,
    lambda q, k, v, bias: (v.mT @ (k @ q.mT * bias.mean()).softmax(-2)).mT,
    lambda q, k, v, bias: (q[0, 0] @ k[0, 0].T + bias[0, 0] + v.sum()).softmax(1) @ v[0, 1],
    lambda q, k, v, bias: ((q @ k.mT).softmax(-1) * bias.detach()) @ v + bias.sum(),
    lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, dropout_p=0.2),
]


@pytest.mark.parametrize("fn", SPELLINGS)
def test_spellings(fn):
    check(fn, randn(2, 4, 12, 8), randn(2, 4, 20, 8), randn(2, 4, 20, 6), randn(4, 12, 20))


@pytest.mark.parametrize("learned", range(4))
def test_only_one_operand_gets_a_gradient(learned):
    args = *qkv(2, 2, 17, 4, grad=False), randn(17, grad=False)
    args[learned].requires_grad_()
    check(lambda q, k, v, bias: (q @ k.mT / 2 + bias).softmax(-1) @ v, *args)


def test_symbolic_sizes(monkeypatch):
    def fn(x, padding):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        scores = causal(q @ k.mT / math.sqrt(q.size(-1))).masked_fill(padding[:, None, None], -1e9)
        return F.dropout(scores.softmax(-1), 0.1) @ v

    monkeypatch.setattr(written_attention, "_MANY_SCORES", 0)  # so that the head size is fixed
    check(fn, randn(4, 21, 3, 2, 8), torch.rand(4, 21) < 0.3, dynamic=True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -1


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: (weights := (q @ k.mT).softmax(-1)) @ v + weights[..., :4],
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).masked_fill(k[..., :1] > 0, 0) @ v,
        lambda q, k, v: Reversed.apply((q @ k.mT).softmax(-1)) @ v,
    ],
)
def test_what_is_not_plain_attention_is_left_alone(fn):
    check(fn, *qkv(1, 2, 16, 4), fused=False)


def test_the_output_and_a_bias_may_be_overwritten_before_the_backward():
    def fn(q, k, v, bias):
        out = (q @ k.mT + bias).softmax(-1) @ v
        bias.neg_()
        return out

    args, bias = qkv(1, 2, 16, 4), torch.randn(16)
    runs = torch.compile(fn, backend="subgraph_lower"), fn
    got, want = (torch.autograd.grad(f(*args, bias.clone()).mul_(2).sum(), args) for f in runs)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("target", ["cpp", "triton"])
class TestKernels:
    def test_dropout_masks_low_rows_and_a_learned_bias(self, target, monkeypatch):
        def fn(q, k, v, bias, keep):
            scores = (q @ k.mT * 0.3 + bias).masked_fill(~keep, -INF)
            return F.dropout(scores.softmax(-1), 0.25) @ v

        monkeypatch.setitem(attention_blocks._FEWEST_KEYS, target, 0)
        bias, keep = torch.randn(150, 140), torch.ones(150, 140).tril().triu(-15).bool()
        bias[7] = -1e9
        args = randn(1, 2, 150, 8), *qkv(1, 2, 140, 8)[:2], bias.requires_grad_(), keep
        assert "blocks 128 x 128" in check(fn, *args, target=target).ir()

    def test_an_empty_row_gives_nan_where_eager_does(self, target):
        def fn(q, k, v, keep):
            return torch.where(keep, q @ k.mT, -INF).softmax(-1) @ v

        keep = torch.ones(2, 1, 40, 40).tril().bool()
        keep[0, 0, 3] = False
        check(fn, *qkv(2, 1, 40, 8), keep, target=target)


def test_autocast(monkeypatch):
    monkeypatch.setattr(Machine, "has_amx", False)  # which leaves so few scores to the library

    def fn(q, k, v):
        with torch.autocast("cpu"):
            return causal(q @ k.mT / 4).softmax(-1, dtype=torch.float32) @ v

    check(fn, *qkv(1, 2, 40, 16), target="cpp", tolerance=5e-2)


def test_causal_dropout_stores_nothing_of_length_squared_but_its_mask():
    fn = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
    graph = check(fn, *qkv(1, 2, 50, 4))
    for each in graph, graph.backward:
        assert set(re.findall(r": (\w+)\[[\d, ]*50, 50\]", each.ir())) <= {"bool"}
