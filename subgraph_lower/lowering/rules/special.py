"""Special functions."""

from __future__ import annotations

import math

from ...ir import TracingOpsHandler as Ops
from ...ir import Value
from ...ir.primitives import SPECIAL
from ..nodes import aten
from ..registry import as_primitive, pointwise

_IN_ATEN_PROPER = ("erfinv", "lgamma", "digamma", "igamma", "igammac", "i0")

for _name in SPECIAL.keys() - {"polygamma", "gcd"}:
    as_primitive(_name, getattr(aten, _name if _name in _IN_ATEN_PROPER else f"special_{_name}"))
as_primitive("i0", aten.special_modified_bessel_i0)
as_primitive("i1", aten.special_modified_bessel_i1)


@pointwise(aten.polygamma)
def polygamma(ops: Ops, order: int, x: Value) -> Value:
    return ops.polygamma(order, x) if order else ops.digamma(x)


@pointwise(aten.mvlgamma)
def mvlgamma(ops: Ops, x: Value, dimension: int) -> Value:
    total = ops.constant(dimension * (dimension - 1) * math.log(math.pi) / 4, x.dtype)
    for step in range(dimension):
        total += ops.lgamma(x - step / 2)
    return total


@pointwise(aten.special_spherical_bessel_j0)
def spherical_bessel_j0(ops: Ops, x: Value) -> Value:
    ratio = ops.where(ops.eq(x, 0), 1, ops.sin(x) / x)
    return ops.where(ops.eq(ops.abs(x), math.inf), 0, ratio)
