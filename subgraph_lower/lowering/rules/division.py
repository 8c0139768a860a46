"""Quotients, remainders and rounding."""

from __future__ import annotations

import math

import torch

from ...ir import Fault, Value
from ...ir import TracingOpsHandler as Ops
from ..nodes import aten
from ..registry import pointwise
from .validity import require


# `true_divide` is what torch writes for `/` between Python floats that it turned into tensors.
@pointwise(aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor)
def div(ops: Ops, a: Value, b: Value) -> Value:
    mantissa, exponent = math.frexp(b.constant or 0)
    if abs(mantissa) == 0.5 and abs(exponent) < 120:  # a power of two has an exact reciprocal
        return a if b.constant == 1 else a * math.ldexp(1 / mantissa, -exponent)
    return a / b


@pointwise(aten.reciprocal)
def reciprocal(ops: Ops, x: Value) -> Value:
    return 1 / x


def _nonzero(ops: Ops, divisor: Value) -> Value:
    if not divisor.constant:
        ops.check(ops.ne(divisor, 0), Fault.ZERO_DIVISION)
    return divisor


def _signs_differ(ops: Ops, rest: Value, divisor: Value) -> Value:
    if divisor.constant is not None:
        return rest > 0 if divisor.constant < 0 else rest < 0
    return ops.ne(rest, 0) & ((rest < 0) ^ (divisor < 0))


def _power_of_two(divisor: Value) -> int | None:
    """The exponent, for an integer constant that is one."""
    known = int(divisor.constant or 0)
    return known.bit_length() - 1 if known > 0 and known & (known - 1) == 0 else None


def _is_position(x: Value) -> bool:
    """Its quotient stays index arithmetic, which passes can reason about."""
    return x.definition.op in ("index_value", "param")


@pointwise(aten.floor_divide)
def floor_divide(ops: Ops, a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        shift = _power_of_two(b)
        if shift is None or _is_position(a):
            return ops.floordiv(a, _nonzero(ops, b))
        return ops.shr(a, shift)
    # From the exact remainder: the floor of a rounded quotient is sometimes one too high.
    rest, plain = ops.fmod(a, b), a / b
    quotient = (a - rest) / b
    quotient = ops.where(_signs_differ(ops, rest, b), quotient - 1, quotient)
    whole = ops.floor(quotient)
    whole = ops.where(quotient - whole > 0.5, whole + 1, whole)
    whole = ops.where(ops.eq(quotient, 0), ops.copysign(0, plain), whole)
    return ops.where(ops.eq(b, 0), plain, whole)


@pointwise(aten.div.Tensor_mode, aten.div.Scalar_mode, wants_dtype=True)
def div_with_mode(
    ops: Ops, dtype: torch.dtype, a: Value, b: Value, *, rounding_mode: str | None
) -> Value:
    if rounding_mode is None:
        return div(ops, a, b)
    if rounding_mode == "floor":
        return floor_divide(ops, a, b)
    if not dtype.is_floating_point:
        return ops.truncdiv(a, _nonzero(ops, b))
    # Eager rounds a quotient of two half-precision tensors before it truncates.
    return ops.trunc(ops.cast(a / b, dtype if b.constant is None else a.dtype))


@pointwise(aten.remainder)
def remainder(ops: Ops, a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        rest = ops.fmod(a, b)
        return ops.where(_signs_differ(ops, rest, b), rest + b, rest)
    shift = _power_of_two(b)
    if shift is None or _is_position(a):
        return a - ops.floordiv(a, _nonzero(ops, b)) * b
    return a & ((1 << shift) - 1)


@pointwise(aten.fmod)
def fmod(ops: Ops, a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        return ops.fmod(a, b)
    return a - ops.truncdiv(a, _nonzero(ops, b)) * b


def _rounding(op: str) -> None:
    rule = lambda ops, x: ops.apply(op, x) if x.dtype.is_floating_point else x
    pointwise(getattr(aten, op).default)(rule)


for _name in ("floor", "ceil", "trunc", "round"):
    _rounding(_name)


@pointwise(aten.round.decimals)
def round_to_decimals(ops: Ops, x: Value, *, decimals: int) -> Value:
    require(x.dtype.is_floating_point, "the dtypes of its operands")
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    return ops.round(x / scale) * scale if decimals < 0 else ops.round(x * scale) / scale


@pointwise(aten.frac)
def frac(ops: Ops, x: Value) -> Value:
    return x - ops.trunc(x)
