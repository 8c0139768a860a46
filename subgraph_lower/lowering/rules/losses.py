"""Losses that check their input. The others are decomposed."""

from __future__ import annotations

from ...ir import Fault, FoldingTracer, Value, View
from ...ir.dtypes import value_dtype
from ..nodes import aten
from ..registry import loops
from ..site import Position, Site
from .reductions import summed
from .validity import require_broadcast, require_dtype, require_floats

_NONE, _MEAN = 0, 1  # ATen's reductions; 2 is the sum
_LOWEST_LOGARITHM = -100


@loops(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    site: Site, x: View, target: View, weight: View | None, reduction: int
) -> None:
    require_floats(x)
    require_dtype([target], x.dtype)
    for operand in filter(None, (target, weight)):
        require_broadcast(operand.sizes, x.sizes)
    dtype = value_dtype(x.dtype)

    def probability(ops: FoldingTracer, view: View, at: Position) -> Value:
        value = site.read(ops, view, at, dtype)
        ops.check((value >= 0) & (value <= 1), Fault.BAD_PROBABILITY)
        return value

    def loss(ops: FoldingTracer, at: Position) -> Value:
        p, y = probability(ops, x, at), probability(ops, target, at)
        no, yes = (ops.maximum(log, _LOWEST_LOGARITHM) for log in (ops.log1p(-p), ops.log(p)))
        return ((y - 1) * no - y * yes) * site.read(ops, weight or 1, at, dtype)

    if reduction == _NONE:
        return site.define(site.result, loss)
    total = summed(site, x, range(x.rank), dtype, loss)
    count = x.numel if reduction == _MEAN else 1
    everything = View(total.buffer, (), ())
    site.define(
        site.result, lambda ops, at: site.read(ops, everything) / ops.index_value(count, dtype)
    )
