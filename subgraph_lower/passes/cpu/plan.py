"""Orders and tiles a nest's loops, and shares them out among threads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from ...index import (
    ZERO,
    Expr,
    FloorDiv,
    Min,
    Variable,
    as_expr,
    product,
    simplify,
    variables,
)
from ...ir import Axis, Loop, Nest, Program
from ...ir.cpu_plan import WORK_PER_THREAD, CpuPlan, Level, StagePlan
from . import memory
from .caching import with_prefetches
from .lanes import lane_count, reuse, transposed_axis
from .pack import Turn

_TASKS_PER_THREAD = 16
_TILE_UNIT = 64  # a multiple of every number of lanes
_LONGEST_TILE = 4096
_TRANSPOSE_TILE = 64, 128  # across the lanes, along them
_SHORT_FOLD = 16
_ROWS_AT_ONCE = 8
_MOST_UNROLLED = 64


def plan_nest(
    program: Program,
    nest: Nest,
    lane_axes: Sequence[Axis | None],
    width: int,
    threads: int,
    turn: Turn | None = None,
) -> Nest:
    planner = _Planner(program, nest, lane_axes, width, threads, turn)
    return dataclasses.replace(nest, plan=planner.plan())


@dataclasses.dataclass
class _Planner:
    program: Program
    nest: Nest
    lane_axes: Sequence[Axis | None]
    width: int
    threads: int
    turn: Turn | None

    def __post_init__(self) -> None:
        nest, self.estimate = self.nest, self.program.estimate
        self.threads = max(self.threads, 2)  # the user may raise it after compiling
        self.ordered = frozenset().union(*(stage.ordered for stage in nest.stages))
        self.tiles: dict[Axis, int] = {}
        self.work: Expr = sum(s.iterations * _cost_per_iteration(s) for s in nest.stages)
        self.iterations = max(self.estimate(stage.iterations) for stage in nest.stages)

    def plan(self) -> CpuPlan:
        nest = self.nest
        self._tile_transposes()
        self._tile_inside_lanes()
        self._tile_column_folds()
        is_small = self.work.is_Integer and self.work < 2 * WORK_PER_THREAD
        parallel = [] if is_small else self._parallel_axes()
        splits_scan = (
            not is_small and self._tasks(parallel) < self.threads and self._can_split_scan()
        )
        if splits_scan:
            parallel = [axis for axis in nest.shared if axis.variable in self.ordered]
            self.tiles = {parallel[0]: self._tile_size(parallel[0], 1, _LONGEST_TILE)}
        for axis in nest.shared:
            if axis in self.lane_axes and axis not in self.tiles and self._must_be_tiled(axis):
                self.tiles[axis] = self._longest_tile(axis)

        is_walked_by_stages = lambda axis: len(nest.stages) == 1 or axis in self.lane_axes
        serial = [
            axis
            for axis in nest.shared
            if axis not in parallel and (axis in self.tiles or not is_walked_by_stages(axis))
        ]
        outer = tuple(map(self._outer_level, parallel + serial))
        fixed = {axis for axis in parallel + serial if axis not in self.tiles}
        stages = tuple(
            self._stage_plan(stage, along, outer, len(parallel), fixed)
            for stage, along in zip(nest.stages, self.lane_axes)
        )
        stages = with_prefetches(self.program, nest, outer, stages)
        windows = {axis.variable: self._window(axis) for axis in nest.shared if axis not in fixed}
        scratch = memory.scratch(nest, windows, [stage.lane_axis for stage in stages])
        return CpuPlan(outer, len(parallel), self.work, stages, *scratch, splits_scan)

    def _tile_transposes(self) -> None:
        """Where an operand is contiguous across the lanes, its cache lines must last a while."""
        pairs = list(zip(self.nest.stages, self.lane_axes))
        for stage, along in pairs[-1:] if self.turn else pairs:
            across = (
                self.turn.across if self.turn else along and self._transposed_axis(stage, along)
            )
            if along and across and {along, across} <= set(self.nest.shared):
                for axis, size in zip((across, along), _TRANSPOSE_TILE):
                    if not axis.size.is_Integer or axis.size > size:
                        self.tiles[axis] = size

    def _tile_inside_lanes(self) -> None:
        """One stage's lanes on an outer shared axis must not spoil the others' memory order."""
        shared = self.nest.shared
        first = next((n for n, axis in enumerate(shared) if axis in self.lane_axes), len(shared))
        if len(self.nest.stages) > 1 and len(shared) - first == 2 and not self.tiles:
            for axis in shared[first:]:
                is_short = axis.size.is_Integer and axis.size < _TILE_UNIT
                self.tiles[axis] = int(axis.size) if is_short else _TILE_UNIT

    def _tile_column_folds(self) -> None:
        """A few rows at a time are folded in registers before the accumulators are touched."""
        (stage, *others), along = self.nest.stages, self.lane_axes[0]
        reduced = [stage.reduced_by(fold) for fold in stage.body.having("reduce")]
        if others or self.tiles or self.ordered or not along or not reduced:
            return
        rows = [axis for axis in stage.axes if all(axis.variable in each for each in reduced)]
        is_tall = rows and self.estimate(rows[-1].size) > 4 * _SHORT_FOLD
        if is_tall and all(along.variable not in each for each in reduced):
            self.tiles[rows[-1]] = _ROWS_AT_ONCE

    def _transposed_axis(self, stage: Loop, along: Axis) -> Axis | None:
        return None if self.ordered else transposed_axis(self.program, stage, along)

    def _parallel_axes(self) -> list[Axis]:
        """The outermost axes that give enough tasks. Those that need large partials come last."""
        free = [axis for axis in self.nest.shared if axis.variable not in self.ordered]
        chosen: list[Axis] = []
        for axis in sorted(free, key=self._needs_large_partials):
            tasks = self._tasks(chosen)
            is_even = tasks % self.threads == 0 and all(a.size.is_Integer for a in chosen)
            wanted = self.threads * (1 if self._needs_large_partials(axis) else _TASKS_PER_THREAD)
            if is_even or tasks >= wanted:
                break
            if axis in self.lane_axes and axis not in self.tiles:
                if axis.size.is_Integer and axis.size <= _TILE_UNIT:
                    continue
                self.tiles[axis] = self._tile_size(axis, tasks, self._longest_tile(axis))
            chosen.append(axis)
        return [axis for axis in free if axis in chosen]

    def _tasks(self, axes: Sequence[Axis]) -> int:
        """A symbolic size may well be smaller on later calls, so little is counted on."""
        trips = [self._outer_level(axis).trips for axis in axes]
        return math.prod(int(n) if n.is_Integer else min(self.estimate(n), 8) for n in trips)

    def _needs_large_partials(self, axis: Axis) -> bool:
        return any(
            self.estimate(fold.elements[0].buffer.numel) * self.threads * 16 > self.iterations
            for stage in self.nest.stages
            for fold in stage.body.having("reduce")
            if axis.variable in stage.reduced_by(fold)
        )

    def _tile_size(self, axis: Axis, tasks: int, longest: int) -> int:
        # Inside another loop, a tile is a strip of each row, and wide strips stream better.
        is_strip = any(a != axis for a in self.nest.shared if a.variable in self.ordered)
        is_strip |= (
            len(self.nest.stages) > 1 or axis != self.nest.shared[-1] or self._is_in_fold(axis)
        )
        per_thread = 1 if is_strip and axis.size.is_Integer else _TASKS_PER_THREAD
        count = math.ceil(self.threads * per_thread / tasks)
        return (
            min(math.ceil(self.estimate(axis.size) / count / _TILE_UNIT) * _TILE_UNIT, longest)
            or _TILE_UNIT
        )

    def _longest_tile(self, axis: Axis) -> int:
        """What the stages keep per lane should stay in the first cache."""
        inner = self.iterations // max(self.estimate(product(a.size for a in self.nest.shared)), 1)
        return max(_LONGEST_TILE // max(inner, 1) // _TILE_UNIT, 1) * _TILE_UNIT

    def _is_in_fold(self, axis: Axis) -> bool:
        """Whether there is an accumulator or a carry for each position along the axis."""
        return any(
            axis.variable not in (stage.reduced_by(fold) if fold.op == "reduce" else stage.scanned)
            for stage in self.nest.stages
            for fold in stage.body.having("reduce", "scan")
        )

    def _must_be_tiled(self, axis: Axis) -> bool:
        is_long = not axis.size.is_Integer or axis.size > self._longest_tile(axis)
        return is_long and (len(self.nest.stages) > 1 or self._is_in_fold(axis))

    def _can_split_scan(self) -> bool:
        stage, *others = self.nest.stages
        scans = stage.body.having("scan")
        if others or len(scans) != 1 or stage.body.having("reduce", "check", "as_index"):
            return False
        has_captures = len(scans[0].args) > len(scans[0].attrs[0].dtypes)
        in_place = not set(stage.reads).isdisjoint(stage.writes)
        length = next(self.estimate(a.size) for a in stage.axes if a.variable in stage.scanned)
        return not has_captures and not in_place and length >= _LONGEST_TILE

    def _window(self, axis: Axis) -> tuple[Expr, Expr]:
        """Where the part of the axis that a stage walks starts, and its greatest length."""
        if axis not in self.tiles:
            return ZERO, axis.size
        return Variable(f"{axis.variable}_tile"), as_expr(self.tiles[axis])

    def _outer_level(self, axis: Axis) -> Level:
        step = self.tiles.get(axis, 1)
        variable = self._window(axis)[0] if axis in self.tiles else axis.variable
        return Level(axis.variable, variable, ZERO, axis.size, step, _trips(axis.size, step))

    def _inner_level(self, axis: Axis, step: int) -> Level:
        start, length = self._window(axis)
        divides = lambda n: n == 1 or (axis.size.is_Integer and axis.size % n == 0)
        end = start + length
        if axis in self.tiles and not divides(length):
            end = Min(end, axis.size)
        trips = _trips(length, step)
        return Level(axis.variable, axis.variable, start, end, step, trips, not divides(step))

    def _stage_plan(
        self,
        stage: Loop,
        along: Axis | None,
        outer: tuple[Level, ...],
        parallel: int,
        fixed: set[Axis],
    ) -> StagePlan:
        if self.turn and stage is not self.nest.stages[-1]:
            tile = tuple(self._inner_level(axis, 1) for axis in self.turn)
            return StagePlan(tile, self.turn.along.variable, self.width, {}, transposes=True)
        lanes = lane_count(self.program, stage, along, self.width) if along else 1
        across = along and self._transposed_axis(stage, along)

        def rank(axis: Axis) -> int:
            if axis == along:
                return 2
            return 3 if along and self._folds_in_registers(stage, axis, along) else axis == across

        axes = sorted((axis for axis in stage.axes if axis not in fixed), key=rank)
        plain = [self._inner_level(axis, lanes if axis == along else 1) for axis in axes]
        levels = tuple(_refined(stage, level, level is plain[-1]) for level in plain)
        variable = along.variable if along else None
        states = memory.states(stage, outer + levels, parallel, variable)
        return StagePlan(levels, variable, lanes, states)

    def _folds_in_registers(self, stage: Loop, axis: Axis, along: Axis) -> bool:
        """Whether a reduced axis goes inside the lanes, which it can if few streams result."""
        reduced = [stage.reduced_by(fold) for fold in stage.body.having("reduce")]
        if not any(axis.variable in each and along.variable not in each for each in reduced):
            return False
        is_streamed = any(
            axis.variable in variables(access.attrs[0].offset)
            and reuse(self.program, stage, access) < _SHORT_FOLD
            for access in stage.body.having("load", "store")
        )
        length = self._window(axis)[1]
        is_short = length.is_Integer and length <= _SHORT_FOLD
        return axis.variable not in self.ordered and (is_short or not is_streamed)


def _refined(stage: Loop, level: Level, is_innermost: bool) -> Level:
    """A masked tail is slow on some CPUs, and so is a short loop around very little work."""
    can_repeat = not (
        stage.overwrites
        or stage.body.having("reduce", "scan")
        or set(stage.reads) & set(stage.writes)
    )
    if level.is_ragged and can_repeat and level.end.is_Integer and level.end > level.step:
        return level._replace(is_ragged=False, steps_back=True)
    length = level.end - level.start
    is_short = length.is_Integer and 1 < level.trips <= _SHORT_FOLD and not level.is_ragged
    is_light = level.trips * _cost_per_iteration(stage) <= _MOST_UNROLLED if is_short else False
    return level._replace(is_unrolled=bool(is_innermost and is_light and level.step == 1))


def _cost_per_iteration(stage: Loop) -> int:
    return stage.body.cost + len(stage.body.reads) + 2 * len(stage.body.having("store"))


def _trips(length: Expr, step: int) -> Expr:
    return length if step == 1 else simplify(FloorDiv(length + step - 1, step))
