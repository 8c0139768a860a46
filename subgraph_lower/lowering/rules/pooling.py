"""Average and maximum pooling, over fixed and adaptive windows in two or three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...index import (
    ONE,
    ZERO,
    FloorDiv,
    Mod,
    dot,
    estimate,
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
from .sliding import Adaptive, Sliding, Windows, every_tap, locate_tap
from .validity import require, require_dtype, require_sizes

_FEWEST_CHANNELS = 8  # that are worth a vector


def _sliding(
    rank: int, x: View, pooled: View, width: Any, stride: Any, padding: Any, **more: Any
) -> list[Sliding]:
    each = lambda n: list(n) * (rank // len(n)) if isinstance(n, (list, tuple)) else [n] * rank
    options = map(each, (width, stride or width, padding, more.pop("dilation", 1)))
    return [Sliding(*row, **more) for row in zip(x.sizes[-rank:], pooled.sizes[-rank:], *options)]


def _adaptive(rank: int, x: View, pooled: View) -> list[Adaptive]:
    return list(map(Adaptive, x.sizes[-rank:], pooled.sizes[-rank:]))


def _reduce_windows(site: Site, windows: Windows, combiner: Any, term: Any) -> list[View]:
    """Folds `term(ops, source, inside)` over each window, into tensors shaped like the result."""
    result, rank = site.result, site.result.rank
    folded = [site.temporary_like(result, dtype, "folded") for dtype in combiner.dtypes]
    extra = len(windows)
    into = [View(t.buffer, t.sizes + (ONE,) * extra, t.strides + (ZERO,) * extra) for t in folded]
    sizes = (*result.sizes, *(each.taps for each in windows))
    formula = lambda ops, at: term(ops, *locate_tap(ops, windows, at[:rank], at[rank:]))
    site.reduce(combiner, sizes, range(rank, rank + extra), formula, into)
    return folded


def _window_sums(
    site: Site, windows: Windows, x: View
) -> Callable[[FoldingTracer, Position], Value]:
    term = lambda ops, source, inside: ops.where(inside, site.read(ops, x, source, mask=inside), 0)
    taps = every_tap(windows)
    if taps is None:
        (totals,) = _reduce_windows(site, windows, combiners.total(value_dtype(x.dtype)), term)
        return lambda ops, at: site.read(ops, totals, at)
    return lambda ops, at: functools.reduce(
        ops.add, [term(ops, *locate_tap(ops, windows, at, numbers)) for numbers in taps]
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
            source, inside = locate_tap(ops, windows, at, numbers)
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

    if taps := every_tap(windows):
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
        every_tap(covering),
    )

    def asked(ops: FoldingTracer, at: Position) -> Value:
        own, shares = ops.index_value(dot(at[-rank:], steps), narrow), []
        for numbers in reversed(taps or ()):  # in the order in which eager adds
            window, exists = locate_tap(ops, covering, at, numbers)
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
