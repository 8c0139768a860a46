"""Operators whose result depends on how a float is stored."""

from __future__ import annotations

import math

import torch

from ...ir import TracingOpsHandler as Ops
from ...ir import Value
from ...ir.dtypes import HALVES
from ..nodes import aten
from ..registry import pointwise
from .arithmetic import between, choose, is_nan

# For each float: the integer of its width, the bits of its fraction, and its exponent's bias.
_LAYOUT = {torch.float32: (torch.int32, 23, 127), torch.float64: (torch.int64, 52, 1023)}


@pointwise(aten.nan_to_num, promote="operands", wants_dtype=True)
def nan_to_num(
    ops: Ops, dtype: torch.dtype, x: Value, nan: float | None, up: float | None, down: float | None
) -> Value:
    if not dtype.is_floating_point:
        return x
    largest = torch.finfo(dtype).max
    result = ops.where(is_nan(ops, x), ops.constant(0 if nan is None else nan, dtype), x)
    for infinity, given in ((math.inf, up), (-math.inf, down)):
        finite = math.copysign(largest, infinity) if given is None else given
        result = ops.where(ops.eq(x, infinity), ops.constant(finite, dtype), result)
    return result


@pointwise(aten.nextafter, promote="operands", wants_dtype=True)
def nextafter(ops: Ops, dtype: torch.dtype, x: Value, towards: Value) -> Value:
    if dtype not in HALVES:
        return ops.nextafter(x, towards)
    # Floats of one sign are ordered like their bits.
    from_zero = ops.eq(x, 0)
    bits = ops.bitcast(ops.where(from_zero, ops.copysign(0, towards), x), torch.int16, dtype)
    outwards = from_zero | ((x > towards) ^ (x > 0))
    moved = ops.bitcast(bits + choose(ops, outwards, 1, -1, torch.int16), dtype, torch.int16)
    moved = ops.where(ops.eq(x, towards), towards, moved)
    return ops.where(is_nan(ops, x) | is_nan(ops, towards), math.nan, moved)


@pointwise(aten.frexp.Tensor)
def frexp(ops: Ops, x: Value) -> tuple[Value, Value]:
    integer, fraction, bias = _LAYOUT[x.dtype]
    subnormal = ops.abs(x) < torch.finfo(x.dtype).tiny
    bits = ops.bitcast(ops.where(subnormal, x * 2.0**fraction, x), integer, x.dtype)
    field = (2 * bias + 1) << fraction
    mantissa = ops.bitcast((bits & ~field) | ((bias - 1) << fraction), x.dtype, integer)
    exponent = ops.shr(bits & field, fraction) - (bias - 1)
    exponent = ops.where(subnormal, exponent - fraction, exponent)
    ordinary = ops.ne(x, 0) & (ops.abs(x) < math.inf)
    return ops.where(ordinary, mantissa, x), ops.where(ordinary, exponent, 0)


@pointwise(aten.ldexp.Tensor, keep=("other",))
def ldexp(ops: Ops, x: Value, exponent: Value) -> Value:
    if exponent.dtype.is_floating_point:
        return x * ops.cast(ops.exp2(exponent), x.dtype)
    # In three steps, since the power alone may be out of range where the product is not.
    integer, fraction, bias = _LAYOUT[x.dtype]
    exponent = ops.cast(exponent, torch.int64 if exponent.dtype == torch.int64 else integer)
    rest = ops.cast(between(ops, exponent, 3 * (1 - bias), 3 * (bias - 1)), integer)
    steps = []
    for _ in range(3):
        steps.append(between(ops, rest, 1 - bias, bias - 1))
        rest -= steps[-1]
    for step in reversed(steps):  # the largest last, so that a subnormal result rounds once
        x *= ops.bitcast(ops.shl(step + bias, fraction), x.dtype, integer)
    return x
