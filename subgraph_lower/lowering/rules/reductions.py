"""Reductions. Each is a fold by a `Combiner`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...index import ONE, ZERO, Expr, dot, product
from ...ir import Combiner, FoldingTracer, Value, View, combiners, contiguous_strides
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten, example
from ..registry import loops
from ..site import Formula, Position, Site, position_dtype
from .elementary import power_of_number
from .validity import require

Dims = int | Sequence[int] | None
_MOST_COMPARED = 32


def reduced_dims(x: View, dims: Dims) -> list[int]:
    """No dims at all means every dim."""
    listed = [dims] if isinstance(dims, int) else dims
    require(all(-max(x.rank, 1) <= dim < max(x.rank, 1) for dim in listed or ()), "its dim")
    return sorted({dim % x.rank for dim in listed} if listed and x.rank else range(x.rank))


def with_kept_dims(result: View, x: View, dims: Sequence[int]) -> View:
    """`result` as it would be with `keepdim=True`."""
    if result.rank == x.rank:
        return result
    rest = iter(zip(result.sizes, result.strides))
    sizes, strides = zip(*[(ONE, ZERO) if dim in dims else next(rest) for dim in range(x.rank)])
    return View(result.buffer, sizes, strides)


def summed(site: Site, x: View, dims: Sequence[int], dtype: torch.dtype, term: Formula) -> View:
    """The sum of `term` over `dims` of the positions of `x`, with those dims kept."""
    return site.reduce(combiners.total(dtype), x.sizes, dims, term)[0]


def _fold(
    site: Site, x: View, dims: list[int], combiner: Callable[[torch.dtype], Combiner]
) -> None:
    dtype = site.result.dtype
    read = lambda ops, at: site.read(ops, x, at, value_dtype(dtype) if x.dtype == dtype else dtype)
    into = [with_kept_dims(site.result, x, dims)]
    site.reduce(combiner(value_dtype(dtype)), x.sizes, dims, read, into)


@loops(aten.sum.default, aten.sum.dim_IntList)
def sum_(site: Site, x: View, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    _fold(site, x, reduced_dims(x, dim), combiners.total)


@loops(aten.prod.default, aten.prod.dim_int)
def prod(site: Site, x: View, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    _fold(site, x, reduced_dims(x, dim), combiners.product)


def _nonempty_dims(x: View, dims: Dims) -> list[int]:
    """For an extremum, which an empty tensor lacks."""
    reduced = reduced_dims(x, dims)
    require(all(x.sizes[dim] != 0 for dim in reduced), "the sizes of its operands")
    return reduced


@loops(aten.amax.default, aten.max.default)
def amax(site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> None:
    _fold(site, x, _nonempty_dims(x, dim), lambda dtype: combiners.extremum(dtype, True))


@loops(aten.amin.default, aten.min.default)
def amin(site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> None:
    _fold(site, x, _nonempty_dims(x, dim), lambda dtype: combiners.extremum(dtype, False))


def _logical(combiner: Callable[[torch.dtype], Combiner]) -> Callable[..., None]:
    def rule(site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> None:
        dims = [] if dim in ([], ()) else reduced_dims(x, dim)  # unlike the other reductions
        read = lambda ops, at: site.read(ops, x, at, torch.bool)
        (folded,) = site.reduce(combiner(torch.bool), x.sizes, dims, read)
        site.copy(with_kept_dims(site.result, x, dims), folded)

    return rule


loops(aten.any.default, aten.any.dim, aten.any.dims)(_logical(combiners.total))
loops(aten.all.default, aten.all.dim, aten.all.dims)(_logical(combiners.product))


@loops(aten.isin.Tensor_Tensor)
def isin(site: Site, x: View, choices: View, *, assume_unique: bool, invert: bool) -> None:
    if not choices.numel.is_Integer or choices.numel > _MOST_COMPARED:
        raise Unsupported("it sorts or searches", expected=True)
    dtype = torch.result_type(*example(site.node.args[:2]))

    def found(ops: FoldingTracer, at: Position) -> Value:
        value, hit = site.read(ops, x, at, dtype), ops.constant(False, torch.bool)
        for place in itertools.product(*map(range, choices.sizes)):
            hit |= ops.eq(value, site.read(ops, choices, place, dtype))
        return ~hit if invert else hit

    site.define(site.result, found)


def _mean(site: Site, x: View, dims: list[int], dtype: torch.dtype, into: View | None) -> View:
    read = lambda ops, at: site.read(ops, x, at, dtype)
    (total,) = site.reduce(combiners.total(dtype), x.sizes, dims, read)
    count = product(x.sizes[dim] for dim in dims)
    mean = into or site.temporary(total.sizes, dtype, "mean")
    site.define(mean, lambda ops, at: site.read(ops, total, at) / ops.index_value(count, dtype))
    return mean


@loops(aten.mean.default, aten.mean.dim)
def mean(site: Site, x: View, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    dims = reduced_dims(x, dim)
    _mean(site, x, dims, value_dtype(site.result.dtype), with_kept_dims(site.result, x, dims))


def mean_and_squares(site: Site, x: View, dims: list[int]) -> tuple[View, View]:
    """The mean, and the sum of squared deviations from it.

    Two passes: as stable as Welford's method, and cheaper on a row that is in cache.
    """
    dtype = value_dtype(x.dtype)
    centre = _mean(site, x, dims, dtype, None)

    def squared_deviation(ops: FoldingTracer, at: Position) -> Value:
        deviation = site.read(ops, x, at) - site.read(ops, centre, at)
        return deviation * deviation

    return centre, summed(site, x, dims, dtype, squared_deviation)


def _spread(root: bool) -> Callable[..., None]:
    def rule(site: Site, x: View, dim: Dims, *, correction: Any, keepdim: bool) -> None:
        dims, dtype = reduced_dims(x, dim), value_dtype(x.dtype)
        results = [with_kept_dims(result, x, dims) for result in site.results]
        centre, squares = mean_and_squares(site, x, dims)

        def spread(ops: FoldingTracer, at: Position) -> Value:
            count = ops.index_value(product(x.sizes[dim] for dim in dims), dtype)
            freedom = count - site.read(ops, 1 if correction is None else correction, (), dtype)
            variance = site.read(ops, squares, at) / ops.maximum(freedom, 0)
            return ops.sqrt(variance) if root else variance

        site.define(results[0], spread)
        for result in results[1:]:
            site.copy(result, centre)

    return rule


loops(aten.var.correction, aten.var_mean.correction)(_spread(root=False))
loops(aten.std.correction, aten.std_mean.correction)(_spread(root=True))


def _norm(
    site: Site, into: View, sizes: Sequence[Expr], dims: list[int], order: Any, element: Formula
) -> None:
    if not isinstance(order, (int, float)):
        raise Unsupported("its order is known only at run time")
    dtype = value_dtype(into.dtype)
    raised = lambda ops, base, power: power_of_number(ops, base, ops.constant(power, torch.float64))

    def term(ops: FoldingTracer, at: Position) -> Value:
        value = ops.cast(element(ops, at), dtype)
        if order == 0:
            return ops.ne(value, 0)
        if math.isinf(order):
            return ops.abs(value)
        return value * value if order == 2 else raised(ops, ops.abs(value), order)

    combiner = combiners.extremum(dtype, order > 0) if math.isinf(order) else combiners.total(dtype)
    (total,) = site.reduce(combiner, sizes, dims, term)
    root = 1 if order == 0 or math.isinf(order) else 1 / order
    site.define(into, lambda ops, at: raised(ops, site.read(ops, total, at), root))


@loops(aten.linalg_vector_norm.default)
def vector_norm(site: Site, x: View, order: Any, dim: Dims, keepdim: bool, *, dtype: Any) -> None:
    dims, read = reduced_dims(x, dim), lambda ops, at: site.read(ops, x, at)
    _norm(site, with_kept_dims(site.result, x, dims), x.sizes, dims, order, read)


@loops(aten._cdist_forward.default)
def distances(site: Site, a: View, b: View, order: Any, mode: int | None) -> None:
    # For the other orders ATen loses NaNs, and it may use a matrix product for the second.
    is_long = not all(x.sizes[-2].is_Integer and x.sizes[-2] <= 25 for x in (a, b))
    if order not in (1, 2) or (order == 2 and (mode == 1 or (not mode and is_long))):
        raise Unsupported("linear algebra", expected=True)
    require(a.dtype == b.dtype and a.dtype in (torch.float32, torch.float64), "its dtypes")
    result = site.result

    def difference(ops: FoldingTracer, at: Position) -> Value:
        *batch, row, column, k = at
        return site.read(ops, a, (*batch, row, k)) - site.read(ops, b, (*batch, column, k))

    into = View(result.buffer, (*result.sizes, ONE), (*result.strides, ZERO))
    _norm(site, into, (*result.sizes, a.sizes[-1]), [result.rank], order, difference)


def _arg_extremum(largest: bool) -> Callable[..., None]:
    def rule(site: Site, x: View, dim: int | None, keepdim: bool) -> None:
        dims = _nonempty_dims(x, dim)
        sizes = [x.sizes[each] for each in dims]
        dtype = position_dtype(product(sizes))

        def candidate(ops: FoldingTracer, at: Position) -> list[Value]:
            position = dot([at[each] for each in dims], contiguous_strides(sizes))
            return [site.read(ops, x, at), ops.index_value(position, dtype)]

        *values, indices = [with_kept_dims(result, x, dims) for result in site.results]
        found = site.temporary(indices.sizes, dtype, "position")
        combiner = combiners.arg_extremum(value_dtype(x.dtype), dtype, largest)
        site.reduce(combiner, x.sizes, dims, candidate, [values[0] if values else None, found])
        site.copy(indices, found)

    return rule


loops(aten.argmax.default, aten.max.dim)(_arg_extremum(True))
loops(aten.argmin.default, aten.min.dim)(_arg_extremum(False))
