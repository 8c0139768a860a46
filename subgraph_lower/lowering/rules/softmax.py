"""Softmax and its relatives. Each subtracts the row's peak first, so that nothing overflows."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...ir import FoldingTracer, Value, View, combiners
from ...ir.dtypes import value_dtype
from ..nodes import aten
from ..registry import loops
from ..site import Position, Site
from .reductions import Dims, reduced_dims, summed, with_kept_dims
from .validity import require_floats


def _peak(site: Site, x: View, dims: list[int], dtype: torch.dtype) -> View:
    read = lambda ops, at: site.read(ops, x, at, dtype)
    return site.reduce(combiners.extremum(dtype, True), x.sizes, dims, read)[0]


def _softmax(site: Site, x: View, dim: int, zeroes_masked_rows: bool) -> None:
    require_floats(site.result)
    dims, dtype = reduced_dims(x, dim), value_dtype(site.result.dtype)
    peak = _peak(site, x, dims, dtype)
    weights = site.temporary_like(site.result, dtype, "weights")
    shifted = lambda ops, at: site.read(ops, x, at, dtype) - site.read(ops, peak, at)
    site.define(weights, lambda ops, at: ops.exp_nonpositive(shifted(ops, at)))
    total = summed(site, x, dims, dtype, lambda ops, at: site.read(ops, weights, at))
    scale = site.temporary(total.sizes, dtype, "scale")
    site.define(scale, lambda ops, at: 1 / site.read(ops, total, at))

    def normalised(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, weights, at) * site.read(ops, scale, at)
        if zeroes_masked_rows:
            return ops.where(ops.eq(site.read(ops, peak, at), -math.inf), 0, value)
        return value

    site.define(site.result, normalised)


@loops(aten._softmax.default)
def softmax(site: Site, x: View, dim: int, half_to_float: bool) -> None:
    _softmax(site, x, dim, zeroes_masked_rows=False)


@loops(aten._safe_softmax.default)
def safe_softmax(site: Site, x: View, dim: int, dtype: Any) -> None:
    _softmax(site, x, dim, zeroes_masked_rows=True)


@loops(aten._softmax_backward_data.default)
def softmax_backward(site: Site, grad: View, y: View, dim: int, input_dtype: Any) -> None:
    dtype = value_dtype(y.dtype)
    both = lambda ops, at: site.read(ops, grad, at, dtype) * site.read(ops, y, at)
    common = summed(site, y, reduced_dims(y, dim), dtype, both)
    excess = lambda ops, at: site.read(ops, grad, at, dtype) - site.read(ops, common, at)
    site.define(site.result, lambda ops, at: site.read(ops, y, at) * excess(ops, at))


@loops(aten.logsumexp.default)
def logsumexp(site: Site, x: View, dim: Dims, keepdim: bool) -> None:
    dims, dtype = reduced_dims(x, dim), value_dtype(site.result.dtype)
    peak = _peak(site, x, dims, dtype)

    def weight(ops: FoldingTracer, at: Position) -> Value:
        value, top = site.read(ops, x, at, dtype), site.read(ops, peak, at)
        gap = ops.where(ops.eq(value, top), 0, value - top)  # equal infinities would give NaN
        return ops.exp_nonpositive(gap)

    total = summed(site, x, dims, dtype, weight)
    site.define(
        with_kept_dims(site.result, x, dims),
        lambda ops, at: site.read(ops, peak, at) + ops.log(site.read(ops, total, at)),
    )
