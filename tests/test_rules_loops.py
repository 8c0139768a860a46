"""Rules that mix elements, and decompositions, against eager: forward and backward."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from rule_support import assert_like_eager, through_rules

aten = torch.ops.aten
INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trainable(*shape, channels_last=False):
    x = torch.randn(shape)
    return (x.to(memory_format=torch.channels_last) if channels_last else x).requires_grad_()


either_layout = pytest.mark.parametrize("channels_last", [False, True])
either_sizes = pytest.mark.parametrize("dynamic", [False, True])


@either_layout
@either_sizes
@pytest.mark.sampled(2)
def test_average_pooling(channels_last, dynamic):
    def fn(x):
        return (
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (7, 6), 1, 2, divisor_override=5),
            F.adaptive_avg_pool2d(x, (3, 13)),
        )

    assert_like_eager(fn, trainable(2, 3, 8, 10, channels_last=channels_last), dynamic=dynamic)


@either_sizes
def test_max_pooling_keeps_the_first_tie_and_the_last_nan(dynamic):
    def fn(x):
        return (
            F.max_pool2d(x, 3, 2, 1, dilation=2, ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 7, 3, 3, return_indices=True),
            F.adaptive_max_pool2d(x, (4, 2), return_indices=True),
            F.max_pool3d(x, 2, padding=1, return_indices=True),
        )

    x = torch.randint(3, (2, 3, 9, 11)).float()
    x[0, 0], x[1, 1, ::2, ::3] = -INF, NAN
    assert_like_eager(fn, x, dynamic=dynamic, exact=True)


@pytest.mark.parametrize("channels, channels_last", [(3, False), (3, True), (8, True)])
@either_sizes
@pytest.mark.sampled(3)
def test_the_gradient_of_max_pooling(channels, channels_last, dynamic):
    def fn(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), (3, 1), 1, dilation=2, ceil_mode=True),
            F.adaptive_max_pool2d(x, (4, 5)),
            F.max_pool3d(x[:, :, None], (1, 2, 2)),
        )

    x = trainable(2, channels, 9, 11, channels_last=channels_last)
    assert_like_eager(fn, x, dynamic=dynamic)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
@either_sizes
def test_padding_and_cropping(mode, dynamic):
    def fn(x):
        return [F.pad(x, pad, mode) for pad in ((6, 2, 0, 4), (-2, 3, 4, -1), (1, 0, 0, 0, 2, 1))]

    assert_like_eager(fn, trainable(2, 3, 5, 7), dynamic=dynamic)


@either_sizes
def test_movement(dynamic):
    def fn(x):
        rolled = x.roll((-3, 40, 1), (0, 2, -3)), x.roll(11)
        return rolled, x.tril(-1), x.triu(2), torch.stack([x, -x], -1), x.flip(0).repeat(2, 1, 2)

    assert_like_eager(fn, trainable(4, 5, 7), dynamic=dynamic)


def test_copies_of_views_are_contiguous():
    def fn(x):
        views = aten.t_copy(x), aten.view_copy(x.t(), [-1]), aten.slice_copy(x, 1, 1, 5, 2)
        return views, aten.unbind_copy(x, 1), aten.expand_copy(x, [2, 3, 5])

    x = torch.randn(3, 5)
    try:
        aten.view_copy(torch._subclasses.FakeTensorMode().from_tensor(x).t(), [-1])
    except ValueError:
        pytest.skip("this torch cannot trace view_copy of a transposed tensor")
    assert_like_eager(fn, x, exact=True)


def test_strides_that_tracing_gets_wrong():
    def fn(x):
        volume = (
            x[:, :, None].repeat(1, 1, 2, 1, 1).contiguous(memory_format=torch.channels_last_3d)
        )
        padded = [F.pad(volume, [1] * 6, mode) for mode in ("reflect", "replicate")]
        rolled, found = (x.roll((1, 2), (1, 3)), x.roll(5)), torch.isin(x, x[0, 0, 0])
        return F.channel_shuffle(x, 3), 2**x, F.logsigmoid(x), padded, rolled, found

    assert_like_eager(fn, trainable(2, 6, 3, 4, channels_last=True))


@pytest.mark.parametrize(
    "op", [torch.copysign, torch.floor_divide, torch.ldexp, torch.logical_or, torch.xlogy]
)
def test_operands_that_disagree_on_the_order_of_dims(op):
    a, b = torch.rand(3, 5, 7).transpose(0, 1), torch.rand(5, 3, 7) + 1
    assert_like_eager(
        lambda a, b: (op(a, b), op(b, a), op(b[:, :1], a), op(a[0].mT.contiguous().mT, a)), a, b
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_strides_of_ldexp_depend_on_the_exponents_dtype(dtype):
    exponent = (torch.rand(5, 3, 4) * 3).to(dtype).permute(1, 2, 0)
    assert_like_eager(torch.ldexp, torch.rand(5, 4).t(), exponent)


def test_as_strided_sees_the_storage_that_a_result_inherits():
    def fn(x):
        results = x[1].slice_scatter(x[0, :2], 0, 3), x[1].view(torch.int32)
        return [each.as_strided((4,), (2,), 1) + 1 for each in results]

    assert_like_eager(fn, torch.randn(3, 5), in_aten=["slice_scatter.default"], exact=True)


@either_sizes
def test_as_strided_within_a_result_is_fused(dynamic):
    def fn(x):
        rows, columns = x.shape
        window = (rows - 1, columns), (columns, 1), 1
        return x.as_strided_scatter(x.exp().as_strided(*window), *window)

    assert_like_eager(fn, torch.randn(4, 5), dynamic=dynamic)


def test_factories():
    def fn(x):
        ramps = torch.linspace(-1, 4, 9), torch.linspace(0.9, 9.9, 4, dtype=torch.int64)
        names = "hann", "blackman", "bartlett", "hamming", "kaiser"
        makers = [getattr(torch, f"{name}_window") for name in names]
        windows = [
            make(length, periodic)
            for make in makers
            for length, periodic in ((1, False), (7, False), (8, True))
        ]
        return (
            ramps,
            windows,
            torch.logspace(0, 2, 5),
            torch.eye(3, 5),
            x.new_ones(2),
            x.new_zeros(3),
        )

    assert_like_eager(fn, torch.randn(3))


@either_layout
@either_sizes
@pytest.mark.sampled(2)
def test_normalisation(channels_last, dynamic):
    def fn(x, weight, bias, mean, variance):
        return (
            F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3),
            F.batch_norm(x, mean * 2, variance + 1, weight, None),
            F.batch_norm(x, None, None, training=True),
            F.group_norm(x, 2, weight, bias),
            F.group_norm(x, 3),
            F.layer_norm(x, (4, 6)),
            F.layer_norm(x, (6,), weight, bias),
            F.rms_norm(x, (6,), weight),
        )

    x = trainable(3, 6, 4, 6, channels_last=channels_last)
    assert_like_eager(
        fn, x, trainable(6), trainable(6), torch.randn(6), torch.rand(6), dynamic=dynamic
    )


def test_weight_norm():
    assert_like_eager(
        lambda v, g: torch._weight_norm(v, g, 0), trainable(4, 3, 2), trainable(4, 1, 1)
    )


def test_softmax_family_with_infinite_rows():
    x = torch.randn(4, 9) * 30
    x[0], x[1, :5], x[2, 3] = -INF, -INF, INF
    assert_like_eager(lambda x: (x.softmax(1), aten._safe_softmax(x, 1), x.logsumexp(1)), x)
    assert_like_eager(lambda x: (x.softmax(0), x.log_softmax(1), x.logsumexp(0)), trainable(4, 9))


def test_norms_and_spreads():
    def fn(x):
        orders = 0.5, 1, 2, 3, -1, INF, -INF
        norms = [torch.linalg.vector_norm(x, order, dim=1) for order in orders]
        return norms, x.std(0), torch.std_mean(x, 1, correction=0), x.nansum(1)

    assert_like_eager(fn, trainable(4, 9))


def test_losses():
    def fn(x, y, labels):
        chosen = x.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])
        entropies = F.cross_entropy(x, labels), F.binary_cross_entropy(x.sigmoid(), y, y[0])
        return chosen, entropies, F.mse_loss(x, y), F.binary_cross_entropy_with_logits(x, y)

    assert_like_eager(fn, trainable(4, 9), torch.rand(4, 9), torch.tensor([3, -100, 0, 8]))


def test_indexed_writes():
    def fn(x, index):
        written = x.index_copy(1, index, x[:, :2] * 2), x.index_fill(0, -index, 7)
        return written, torch.isin(x.long(), index), torch.isin(index, x[0].round(), invert=True)

    assert_like_eager(fn, torch.randn(4, 5) * 2, torch.tensor([3, 1]), exact=True)


def test_foreach_operators():
    def fn(a, b, scalars):
        xs, ys = [a, b], [a * 2, b + 1]
        torch._foreach_addcmul_(xs, ys, ys, value=0.5)
        torch._foreach_lerp_(ys, xs, 0.7)
        torch._foreach_mul_(xs, [2, 0.5])
        torch._foreach_div_(xs, scalars[0])
        reduced = torch._foreach_norm(xs), torch._foreach_max(ys)
        return reduced, torch._foreach_pow(2, xs), torch._foreach_maximum(xs, 0.1)

    assert_like_eager(fn, torch.randn(3, 4).t(), torch.randn(5).double(), torch.tensor([2.0, 3.0]))


def test_pinned_results_are_left_to_aten():
    def fn(x):
        return x + torch.ones(3, pin_memory=True)

    left_to_aten = set()
    with contextlib.suppress(RuntimeError):  # as in eager, where there is no accelerator
        through_rules(fn, left_to_aten)(torch.zeros(3))
    assert left_to_aten == {"aten.ones.default"}


@either_layout
def test_dropout_draws_eagers_numbers(channels_last):
    def fn(x):
        return F.dropout(x, 0.3) * x, F.dropout2d(x, 0.5), torch.bernoulli(x.detach().sigmoid())

    random = "bernoulli_.float", "bernoulli.p", "bernoulli.default"
    assert_like_eager(fn, trainable(2, 6, 3, 4, channels_last=channels_last), in_aten=random)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: F.binary_cross_entropy(x, x), "between 0 and 1"),
        (lambda x: x.half().masked_fill(x > 0, -1e9), "overflow"),
        (lambda x: F.pad(x.half(), (1, 0), value=-1e9), "overflow"),
        (lambda x: x.half().index_fill(0, x[1:].long(), 1e9), "overflow"),
        (lambda x: x.to(torch.int8).scatter(0, x[1:].long(), 300), "overflow"),
        (lambda x: F.threshold(x.to(torch.int8), 1, 300), "overflow"),
        (lambda x: F.celu(x, 0.0), "alpha cannot be 0"),
        (lambda x: x.long().round(decimals=-1), "not implemented"),
        (lambda x: x.to(torch.int8).clamp(min=300), "overflow|representable"),
        (lambda x: x.long() % (x.long() - 2), "ZeroDivisionError"),
        (lambda x: x.index_copy(0, -x[:1].long(), x[:1]), "index"),
        (lambda x: x.index_put((x.long(),), x.repeat(2)), "shape mismatch"),
        (lambda x: x.index_put((x.repeat(2) > 0,), x[0]), "shape of the mask"),
        (lambda x: x.repeat(3, 1).slice_scatter(x[None], 1), "size equal to the slice"),
        (lambda x: x.repeat(3).slice_scatter(x, 0, 1), "size equal to the slice"),
        (lambda x: x.repeat(3, 1).select_scatter(x, 1, 0), "size equal to the slice"),
        (lambda x: x.repeat(3, 2).diagonal_scatter(x), "size equal to the"),
        (lambda x: x.index_select(0, x), "dtype"),
        (lambda x: (x + 1).as_strided((3,), (1,)) + 1, "out of bounds"),
        (lambda x: x.as_strided_scatter(x, (2,), (9,)), "out of bounds"),
        (lambda x: x[:0].max(), "Expected reduction dim"),
        (lambda x: x[:0].min(0), "non-zero size"),
        (lambda x: x.softmax(2), "Dimension out of range"),
        (lambda x: F.gelu(x.long()), "not implemented"),
        (lambda x: F.layer_norm(x, (2,), x.double()), "dtype"),
        (lambda x: (torch._assert_async((x < 0).all(), "not negative"), x)[1], "not negative"),
    ],
)
def test_errors_are_eagers(fn, message):
    for version in (fn, through_rules(fn, set())):
        with pytest.raises((RuntimeError, IndexError), match=message):
            version(torch.tensor([2.0, 0.5]))


@either_sizes
def test_windows_are_folded_back(dynamic):
    def fn(x):
        columns = F.unfold(x, (3, 2), dilation=(2, 1), padding=(1, 0), stride=(2, 3))
        return columns, x.unfold(2, 4, 2), x.unfold(-1, 2, 3), F.fold(x[0, :, :4], (3, 11), 2)

    if dynamic:
        fn = lambda x: x.unfold(2, 4, 2) * 2
    assert_like_eager(fn, trainable(2, 3, 9, 20), dynamic=dynamic)


def test_distances_and_buckets():
    def fn(a, b, edges):
        buckets = [torch.bucketize(a, edges, right=right) for right in (False, True)]
        return torch.cdist(a, b, p=1), torch.cdist(a[0], b), buckets

    a, edges = torch.randn(2, 6, 5), torch.tensor([-1.0, 0, 0, 2])
    a[0, 0, :4] = torch.tensor([NAN, 0, 2, -INF])
    assert_like_eager(fn, a, torch.randn(7, 5), edges)
