"""Operators that add overlapping windows back together. Each element gathers its own copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...index import Expr, FloorDiv, Mod, as_expr, dot, expand, product, simplify
from ...ir import FoldingTracer, Value, View, contiguous_strides
from ..nodes import Unsupported, aten
from ..registry import loops
from ..site import Position, Site, replaced
from .sliding import Sliding, every_tap
from .validity import require, require_floats, require_sizes


def _fold(
    site: Site, x: View, windows: dict[int, Sliding], place: Callable[..., Sequence[Expr]]
) -> None:
    """`place(position, windows, taps)` finds a copy in `x`. `windows` are by the result's dim."""
    require_floats(x)
    covering = {dim: each.transposed() for dim, each in windows.items()}
    if not (turns := every_tap(list(covering.values()))):
        raise Unsupported("a scatter that accumulates", expected=True)

    def copy(ops: FoldingTracer, at: Position, numbers: Sequence[Expr]) -> Value:
        chosen, taps, conditions = [], [], list[Value]()
        for (dim, each), number in zip(windows.items(), numbers):
            window, spans = covering[dim].tap(ops, at[dim], number)
            distance = at[dim] + each.padding - window * each.stride
            chosen.append(window)
            taps.append(FloorDiv(distance, each.dilation))
            conditions += spans, ops.nonnegative(-Mod(distance, each.dilation))
        exists = functools.reduce(ops.and_, conditions)
        return ops.where(exists, site.read(ops, x, place(at, chosen, taps), mask=exists), 0)

    total = lambda ops, at: functools.reduce(ops.add, [copy(ops, at, each) for each in turns])
    site.define(site.result, total)


def _sliding(size: Expr, width: Any, stride: Any, padding: Any = 0, dilation: Any = 1) -> Sliding:
    is_static = all(isinstance(each, int) for each in (width, stride, padding, dilation))
    require(is_static and min(width, stride, dilation) > 0 and padding >= 0, "its settings")
    count = simplify(FloorDiv(size + 2 * padding - (width - 1) * dilation - 1, stride) + 1)
    return Sliding(size, count, width, stride, padding, dilation)


@loops(aten.unfold_backward.default)
def unfold_backward(site: Site, grad: View, sizes: Any, dim: int, width: Any, step: Any) -> None:
    result = site.result
    require(result.rank > 0, "the rank of its operand")
    dim %= result.rank
    window = _sliding(result.sizes[dim], width, step)
    require_sizes(grad, (*replaced(result.sizes, dim, window.pooled), as_expr(width)))
    _fold(site, grad, {dim: window}, lambda at, chosen, taps: (*replaced(at, dim, *chosen), *taps))


@loops(aten.col2im.default)
def col2im(
    site: Site, x: View, sizes: Any, widths: Any, dilation: Any, padding: Any, stride: Any
) -> None:
    *batch, channels, height, width = site.result.sizes
    windows = list(map(_sliding, (height, width), widths, stride, padding, dilation))
    require(len(windows) == 2, "its settings")
    counts, within = [each.pooled for each in windows], [channels, *map(as_expr, widths)]
    require_sizes(x, (*batch, expand(product(within)), expand(product(counts))))

    def place(at: Position, chosen: Position, taps: Position) -> Position:
        row = dot([at[-3], *taps], contiguous_strides(within))
        return *at[:-3], row, dot(chosen, contiguous_strides(counts))

    _fold(site, x, dict(zip((-2, -1), windows)), place)
