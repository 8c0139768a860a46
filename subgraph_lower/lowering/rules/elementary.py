"""Powers, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math

import torch

from ...ir import TracingOpsHandler as Ops
from ...ir import Value
from ...ir.combiners import log_add_exp
from ..nodes import Unsupported, aten
from ..registry import as_primitive, pointwise
from .arithmetic import between, choose, is_nan

_MOST_MULTIPLIED = 8  # each product rounds, so a higher power is more accurate from `pow`

for _name in (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "hypot"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    as_primitive(_name, getattr(aten, _name))


@pointwise(aten.rsqrt)
def rsqrt(ops: Ops, x: Value) -> Value:
    return 1 / ops.sqrt(x)


def _multiplied(x: Value, times: int) -> Value:
    if times == 1:
        return x
    root = _multiplied(x, times // 2)
    return root * root * x if times % 2 else root * root


def _integer_power(ops: Ops, base: Value, exponent: Value) -> Value:
    """Squares and multiplies over every bit, since a power that wraps depends on them all."""
    if base.constant == 2:
        return ops.shl(1, exponent)
    result, square = ops.constant(1, base.dtype), base
    for bit in range(torch.iinfo(base.dtype).max.bit_length()):
        result = ops.where(ops.ne(exponent & (1 << bit), 0), result * square, result)
        square = square * square
    # Only 1 and -1 have whole reciprocals, and their powers depend on the lowest bit alone.
    return ops.where((exponent < 0) & ops.ne(ops.abs(base), 1), 0, result)


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(ops: Ops, base: Value, exponent: Value) -> Value:
    if base.dtype == torch.bool:
        return base | ~exponent
    if not base.dtype.is_floating_point:
        return _integer_power(ops, base, exponent)
    return ops.exp2(exponent) if base.constant == 2 else ops.pow(base, exponent)


@pointwise(aten.pow.Tensor_Scalar, keep=("exponent",))
def power_of_number(ops: Ops, x: Value, exponent: Value) -> Value:
    known, is_float = exponent.constant, x.dtype.is_floating_point
    if known is None or x.dtype == torch.bool:
        return power(ops, x, ops.cast(exponent, x.dtype))
    if known == 0:
        return ops.constant(1, x.dtype)
    if not is_float and known < 0:
        raise Unsupported("integers have no negative powers", expected=True)
    if abs(known) == 0.5:
        return ops.sqrt(x) if known > 0 else rsqrt(ops, x)
    if not is_float or (-2 <= known <= _MOST_MULTIPLIED and known == int(known)):
        return _multiplied(x, int(known)) if known > 0 else 1 / _multiplied(x, int(-known))
    return ops.pow(x, known)


@pointwise(aten.logaddexp)
def logaddexp(ops: Ops, a: Value, b: Value) -> Value:
    return log_add_exp(ops, a, b)


@pointwise(aten.logaddexp2)
def logaddexp2(ops: Ops, a: Value, b: Value) -> Value:
    gap = ops.where(ops.eq(a, b), 0, -ops.abs(a - b))  # equal infinities would give NaN
    return ops.fma(ops.log1p(ops.exp2(gap)), 1 / math.log(2), ops.maximum(a, b))


def _times_logarithm(ops: Ops, x: Value, y: Value, logarithm: Value) -> Value:
    return ops.where(ops.eq(x, 0) & ~is_nan(ops, y), 0, x * logarithm)


@pointwise(aten.xlogy)
def xlogy(ops: Ops, x: Value, y: Value) -> Value:
    return _times_logarithm(ops, x, y, ops.log(y))


@pointwise(aten.special_xlog1py)
def xlog1py(ops: Ops, x: Value, y: Value) -> Value:
    return _times_logarithm(ops, x, y, ops.log1p(y))


@pointwise(aten.special_entr)
def entr(ops: Ops, x: Value) -> Value:
    return ops.where(x <= 0, choose(ops, x < 0, -math.inf, 0, x.dtype), -x * ops.log(x))


@pointwise(aten.logit)
def logit(ops: Ops, x: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:
        x = between(ops, x, eps, 1 - eps)
    return ops.log(x / (1 - x))


@pointwise(aten.logit_backward)
def logit_backward(ops: Ops, grad: Value, x: Value, eps: float | None) -> Value:
    low, outside = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    return ops.where((x >= low) & (x <= 1 - low), grad / (x * (1 - x)), outside)


@pointwise(aten.sinc)
def sinc(ops: Ops, x: Value) -> Value:
    angle = x * math.pi
    return ops.where(ops.eq(x, 0), 1, ops.sin(angle) / angle)


@pointwise(aten.deg2rad)
def deg2rad(ops: Ops, x: Value) -> Value:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg)
def rad2deg(ops: Ops, x: Value) -> Value:
    return x * (180 / math.pi)
