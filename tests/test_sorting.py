"""Short sorts and searches, against eager, on rows full of ties and NaN."""

import math

import pytest
import torch
from loop_support import check
from rule_support import assert_like_eager

import subgraph_lower


def awkward(*shape, dtype=torch.float32):
    pool = torch.tensor([0.0, -0.0, 1, 1, -2, 3.5, 7, math.inf, -math.inf, math.nan, -math.nan])
    pool = pool if dtype.is_floating_point else torch.tensor([0, 1, 1, -2, 7, -(2**63), 2**63 - 1])
    return pool[torch.randint(len(pool), shape)].to(dtype)


FUNCTIONS = {
    "sort": lambda x: (*x[:, :16].sort(), x.sort().values),
    "descending": lambda x: x.sort(0, descending=True),
    "stable": lambda x: x.mT.sort(stable=True, dim=1),
    "argsort": lambda x: x.argsort(descending=True, stable=True),
    "median": lambda x: (*x.median(0), *x.median(1, keepdim=True), x[0].median()),
    "kthvalue": lambda x: (x.kthvalue(2).values, x.kthvalue(3, 0, keepdim=True).values),
    "topk": lambda x: (x.topk(2).values, x.topk(3, 0, largest=False).values, x.topk(9).values),
    "bucketize": lambda x: torch.bucketize(x, x[0].sort().values, right=True, out_int32=True),
    "searchsorted": lambda x: torch.searchsorted(x.sort().values, x.flip(0)[:, :5].contiguous()),
    "a number": lambda x: torch.searchsorted(x[0].sort().values, 0.5, side="right"),
    "not sorted": lambda x: torch.searchsorted(x, x.flip(1).double()),
}
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8


@pytest.mark.parametrize("length", [9, 40])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(20)
def test_ties_and_nan_go_as_in_eager(name, dtype, length):
    assert_like_eager(FUNCTIONS[name], awkward(4, length, dtype=dtype), exact=True)


def test_kernels_and_gradients():
    x = torch.randn(21, 40, dtype=torch.float64, requires_grad=True)
    buckets = lambda x: torch.bucketize(x, x[0].sort().values)
    fn = lambda x: (*x.sort(stable=True), *x.median(0), x.topk(3).values, buckets(x))
    subgraph_lower.testing.check(fn, x)


def test_what_only_the_library_does_as_eager():
    assert_like_eager(lambda x: x.topk(3), awkward(4, 30), in_aten=["topk.default"])
    assert_like_eager(lambda x: x.sort(), awkward(2, 5000), in_aten=["sort.default"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(1)
def test_a_beam_search_is_one_kernel(dynamic):
    def fn(scan, x):
        def step(score, now):
            score, best = (score[..., None] + now[:, None]).flatten(1).topk(3)
            return score, (best, *now.kthvalue(2), torch.searchsorted(now.sort()[0], score))

        return scan(step, x[0, :, :3] * 1, x)

    options = {"backend": "subgraph_lower", "options": {"strict": True}, "dynamic": dynamic}
    check(fn, (torch.randn(6, 2, 11).double(),), **options)


def test_half_precision_is_compared_as_it_would_be_stored():
    def fn(x, stored):
        y = x / 4 + 4
        return y == stored, y.sort(stable=True).indices, torch.bucketize(y, stored[0, :9].sort()[0])

    x = torch.randn(4, 50).bfloat16()
    args = x, x / 4 + 4
    torch.testing.assert_close(subgraph_lower.lower(fn, *args)(*args), fn(*args))
