"""What `associative_scan` accepts, what it refuses, and what it hands to a backend."""

import collections
import logging

import pytest
import torch
import torch.nn.functional as F
from scan_support import Recorder, affine, check, rand, sequential_scan
from torch.utils.checkpoint import checkpoint

from subgraph_lower.frontend.operators.associative_scan.entry import associative_scan


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def recurrence(scan, gate, value):
    return scan(affine, (gate, value), 1)[1]


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 12, 33])
@pytest.mark.parametrize("reverse", [False, True])
def test_outside_compile(length, reverse):
    fn = lambda scan, a, b: scan(affine, (a, b), -2, reverse)
    check(fn, (rand(2, length, 3), rand(2, length, 3)), backend="none")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_backends(backend):
    check(recurrence, (rand(2, 5), rand(2, 5)), backend=backend)


def test_inductor_gets_no_scan_node():
    def inductor(graph_module, example_inputs):
        return recorder(graph_module, example_inputs)

    recorder = Recorder()
    check(recurrence, (rand(2, 3), rand(2, 3)), backend=inductor)
    assert recorder.scans() == []


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (4, 0)])
def test_nothing_to_combine_still_gives_new_tensors(shape, compiled):
    fn = lambda x: associative_scan(torch.add, x, 0)
    x = rand(*shape)
    y = (torch.compile(fn, backend=Recorder(), fullgraph=True) if compiled else fn)(x)
    assert torch.equal(y, x) and y is not x and y._base is not x
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))


def test_one_graph_serves_every_length():
    calls = [(rand(3, length, 4), rand(3, length, 4)) for length in (9, 2, 40)]
    assert check(recurrence, *calls, dynamic=True).scans() == [2, 2]


Best = collections.namedtuple("Best", "value position")


def test_nested_leaves_of_mixed_dtypes():
    def combine(a, b):
        later = b["best"].value > a["best"].value
        best = Best(*[torch.where(later, y, x) for x, y in zip(a["best"], b["best"])])
        return {"seen": [a["seen"][0] | b["seen"][0]], "best": best}

    def fn(scan, x):
        return scan(combine, {"seen": [x > 0.8], "best": Best(x, torch.arange(9))}, 0)

    assert check(fn, (rand(9, dtype=torch.float32),)).scans() == [3, 2]


def test_results_may_use_another_key_order_or_sequence_type():
    def combine(a, b):
        return {"y": (a["y"][0] * b["y"][0],), "x": a["x"] + b["x"]}

    x = torch.arange(1.0, 5.0)
    result = associative_scan(combine, {"x": x, "y": [x]}, 0)
    torch.testing.assert_close(result, {"x": x.cumsum(0), "y": [x.cumprod(0)]})


@pytest.mark.parametrize("backend", [None, "none"])
def test_broadcasting_leaves(backend):
    def fn(scan, *leaves):
        if scan is sequential_scan:
            gate, value = torch.broadcast_tensors(*leaves)
            products, states = scan(affine, (gate, value), 1)
            shape = [1] * (3 - leaves[0].dim()) + list(leaves[0].shape)
            return products[: shape[0], :, : shape[2]], states
        return scan(affine, leaves, 1)

    for gate, value in [((2, 5, 1), (2, 5, 3)), ((3,), (2, 5, 3)), ((2, 5, 3), (5, 1))]:
        used = check(fn, (rand(*gate), rand(*value)), backend=backend)
        assert backend or len(used.scans()) == 2


def test_dim_may_name_the_same_axis_of_leaves_of_unlike_ranks():
    fn = lambda scan, a, b: scan(affine, (a, b), 0)
    assert len(check(fn, (rand(5), rand(5, 3))).scans()) == 2


def test_results_are_laid_out_as_dynamo_believes():
    def fn(x):
        y = associative_scan(torch.matmul, x, 1, combine_mode="generic")
        z = associative_scan(torch.add, x, 1, reverse=True)
        return y, z, y.stride(), z.stride()

    x = torch.rand(2, 2, 5, 3).permute(3, 2, 0, 1)
    for run in (fn, torch.compile(fn, backend="aot_eager", fullgraph=True)):
        y, z, *believed = run(x)
        assert [y.stride(), z.stride()] == believed == [x.stride()] * 2


def in_place_on_a_temporary(a, b, w):
    result = a * b
    result += a
    return result.add_(b)


