"""Operators that replace a window of a tensor. Tracing turns a write into a view into these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...index import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    as_expr,
    expand,
    is_nonnegative,
    simplify,
)
from ...ir import FoldingTracer, Value, View
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten, example
from ..registry import loops
from ..site import Formula, Position, Site, replaced, stays_in_buffer
from .movement import require_own_storage
from .overwrite import count_write, is_better_in_place, overwrite, write_through
from .validity import require, require_sizes


def _replace(
    site: Site,
    x: View,
    part: View,
    places: Sequence[Callable[[Position], Sequence[Expr]]],
    select: Formula,
) -> None:
    """Each of `places` says where a position in `part` is in `x`. `select` gives every element.

    The first place is right for any sizes. The others are how torch may have spelled it.
    """

    def window(place: Callable[[Position], Sequence[Expr]]) -> View:
        origin = (ZERO,) * part.rank
        start = x.at(place(origin)).offset
        ends = (x.at(place(replaced(origin, dim, ONE))).offset for dim in range(part.rank))
        return View(x.buffer, part.sizes, tuple(expand(end - start) for end in ends), start)

    def store(ops: FoldingTracer, at: Position, target: View) -> None:
        # Tracing does not compare symbolic sizes, so only this keeps a misfit inside the tensor.
        place, inside = places[0](at), ops.constant(True, torch.bool)
        for index, size in zip(place, x.sizes):
            inside &= ops.within(index, 0, size)
        site.write(ops, target, place, site.read(ops, part, at, value_dtype(x.dtype)), inside)

    if write_through(site, x, part, list(map(window, places))):
        return
    if is_better_in_place(site, x, part.numel):
        return overwrite(site, x, part.sizes, store)
    site.define(site.result, select)
    count_write(site, x)


def _clamped(bound: Any, default: Expr, size: Expr) -> Expr:
    """A slice's bound, as a list would take it."""
    if bound is None:
        return default
    bound = as_expr(bound)
    if is_nonnegative(bound):
        return size if is_nonnegative(bound - 2**62) else simplify(Min(bound, size))
    if is_nonnegative(-1 - bound):
        return simplify(Max(bound + size, 0))
    is_negative = Min(Max(-bound, 0), 1)
    return simplify(Min(Max(bound + is_negative * size, 0), size))


def _require_unless_symbolic(count: Expr, expected: Expr) -> None:
    """For a length that may be equal without looking so. Reads stay within it either way."""
    require(count == expected or not (count - expected).is_Integer, "the sizes of its operands")


@loops(aten.slice_scatter.default)
def slice_scatter(
    site: Site, x: View, part: View, dim: int, start: Any, end: Any, step: Any
) -> None:
    require_own_storage(site)
    require(part.rank == x.rank, "the sizes of its operands")
    dim %= x.rank
    first, count, dtype = _clamped(start, ZERO, x.sizes[dim]), part.sizes[dim], value_dtype(x.dtype)
    require_sizes(part, replaced(x.sizes, dim, count))
    span = _clamped(end, x.sizes[dim], x.sizes[dim]) - first
    _require_unless_symbolic(count, Max(FloorDiv(span + step - 1, step), 0))

    def select(ops: FoldingTracer, at: Position) -> Value:
        distance = at[dim] - first
        inside = ops.within(distance, 0, (count - 1) * step + 1)
        inside &= ops.nonnegative(-Mod(distance, step)) & ops.constant(count != 0, torch.bool)
        new = site.read(ops, part, replaced(at, dim, FloorDiv(distance, step)), dtype, inside)
        return ops.where(inside, new, site.read(ops, x, at))

    place = lambda first: lambda at: replaced(at, dim, first + at[dim] * step)
    unclamped = [] if start is None else [as_expr(start), start + x.sizes[dim]]
    _replace(site, x, part, list(map(place, [first, *unclamped])), select)


@loops(aten.select_scatter.default)
def select_scatter(site: Site, x: View, part: View, dim: int, index: Any) -> None:
    require_own_storage(site)
    dim %= x.rank
    require_sizes(part, x.sizes[:dim] + x.sizes[dim + 1 :])
    is_outside = is_nonnegative(index - x.sizes[dim]) or is_nonnegative(-1 - index - x.sizes[dim])
    require(not is_outside, "its index")
    row = as_expr(index)
    if not is_nonnegative(row):
        row = row + x.sizes[dim] if is_nonnegative(-1 - row) else Mod(row, x.sizes[dim])

    def select(ops: FoldingTracer, at: Position) -> Value:
        inside = ops.within(at[dim], row, row + 1)
        new = site.read(ops, part, at[:dim] + at[dim + 1 :], value_dtype(x.dtype), inside)
        return ops.where(inside, new, site.read(ops, x, at))

    place = lambda row: lambda at: (*at[:dim], row, *at[dim:])
    _replace(site, x, part, list(map(place, [row, as_expr(index), index + x.sizes[dim]])), select)


@loops(aten.diagonal_scatter.default)
def diagonal_scatter(site: Site, x: View, line: View, offset: int, dim1: int, dim2: int) -> None:
    require_own_storage(site)
    dim1, dim2 = dim1 % x.rank, dim2 % x.rank
    require(line.rank == x.rank - 1, "the sizes of its operands")
    length = line.sizes[-1]
    require_sizes(line, [*(n for d, n in enumerate(x.sizes) if d not in (dim1, dim2)), length])
    rooms = x.sizes[dim1] + min(offset, 0), x.sizes[dim2] - max(offset, 0)
    _require_unless_symbolic(length, Max(Min(*rooms), 0))

    def select(ops: FoldingTracer, at: Position) -> Value:
        inside = ops.within(at[dim2] - at[dim1], offset, as_expr(offset + 1))
        others = [index for dim, index in enumerate(at) if dim not in (dim1, dim2)]
        source = [*others, at[dim1 if offset >= 0 else dim2]]
        inside &= ops.nonnegative(length - 1 - source[-1])
        new = site.read(ops, line, source, value_dtype(x.dtype), inside)
        return ops.where(inside, new, site.read(ops, x, at))

    def place(at: Position) -> list[Expr]:
        moving, others = {dim1: at[-1] - min(offset, 0), dim2: at[-1] + max(offset, 0)}, iter(at)
        return [moving[dim] if dim in moving else next(others) for dim in range(x.rank)]

    _replace(site, x, line, [place], select)


@loops(aten.as_strided_scatter.default)
def as_strided_scatter(
    site: Site, x: View, part: View, size: Any, stride: Any, offset: Any
) -> None:
    require_own_storage(site)
    require_sizes(part, size)
    result, strides = site.result, tuple(map(as_expr, stride))
    window = View(result.buffer, part.sizes, strides, as_expr(offset or 0))
    starts_storage = site.program.sizes(example(site.node.args[0]).storage_offset()) == 0
    if not starts_storage or result.buffer.span != result.numel or not stays_in_buffer(window):
        raise Unsupported("it may write outside the tensor's own elements", expected=True)
    site.copy(result, x)
    store = lambda ops, at: site.write(ops, window, at, site.read(ops, part, at))
    site.loop(part.sizes, store, overwrites=True)
    count_write(site, x)
