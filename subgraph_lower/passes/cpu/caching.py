"""Tells the caches what they cannot guess: what to fetch ahead, and what not to keep."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from ...index import ZERO, Variable, linear, stride_of, variables
from ...ir import Element, Loop, Nest, Program
from ...ir.cpu_plan import Level, StagePlan

_BEYOND_CACHE_BYTES = 1 << 20
_LONGEST_ROW_BYTES = 128 << 10  # the next row must fit in the second cache beside this one
_AHEAD_BYTES = 2048
_LONG_RUN = 256
_LINE_BYTES = 64


def with_prefetches(
    program: Program, nest: Nest, outer: Sequence[Level], plans: Sequence[StagePlan]
) -> tuple[StagePlan, ...]:
    wanted = [_coming_rows(program, nest, *pair, outer) for pair in zip(nest.stages, plans)]
    first, *later = zip(nest.stages, plans)
    # Later stages find their row in the cache, so memory would sit idle while they compute.
    walkers = [n for n, (_, plan) in enumerate(later, 1) if _same_walk(plan, first[1])]
    if walkers and outer and outer[-1].step == 1:
        busiest = max(walkers, key=lambda number: nest.stages[number].body.cost)
        for read in _streams(program, nest, first[0], first[0].body.reads, first[1].lane_axis):
            row = stride_of(read.offset, outer[-1].variable)
            if row and program.estimate(row) * read.buffer.dtype.itemsize <= _LONGEST_ROW_BYTES:
                wanted[busiest].append(Element(read.buffer, read.offset + row))
    return tuple(dataclasses.replace(p, prefetches=tuple(w)) for p, w in zip(plans, wanted))


def with_streaming(program: Program, nest: Nest, cache_bytes: int) -> Nest:
    """A nest that touches more than the last cache holds would evict its own results anyway.

    For the graph's outputs, which are not read next, half of the cache is enough.
    """
    iterations = max(program.estimate(stage.iterations) for stage in nest.stages)
    sizes = [min(program.estimate(b.numel), iterations) * b.dtype.itemsize for b in nest.buffers]
    if 2 * sum(sizes) < cache_bytes or not all(
        stage.iterations.is_Integer for stage in nest.stages
    ):
        return nest
    plans = []
    for stage, plan in zip(nest.stages, nest.plan.stages):
        stores = [store.attrs[0] for store in stage.body.having("store")]
        # Whole lines must be written at once, and only a long run along the lanes promises that.
        inner = plan.levels[-1] if plan.levels else None
        is_long = inner and inner.axis == plan.lane_axis and inner.trips * inner.step >= _LONG_RUN
        streams = _streams(program, nest, stage, stores, plan.lane_axis) if is_long else []
        aligned = (each for each in streams if _starts_lines(each, plan.lane_axis))
        streamed = frozenset(each.buffer for each in aligned) - set(nest.reads)
        streamed &= program.output_buffers if sum(sizes) < cache_bytes else streamed
        prefetches = tuple(each for each in plan.prefetches if each.buffer not in streamed)
        plans.append(dataclasses.replace(plan, streamed=streamed, prefetches=prefetches))
    return dataclasses.replace(nest, plan=dataclasses.replace(nest.plan, stages=tuple(plans)))


def _starts_lines(store: Element, lanes: Variable | None) -> bool:
    """Whether each run along the lanes begins with a cache line."""
    steps = [step for term, step in linear(store.offset).items() if term != lanes]
    return all(step * store.buffer.dtype.itemsize % _LINE_BYTES == 0 for step in steps)


def _same_walk(a: StagePlan, b: StagePlan) -> bool:
    axes = [[level.axis for level in plan.levels] for plan in (a, b)]
    return axes[0] == axes[1] == [a.lane_axis] == [b.lane_axis]


def _coming_rows(
    program: Program, nest: Nest, stage: Loop, plan: StagePlan, outer: Sequence[Level]
) -> list[Element]:
    """Rows that the processor does not foresee: those of a reversed scan, or of a narrow tile."""
    levels = [*outer, *plan.levels]
    if (
        len(levels) < 2
        or levels[-1].axis != plan.lane_axis
        or levels[-2].step != 1
        or plan.transposes
    ):
        return []
    run = max(program.estimate(levels[-1].trips) * levels[-1].step, 1)
    found = []
    accesses = stage.body.reads + stage.body.writes
    for access in _streams(program, nest, stage, accesses, plan.lane_axis):
        row = stride_of(access.offset, levels[-2].variable) or ZERO
        run_bytes = run * access.buffer.dtype.itemsize
        is_narrow = program.estimate(row) >= 2 * run and run_bytes <= _AHEAD_BYTES
        if is_narrow or program.estimate(row) < 0:
            ahead = min(max(_AHEAD_BYTES // run_bytes, 2), 8)
            found.append(Element(access.buffer, access.offset + ahead * row))
    return found


def _streams(
    program: Program, nest: Nest, stage: Loop, accesses: Iterable[Element], lanes: Variable | None
) -> list[Element]:
    """One access for each large buffer that the stage runs through once, along the lanes."""
    axes = {axis.variable for axis in stage.axes}
    return list(
        {
            each.buffer: each
            for each in accesses
            if lanes is not None
            and variables(each.offset) == axes
            and stride_of(each.offset, lanes) == 1
            and each.buffer not in nest.locals
            and program.estimate(stage.iterations) * each.buffer.dtype.itemsize
            >= _BEYOND_CACHE_BYTES
        }.values()
    )
