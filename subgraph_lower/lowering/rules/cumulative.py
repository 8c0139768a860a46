"""Cumulative operators. Each is a scan by a `Combiner`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...index import ONE, ZERO
from ...ir import Combiner, FoldingTracer, Value, View, combiners
from ...ir.dtypes import value_dtype
from ..nodes import aten
from ..registry import loops
from ..site import Position, Site, position_dtype


def _cumulate(
    site: Site, x: View, dim: int, combiner: Combiner, read: Callable[..., list[Value]]
) -> None:
    def trace(ops: FoldingTracer, at: Position) -> None:
        axis = at[dim] if at else ZERO
        values = list(map(ops.cast, read(ops, at, axis), combiner.dtypes))
        for result, value in zip(
            site.results, values if axis == 0 else ops.scan(combiner, axis, values)
        ):
            site.write(ops, result, at, value)

    site.loop(x.sizes, trace)


def _cumulative(combiner: Callable[[torch.dtype], Combiner]) -> Callable[..., None]:
    def rule(site: Site, x: View, dim: int, dtype: Any = None) -> None:
        result = site.result
        # Like eager on CPU, so that a long running total does not drift.
        wide = result.dtype == torch.float32 and result.buffer.device.type == "cpu"
        state = torch.float64 if wide else value_dtype(result.dtype)
        read = lambda ops, at, axis: [site.read(ops, x, at, result.dtype)]
        _cumulate(site, x, dim, combiner(state), read)

    return rule


loops(aten.cumsum.default)(_cumulative(combiners.total))
loops(aten.cumprod.default)(_cumulative(combiners.product))
loops(aten.logcumsumexp.default, aten._logcumsumexp.default)(_cumulative(combiners.log_sum_exp))


def _running_extremum(largest: bool) -> Callable[..., None]:
    def rule(site: Site, x: View, dim: int) -> None:
        dtype = position_dtype(x.sizes[dim] if x.rank else ONE)
        combiner = combiners.arg_extremum(value_dtype(x.dtype), dtype, largest, last_tie=True)
        read = lambda ops, at, axis: [site.read(ops, x, at), ops.index_value(axis, dtype)]
        _cumulate(site, x, dim, combiner, read)

    return rule


loops(aten.cummax.default)(_running_extremum(True))
loops(aten.cummin.default)(_running_extremum(False))
