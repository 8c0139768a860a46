"""Padding by a constant, by reflection and by replication."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...index import ZERO, Expr, Max, Min, as_expr, simplify
from ...ir import FoldingTracer, Value, View, combiners
from ...ir.dtypes import value_dtype
from ..elementwise import require_fits
from ..nodes import aten
from ..registry import loops
from ..site import Position, Site, replaced
from .movement import narrowed


def _before(x: View, pad: Sequence[Any]) -> dict[int, Expr]:
    """How much goes in front of each padded dim. A negative amount crops."""
    return {x.rank - 1 - number: as_expr(amount) for number, amount in enumerate(pad[::2])}


def _shifted(at: Position, before: dict[int, Expr]) -> list[Expr]:
    return [index - before.get(dim, 0) for dim, index in enumerate(at)]


@loops(aten.constant_pad_nd.default)
def constant_pad(site: Site, x: View, pad: Sequence[Any], fill: Any) -> None:
    require_fits(fill, x.dtype)

    def select(ops: FoldingTracer, at: Position) -> Value:
        source = _shifted(at, _before(x, pad))
        inside = ops.constant(x.numel != 0, torch.bool)
        for index, size in zip(source, x.sizes):
            inside &= ops.within(index, 0, size)
        filler = site.read(ops, fill, (), x.dtype)
        return ops.where(inside, site.read(ops, x, source, mask=inside), filler)

    site.define(site.result, select)


def _pad(fold: Callable[[Expr, Expr], Expr]) -> Callable[..., None]:
    """`fold(index, last)` brings an index back inside."""

    def rule(site: Site, x: View, pad: Sequence[Any]) -> None:
        before = _before(x, pad)

        def source(at: Position) -> list[Expr]:
            shifted = enumerate(_shifted(at, before))
            return [fold(i, x.sizes[dim] - 1) if dim in before else i for dim, i in shifted]

        site.define(site.result, lambda ops, at: site.read(ops, x, source(at)))

    return rule


def _read_or_zero(
    site: Site, ops: FoldingTracer, x: View, at: Position, dim: int, when: Value
) -> Value:
    inside = when & ops.within(at[dim], 0, x.sizes[dim])
    return ops.where(inside, site.read(ops, x, at, mask=inside), 0)


def _unreflect(site: Site, grad: View, dim: int, before: Expr, into: View) -> None:
    last = into.sizes[dim] - 1

    def gathered(ops: FoldingTracer, at: Position) -> Value:
        index = at[dim]
        copy = lambda i, when: _read_or_zero(
            site, ops, grad, replaced(at, dim, before + i), dim, ops.nonnegative(when)
        )
        return (
            copy(index, ZERO) + copy(-index, index - 1) + copy(2 * last - index, last - 1 - index)
        )

    site.define(into, gathered)


def _unreplicate(site: Site, grad: View, dim: int, before: Expr, into: View) -> None:
    size, padded, dtype = into.sizes[dim], grad.sizes[dim], value_dtype(grad.dtype)
    cut = lambda place: simplify(Min(Max(place, 0), padded))

    def total(start: Expr, end: Expr) -> View:
        margin = narrowed(grad, dim, start, simplify(end - start))
        read = lambda ops, at: site.read(ops, margin, at)
        return site.reduce(combiners.total(dtype), margin.sizes, [dim], read)[0]

    front, back = total(ZERO, cut(before)), total(cut(before + size), padded)

    def gathered(ops: FoldingTracer, at: Position) -> Value:
        own = replaced(at, dim, at[dim] + before)
        value = _read_or_zero(site, ops, grad, own, dim, ops.nonnegative(ZERO))
        value += ops.where(ops.nonnegative(-at[dim]), site.read(ops, front, at), 0)
        return value + ops.where(ops.nonnegative(at[dim] + 1 - size), site.read(ops, back, at), 0)

    site.define(into, gathered)


def _pad_backward(undo: Callable[[Site, View, int, Expr, View], None]) -> Callable[..., None]:
    """One dim at a time, each element gathers the gradients of its copies."""

    def rule(site: Site, grad: View, x: View, pad: Sequence[Any]) -> None:
        before = _before(x, pad)
        for dim in sorted(before):
            sizes, dtype = replaced(grad.sizes, dim, x.sizes[dim]), value_dtype(grad.dtype)
            into = site.result if dim == x.rank - 1 else site.temporary(sizes, dtype)
            undo(site, grad, dim, before[dim], into)
            grad = into

    return rule


def _reflected(index: Expr, last: Expr) -> Expr:
    return Max(Min(index, 2 * last - index), -index)


for _kind, _fold, _undo in (
    ("reflection", _reflected, _unreflect),
    ("replication", lambda index, last: Min(Max(index, 0), last), _unreplicate),
):
    for _rank in (1, 2, 3):
        loops(getattr(aten, f"{_kind}_pad{_rank}d").default)(_pad(_fold))
        loops(getattr(aten, f"{_kind}_pad{_rank}d_backward").default)(_pad_backward(_undo))
