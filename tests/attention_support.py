"""What the attention tests share: a dense float64 reference, and the tests for every target."""

import math

import pytest
import torch
import torch.utils._pytree as pytree
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

from subgraph_lower.frontend.operators.flex_attention import flex_attention

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def causal(b, h, i, j):
    return i >= j


def randn(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def qkv(batches, heads, length, dim, **options):
    return [randn(batches, heads, length, dim, **options) for _ in range(3)]


def block_mask(mask_mod, query, key, size=128, each=False):
    batches, heads = query.shape[:2] if each else (None, None)
    lengths = query.size(2), key.size(2)
    return create_block_mask(mask_mod, batches, heads, *lengths, query.device, size)


def dense(q, k, v, score_mod=None, block_mask=None, scale=None, enable_gqa=False, return_lse=False):
    k, v = (t.double().repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
    scores = q.double() @ k.mT * (scale or q.size(-1) ** -0.5)
    position = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *position).double()
    if block_mask:
        scores = scores.masked_fill(~block_mask.mask_mod(*position), -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = (scores.softmax(-1).masked_fill(empty, 0) @ v).to(q.dtype)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return (out, lse.to(torch.promote_types(q.dtype, torch.float32))) if return_lse else out


def compiled(fn, **options):
    return torch.compile(fn, backend="subgraph_lower", fullgraph=True, **options)


def values_and_gradients(fn, attend, args):
    results = pytree.tree_leaves(fn(attend, *args))
    inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    if not inputs:
        return results
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in results]
    gradients = torch.autograd.grad(results, inputs, seeds, materialize_grads=True)
    return [*results, *gradients]


def check(fn, *args, run=None, tolerance=None):
    """Compares `run(flex_attention, *args)`, by default `fn` compiled, with `fn(dense, *args)`."""
    got = values_and_gradients(run or compiled(fn), flex_attention, args)
    want = values_and_gradients(fn, dense, args)
    tolerance = tolerance or TOLERANCES[args[0].dtype]
    assert len(got) == len(want)
    for ours, reference in zip(got, want):
        size = reference.detach().nan_to_num(0, 0, 0).abs().max().item() if ours.numel() else 0
        atol = tolerance * max(size, 0.1)
        torch.testing.assert_close(ours, reference, rtol=tolerance, atol=atol, equal_nan=True)
    return got


class OnEveryTarget:
    """A subclass sets `compiled`."""

    def test_extreme_scores_and_the_maximum(self):
        def fn(q, k, v, bias):
            mod = lambda s, b, h, i, j: s + bias[i, j]
            return flex_attention(q, k, v, mod, return_aux=AuxRequest(lse=True, max_scores=True))

        q, k, v = qkv(1, 1, 40, 8, grad=False)
        bias = torch.zeros(40, 40)
        bias[0], bias[1], bias[2, :39] = -math.inf, torch.finfo().min / 2, -math.inf
        bias[3, 20], bias[4, 39], bias[5, 7] = math.nan, math.inf, 1e30
        torch.testing.assert_close(
            self.compiled(fn)(q, k, v, bias), fn(q, k, v, bias), equal_nan=True
        )

    @pytest.mark.parametrize("low", [-1e9, torch.finfo().min])
    def test_the_gradient_of_a_row_that_is_filled_with_a_low_score(self, low):
        def fn(attend, q, k, v):
            mod = lambda s, b, h, i, j: torch.where((i % 20 == 7) | (j > i), floor, s)
            return attend(q, k, v, mod)

        floor = torch.tensor(low)
        check(fn, *qkv(1, 1, 40, 8), run=self.compiled(fn))

    def test_a_bad_index_faults_only_where_the_score_exists(self):
        def fn(q, table, mask):
            return flex_attention(q, q, q, lambda s, b, h, i, j: s + table[i - j], mask)

        q, table, run = randn(1, 1, 50, 8, grad=False), torch.randn(8), self.compiled(fn)

        def window(width):
            return block_mask(lambda b, h, i, j: (i >= j) & (i - j < width), q, q)

        with pytest.raises(IndexError):
            run(q, table, window(torch.tensor(9)))
        mask = window(torch.tensor(8))
        clamped = lambda s, b, h, i, j: s + table[(i - j).clamp(0, 7)]
        torch.testing.assert_close(run(q, table, mask), dense(q, q, q, clamped, mask))

    @pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
    def test_empty_lengths(self, queries, keys):
        fn = lambda attend, q, k, v: attend(q, k, v)
        q, k, v = randn(1, 2, queries, 4), randn(1, 2, keys, 4), randn(1, 2, keys, 4)
        check(fn, q, k, v, run=self.compiled(fn))
