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
    Mod,
    dot,
)
from ...ir import FoldingTracer, Value, View, contiguous_strides
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten, example, users_through_views
from ..registry import loops
from ..site import Position, Site, replaced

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


def require_own_storage(site: Site) -> None:
    """For a result that inherits its operand's whole storage, which `as_strided` can reach."""
    if any(user.target is aten.as_strided.default for user in users_through_views(site.node)):
        x = example(site.node.args[0])
        if statically_known_true(x.untyped_storage().nbytes() > x.numel() * x.element_size()):
            raise Unsupported("as_strided may read the storage around it", expected=True)


@loops(aten.view.dtype)
def reinterpret(site: Site, x: View, dtype: torch.dtype) -> None:
    require_own_storage(site)
    is_returned = any(user.op == "output" for user in users_through_views(site.node))
    if x.dtype.itemsize != dtype.itemsize or torch.bool in (x.dtype, dtype) or is_returned:
        raise Unsupported("it must stay a view", expected=True)
    site.define(site.result, lambda ops, at: ops.bitcast(site.read(ops, x, at), dtype, x.dtype))
