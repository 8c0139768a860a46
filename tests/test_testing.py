"""`testing.check` must pass what is right, fail what is wrong, and say where."""

import dataclasses

import pytest
import torch

from subgraph_lower import associative_scan, passes
from subgraph_lower.codegen import cpp
from subgraph_lower.ir.body_text import Line
from subgraph_lower.lowering.registry import POINTWISE, PointwiseRule
from subgraph_lower.targets import TARGETS
from subgraph_lower.testing import check, check_associative
from subgraph_lower.testing.compare import difference

aten = torch.ops.aten
NO_COMPILER = {"targets": ["evaluator"]}


def layer(x, weight):
    hidden = (x @ weight).sin()
    return hidden.tanh().sum(-1)


@pytest.fixture
def args():
    return torch.randn(40, 32), torch.randn(32, 48)


def test_structure_is_asserted(args):
    right = {"kernels": (1, 1), "nests": 1, "fallbacks": {"mm"}, "grad": True}
    assert check(layer, *args, **right, targets=["evaluator", "cpp"]).backward
    assert not args[0].requires_grad
    for wrong in (
        {"kernels": 2},
        {"nests": (1, 1)},
        {"fallbacks": 0},
        {"fallbacks": {"mm", "sin"}},
    ):
        with pytest.raises(AssertionError, match=rf"(?s)expected {next(iter(wrong))}=.*not fused"):
            check(layer, *args, **wrong, **NO_COMPILER)
    with pytest.raises(AssertionError, match="no result has a gradient"):
        check(torch.argmax, args[0], grad=True)
    with pytest.raises(ValueError, match="Did you mean 'evaluator'"):
        check(layer, *args, targets=["evaluate"])


def test_state_and_random_numbers_are_compared_and_put_back():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    x, before = torch.zeros(6, 4), torch.get_rng_state()
    check(lambda x: model(x.add_(torch.rand_like(x))), x, **NO_COMPILER)
    assert not x.any() and not model[1].running_mean.any() and model[0].weight.grad is None
    assert torch.equal(before, torch.get_rng_state())


def test_a_kernel_that_is_more_accurate_than_eager_passes():
    def drifting(x):
        total = x
        for _ in range(11):  # too short to be rolled, which would round each carry
            total = total + x / 512
        return total

    x = (torch.rand(40) + 1).bfloat16()
    graph = check(drifting, x, **NO_COMPILER)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(graph.evaluate(x), drifting(x))


@pytest.mark.parametrize(
    ("got", "want", "precise", "passes"),
    [
        ([1.000001, 2], [1, 2], [1, 2], True),
        ([1.001, 2], [1, 2], [1, 2], False),
        ([1.001, 2], [1, 2.002], [1, 2], True),  # eager is as far off
        ([1.001, 2], [1, 2], [1, 7], False),  # that is not rounding, and excuses nothing
        ([2e-9, 2e-9], [1e-9, 2e-9], [1e-9, 2e-9], False),  # small, but wrong
        ([3e-8, 0], [-1e-8, 2e-8], [1e-17, 0], True),  # all of it is rounding
        ([1.1, 1, -1e9, -1e9, -1e9], [1, 1, -1e9, -1e9, -1e9], None, False),
        ([torch.nan, torch.inf], [torch.nan, torch.inf], None, True),
        ([torch.nan], [1], [1], False),
        ([1e38], [torch.inf], [torch.inf], False),
    ],
)
def test_what_counts_as_rounding(got, want, precise, passes):
    precise = precise and torch.tensor(precise, dtype=torch.float64)
    found = difference(torch.tensor(got).float(), torch.tensor(want).float(), precise)
    assert (found is None) == passes


def test_dtypes_shapes_and_integers_must_be_equal():
    x = torch.tensor([2**60, 1])
    assert difference(x, x) is None
    assert all(difference(other, x) for other in (x + 1, x.double(), x[None], None))


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        check(*args, **kwargs)
    return str(caught.value)


def test_a_wrong_rule_is_blamed_on_lowering(args, monkeypatch):
    monkeypatch.setitem(POINTWISE, aten.sin.default, PointwiseRule(lambda ops, x: ops.cos(x)))
    message = failure(layer, *args, **NO_COMPILER)
    assert "result is wrong" in message and "stage 'lower'" in message
    assert "the kernel k0_layer" in message and "at [0, 0]" in message
    assert "aten.sin.default" in message and "hidden = (x @ weight).sin()" in message
    check(layer, *args, atol=100, **NO_COMPILER)


