"""Nearest, linear and cubic interpolation, and their backwards.

Along one dim each is a sparse matrix with a few taps in every row. Two small tables hold the taps,
and the dims are resampled one after another. A backward gathers by the transposed matrix.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...index import ONE, ZERO, Expr, FloorDiv, Max, as_expr, is_nonnegative, simplify
from ...ir import FoldingTracer, Value, View, combiners
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten
from ..registry import loops
from ..site import Position, Site, position_dtype, replaced
from .arithmetic import between

_MOST_UNROLLED = 16
_CUBIC = -0.75
# For each method: the source positions, relative to an element, at which it has a weight.
_REACH = {"nearest": (0, 1), "nearest_exact": (0, 1), "linear": (-1, 1), "cubic": (-2, 2)}
# Some of ATen's kernels, and not others, ignore the scale when a size grows by just these factors.
_SHORTCUTS = {"nearest": (1, 2), "cubic": (1,)}


class _Matrix(NamedTuple):
    """`tap(ops, row, number)` gives the element that a tap reads, and its weight."""

    taps: Expr
    tap: Callable[[FoldingTracer, Expr, Expr], tuple[Value, Value]]
    has_unused_taps: bool


@dataclasses.dataclass(frozen=True)
class _Resampling:
    """One dim, from `size` elements to `resized`."""

    method: str
    size: Expr
    resized: Expr
    aligns_corners: bool
    scale: float | None
    dtype: torch.dtype

    @property
    def repeats(self) -> int | None:
        """How often each element appears, if that is all it does. Eager's floats are then exact."""
        times = self.resized / self.size if "nearest" in self.method and self.size != 0 else None
        return int(times) if times in (1, 2, 4, 8) and self.scale in (None, int(times)) else None

    def step(self, ops: FoldingTracer, dtype: torch.dtype) -> Value:
        """The distance in the source between neighbours in the result."""
        if self.scale:
            step = ops.constant(1 / self.scale, dtype)
            if self.method != "linear":
                return step
            # Eager copies a dim that keeps its size, whatever the scale.
            return ops.where(ops.within(self.resized, self.size, self.size + 1), 1, step)
        less = int(self.aligns_corners)
        gaps = Max(self.resized - less, 1)
        return ops.index_value(self.size - less, dtype) / ops.index_value(gaps, dtype)

    @property
    def centres(self) -> tuple[float, float]:
        """What is added to a position before it is scaled, and taken away after."""
        if self.aligns_corners or self.method == "nearest":
            return 0, 0
        return 0.5, 0 if self.method == "nearest_exact" else 0.5

    def taps(self, ops: FoldingTracer, position: Value) -> list[tuple[Value, Value]]:
        """What an element of the result is made of. Positions round as they do in eager."""
        before, after = self.centres
        source = (ops.cast(position, self.dtype) + before) * self.step(ops, self.dtype) - after
        source = ops.maximum(source, 0) if self.method == "linear" else source
        whole = ops.floor(source)
        t = source - whole
        if self.method == "cubic":
            near = lambda d: ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1
            far = lambda d: ((d - 5) * d + 8) * d * _CUBIC - 4 * _CUBIC
            weights = {-1: far(t + 1), 0: near(t), 1: near(1 - t), 2: far(2 - t)}
        else:
            weights = {0: 1 - t, 1: t} if self.method == "linear" else {0: ops.constant(1, t.dtype)}
        base = ops.cast(whole, torch.int64)
        return [(_inside(ops, base + k, self.size), weight) for k, weight in weights.items()]

    def forwards(self) -> _Matrix:
        def tap(ops: FoldingTracer, row: Expr, number: Expr) -> tuple[Value, Value]:
            (index, weight), *others = self.taps(ops, ops.index_value(row))
            for k, other in enumerate(others, 1):
                later = ops.nonnegative(number - k)
                index, weight = (ops.where(later, *pair) for pair in zip(other, (index, weight)))
            return index, weight

        low, high = _REACH[self.method]
        return _Matrix(as_expr(high - low), tap, has_unused_taps=False)

    def backwards(self) -> _Matrix:
        """Tries every element of the result that is near enough, with slack for rounding."""
        (low, high), (before, after) = _REACH[self.method], self.centres
        less = int(self.aligns_corners)
        if self.scale:
            count = as_expr(math.floor((high - low) * self.scale))
        else:
            count = FloorDiv((high - low) * (self.resized - less), Max(self.size - less, 1))

        def tap(ops: FoldingTracer, row: Expr, number: Expr) -> tuple[Value, Value]:
            step = ops.maximum(self.step(ops, torch.float64), 2.0**-40)
            start = (ops.index_value(row, torch.float64) + (low + after)) / step - before
            first = ops.cast(ops.round(between(ops, start, 0, 2.0**60)), torch.int64)
            position, own = first + ops.index_value(number), ops.index_value(row)
            shares = [ops.where(ops.eq(i, own), w, 0) for i, w in self.taps(ops, position)]
            exists = position < ops.index_value(self.resized)
            weight = ops.where(exists, functools.reduce(ops.add, shares), 0)
            return _inside(ops, position, self.resized), weight

        return _Matrix(simplify(count + 2), tap, has_unused_taps=True)


