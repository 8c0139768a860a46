"""Products and convolutions as loops, against eager: forward and backward."""

import random

import pytest
import torch
import torch.nn.functional as F
from rule_support import assert_like_eager, through_rules

import subgraph_lower
from subgraph_lower.ir import Loop
from subgraph_lower.lowering import lower_graph
from subgraph_lower.options import Options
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
    check(thin, torch.randn(5, 5), fallbacks=0)
    check(lambda a: (a @ a, torch.addmm(a, a, a)), torch.randn(5, 5), fallbacks=2)


@pytest.mark.parametrize("columns", [16, 64, 112])
def test_weights_of_four_bits(columns):
    bits = torch.randint(16, (columns, 64), dtype=torch.int32)
    packed = aten._convert_weight_to_int4pack_for_cpu(bits, 1)
    fn = lambda x, packed, affine: aten._weight_int4pack_mm_for_cpu(x, packed, 32, affine)
    assert_like_eager(fn, torch.randn(3, 64), packed, torch.randn(2, columns, 2) / 10)


def drawn_convolution(seed):
    choose = random.Random(seed).choice
    rank, groups, transposed = choose([1, 1, 2, 2, 3]), choose([1, 1, 2, 3]), seed % 2
    each = lambda *choices: [choose(choices) for _ in range(rank)]
    taps, stride, dilation = each(1, 2, 3, 5), each(1, 1, 2, 3, 4), each(1, 1, 2, 3)
    settings = {"stride": stride, "padding": each(0, 1, 3), "dilation": dilation, "groups": groups}
    pixels = [(n - 1) * apart + choose([1, 2, 5]) for n, apart in zip(taps, dilation)]
    if transposed:
        pixels = [n + 2 * border for n, border in zip(each(1, 2, 3), settings["padding"])]
        settings["output_padding"] = [choose(range(n)) for n in stride]
    coarse, fine = choose([1, 2]) * groups, choose([1, 3])
    inputs, outputs = (coarse, fine * groups) if transposed else (fine * groups, coarse)
    x = torch.randn(choose([1, 2]), *pixels, inputs, dtype=torch.float64).movedim(-1, 1)
    x = x.contiguous() if rank != 2 or choose([False, True]) else x
    others = [trainable(*shape, dtype=x.dtype) for shape in ((coarse, fine, *taps), (outputs,))]
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    return lambda *args: convolve(*args, **settings), x.requires_grad_(), *others[: choose([1, 2])]


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_with_drawn_settings(seed):
    assert_like_eager(*drawn_convolution(seed))


def small_network(x, dense, each, up, bias):
    y = F.conv2d(x, dense, bias, stride=2, padding=1).relu()
    return F.conv_transpose2d(F.conv2d(y, each, padding=2, groups=4), up, stride=(2, 1))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_convolutions_are_kernels_alone(dynamic):
    weights = [trainable(*shape) for shape in ((4, 3, 3, 3), (4, 1, 5, 5), (4, 2, 3, 2), (4,))]
    weights = list(map(torch.nn.Parameter, weights))  # whose sizes are never symbolic
    graph = check(lambda x: small_network(x, *weights), trainable(2, 3, 9, 12), dynamic=dynamic)
    assert not graph.fallbacks and not graph.backward.fallbacks


def test_convolutions_of_halves_and_of_no_images():
    fn = lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1)
    whole = lambda *shape: torch.randint(-2, 3, shape).bfloat16()
    assert_like_eager(fn, whole(2, 3, 6, 5), whole(4, 3, 3, 3), whole(4), exact=True)
    assert_like_eager(fn, trainable(0, 3, 6, 5), trainable(4, 3, 3, 3), trainable(4))


def test_a_strided_backward_multiplies_no_inserted_zeros():
    fn = lambda x, w: F.conv2d(x, w, stride=2, padding=1)
    graph = subgraph_lower.lower(fn, trainable(1, 2, 40, 40), torch.randn(5, 2, 3, 3))
    loops = lower_graph(graph.backward.graph, Options()).steps
    sums = [loop for loop in loops if isinstance(loop, Loop) and loop.body.having("reduce")]
    assert sum(loop.iterations for loop in sums) == 21 * 21 * 5 * 2 * 3 * 3
    assert not any(load.args for loop in sums for load in loop.body.having("load"))
