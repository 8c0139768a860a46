"""Draws of categories by their weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ....index import ONE, ZERO, as_expr, is_nonnegative
from ....ir import Fault, FoldingTracer, Value, View, combiners
from ....ir.dtypes import HALVES, value_dtype
from ...generator import Generator, settled
from ...nodes import Unsupported, aten, example
from ...site import Position, Site
from ..validity import require, require_floats
from .uniform import exponential
from .words import Words, draw, fill, fraction

_MOST_RANKED = 512  # categories, of which several are drawn without replacement


@draw(aten.multinomial.default)
def multinomial(
    site: Site, generator: Generator, weights: View, samples: Any, replacement: bool
) -> Generator:
    *rows, size = weights.sizes
    require_floats(weights)
    require(weights.rank in (1, 2) and is_nonnegative(as_expr(samples) - 1), "its sizes")
    require(is_nonnegative(size - (1 if replacement else samples)), "its sizes")

    def weight(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, weights, at)
        ops.check((value >= 0) & (value < math.inf), Fault.BAD_DISTRIBUTION)
        return value

    if replacement and samples != 1:
        return _by_search(site, generator, weights, weight)
    # The categories race, each for an exponential time at the rate of its weight.
    times = site.program.buffer_like("times", torch.empty_like(example(site.node.args[0]))).whole
    speeds = site.temporary(weights.sizes, value_dtype(weights.dtype), "speeds")
    generator = exponential(site, generator, None, 1.0, times)
    time = lambda ops, at: ops.cast(site.read(ops, times, at), weights.dtype)
    site.define(speeds, lambda ops, at: ops.cast(weight(ops, at) / time(ops, at), weights.dtype))
    fastest, winners = site.reduce(
        combiners.arg_extremum(speeds.dtype, torch.int32, largest=True),
        weights.sizes,
        [len(rows)],
        lambda ops, at: (site.read(ops, speeds, at), ops.index_value(at[-1], torch.int32)),
    )
    if samples != 1:
        winners = _ranked(site, speeds)

    def winner(ops: FoldingTracer, at: Position) -> Value:
        ops.check(site.read(ops, fastest, at) > 0, Fault.BAD_DISTRIBUTION)
        return site.read(ops, winners, at)

    site.define(site.result, winner)
    return generator


def _ranked(site: Site, speeds: View) -> View:
    """The positions of each row's greatest, in order."""
    *rows, size = speeds.sizes
    if not size.is_Integer or size > _MOST_RANKED:
        raise Unsupported("it draws several of many categories without replacement")
    total, last = combiners.total(torch.int32), [len(rows) + 1]
    position = lambda ops, index: ops.index_value(index, torch.int32)

    def is_ahead(ops: FoldingTracer, at: Position) -> Value:
        *row, own, other = at
        ours, theirs = (site.read(ops, speeds, [*row, n]) for n in (own, other))
        return (theirs > ours) | (ops.eq(theirs, ours) & ops.nonnegative(own - other - 1))

    (ranks,) = site.reduce(total, [*rows, size, size], last, is_ahead)

    def if_ranked(ops: FoldingTracer, at: Position) -> Value:
        *row, rank, own = at
        is_it = ops.eq(site.read(ops, ranks, [*row, own, ZERO]), position(ops, rank))
        return ops.where(is_it, position(ops, own), 0)

    (found,) = site.reduce(total, [*site.result.sizes, size], last, if_ranked)
    return View(found.buffer, found.sizes[:-1], found.strides[:-1])


def _by_search(
    site: Site,
    generator: Generator,
    weights: View,
    weight: Callable[[FoldingTracer, Position], Value],
) -> Generator:
    """Each sample is the first category whose share of the running total reaches a uniform."""
    *rows, size = weights.sizes
    if weights.dtype in HALVES or not size.is_Integer:
        raise Unsupported("it draws several from half-precision weights, or a dynamic number")
    totals = site.temporary([size + 1, *rows], weights.dtype, "totals")
    site.loop(
        rows, lambda ops, at: site.write(ops, totals, [ZERO, *at], ops.constant(0, totals.dtype))
    )
    level = site.sequential(size)  # Any other order would round otherwise, and pick otherwise.

    def add(ops: FoldingTracer, at: Position) -> None:
        total = site.read(ops, totals, [level.variable, *at]) + weight(ops, (*at, level.variable))
        site.write(ops, totals, [level.variable + 1, *at], total)

    with site.under(level):
        site.loop(rows, add)

    def search(ops: FoldingTracer, words: Words, at: Position) -> Value:
        whole, wanted = site.read(ops, totals, [size, *at[:-1]]), fraction(ops, words)
        ops.check(whole > 0, Fault.BAD_DISTRIBUTION)
        passed = ops.constant(0, torch.int64)
        for bit in reversed(range(int(size - ONE).bit_length())):
            further = ops.minimum(passed + (1 << bit), int(size) - 1)
            share = site.read(ops, totals, [ops.as_index(further, size), *at[:-1]]) / whole
            passed = ops.where(ops.cast(share, torch.float64) < wanted, further, passed)
        return passed

    return fill(site, settled(site, generator), 2, search)
