"""Logical and bitwise operators, and number theory."""

from __future__ import annotations

import torch

from ...ir import TracingOpsHandler as Ops
from ...ir import Value
from ..nodes import Unsupported, aten
from ..registry import as_primitive, pointwise


def _integral(x: Value) -> Value:
    if x.dtype.is_floating_point:
        raise Unsupported("it is not defined on floats", expected=True)
    return x


def _bitwise(op: str, *operators: object) -> None:
    pointwise(*operators)(lambda ops, a, b: ops.apply(op, _integral(a), b))


_bitwise("and_", aten.bitwise_and)
_bitwise("or_", aten.bitwise_or)
_bitwise("xor", aten.bitwise_xor)
_bitwise("shl", aten.bitwise_left_shift, aten.__lshift__)
_bitwise("shr", aten.bitwise_right_shift, aten.__rshift__)
_bitwise("gcd", aten.gcd)
# The result is bool, so promotion to it has already compared the operands with zero.
as_primitive("and_", aten.logical_and)
as_primitive("or_", aten.logical_or)
as_primitive("xor", aten.logical_xor)


@pointwise(aten.bitwise_not, aten.logical_not)
def invert(ops: Ops, x: Value) -> Value:
    return ~_integral(x)


@pointwise(aten.lcm)
def lcm(ops: Ops, a: Value, b: Value) -> Value:
    divisor = ops.gcd(_integral(a), b)
    # C++ widens narrow integers, so eager takes the magnitude before the product wraps.
    wide = torch.int32 if a.dtype.itemsize < 4 else a.dtype
    multiple = ops.cast(ops.truncdiv(a, divisor), wide) * ops.cast(b, wide)
    return ops.where(ops.eq(divisor, 0), 0, ops.abs(multiple))
