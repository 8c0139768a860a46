"""Sums, products, comparisons, selection and conversion."""

from __future__ import annotations

import math
from typing import Any

import torch

from ... import compat
from ...ir import TracingOpsHandler as Ops
from ...ir import Value
from ..nodes import aten
from ..registry import as_primitive, pointwise

prims = torch.ops.prims


def times(x: Value, factor: Value) -> Value:
    return x if factor.constant == 1 else x * factor


def multiply_add(ops: Ops, a: Value, b: Value, c: Value) -> Value:
    if b.constant == 1:
        return c + a
    return ops.fma(a, b, c) if a.dtype.is_floating_point else a * b + c


def choose(ops: Ops, condition: Value, a: float, b: float, dtype: torch.dtype) -> Value:
    """`where` between two numbers."""
    return ops.where(condition, ops.constant(a, dtype), b)


def is_nan(ops: Ops, x: Value) -> Value:
    return ops.ne(x, x)


@pointwise(aten.mul)
def mul(ops: Ops, a: Value, b: Value) -> Value:
    return a & b if a.dtype == torch.bool else a * b


@pointwise(aten.add)
def add(ops: Ops, a: Value, b: Value, alpha: Value) -> Value:
    return a | (b & alpha) if a.dtype == torch.bool else multiply_add(ops, b, alpha, a)


@pointwise(aten.sub)
def sub(ops: Ops, a: Value, b: Value, alpha: Value) -> Value:
    return a - b if alpha.constant == 1 else multiply_add(ops, b, -alpha, a)


@pointwise(aten.rsub)
def rsub(ops: Ops, a: Value, b: Value, alpha: Value) -> Value:
    return sub(ops, b, a, alpha)


@pointwise(aten.addcmul)
def addcmul(ops: Ops, x: Value, a: Value, b: Value, *, value: Value) -> Value:
    return multiply_add(ops, times(a, value), b, x)


@pointwise(aten.addcdiv)
def addcdiv(ops: Ops, x: Value, a: Value, b: Value, *, value: Value) -> Value:
    return x + times(a, value) / b


@pointwise(aten.lerp)
def lerp(ops: Ops, start: Value, end: Value, weight: Value) -> Value:
    """Measured from the nearer end, so that weights of 0 and 1 are exact."""
    known = weight.constant
    if known is not None:
        step, base = (known, start) if abs(known) < 0.5 else (known - 1, end)
        return ops.fma(end - start, step, base)
    near = ops.abs(weight) < 0.5
    return ops.fma(end - start, ops.where(near, weight, weight - 1), ops.where(near, start, end))


@pointwise(aten.neg)
def neg(ops: Ops, x: Value) -> Value:
    return -x


@pointwise(aten.abs)
def abs_(ops: Ops, x: Value) -> Value:
    return ops.abs(x) if x.dtype.is_signed else x


@pointwise(aten.sign, aten.sgn)
def sign(ops: Ops, x: Value) -> Value:
    if x.dtype == torch.bool:
        return x
    return ops.where(x < 0, -1, choose(ops, x > 0, 1, 0, x.dtype))


@pointwise(aten.copysign)
def copysign(ops: Ops, magnitude: Value, sign: Value) -> Value:
    return ops.copysign(magnitude, sign)


@pointwise(aten.signbit, promote="none")
def signbit(ops: Ops, x: Value) -> Value:
    return (ops.copysign(1, x) if x.dtype.is_floating_point else x) < 0


@pointwise(aten.heaviside)
def heaviside(ops: Ops, x: Value, at_zero: Value) -> Value:
    return ops.where(ops.eq(x, 0), at_zero, choose(ops, x > 0, 1, 0, x.dtype))


@pointwise(aten.angle)
def angle(ops: Ops, x: Value) -> Value:
    signed = ops.copysign(ops.constant(1, x.dtype), x) if compat.angle_sees_negative_zero() else x
    return ops.where(is_nan(ops, x), x, choose(ops, signed < 0, math.pi, 0, x.dtype))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    as_primitive(_name, getattr(aten, _name), promote="operands")


@pointwise(aten.isnan, promote="none")
def isnan(ops: Ops, x: Value) -> Value | bool:
    return x.dtype.is_floating_point and is_nan(ops, x)


@pointwise(aten.isinf, promote="operands")
def isinf(ops: Ops, x: Value) -> Value | bool:
    return x.dtype.is_floating_point and ops.eq(ops.abs(x), math.inf)


@pointwise(aten.isposinf, promote="operands")
def isposinf(ops: Ops, x: Value) -> Value | bool:
    return x.dtype.is_floating_point and ops.eq(x, math.inf)


@pointwise(aten.isneginf, promote="operands")
def isneginf(ops: Ops, x: Value) -> Value | bool:
    return x.dtype.is_floating_point and ops.eq(x, -math.inf)


def _is_ordinary_bound(bound: Value) -> bool:
    """Against such a bound one comparison is enough to let NaN through."""
    known = bound.constant
    return bound.dtype.is_floating_point and known is not None and not math.isnan(known)


@pointwise(aten.maximum, aten.clamp_min.Tensor)
@pointwise(aten.clamp_min.default, stores=("min",))
def at_least(ops: Ops, x: Value, low: Value) -> Value:
    return ops.where(x < low, low, x) if _is_ordinary_bound(low) else ops.maximum(x, low)


@pointwise(aten.minimum, aten.clamp_max.Tensor)
@pointwise(aten.clamp_max.default, stores=("max",))
def at_most(ops: Ops, x: Value, high: Value) -> Value:
    return ops.where(x > high, high, x) if _is_ordinary_bound(high) else ops.minimum(x, high)


@pointwise(aten.clamp.Tensor)
@pointwise(aten.hardtanh, stores=("min_val", "max_val"))
@pointwise(aten.clamp.default, stores=("min", "max"))
def clamp(ops: Ops, x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else at_least(ops, x, low)
    return x if high is None else at_most(ops, x, high)


def between(ops: Ops, x: Value, low: float, high: float) -> Value:
    return clamp(ops, x, ops.constant(low, x.dtype), ops.constant(high, x.dtype))


@pointwise(aten.fmax)
def fmax(ops: Ops, a: Value, b: Value) -> Value:
    return ops.where((a < b) | is_nan(ops, a), b, a)


@pointwise(aten.fmin)
def fmin(ops: Ops, a: Value, b: Value) -> Value:
    return ops.where((a > b) | is_nan(ops, a), b, a)


@pointwise(aten.where.self, keep=("condition",))
def where(ops: Ops, condition: Value, a: Value, b: Value) -> Value:
    return ops.where(ops.cast(condition, torch.bool), a, b)


@pointwise(aten.masked_fill, keep=("mask",), stores=("value",))
def masked_fill(ops: Ops, x: Value, mask: Value, value: Value) -> Value:
    return where(ops, mask, value, x)


@pointwise(aten.clone.default, aten.lift_fresh_copy.default, aten._conj_physical.default)
def clone(ops: Ops, x: Value, memory_format: Any = None) -> Value:
    return x


@pointwise(aten._to_copy.default, prims.convert_element_type.default, promote="none")
def convert(ops: Ops, x: Value, dtype: torch.dtype | None = None, **placement: Any) -> Value:
    return x if dtype is None else ops.cast(x, dtype)


@pointwise(aten.copy.default)
def copy(ops: Ops, destination: Value, source: Value, non_blocking: bool) -> Value:
    return source
