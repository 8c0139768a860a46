"""Convolutions in one to three dimensions, as sums of products over taps and channels.

A window relates a *fine* image to a *coarse* one: tap `t` of the coarse pixel `o` lies at
`o * stride + t * dilation - padding`. A convolution gathers from fine to coarse, and its input's
gradient spreads back. A transposed convolution does the same the other way round. Either way a
weight is [coarse channel, fine channel within the group, *taps].

Each sum reads a copy of its image with channels last and a border of zeros, so it needs no mask.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...index import ONE, ZERO, Expr, FloorDiv, Mod, as_expr, expand, simplify
from ...ir import FoldingTracer, Value, View, combiners
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten
from ..site import Formula, Position, Site
from . import winograd
from .movement import narrowed
from .products import contract, sum_of_products
from .reductions import with_kept_dims
from .validity import require, require_dtype, require_floats, require_sizes

_FEW_CHANNELS = 8


class _Window(NamedTuple):
    """Along one dim."""

    taps: Expr
    stride: int
    padding: Expr
    dilation: int


@dataclasses.dataclass(frozen=True)
class _Phases:
    """The taps of a window, sorted by which fine pixels they reach.

    Tap `phase + turn * period` of the coarse pixel `cell - turn * step` lies at
    `cell * stride + phase * dilation - padding`, whatever the turn. So that pixel is a sum over
    turns alone, and no zeros are put between the coarse pixels.
    """

    window: _Window
    size: Expr  # of the fine image

    @property
    def common(self) -> int:
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def period(self) -> int:
        return self.window.stride // self.common

    @property
    def step(self) -> int:
        return self.window.dilation // self.common

    @property
    def count(self) -> int:
        return 1 if self.period == 1 else min(self.period, int(self.window.taps))

    @property
    def runs(self) -> list[tuple[int, int, Expr]]:
        """Each run's first phase, its number of phases and their turns. The longer is first."""
        if self.period == 1:
            return [(0, 1, self.window.taps)]
        turns, longer = divmod(int(self.window.taps), self.period)
        runs = (0, longer, as_expr(turns + 1)), (longer, self.period - longer, as_expr(turns))
        return [run for run in runs if all(run[1:])]

    @property
    def first_cell(self) -> Expr:
        _, stride, padding, dilation = self.window
        return simplify(FloorDiv(padding - (self.count - 1) * dilation + stride - 1, stride))

    @property
    def cells(self) -> Expr:
        last = FloorDiv(self.window.padding + self.size - 1, self.window.stride)
        return simplify(last + 1 - self.first_cell) or ONE  # if every tap misses the image

    @property
    def reach(self) -> Expr:
        """How many coarse pixels before its own a cell reads."""
        return expand((self.runs[0][2] - 1) * self.step)

    def locate(self, ops: FoldingTracer, pixel: Expr) -> tuple[Expr, Expr, Value]:
        """A fine pixel's cell, counted from the first, its phase, and whether a tap hits it."""
        _, stride, padding, dilation = self.window
        place = pixel + padding
        phase = Mod(FloorDiv(place, self.common) * pow(self.step, -1, self.period), self.period)
        cell = FloorDiv(place if dilation == 1 else place - phase * dilation, stride)
        is_hit = ops.nonnegative(-Mod(place, self.common)) & ops.nonnegative(self.count - 1 - phase)
        return cell - self.first_cell, phase, is_hit