def _inside(ops: FoldingTracer, index: Value, size: Expr) -> Value:
    return ops.minimum(ops.maximum(index, 0), ops.index_value(size - 1))


def _multiply(site: Site, x: View, dim: int, matrix: _Matrix, into: View) -> None:
    count, dtype = matrix.taps, value_dtype(x.dtype)
    sizes = count, into.sizes[dim]
    indices = site.temporary(sizes, position_dtype(x.sizes[dim]), "taps")
    weights = site.temporary(sizes, dtype, "weights")

    def tabulate(ops: FoldingTracer, at: Position) -> None:
        for table, value in zip((indices, weights), matrix.tap(ops, at[1], at[0])):
            site.write(ops, table, at, value)

    def term(ops: FoldingTracer, at: Position, number: Expr) -> Value:
        index = ops.as_index(site.read(ops, indices, (number, at[dim]), torch.int64), x.sizes[dim])
        value = site.read(ops, x, replaced(at, dim, index))
        if count == 1:
            return value
        weight = site.read(ops, weights, (number, at[dim]))
        if matrix.has_unused_taps:  # which must not spread an infinite element
            return ops.where(ops.eq(weight, 0), 0, weight * value)
        return weight * value

    site.loop(sizes, tabulate)
    if count.is_Integer and count <= _MOST_UNROLLED:
        terms = lambda ops, at: [term(ops, at, as_expr(number)) for number in range(count)]
        return site.define(into, lambda ops, at: functools.reduce(ops.add, terms(ops, at)))
    target = View(into.buffer, (*into.sizes, ONE), (*into.strides, ZERO))
    formula = lambda ops, at: term(ops, at[:-1], at[-1])
    site.reduce(combiners.total(dtype), (*into.sizes, count), [into.rank], formula, [target])


def _repeat(site: Site, x: View, dim: int, times: int, into: View, backward: bool) -> None:
    def formula(ops: FoldingTracer, at: Position) -> Value:
        own = (
            [at[dim] * times + k for k in range(times)] if backward else [FloorDiv(at[dim], times)]
        )
        return functools.reduce(ops.add, [site.read(ops, x, replaced(at, dim, i)) for i in own])

    site.define(into, formula)


def _disagrees(method: str, size: Expr, resized: Expr, scale: float) -> bool:
    """Whether the result may depend on which of the two a kernel goes by."""
    factors = [factor for factor in _SHORTCUTS.get(method, ()) if factor != scale]
    if size.is_Integer and resized.is_Integer:
        return bool(resized > size * scale + 0.5) or any(resized == size * n for n in factors)
    return any(n < scale and not is_nonnegative(size - math.ceil(1 / (scale - n))) for n in factors)


def _resample(site: Site, x: View, method: str, options: Sequence[Any], backward: bool) -> None:
    if not x.dtype.is_floating_point:
        raise Unsupported("ATen resamples bytes in fixed point", expected=True)
    aligns_corners, *scales = options if method in ("linear", "cubic") else (False, *options)
    result, dtype = site.result, value_dtype(x.dtype)
    source, target = (result, x) if backward else (x, result)
    # The last dim needs gathers, so it is resampled while an enlarged tensor is at its smallest.
    dims = range(2, x.rank) if backward else range(x.rank - 1, 1, -1)
    for dim in dims:
        size, resized, scale = source.sizes[dim], target.sizes[dim], scales[dim - 2]
        scale = None if aligns_corners else scale
        if scale and _disagrees(method, size, resized, scale):
            raise Unsupported("its scale disagrees with its sizes", expected=True)
        axis = _Resampling(method, size, resized, aligns_corners, scale, dtype)
        like = dataclasses.replace(result, sizes=replaced(x.sizes, dim, result.sizes[dim]))
        into = result if dim == dims[-1] else site.temporary_like(like, dtype, "partly")
        if axis.repeats:
            _repeat(site, x, dim, axis.repeats, into, backward)
        else:
            _multiply(site, x, dim, axis.backwards() if backward else axis.forwards(), into)
        x = into


def _register(name: str, method: str) -> None:
    @loops(getattr(aten, name).default)
    def upsample(site: Site, x: View, resized: Any, *options: Any) -> None:
        _resample(site, x, method, options, backward=False)

    @loops(getattr(aten, f"{name}_backward").default)
    def upsample_backward(site: Site, grad: View, resized: Any, sizes: Any, *options: Any) -> None:
        _resample(site, grad, method, options, backward=True)


for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _register(f"upsample_nearest{_rank}d", "nearest")
    _register(f"_upsample_nearest_exact{_rank}d", "nearest_exact")
    _register(f"upsample_{_prefix}linear{_rank}d", "linear")
_register("upsample_bicubic2d", "cubic")
