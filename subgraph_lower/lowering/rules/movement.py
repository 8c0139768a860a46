"""Operators that move elements by a fixed map of positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...index import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    as_expr,
    dot,
    is_nonnegative,
    simplify,
)
from ...ir import FoldingTracer, Value, View, contiguous_strides
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten, example, users_through_views
from ..registry import loops
from ..site import Position, Site, replaced, stays_in_buffer
from .validity import require, require_sizes

_MOST_MASKED_PIECES = 8


def narrowed(x: View, dim: int, start: Expr, length: Expr) -> View:
    offset = x.offset + dot([start], [x.strides[dim]])
    return View(x.buffer, replaced(x.sizes, dim, length), x.strides, offset)


@loops(aten.cat.default)
def cat(site: Site, tensors: Sequence[View], dim: int) -> None:
    result, dtype = site.result, value_dtype(site.result.dtype)
    dim %= result.rank
    pieces, start = [], ZERO
    for tensor in tensors:
        if tensor.numel != 0:
            pieces.append((tensor, start))
            start += tensor.sizes[dim]

    def select(ops: FoldingTracer, at: Position) -> Value:
        value = None
        for tensor, start in pieces:
            inside = ops.within(at[dim], start, start + tensor.sizes[dim])
            piece = site.read(ops, tensor, replaced(at, dim, at[dim] - start), dtype, inside)
            value = (
                piece
                if value is None
                else ops.where(ops.nonnegative(at[dim] - start), piece, value)
            )
        assert value is not None
        return value

    if len(pieces) <= _MOST_MASKED_PIECES:
        return site.define(result, select)  # one formula, which consumers can inline
    for tensor, start in pieces:
        site.copy(narrowed(result, dim, start, tensor.sizes[dim]), tensor)


@loops(aten.stack.default)
def stack(site: Site, tensors: Sequence[View], dim: int) -> None:
    dim %= site.result.rank
    widened = lambda items, item: (*items[:dim], item, *items[dim:])
    pieces = [
        View(t.buffer, widened(t.sizes, ONE), widened(t.strides, ZERO), t.offset) for t in tensors
    ]
    cat(site, pieces, dim)


@loops(aten.roll.default)
def roll(site: Site, x: View, shifts: Sequence[Any], dims: Sequence[int]) -> None:
    def along_dims(at: Position) -> Sequence[Expr]:
        moved = dict.fromkeys((dim % x.rank for dim in dims), ZERO)
        for dim, shift in zip(dims, shifts):
            moved[dim % x.rank] += shift
        return [Mod(i - moved[d], x.sizes[d]) if d in moved else i for d, i in enumerate(at)]

    def flattened(at: Position) -> Sequence[Expr]:
        steps = contiguous_strides(x.sizes)
        flat = Mod(dot(at, steps) - shifts[0], x.numel)
        return [Mod(FloorDiv(flat, step), size) for step, size in zip(steps, x.sizes)]

    source = along_dims if dims and x.rank else flattened
    site.define(site.result, lambda ops, at: site.read(ops, x, source(at)))


def _triangle(sign: int) -> Callable[..., None]:
    def rule(site: Site, x: View, diagonal: Any) -> None:
        kept = lambda ops, at: ops.nonnegative(sign * (at[-1] - at[-2] - diagonal))
        site.define(site.result, lambda ops, at: ops.where(kept(ops, at), site.read(ops, x, at), 0))

    return rule


loops(aten.triu.default)(_triangle(1))
loops(aten.tril.default)(_triangle(-1))


@loops(aten.flip.default)
def flip(site: Site, x: View, dims: Sequence[int]) -> None:
    flipped = {dim % x.rank for dim in dims if x.rank}
    source = lambda at: [x.sizes[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]
    site.define(site.result, lambda ops, at: site.read(ops, x, source(at)))


@loops(aten.repeat.default)
def repeat(site: Site, x: View, repeats: Sequence[Any]) -> None:
    source = lambda at: list(map(Mod, at[len(at) - x.rank :], x.sizes))
    site.define(site.result, lambda ops, at: site.read(ops, x, source(at)))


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


def _require_own_storage(site: Site) -> None:
    """For a result that inherits its operand's whole storage, which `as_strided` can reach."""
    if any(user.target is aten.as_strided.default for user in users_through_views(site.node)):
        x = example(site.node.args[0])
        if statically_known_true(x.untyped_storage().nbytes() > x.numel() * x.element_size()):
            raise Unsupported("as_strided may read the storage around it", expected=True)


@loops(aten.slice_scatter.default)
def slice_scatter(
    site: Site, x: View, part: View, dim: int, start: Any, end: Any, step: Any
) -> None:
    _require_own_storage(site)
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

    site.define(site.result, select)


@loops(aten.select_scatter.default)
def select_scatter(site: Site, x: View, part: View, dim: int, index: Any) -> None:
    _require_own_storage(site)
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

    site.define(site.result, select)


@loops(aten.diagonal_scatter.default)
def diagonal_scatter(site: Site, x: View, line: View, offset: int, dim1: int, dim2: int) -> None:
    _require_own_storage(site)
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

    site.define(site.result, select)


@loops(aten.as_strided_scatter.default)
def as_strided_scatter(
    site: Site, x: View, part: View, size: Any, stride: Any, offset: Any
) -> None:
    _require_own_storage(site)
    require_sizes(part, size)
    result, strides = site.result, tuple(map(as_expr, stride))
    window = View(result.buffer, part.sizes, strides, as_expr(offset or 0))
    starts_storage = site.program.sizes(example(site.node.args[0]).storage_offset()) == 0
    if not starts_storage or result.buffer.span != result.numel or not stays_in_buffer(window):
        raise Unsupported("it may write outside the tensor's own elements", expected=True)
    site.copy(result, x)
    overwrite = lambda ops, at: site.write(ops, window, at, site.read(ops, part, at))
    site.loop(part.sizes, overwrite, overwrites=True)


@loops(aten.view.dtype)
def reinterpret(site: Site, x: View, dtype: torch.dtype) -> None:
    _require_own_storage(site)
    is_returned = any(user.op == "output" for user in users_through_views(site.node))
    if x.dtype.itemsize != dtype.itemsize or torch.bool in (x.dtype, dtype) or is_returned:
        raise Unsupported("it must stay a view", expected=True)
    site.define(site.result, lambda ops, at: ops.bitcast(site.read(ops, x, at), dtype, x.dtype))
