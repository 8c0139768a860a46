"""Cuts a loop with state into enough slices to fill a GPU, each small enough for registers."""

from __future__ import annotations

import math

from ...index import power_of_two
from ...ir import Loop, Nest
from ...ir.products import products_in
from ..context import Context
from ..independence import Analysis, Independent, Slicing
from .dots import LEAST_ROWS, Invariants
from .partial_sums import with_partial_sums

_WARP = 32
# The elements that one program carries. A weight is fetched by each, so it should serve more.
_LEAST_STATE, _MOST_STATE, _MOST_STATE_FOR_WEIGHTS = 128, 1024, 4096
_MOST_PARTS, _LEAST_PART = 8, 8  # each part stores its own copy of the results that it sums into


def sliced(context: Context, nest: Nest) -> list[Nest | Loop]:
    """The nest under a level for each sliced axis, and any loops that add up its partial sums."""
    analysis, totals = _in_parts(context, Analysis(nest, context.estimate))
    slicings = _slicings(context, analysis)
    return [analysis.sliced(slicings) if slicings else analysis.nest, *totals]


def _state(context: Context, analysis: Analysis) -> tuple[int, int]:
    """The elements of the largest carry, and the number of independent slices."""
    nest, estimate = analysis.nest, context.estimate
    states = [carry.current for each in nest.walk() for carry in each.carries] or nest.writes
    slices = math.prod(max(estimate(axis.size), 1) for axis in analysis.axes)
    return max(estimate(buffer.numel) for buffer in states), slices


def _in_parts(context: Context, analysis: Analysis) -> tuple[Analysis, list[Loop]]:
    """A backward loop sums over the columns that the forward kept apart, but only for results."""
    state, slices = _state(context, analysis)
    most = min(_MOST_PARTS, state // slices // _LEAST_STATE)
    wanted = max(math.ceil(context.machine.threads / slices), state // slices // _MOST_STATE)
    found = []
    for axis, loops in analysis.mixed:
        size = int(axis.size) if axis.size.is_Integer else 0
        counts = [n for n in range(2, min(most, size // _LEAST_PART) + 1) if size % n == 0]
        parts = next((n for n in counts if n >= wanted), max(counts, default=1))
        if min(wanted, parts) > 1 and (
            split := with_partial_sums(analysis.nest, axis, loops, parts)
        ):
            found.append(split)
    cost = lambda split: sum(context.estimate(total.iterations) for total in split[1])
    for nest, totals in sorted(found, key=cost):
        again = Analysis(nest, context.estimate)
        if _state(context, again)[1] > slices:
            return again, totals
    return analysis, []


def _slicings(context: Context, analysis: Analysis) -> list[Slicing]:
    """The largest slices that fill the chip. If none do, a program gets work for a whole warp."""
    (state, slices), processors = _state(context, analysis), context.machine.threads
    can_fill = slices >= processors
    if analysis.axes and state < _WARP * slices:
        *others, last = analysis.axes
        size = max(context.estimate(last.size), 1)
        lanes = min(max(power_of_two(size), 2), _WARP) if last.size.is_Integer else _WARP
        while can_fill and slices // size * math.ceil(size / lanes) < processors:
            lanes //= 2
        return [*map(Slicing, others), Slicing(last, 1, lanes)]
    slicings, programs = [], 1
    for axis in analysis.axes:
        size = max(context.estimate(axis.size), 1)
        each, length = state // size, 1
        if axis.size.is_Integer:
            matrices = _shared_matrices(analysis, axis)
            most = _MOST_STATE_FOR_WEIGHTS if any(matrices) else _MOST_STATE
            least = max(_LEAST_STATE, each * LEAST_ROWS * (not all(matrices)))
            lengths = [n for n in range(1, min(size, most) + 1) if size % n == 0]
            fills = lambda n: programs * size // n >= processors  # noqa: B023
            enough = (n for n in lengths if each * n >= min(least, state))
            filling = (n for n in lengths if fills(n) and each * n <= most)
            length = max(filling, default=1) if can_fill else next(enough, lengths[-1])
        if length < size or not axis.size.is_Integer:
            slicings.append(Slicing(axis, length))
        state, programs = each * length, programs * size // length
    return slicings


def _shared_matrices(analysis: Analysis, axis: Independent) -> list[bool]:
    """For each matrix that multiplies all slices along the axis: is it the same on every trip?"""
    invariants = Invariants(analysis.nest)
    return [
        invariants.has(loop, factor.value)
        for number, variable in axis.variables.items()
        for loop in [analysis.loops[number]]
        for product in products_in(loop.body, [v for v, _ in loop.axes])
        for factor in (product.left, product.right)
        if variable not in factor.axes and factor.axes - product.summed - product.batch
    ]