POINTWISE = {
    "a captured row": lambda a, b, w: a + b + w * a * b,
    "a reduction of a capture": lambda a, b, w: a + b + w.softmax(0)[0] * a * b,
    "a tensor literal": lambda a, b, w: a + b + torch.tensor([0.1, 0.2, 0.3]) * a * b,
    "the shape of an operand": lambda a, b, w: a + b + a.new_ones(a.shape) / a.shape[0],
    "numbers in where": lambda a, b, w: torch.where(a + b > 2, 2.0, a + b),
    "functional calls": lambda a, b, w: a + F.softplus(b - a, threshold=99),
    "expand_as": lambda a, b, w: a * b * w[0].expand_as(a),
    "prelu": lambda a, b, w: a + F.prelu(b - a, w.new_zeros(1)),
    "fill by a tensor": lambda a, b, w: a + b + a.clone().fill_(w[0]),
    "masked_fill by a tensor": lambda a, b, w: a + b + a.masked_fill(a > -9, w[0]),
    "the left operand": lambda a, b, w: a,
    "the right operand": lambda a, b, w: b,
    "a capture alone": lambda a, b, w: w,
    "a constant": lambda a, b, w: torch.zeros_like(a),
    "in place on a temporary": in_place_on_a_temporary,
}


@pytest.mark.parametrize("combiner", POINTWISE)
def test_pointwise_combiners_become_one_node(combiner):
    fn = lambda scan, x, w: scan(lambda a, b: POINTWISE[combiner](a, b, w), x, 0, True)
    backend = check(fn, (rand(4, 3), rand(3)))
    assert backend.scans()[0] == 1 and not backend.fallbacks()


def test_a_combiner_may_give_any_strides():
    def fn(scan, x, w):
        transposed = scan(lambda a, b: w.mT * a * b + a + b, x, 0)
        formatted = lambda a, b: (a + b).contiguous(memory_format=torch.channels_last)
        return transposed, scan(formatted, x, 0)

    assert not check(fn, (rand(3, 2, 2, 3, 4), rand(4, 3))).fallbacks()


def test_lookup_in_a_captured_table():
    compose = torch.tensor([[0, 1, 2], [1, 1, 1], [2, 2, 2]])
    fn = lambda scan, x: scan(lambda a, b: compose[a, b], x, 1)
    assert check(fn, (torch.randint(3, (4, 9)),)).scans() == [1]


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_captured_numbers_that_change(shape):
    def fn(scan, x, weight, count):
        return scan(lambda a, b: (a + b + weight * a * b / count).clamp_max(weight * 9), x, 0)

    calls = [(rand(*shape, dtype=torch.float32), n / 7, n) for n in (2, 3, 4, 5)]
    assert check(fn, *calls).scans() == [1, 2, 1, 2]


def test_the_same_tensor_as_two_leaves_and_a_capture():
    fn = lambda scan, x: scan(lambda p, q: (p[0] + q[0] + x[0], p[1] * q[1]), (x, x), 0)
    check(fn, (rand(4, 2),))


def test_complex_sums_and_products_are_fused():
    dtype = torch.complex64

    def fn(scan, gate, value, shift):
        combine = lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1], p[2] + q[2] - 2j * shift.conj())
        return scan(combine, (gate.conj(), value, value), 0)[1:]

    backend = check(fn, (rand(5, 2, dtype=dtype), rand(5, 2, dtype=dtype), rand(2, dtype=dtype)))
    assert backend.scans()[0] == 3 and not backend.fallbacks()


def test_real_gates_on_complex_values():
    backend = check(recurrence, (rand(2, 5), rand(2, 5, dtype=torch.complex128)))
    assert backend.scans() == [2, 6]


class DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


NOT_FUSED = {
    "aten.sum, which": (lambda a, b: a * b.sum(), torch.float64),
    "aten.t, which": (lambda a, b: (a.t() * b.t()).t(), torch.float64),
    "aten.asinh, on complex numbers": (lambda a, b: a.asinh().sinh() + b, torch.complex128),
    "autograd.Function": (lambda a, b: a * DoubledGradient.apply(b), torch.float64),
}


@pytest.mark.parametrize("reason", NOT_FUSED)
def test_other_combiners_are_right_and_reported(reason, caplog):
    combine, dtype = NOT_FUSED[reason]
    x = (rand(3, 2, 2, dtype=dtype) / 2).detach().requires_grad_()
    with caplog.at_level(logging.WARNING, "subgraph_lower"):
        backend = check(lambda scan, x: scan(combine, x, 0), (x,))
    (mark,) = backend.fallbacks()
    assert backend.scans() == [] and reason in mark and mark in caplog.text
    assert "test_scan.py" in mark or reason == "autograd.Function"


def test_generic_mode_is_no_fallback_and_still_fuses_what_it_can():
    def matrices(p, q):
        return q[0] @ p[0], q[0] @ p[1] + q[1]

    fn = lambda scan, a, b: scan(matrices, (a, b), 0, combine_mode="generic")
    assert not check(fn, (rand(3, 3, 3), rand(3, 3))).fallbacks()
    fn = lambda scan, x: scan(torch.mul, x, 0, combine_mode="generic")
    assert check(fn, (rand(5, 2),)).scans() == [1, 2]


