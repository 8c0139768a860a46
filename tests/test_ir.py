"""Tracing, printing and verifying the IR, with no graph and no compiler."""

import dataclasses

import pytest
import torch

from subgraph_lower import InternalError, TracingOpsHandler
from subgraph_lower.index import ONE, ZERO, FloorDiv, Mod, as_expr, size_symbol
from subgraph_lower.ir import (
    Axis,
    Body,
    Buffer,
    Element,
    Fault,
    FoldingTracer,
    Instruction,
    Loop,
    Nest,
    Program,
    axis_variable,
    combiners,
)
from subgraph_lower.ir.evaluate.body import Evaluator
from subgraph_lower.ir.evaluate.program import evaluate
from subgraph_lower.ir.verify.program import verify, verify_body

f32, i64 = torch.float32, torch.int64
i0 = axis_variable(0)
AXES = (Axis(i0, as_expr(4)),)


def vector(name, size=4, dtype=f32):
    return Buffer(name, dtype, torch.device("cpu"), (as_expr(size),), (ONE,))


X, Y, TOTAL = vector("x"), vector("y"), vector("total", 1)


def loop(trace):
    ops = TracingOpsHandler()
    trace(ops)
    return Loop(AXES, ops.finish())


def program(*steps, result=Y, **fields):
    return Program("p", (X,), (), {}, steps, [result.whole], **fields)


def test_a_body_shares_subexpressions_and_drops_dead_code():
    ops = TracingOpsHandler()
    x = ops.param(f32)
    ops.sin(x)
    assert str(ops.finish(ops.exp(x) + 1, ops.exp(x) > 1)).splitlines() == [
        "body(%0: f32)",
        "  %1: f32 = exp %0",
        "  %2: f32 = constant 1.0",
        "  %3: f32 = add %1, %2",
        "  %4: bool = gt %1, %2",
        "  yield %3, %4",
    ]


def test_constants_differ_by_dtype_and_sign():
    ops = TracingOpsHandler()
    values = [(0.0, f32), (-0.0, f32), (0, i64), (False, torch.bool), (0.0, torch.float64)]
    values += [(torch.nan, f32), (-torch.nan, f32)]
    assert len({ops.constant(*each).number for each in values}) == len(values)
    assert ops.constant(float("nan"), f32) is ops.constant(float("nan"), f32)
    assert ops.constant(300, torch.uint8).constant == 44


@pytest.mark.parametrize("dtype", [f32, torch.float64, torch.bfloat16, torch.float16, torch.int8])
def test_an_integer_constant_converts_as_in_eager(dtype):
    ties = [257, 2049, 65520, 2**24 + 1, 2**60 + 2**36, 2**60 + 3 * 2**36]
    numbers = [sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    got = [TracingOpsHandler().constant(number, dtype).constant for number in numbers]
    assert got == torch.tensor(numbers).to(dtype).tolist()


def test_a_constant_nan_keeps_its_sign():
    ops = TracingOpsHandler()
    body = ops.finish(ops.copysign(ops.constant(1, f32), -torch.nan))
    assert body.replay(Evaluator())[0] == -1


def test_a_primitive_refuses_mixed_dtypes():
    ops = TracingOpsHandler()
    with pytest.raises(TypeError, match="add does not take"):
        ops.param(f32) + ops.param(i64)


def test_an_indirect_index_follows_its_value_when_dead_code_goes():
    ops = TracingOpsHandler()
    position = ops.param(i64)
    ops.neg(position)
    body = ops.finish(ops.load(X, ops.as_index(position, as_expr(4))))
    verify_body(body)
    evaluator = Evaluator(memory={X: torch.tensor([5.0, 6.0, 7.0, 8.0])})
    assert body.replay(evaluator, torch.tensor([3, 0]))[0].tolist() == [8.0, 5.0]


def test_arithmetic_on_positions_becomes_index_arithmetic_unless_it_could_wrap():
    ops = FoldingTracer(AXES)
    position = ops.index_value(i0)
    assert (position + 1 > 0).constant is True
    assert (position * 2 >= 3).definition == Instruction(
        "nonnegative", torch.bool, (), (2 * i0 - 3,)
    )
    assert (position * 2**62 >= 0).definition.op == "ge"


M, N = size_symbol("m", 2), size_symbol("n", 2)


@pytest.mark.parametrize("size", [Mod(N, 1024), M - N, FloorDiv(M, N), M * M - M * N])
def test_sizes_that_cancel_do_not_hide_wrapping(size):
    ops = FoldingTracer()
    assert (ops.index_value(size) * 2**58 >= 0).definition.op == "ge"


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (Instruction("add", f32, (0, 5)), "not defined yet"),
        (Instruction("add", i64, (0, 0)), "add gives torch.float32"),
        (Instruction("shl", f32, (0, 0)), "shl does not take"),
        (Instruction("check", None, (0,), (Fault.BAD_INDEX,)), "check takes"),
        (Instruction("load", f32, (), (Element(X, i0),)), "i0 is not in scope"),
        (Instruction("store", None, (0,), (Element(vector("n", dtype=i64), ZERO),)), "store takes"),
        (Instruction("frobnicate", f32, (0,)), "not an operation"),
    ],
)
def test_the_verifier_marks_a_malformed_instruction(instruction, message):
    with pytest.raises(InternalError, match=message) as raised:
        verify_body(Body((f32,), (instruction,)))
    assert str(raised.value).endswith("<<< here")


def summing(ops, combiner=None):
    ops.reduce(combiner or combiners.total(f32), [ops.load(X, i0)], [Element(TOTAL, ZERO)])


COPY = loop(lambda ops: ops.store(Y, i0, ops.load(X, i0)))
SPREAD = loop(lambda ops: ops.store(Y, i0, ops.load(TOTAL, ZERO)))
ORDERED = dataclasses.replace(combiners.total(f32), commutes=False)


@pytest.mark.parametrize(
    ("malformed", "message"),
    [
        (program(SPREAD), "total is not there to read"),
        (program(loop(summing)), "y is not there when p returns"),
        (program(COPY, COPY, releases={0: (X,)}), "x is not there to read"),
        (program(loop(lambda ops: ops.store(Y, i0, ops.load(X, i0 + 1)))), "leaves x"),
        (program(Nest.of(AXES, [loop(summing), SPREAD])), "unfinished reduction"),
        (program(loop(lambda ops: summing(ops, ORDERED)), SPREAD), "must commute"),
        (program(loop(summing), SPREAD, updates=((X, TOTAL),)), "does not have the layout"),
    ],
)
def test_the_verifier_refuses_a_malformed_program(malformed, message):
    with pytest.raises(InternalError, match=message):
        verify(malformed)


def test_the_evaluator_runs_a_program_and_refuses_a_stray_access():
    good = program(loop(summing), SPREAD)
    verify(good)
    assert evaluate(good, [torch.arange(4.0)])[0].tolist() == [6.0] * 4
    stray = program(loop(lambda ops: ops.store(Y, i0, ops.load(X, i0 - 1))))
    with pytest.raises(InternalError, match="outside the 4 elements of x"):
        evaluate(stray, [torch.arange(4.0)])