def _windows(weight: View, *settings: Sequence[Any]) -> list[_Window]:
    taps = weight.sizes[2:]
    require(all(len(each) in (1, len(taps)) for each in settings), "its settings")
    strides, paddings, dilations = (list(each) * (len(taps) // len(each)) for each in settings)
    if not all(isinstance(each, int) for each in (*strides, *dilations)):
        raise Unsupported("its stride or dilation is symbolic", expected=True)
    paddings = list(map(as_expr, paddings))
    is_valid = min(*strides, *dilations) > 0 and not any(each.is_negative for each in paddings)
    require(is_valid and weight.numel != 0, "its settings")
    return list(map(_Window, taps, strides, paddings, dilations))


def _grouped(x: View, dim: int, groups: Expr) -> View:
    """With the channels along `dim` split into the group and the channel within it."""
    each, stride = simplify(FloorDiv(x.sizes[dim], groups)), x.strides[dim]
    sizes = *x.sizes[:dim], groups, each, *x.sizes[dim + 1 :]
    strides = *x.strides[:dim], expand(each * stride), stride, *x.strides[dim + 1 :]
    return View(x.buffer, sizes, strides, x.offset)


def _bordered(
    site: Site, image: View, before: Sequence[Expr], sizes: Sequence[Expr], in_planes: bool = False
) -> View:
    """[batch, *pixels, channel], with `before` zeros in front. It is cut or filled to `sizes`."""
    batch, channels, *own = image.sizes
    shape = batch, *sizes, channels
    copy = site.temporary(
        (batch, channels, *sizes) if in_planes else shape, image.dtype, "bordered"
    )
    if in_planes:
        copy = View(copy.buffer, shape, (copy.strides[0], *copy.strides[2:], copy.strides[1]))

    def pixel(ops: FoldingTracer, at: Position) -> Value:
        source = [index - border for index, border in zip(at[1:], before)]
        inside = ops.constant(True, torch.bool)
        for index, size in zip(source, own):
            inside &= ops.within(index, 0, size)
        return ops.where(inside, site.read(ops, image, (at[0], at[-1], *source), mask=inside), 0)

    site.define(copy, pixel)
    return copy


def _under_windows(
    site: Site,
    fine: View,
    pixels: Sequence[Expr],
    windows: Sequence[_Window],
    groups: Expr,
    in_planes: bool = False,
) -> View:
    """The fine image as [batch, *coarse pixels, *taps, group, channel]."""
    spans = [
        expand((n - 1) * w.stride + (w.taps - 1) * w.dilation + 1) for n, w in zip(pixels, windows)
    ]
    copy = _bordered(site, fine, [w.padding for w in windows], spans, in_planes)
    copy = _grouped(copy, copy.rank - 1, groups)
    pitches = list(zip(copy.strides[1:], windows))
    sizes = copy.sizes[0], *pixels, *(w.taps for w in windows), *copy.sizes[-2:]
    steps = [pitch * w.stride for pitch, w in pitches] + [
        pitch * w.dilation for pitch, w in pitches
    ]
    return View(copy.buffer, sizes, (copy.strides[0], *steps, *copy.strides[-2:]))


def _gather(
    site: Site, coarse: View, fine: View, weight: View, windows: Sequence[_Window], groups: Expr
) -> Formula:
    """Gives the elements of something shaped like `coarse`."""
    batch, channels, *pixels = coarse.sizes
    rank, weights = len(windows), _grouped(weight, 0, groups)
    # The sums read a pixel at a time in any case, and turning a few planes would idle the lanes.
    is_narrow = groups == 1 and fine.sizes[1].is_Integer and fine.sizes[1] < _FEW_CHANNELS
    image = _under_windows(site, fine, pixels, windows, groups, is_narrow and fine.strides[-1] == 1)
    sums = site.temporary([batch, *pixels, channels], value_dtype(coarse.dtype), "product")

    # A position is (batch, *pixels, group, coarse channel, *taps, fine channel).
    taps = lambda at: at[rank + 3 : -1]
    contract(
        site,
        _grouped(sums, rank + 1, groups),
        (*weight.sizes[2:], weight.sizes[1]),
        lambda ops, at: site.read(ops, image, (*at[: rank + 1], *taps(at), at[rank + 1], at[-1])),
        lambda ops, at: site.read(ops, weights, (*at[rank + 1 : rank + 3], at[-1], *taps(at))),
    )
    return lambda ops, at: site.read(ops, sums, (at[0], *at[2:], at[1]))


def _spread(
    site: Site, fine: View, coarse: View, weight: View, windows: Sequence[_Window], groups: Expr
) -> Formula:
    """Gives the elements of something shaped like `fine`."""
    batch, channels, *pixels = fine.sizes
    rank, dims = len(windows), list(map(_Phases, windows, pixels))
    if not all(each.period == 1 or each.window.taps.is_Integer for each in dims):
        raise Unsupported("it is strided, and its window's size is symbolic", expected=True)
    before = [each.reach - each.first_cell for each in dims]
    image = _bordered(site, coarse, before, [each.cells + each.reach for each in dims])
    image, weights = _grouped(image, rank + 1, groups), _grouped(weight, 0, groups)
    grid = [size for each in dims for size in (each.cells, as_expr(each.count))]
    sums = site.temporary([batch, *grid, channels], value_dtype(fine.dtype), "product")

    # A position is (batch, cell, phase, cell, ..., group, fine channel, *turns, coarse channel).
    group, turns = 2 * rank + 1, lambda at: at[-1 - rank : -1]

    def pixel(ops: FoldingTracer, at: Position) -> Value:
        cells = [cell + d.reach - turn * d.step for d, cell, turn in zip(dims, at[1::2], turns(at))]
        return site.read(ops, image, (at[0], *cells, at[group], at[-1]))

    def add_phases(firsts: Sequence[int], counts: Sequence[int], lengths: Position) -> None:
        def tap(ops: FoldingTracer, at: Position) -> Value:
            along = zip(dims, firsts, at[2::2], turns(at))
            taps = [first + phase + turn * d.period for d, first, phase, turn in along]
            return site.read(ops, weights, (at[group], at[-1], at[group + 1], *taps))

        into = _grouped(sums, group, groups)
        for dim, (first, count) in enumerate(zip(firsts, counts)):
            into = narrowed(into, 2 * dim + 2, as_expr(first), as_expr(count))
        contract(site, into, (*lengths, weights.sizes[1]), pixel, tap)

    for runs in itertools.product(*(each.runs for each in dims)):
        add_phases(*zip(*runs))

    def element(ops: FoldingTracer, at: Position) -> Value:
        place, is_hit = list[Expr](), ops.constant(True, torch.bool)
        for each, index in zip(dims, at[2:]):
            *cell_and_phase, has_taps = each.locate(ops, index)
            place, is_hit = place + cell_and_phase, is_hit & has_taps
        return ops.where(is_hit, site.read(ops, sums, (at[0], *place, at[1]), mask=is_hit), 0)

    return element


def _correlate(
    site: Site, into: View, fine: View, coarse: View, windows: Sequence[_Window], groups: Expr
) -> None:
    """Fills `into` with the gradient of the weight."""
    batch, _, *pixels = coarse.sizes
    rank, image = len(windows), _under_windows(site, fine, pixels, windows, groups)
    other = _grouped(_bordered(site, coarse, [ZERO] * rank, pixels), rank + 1, groups)
    channels, within, *taps = into.sizes
    sums = site.temporary([channels, *taps, within], value_dtype(into.dtype), "product")

    # A position is (group, coarse channel, *taps, fine channel, batch, *pixels).
    place = lambda at: at[rank + 3 :]
    contract(
        site,
        _grouped(sums, 0, groups),
        (batch, *pixels),
        lambda ops, at: site.read(ops, other, (*place(at), *at[:2])),
        lambda ops, at: site.read(ops, image, (*place(at), *at[2 : rank + 2], at[0], at[rank + 2])),
    )
    site.define(into, lambda ops, at: site.read(ops, sums, (at[0], *at[2:], at[1])))


def _require_operands(x: View, y: View, weight: View, transposed: bool, groups: Expr) -> None:
    """For an input `x`, and a result or its gradient `y`."""
    require_floats(x)
    require_dtype([y, weight], x.dtype)
    require(x.rank == y.rank == weight.rank and x.sizes[0] == y.sizes[0], "its sizes")
    fine, coarse = (y, x) if transposed else (x, y)
    channels = weight.sizes[0], expand(weight.sizes[1] * groups)
    require((coarse.sizes[1], fine.sizes[1]) == channels, "its channels")
    require(not Mod(weight.sizes[0], groups).is_positive, "its channels")


def _suits_winograd(site: Site, weight: View, windows: Sequence[_Window], groups: Expr) -> bool:
    operands: Any = site.node.args
    is_frozen = operands[1].meta.get("frozen") and weight.numel.is_Integer
    is_plain = [(w.taps, w.stride, w.dilation) for w in windows] == [(3, 1, 1)] * 2 and groups == 1
    fits = is_frozen and is_plain and weight.dtype in (torch.float32, torch.float64)
    return bool(fits) and winograd.pays(site, weight, site.result)


@sum_of_products(aten.convolution.default)
def convolution(site: Site, x: View, weight: View, bias: View | None, *settings: Any) -> None:
    stride, padding, dilation, transposed, extra, groups = settings
    result, groups = site.result, as_expr(groups)
    windows = _windows(weight, stride, padding, dilation)
    _require_operands(x, result, weight, transposed, groups)
    if transposed:
        fits = (0 <= n < max(w.stride, w.dilation) for n, w in zip(itertools.cycle(extra), windows))
        require(all(isinstance(n, int) for n in extra) and all(fits), "its output padding")
    if not transposed and _suits_winograd(site, weight, windows, groups):
        sides = [2 * n + 2 for n in winograd.tiles_of(result.sizes[2:])]
        image = _bordered(site, x, [each.padding for each in windows], sides)
        total = winograd.convolve(site, image, weight)
    else:
        total = (_spread if transposed else _gather)(site, result, x, weight, windows, groups)
    if bias is None:
        return site.define(result, total)
    require_dtype([bias], x.dtype)
    require_sizes(bias, result.sizes[1:2])
    site.define(result, lambda ops, at: total(ops, at) + site.read(ops, bias, at[1:2]))


@sum_of_products(aten.convolution_backward.default)
def convolution_backward(site: Site, grad: View, x: View, weight: View, *settings: Any) -> None:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    windows, groups = _windows(weight, stride, padding, dilation), as_expr(groups)
    _require_operands(x, grad, weight, transposed, groups)
    of_x, of_weight, of_bias = (each if wish else None for each, wish in zip(site.value, wanted))
    if of_x:
        total = (_gather if transposed else _spread)(site, of_x, grad, weight, windows, groups)
        site.define(of_x, total)
    if of_weight:
        fine, coarse = (grad, x) if transposed else (x, grad)
        _correlate(site, of_weight, fine, coarse, windows, groups)
    if of_bias:
        dims, read = [0, *range(2, grad.rank)], lambda ops, at: site.read(ops, grad, at)
        into = [with_kept_dims(of_bias, grad, dims)]
        site.reduce(combiners.total(value_dtype(grad.dtype)), grad.sizes, dims, read, into)
