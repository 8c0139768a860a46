"""Windows that slide over the trailing dims of a tensor, and the elements that they touch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...index import (
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    as_expr,
    exact_quotient,
    product,
)
from ...ir import FoldingTracer, Value
from ..site import Position

_MOST_UNROLLED = 32

# An index that a window touches along one dim, and whether it really belongs to the window.
Tap = tuple[Expr, Value]


@dataclasses.dataclass(frozen=True)
class Sliding:
    """Windows of one width along one dim. The first and last may hang over the edge."""

    size: Expr
    pooled: Expr
    width: int
    stride: int
    padding: int
    dilation: int = 1
    counts_padding: bool = False

    @property
    def taps(self) -> Expr:
        """Without those that lie past the end in every window, as in a global pool."""
        if not self.size.is_Integer:
            return as_expr(self.width)
        return as_expr(min(self.width, max(int(self.size) + self.padding, 1)))

    def tap(self, ops: FoldingTracer, window: Expr, number: Expr) -> Tap:
        index = window * self.stride - self.padding + number * self.dilation
        if self.padding == 0 and number == 0:
            return index, ops.nonnegative(ZERO)
        return index, ops.within(index, 0, self.size)

    def first(self, window: Expr) -> Expr:
        start = window * self.stride - self.padding
        return Max(start, Mod(start, self.dilation))

    def count(self, window: Expr) -> Expr:
        start, margin = window * self.stride - self.padding, self.padding * self.counts_padding
        return Min(start + self.width, self.size + margin) - Max(start, -margin)

    def transposed(self) -> Covering:
        return Covering(self)


@dataclasses.dataclass(frozen=True)
class Covering:
    """For each element, the sliding windows that span it."""

    of: Sliding

    @property
    def taps(self) -> Expr:
        return as_expr(-(-self.span // self.of.stride))

    @property
    def span(self) -> int:
        return (self.of.width - 1) * self.of.dilation + 1

    def tap(self, ops: FoldingTracer, index: Expr, number: Expr) -> Tap:
        padded, stride = index + self.of.padding, self.of.stride
        window = FloorDiv(padded, stride) - number
        reaches = ops.nonnegative(self.span - 1 - Mod(padded, stride) - number * stride)
        return window, reaches & ops.within(window, 0, self.of.pooled)


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """`pooled` windows that share `size` elements as evenly as they can."""

    size: Expr
    pooled: Expr

    @property
    def taps(self) -> Expr:
        if self.size.is_Integer and self.pooled.is_Integer:
            common = math.gcd(int(self.size), int(self.pooled))
            return FloorDiv(self.size - common + 2 * self.pooled - 1, self.pooled)
        return exact_quotient(self.size, self.pooled) or FloorDiv(self.size - 1, self.pooled) + 2

    def tap(self, ops: FoldingTracer, window: Expr, number: Expr) -> Tap:
        return self.first(window) + number, ops.nonnegative(self.count(window) - 1 - number)

    def first(self, window: Expr) -> Expr:
        return FloorDiv(window * self.size, self.pooled)

    def count(self, window: Expr) -> Expr:
        return FloorDiv((window + 1) * self.size - 1, self.pooled) + 1 - self.first(window)

    def transposed(self) -> Adaptive:
        return Adaptive(self.pooled, self.size)


Windows = Sequence[Any]  # one of the classes above for each of the trailing dims


def locate_tap(
    ops: FoldingTracer, windows: Windows, at: Position, numbers: Sequence[Expr]
) -> tuple[Position, Value]:
    rank = len(windows)
    taps = [each.tap(ops, *where) for each, *where in zip(windows, at[-rank:], numbers)]
    indices, conditions = zip(*taps)
    return (*at[:-rank], *indices), functools.reduce(ops.and_, conditions)


def every_tap(windows: Windows) -> list[tuple[Expr, ...]] | None:
    """Every tap of a small window. One formula can then be vectorised across windows."""
    count = product(each.taps for each in windows)
    if not count.is_Integer or count > _MOST_UNROLLED:
        return None
    return list(itertools.product(*[map(as_expr, range(each.taps)) for each in windows]))