def test_a_wrong_gradient_is_found_in_the_backward(args, monkeypatch):
    monkeypatch.setitem(POINTWISE, aten.tanh_backward.default, PointwiseRule(lambda o, g, y: g * y))
    message = failure(layer, *args, grad=True, **NO_COMPILER)
    assert "the gradient of args[0] is wrong" in message
    assert "backward graph" in message and "aten.tanh_backward" in message


SCALE = torch.ones(3, requires_grad=True)


def test_tensors_that_inner_functions_name_get_gradients_checked(monkeypatch):
    def scaled(x):
        return (lambda: x * SCALE.tanh())()

    monkeypatch.setitem(POINTWISE, aten.tanh_backward.default, PointwiseRule(lambda o, g, y: g))
    assert "the gradient of SCALE is wrong" in failure(scaled, torch.ones(3), **NO_COMPILER)


def test_a_wrong_mutation_is_found(monkeypatch):
    monkeypatch.setitem(POINTWISE, aten.exp.default, PointwiseRule(lambda ops, x: x))
    message = failure(lambda x: (x + 1, x.exp_())[0], torch.ones(3), **NO_COMPILER)
    assert "args[0] after the call is wrong" in message


def test_a_wrong_pass_is_named(args, monkeypatch):
    def inline_wrongly(program, machine, inline=passes.inline):
        def spoil(loop):
            code = [i._replace(op="cos") if i.op == "sin" else i for i in loop.body.instructions]
            body = dataclasses.replace(loop.body, instructions=tuple(code))
            return dataclasses.replace(loop, body=body)

        program = inline(program, machine)
        return program.with_steps(spoil(s) if hasattr(s, "body") else s for s in program.steps)

    monkeypatch.setattr(passes, "inline", inline_wrongly)
    message = failure(layer, *args, **NO_COMPILER)
    assert "first goes wrong in the stage 'inline'" in message
    assert "but the stage 'lower' gives" in message and "the kernel k0_layer" in message


def test_a_wrong_kernel_is_named(monkeypatch):
    def emit_wrongly(steps, emit=cpp.emit_cpp):
        spoil = lambda lines: tuple(Line(line.text.replace("sl::sin", "sl::cos")) for line in lines)
        return {
            name: cpp.CppSource.of(name, s.entry, s.headers, map(spoil, s.definitions), s.demands)
            for name, s in emit(steps).items()
        }

    monkeypatch.setitem(TARGETS, "cpp", TARGETS["cpp"]._replace(emit=emit_wrongly))
    message = failure(lambda x: x.exp().mode().values.sin(), torch.randn(9), targets=["cpp"])
    assert "fault is in generated code" in message
    assert "the kernel k1_" in message and "but the evaluator gives" in message


def test_a_scan_that_is_not_associative_is_suspected():
    scan = lambda x: associative_scan(lambda a, b: 0.5 * a + b, x, dim=0)
    assert "not associative" in failure(scan, torch.randn(40), **NO_COMPILER)


def compose(first, then):
    return first[0] * then[0], first[1] * then[0] + then[1]


@pytest.mark.parametrize(
    ("combine", "example"),
    [
        (compose, tuple(torch.randn(2, 5).bfloat16())),
        (torch.matmul, torch.eye(3)),
        (torch.hypot, torch.rand(4)),
        (torch.bitwise_xor, torch.zeros(4, dtype=torch.uint8)),
        (lambda a, b: {"seen": a["seen"] | b["seen"]}, {"seen": torch.tensor(False)}),
    ],
)
def test_associative_functions_pass(combine, example):
    check_associative(combine, example, trials=20)


@pytest.mark.parametrize(
    ("combine", "example", "message"),
    [
        (torch.sub, torch.zeros((), dtype=torch.int64), "not associative"),
        (lambda a, b: a + b * 1.001, torch.ones(3), "a = .*\n  b = .*\n  c = "),
        (lambda a, b: (a[0] * b[0], a[1] * a[0] + b[1]), tuple(torch.ones(2, 3)), r"result\[1\]"),
        (lambda a, b: a * torch.nan, torch.ones(3), "nothing was compared"),
    ],
)
def test_other_functions_fail(combine, example, message):
    with pytest.raises(AssertionError, match=message):
        check_associative(combine, example)


def test_python_floats_beyond_float32_are_told_apart():
    assert difference(1e100, 2e100) and not difference(1e100, 1e100)
