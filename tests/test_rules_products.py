"""Products and convolutions as loops, against eager: forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from rule_support import assert_like_eager, through_rules

from subgraph_lower.testing import check

aten = torch.ops.aten
either_sizes = pytest.mark.parametrize("dynamic", [False, True])


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")


def trainable(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def every_product(a, b, bias):
    return (
        a @ b,
        a[0] @ b[1],
        a[0].T @ a[1, :, ::2],
        a[0] @ b[0, :, 1],
        a[0, 1] @ b[1, :, 2],
        torch.addmm(bias, a[0], b[0]),
        torch.baddbmm(bias, a, b[:1].expand_as(b), alpha=2, beta=-3),
        torch.addbmm(bias, a, b, beta=2),
        torch.addmv(bias, b[0].T, a[0, 0], alpha=3),
    )


@either_sizes
def test_products_and_their_gradients(dynamic):
    args = trainable(2, 5, 7), trainable(2, 7, 4), trainable(4)
    assert_like_eager(every_product, *args, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16, torch.float64])
def test_products_in_other_dtypes(dtype):
    most = 100 if dtype == torch.int8 else 4  # int8 wraps, and bfloat16 stays exact
    args = [torch.randint(-most, most, shape).to(dtype) for shape in ((2, 5, 7), (2, 7, 4), (4,))]
    assert_like_eager(every_product, *args, exact=True)


def test_half_precision_rounds_once():
    a, b = torch.ones(2, 600).bfloat16(), torch.ones(600, 3).bfloat16()
    a[:, 0] = 2  # bfloat16 has no 601
    assert_like_eager(torch.addmm, torch.full((3,), -600).bfloat16(), a, b, exact=True)


def test_empty_sums_and_ignored_nans():
    def fn(nans, a, b):
        none = a[:, :0], b[:0]
        return (
            torch.mm(*none),
            torch.addmm(nans, a, b, beta=0),
            torch.addmm(nans, *none, beta=0),
            torch.addmm(b[0], *none, beta=2, alpha=torch.inf),
            a[:0] @ b,
        )

    a, b = torch.randn(5, 7), torch.randn(7, 4)
    a[2, 3], b[5, 1] = torch.inf, torch.nan
    assert_like_eager(fn, torch.full((4,), torch.nan), a, b)


def test_integer_products():
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((20, 264), (264, 8)))
    a[0], b[:, 0] = -128, -128
    assert_like_eager(torch._int_mm, a, b, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_of_eight_bits(dtype):
    weight = torch.randint(-128, 128, (12, 32), dtype=torch.int8)
    x, scales = torch.randn(3, 32).to(dtype), (torch.rand(12) / 100).to(dtype)
    assert_like_eager(torch._weight_int8pack_mm, x, weight, scales)


def test_mixed_dtypes_raise_as_in_eager():
    with pytest.raises(RuntimeError, match="dtype"):
        through_rules(torch.addmm, set())(
            torch.ones(3).double(), torch.ones(2, 4), torch.ones(4, 3)
        )


def test_a_layer_is_kernels_alone():
    layer = lambda x, w, b: F.linear(x, w, b).tanh()
    assert not check(layer, trainable(9, 33), trainable(19, 33), trainable(19)).fallbacks


def test_only_thin_products_are_loops_by_default(monkeypatch):
    monkeypatch.delenv("SUBGRAPH_LOWER_MATMUL")
    thin = lambda a: (a @ a[0], a[0] @ a[1], a[:, :1] @ a[:1], a.exp() @ a[:, :1])
    assert_like_eager(thin, torch.randn(5, 5))
    wide = lambda a: (a @ a, torch.addmm(a, a, a))
    assert_like_eager(wide, torch.randn(5, 5), in_aten=["mm.default", "addmm.default"])