def test_a_combiner_that_dynamo_cannot_trace():
    fn = lambda scan, x: scan(lambda a, b: a if a.sum() > b.sum() else b, x.sin(), 0).cos()
    check(fn, (rand(5, 2),), fullgraph=False)


def test_a_result_may_be_changed_in_place():
    fn = lambda scan, a, b: recurrence(scan, a, b).mul_(a).sin()
    check(fn, (rand(2, 5), rand(2, 5)))


def test_a_length_that_depends_on_data():
    fn = lambda x: associative_scan(torch.add, x[x > 0], 0)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(fn, backend=Recorder(), fullgraph=True)
        for values in ([1.0, -1, 2, 3], [-1.0, 5, -1, -1], [-1.0] * 4):
            x = torch.tensor(values, requires_grad=True)
            actual, expected = compiled(x), x[x > 0].cumsum(0)
            torch.testing.assert_close(actual, expected)
            torch.testing.assert_close(
                *[torch.autograd.grad(y.sum(), x) for y in (actual, expected)]
            )


def test_inside_checkpoint():
    fn = lambda scan, a, b: checkpoint(recurrence, scan, a.sin(), b, use_reentrant=False).sin()
    assert len(check(fn, (rand(2, 5), rand(2, 5))).scans()) >= 2


def test_inside_cond():
    def fn(scan, a, b):
        return torch.cond(a.sum() > 0, lambda: recurrence(scan, a, b).sin(), lambda: a * b)

    with torch.no_grad():
        expected = recurrence(sequential_scan, a := rand(2, 5), b := rand(2, 5)).sin()
    actual = torch.compile(fn, backend=Recorder(), fullgraph=True)(associative_scan, a, b)
    torch.testing.assert_close(actual, expected)
    assert torch.autograd.grad(actual.sum(), a)[0][:, 1:].all()


@pytest.mark.parametrize("backend", [None, "none"])
def test_under_vmap_and_grad(backend):
    def fn(scan, x):
        total = lambda row: scan(torch.mul, row, 0).sum()
        return torch.vmap(total)(x), torch.func.grad(total)(x)

    check(fn, (torch.rand(3, 4),), backend=backend)


@pytest.mark.parametrize("backend", [None, "none"])
def test_in_inference_mode(backend):
    with torch.inference_mode():
        check(recurrence, (torch.rand(2, 5), torch.rand(2, 5)), backend=backend)


X = torch.rand(4, 3)
MISTAKES = {
    "must be callable": (None, X, 0),
    "dim must be an int": (torch.add, X, 0.5),
    "reverse must be a bool": (torch.add, X, 0, 1),
    "combine_mode must be": (torch.add, X, 0, False, "fast"),
    "holds no tensor": (torch.add, [], 0),
    "xs['b'][1] must be a tensor, not int": (torch.add, {"b": [X, 3]}, 0),
    "dim 2 is out of range for xs of shape [4, 3]": (torch.add, X, 2),
    "differ in length along dim 0": (affine, (X, X[1:]), 0),
    "do not broadcast": (affine, (X, torch.rand(5)), 0),
    "could mean": (affine, (X[0], X[1:]), 0),
    "xs[1] is torch.int64, but combine_fn returned torch.float32": (affine, (X, X.long()), 0),
    "xs has 2 items, but combine_fn returned 1": (lambda p, q: [p[0]], (X, X), 0),
    "xs is a dict of a,": (lambda p, q: {"b": p["a"]}, {"a": X}, 0),
    "returned int for the tensor xs[1]": (lambda p, q: (p[0], 0), (X, X), 0),
    "one step of xs has shape [3], but combine_fn returned shape []": (torch.dot, X, 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    fn = lambda: associative_scan(*MISTAKES[message])
    for run in (fn, torch.compile(fn, backend="eager")):
        with pytest.raises(ValueError) as caught:
            run()
        assert message in str(caught.value)
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as caught:
        torch.compile(fn, backend="eager", fullgraph=True)()
    assert message in str(caught.value).replace("\\'", "'")


def test_a_combiner_may_not_change_its_operands():
    fn = lambda x: associative_scan(lambda a, b: a.add_(b), x, 0)
    x = torch.ones(4)
    for run in (fn, *(torch.compile(fn, backend=b) for b in ("aot_eager", "subgraph_lower"))):
        with pytest.raises(ValueError, match="in place"):
            run(x)
    assert x.eq(1).all()
