"""Average and maximum pooling, over fixed and adaptive windows in two or three dimensions."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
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
    dot,
    estimate,
    exact_quotient,
    product,
)
from ...ir import FoldingTracer, Value, View, combiners, contiguous_strides
from ...ir.dtypes import highest, lowest, value_dtype
from ..nodes import aten
from ..registry import loops
from ..site import Position, Site, checked_index, position_dtype
from .arithmetic import is_nan
from .division import div
from .indexing import add_at
from .validity import require, require_dtype, require_sizes

_MOST_UNROLLED = 32
_FEWEST_CHANNELS = 8  # that are worth a vector

# An index that a window touches along one dim, and whether it really belongs to the window.
Tap = tuple[Expr, Value]


@dataclasses.dataclass(frozen=True)
class _Sliding:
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
        return as_expr(self.width)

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

    def transposed(self) -> _Covering:
        return _Covering(self)


@dataclasses.dataclass(frozen=True)
class _Covering:
    """For each element, the sliding windows that span it."""

    of: _Sliding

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
class _Adaptive:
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

    def transposed(self) -> _Adaptive:
        return _Adaptive(self.pooled, self.size)


Windows = Sequence[Any]  # one of the classes above for each of the trailing dims


def _sliding(
    rank: int, x: View, pooled: View, width: Any, stride: Any, padding: Any, **more: Any
) -> list[_Sliding]:
    each = lambda n: list(n) * (rank // len(n)) if isinstance(n, (list, tuple)) else [n] * rank
    options = map(each, (width, stride or width, padding, more.pop("dilation", 1)))
    return [_Sliding(*row, **more) for row in zip(x.sizes[-rank:], pooled.sizes[-rank:], *options)]


def _adaptive(rank: int, x: View, pooled: View) -> list[_Adaptive]:
    return list(map(_Adaptive, x.sizes[-rank:], pooled.sizes[-rank:]))


def _tap(
    ops: FoldingTracer, windows: Windows, at: Position, numbers: Sequence[Expr]
) -> tuple[Position, Value]:
    rank = len(windows)
    taps = [each.tap(ops, *where) for each, *where in zip(windows, at[-rank:], numbers)]
    indices, conditions = zip(*taps)
    return (*at[:-rank], *indices), functools.reduce(ops.and_, conditions)


def _unrolled(windows: Windows) -> list[tuple[Expr, ...]] | None:
    """Every tap of a small window. One formula can then be vectorised across windows."""
    count = product(each.taps for each in windows)
    if not count.is_Integer or count > _MOST_UNROLLED:
        return None
    return list(itertools.product(*[map(as_expr, range(each.taps)) for each in windows]))


def _reduce_windows(site: Site, windows: Windows, combiner: Any, term: Any) -> list[View]:
    """Folds `term(ops, source, inside)` over each window, into tensors shaped like the result."""
    result, rank = site.result, site.result.rank
    folded = [site.temporary_like(result, dtype, "folded") for dtype in combiner.dtypes]
    extra = len(windows)
    into = [View(t.buffer, t.sizes + (ONE,) * extra, t.strides + (ZERO,) * extra) for t in folded]
    sizes = (*result.sizes, *(each.taps for each in windows))
    formula = lambda ops, at: term(ops, *_tap(ops, windows, at[:rank], at[rank:]))
    site.reduce(combiner, sizes, range(rank, rank + extra), formula, into)
    return folded


def _window_sums(
    site: Site, windows: Windows, x: View
) -> Callable[[FoldingTracer, Position], Value]:
    term = lambda ops, source, inside: ops.where(inside, site.read(ops, x, source, mask=inside), 0)
    taps = _unrolled(windows)
    if taps is None:
        (totals,) = _reduce_windows(site, windows, combiners.total(value_dtype(x.dtype)), term)
        return lambda ops, at: site.read(ops, totals, at)
    return lambda ops, at: functools.reduce(
        ops.add, [term(ops, *_tap(ops, windows, at, numbers)) for numbers in taps]
    )


def _divided(
    ops: FoldingTracer, total: Value, windows: Windows, at: Position, divisor: int | None
) -> Value:
    counts = [each.count(index) for each, index in zip(windows, at[-len(windows) :])]
    factors = [ops.index_value(n, total.dtype) for n in ([divisor] if divisor else counts)]
    known = [factor.constant for factor in factors]
    count = functools.reduce(ops.mul, factors)
    if None not in known:
        count = ops.constant(math.prod(known), total.dtype)  # type: ignore[arg-type]
    return div(ops, total, count) if total.dtype.is_floating_point else ops.truncdiv(total, count)


def _average(site: Site, x: View, windows: Windows, divisor: int | None = None) -> None:
    require(x.dtype.is_floating_point or x.dtype == torch.int64, "the dtypes of its operands")
    total = _window_sums(site, windows, x)
    site.define(site.result, lambda ops, at: _divided(ops, total(ops, at), windows, at, divisor))


def _average_backward(site: Site, grad: View, windows: Windows, divisor: int | None = None) -> None:
    """A gather: each element sums its shares of the windows that it lies in."""
    shares = site.temporary_like(grad, value_dtype(grad.dtype), "shares")
    site.define(
        shares, lambda ops, at: _divided(ops, site.read(ops, grad, at), windows, at, divisor)
    )
    site.define(site.result, _window_sums(site, [each.transposed() for each in windows], shares))


def _maximum(site: Site, x: View, windows: Windows) -> None:
    """As in eager, the first of equal values wins, but the last NaN does."""
    values, indices = site.results
    dtype, image = value_dtype(x.dtype), x.sizes[-len(windows) :]
    narrow = position_dtype(product(image))
    flat = lambda ops, at: ops.index_value(
        dot(at[-len(image) :], contiguous_strides(image)), narrow
    )

    def read(ops: FoldingTracer, source: Position, inside: Value) -> Value:
        return ops.where(inside, site.read(ops, x, source, mask=inside), lowest(dtype))

    def unrolled(ops: FoldingTracer, at: Position) -> None:
        first = [each.first(index) for each, index in zip(windows, at[-len(windows) :])]
        best, place = ops.constant(lowest(dtype), dtype), flat(ops, first)
        for numbers in taps or ():
            source, inside = _tap(ops, windows, at, numbers)
            value = read(ops, source, inside)
            wins = (value > best) | is_nan(ops, value)
            best, place = ops.where(wins, value, best), ops.where(wins, flat(ops, source), place)
        site.write(ops, values, at, best)
        site.write(ops, indices, at, place)

    def candidate(ops: FoldingTracer, source: Position, inside: Value) -> list[Value]:
        value, place = read(ops, source, inside), flat(ops, source)
        place = ops.where(is_nan(ops, value), ~place, place)  # reverses the order of NaNs
        return [value, ops.where(inside, place, highest(narrow))]

    def restored(ops: FoldingTracer, at: Position) -> Value:
        place = site.read(ops, places, at)
        return ops.maximum(place, ~place)

    if taps := _unrolled(windows):
        return site.loop(values.sizes, unrolled)
    combiner = combiners.arg_extremum(dtype, narrow, largest=True)
    peaks, places = _reduce_windows(site, windows, combiner, candidate)
    site.copy(values, peaks)
    site.define(indices, restored)


def _maximum_backward(site: Site, grad: View, indices: View, windows: Windows) -> None:
    """Each window adds to the element that won it, or each element asks its windows if it won.

    Asking takes a few steps for each element, but they fuse and need no atomics. A CPU has vectors
    for them only across channels, since neighbouring elements have different windows.
    """
    result, rank = site.result, len(windows)
    require_dtype([grad], result.dtype)
    require_dtype([indices], torch.int64)
    require_sizes(indices, grad.sizes)
    image, covering = result.sizes[-rank:], [each.transposed() for each in windows]
    steps, narrow, taps = (
        contiguous_strides(image),
        position_dtype(product(image)),
        _unrolled(covering),
    )

    def asked(ops: FoldingTracer, at: Position) -> Value:
        own, shares = ops.index_value(dot(at[-rank:], steps), narrow), []
        for numbers in reversed(taps or ()):  # in the order in which eager adds
            window, exists = _tap(ops, covering, at, numbers)
            won = exists & ops.eq(site.read(ops, indices, window, narrow, exists), own)
            shares.append(ops.where(won, site.read(ops, grad, window, mask=exists), 0))
        return functools.reduce(ops.add, shares)

    def winner(ops: FoldingTracer, at: Position) -> Position:
        flat = checked_index(ops, site.read(ops, indices, at), product(image), wraps=False)
        return *at[:-rank], *(Mod(FloorDiv(flat, step), n) for step, n in zip(steps, image))

    channels, apart = result.sizes[-rank - 1], result.strides[-rank - 1]
    has_lanes = apart == 1 and estimate(channels, site.program.sizes.hints) >= _FEWEST_CHANNELS
    is_cpp = site.program.options.target_for(result.buffer.device.type) == "cpp"
    if taps and (has_lanes or not is_cpp):
        return site.define(result, asked)
    add_at(site, None, grad.sizes, winner, lambda ops, at: site.read(ops, grad, at))


def _register(rank: int) -> None:
    named = lambda pattern: loops(getattr(aten, pattern.format(rank)).default)

    @named("avg_pool{}d")
    def avg_pool(
        site: Site, x: View, width: Any, stride: Any, pad: Any, ceil: bool, padded: bool, by: Any
    ) -> None:
        windows = _sliding(rank, x, site.result, width, stride, pad, counts_padding=padded)
        _average(site, x, windows, by)

    @named("avg_pool{}d_backward")
    def avg_pool_backward(site: Site, grad: View, x: View, *options: Any) -> None:
        width, stride, pad, _, padded, by = options
        windows = _sliding(rank, x, grad, width, stride, pad, counts_padding=padded)
        _average_backward(site, grad, windows, by)

    @named("max_pool{}d_with_indices")
    def max_pool(
        site: Site, x: View, width: Any, stride: Any, pad: Any, dilation: Any, ceil: bool
    ) -> None:
        _maximum(site, x, _sliding(rank, x, site.result, width, stride, pad, dilation=dilation))

    @named("max_pool{}d_with_indices_backward")
    def max_pool_backward(site: Site, grad: View, x: View, *options: Any) -> None:
        width, stride, pad, dilation, _, indices = options
        windows = _sliding(rank, x, grad, width, stride, pad, dilation=dilation)
        _maximum_backward(site, grad, indices, windows)

    @named("_adaptive_avg_pool{}d")
    def adaptive_avg_pool(site: Site, x: View, sizes: Any) -> None:
        _average(site, x, _adaptive(rank, x, site.result))

    @named("_adaptive_avg_pool{}d_backward")
    def adaptive_avg_pool_backward(site: Site, grad: View, x: View) -> None:
        _average_backward(site, grad, _adaptive(rank, x, grad))

    @named("adaptive_max_pool{}d")
    def adaptive_max_pool(site: Site, x: View, sizes: Any) -> None:
        _maximum(site, x, _adaptive(rank, x, site.result))

    @named("adaptive_max_pool{}d_backward")
    def adaptive_max_pool_backward(site: Site, grad: View, x: View, indices: View) -> None:
        _maximum_backward(site, grad, indices, _adaptive(rank, x, grad))


_register(2)
_register(3)
