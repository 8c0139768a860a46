"""Tells the caches what they cannot guess: what to fetch ahead, and what not to keep."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ...index import (
    ZERO,
    Expr,
    FloorDiv,
    Min,
    Variable,
    dot,
    expand,
    linear,
    simplify,
    stride_of,
    substitute,
    variables,
)
from ...ir import Buffer, Element, Leaf, Level, Loop, Mark, Nest, contiguous_strides
from ...ir.loops import Hints
from ...machine import LINE_BYTES
from ..context import Context
from .profile import STREAMED_WEIGHT_BYTES

_BEYOND_CACHE_BYTES = 1 << 20
_LONGEST_ROW_BYTES = 128 << 10  # the next row must fit in the second cache beside this one
_AHEAD_BYTES = 2048
_LONG_RUN = 256
_WEIGHTS_AHEAD_BYTES = 8 << 10
_MOST_USES = 64  # with more, waiting for the first is a small share


def hints_for(
    context: Context,
    nest: Nest,
    stages: Sequence[Loop],
    outer: Sequence[Level],
    inner: Sequence[Sequence[Level]],
) -> list[Hints]:
    """For each stage of `nest`, given its own levels."""
    hinter = _Hinter(context, nest)
    ahead = [hinter.coming_rows(stage, [*outer, *own]) for stage, own in zip(stages, inner)]
    # Later stages find their row in the cache, so memory would sit idle while they compute.
    walks = [[level.variable for level in own if _has_lanes(own)] for own in inner]
    walkers = [n for n in range(1, len(stages)) if walks[n] == walks[0] and len(walks[0]) == 1]
    if walkers and outer and outer[-1].step == 1:
        busiest = max(walkers, key=lambda number: stages[number].body.cost)
        for read in hinter.streams(stages[0], stages[0].body.reads, walks[0][0]):
            row = stride_of(read.offset, outer[-1].variable)
            if row and context.estimate(row) * read.buffer.dtype.itemsize <= _LONGEST_ROW_BYTES:
                ahead[busiest].append(Element(read.buffer, read.offset + row))
    streamed = map(hinter.streamed, stages, inner)
    return [
        Hints(tuple(each for each in wanted if each.buffer not in past), past)
        for wanted, past in zip(ahead, streamed)
    ]


def next_weights(context: Context, leaf: Leaf) -> list[Element]:
    """Spreads the fetching of a frozen operand's next block over all the uses of this one.

    The first use would otherwise wait for memory, and the others leave it idle.
    """
    path = [level for level in leaf.path if level.mark not in (Mark.THREADS, Mark.UNROLLED)]
    lanes = next(level for level in path if level.mark is Mark.LANES)
    found = []
    for buffer, offset in leaf.loop.body.reads:
        is_large = context.estimate(buffer.numel) * buffer.dtype.itemsize >= STREAMED_WEIGHT_BYTES
        if is_large and buffer in context.frozen_copies and stride_of(offset, lanes.variable) == 1:
            row, width = expand(substitute(offset, {lanes.variable: lanes.start})), int(lanes.lanes)
            moving = leaf.settled_by(variables(offset))
            inner = path[min(n for n, level in enumerate(path) if level.variable in moving) :]
            uses = [level for level in inner if level.variable not in moving]
            counts = [_likely_trips(context, level) for level in uses]
            if math.prod(counts) == 1:  # There is no block, only a stream.
                found.append(
                    Element(buffer, offset + _WEIGHTS_AHEAD_BYTES // buffer.dtype.itemsize)
                )
            elif math.prod(counts) <= _MOST_USES:
                share = math.ceil(width / math.prod(counts))  # of a row, for each use of that row
                trips = [FloorDiv(level.variable - level.start, level.step) for level in uses]
                use = Min(dot(trips, contiguous_strides(counts)), math.prod(counts) - 1)
                start = _in_next_block(row, inner[inner.index(uses[0]) :], use, share, width)
                lines = range(0, share, LINE_BYTES // buffer.dtype.itemsize)
                found += [Element(buffer, start + line) for line in lines if start is not None]
    return found


def _likely_trips(context: Context, level: Level) -> int:
    """A window over an axis of a dynamic size may be mostly empty."""
    return max(context.estimate(Min(level.trips, FloorDiv(level.size, level.step))), 1)


def _in_next_block(
    row: Expr, levels: Sequence[Level], use: Expr, share: int, width: int
) -> Expr | None:
    """`levels` walk a block row by row. Each use walks a part of the next, more slowly."""
    walked = [(x, stride_of(row, x.variable)) for x in levels if x.variable in variables(row)]
    walked = [(level, step) for level, step in walked if level.trips != 1]
    if not walked or not all(step and (step * x.length).is_Integer for x, step in walked):
        return None
    size = max(step * level.length for level, step in walked)
    parts = [step * (level.variable - level.start) for level, step in walked]
    slower = sum(FloorDiv(share * part, width) for part in parts)
    return simplify(row - sum(parts) + size + use * (size * share // width) + slower)


def _has_lanes(levels: Sequence[Level]) -> bool:
    return bool(levels) and levels[-1].mark is Mark.LANES


class _Hinter:
    def __init__(self, context: Context, nest: Nest) -> None:
        self.context, self.estimate, self.nest = context, context.estimate, nest
        iterations = max(self.estimate(stage.iterations) for stage in nest.stages)
        self.bytes = sum(
            min(self.estimate(buffer.numel), iterations) * buffer.dtype.itemsize
            for buffer in nest.buffers
        )

    def streamed(self, stage: Loop, levels: Sequence[Level]) -> frozenset[Buffer]:
        """A nest that touches more than the last cache holds would evict its own results anyway.

        For the graph's outputs, which are not read next, half of the cache is enough.
        """
        cache_bytes = self.context.machine.last_cache_bytes
        is_static = all(each.iterations.is_Integer for each in self.nest.stages)
        if 2 * self.bytes < cache_bytes or not is_static or self.context.changing:
            return frozenset()
        # Whole lines must be written at once, and only a long run along the lanes promises that.
        if not _has_lanes(levels) or self.estimate(levels[-1].length) < _LONG_RUN:
            return frozenset()
        along, stores = (
            levels[-1].variable,
            [store.attrs[0] for store in stage.body.having("store")],
        )
        aligned = (
            each for each in self.streams(stage, stores, along) if _starts_lines(each, along)
        )
        found = frozenset(each.buffer for each in aligned) - set(self.nest.reads)
        return found & self.context.program.output_buffers if self.bytes < cache_bytes else found

    def coming_rows(self, stage: Loop, levels: Sequence[Level]) -> list[Element]:
        """Rows that the processor does not foresee: those of a reversed scan, or a narrow tile."""
        if len(levels) < 2 or not _has_lanes(levels) or levels[-2].step != 1:
            return []
        run, found = max(self.estimate(levels[-1].length), 1), []
        for access in self.streams(
            stage, stage.body.reads + stage.body.writes, levels[-1].variable
        ):
            row = stride_of(access.offset, levels[-2].variable) or ZERO
            run_bytes = run * access.buffer.dtype.itemsize
            is_narrow = self.estimate(row) >= 2 * run and run_bytes <= _AHEAD_BYTES
            if is_narrow or self.estimate(row) < 0:
                ahead = min(max(_AHEAD_BYTES // run_bytes, 2), 8)
                found.append(Element(access.buffer, access.offset + ahead * row))
        return found

    def streams(self, stage: Loop, accesses: Iterable[Element], lanes: Variable) -> list[Element]:
        """One access for each large buffer that the stage runs through once, along the lanes."""
        axes, iterations = {axis.variable for axis in stage.axes}, self.estimate(stage.iterations)
        found = {
            each.buffer: each
            for each in accesses
            if variables(each.offset) == axes
            and stride_of(each.offset, lanes) == 1
            and each.buffer in self.nest.buffers
            and iterations * each.buffer.dtype.itemsize >= _BEYOND_CACHE_BYTES
        }
        return list(found.values())


def _starts_lines(store: Element, lanes: Variable) -> bool:
    """Whether each run along the lanes begins with a cache line."""
    steps = [step for term, step in linear(store.offset).items() if term != lanes]
    return all(step * store.buffer.dtype.itemsize % LINE_BYTES == 0 for step in steps)
