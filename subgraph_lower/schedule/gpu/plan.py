"""Turns each nest into grids: one if its stages can share programs, and else several."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from ...index import Variable, variables
from ...ir import Axis, Buffer, Element, Level, Loop, Nest, Program, unique
from ...ir.align import align, still_shared
from ...ir.attention import Attention
from ...ir.axes import merge_axes, retraced
from ...machine import Machine
from ..context import Context
from ..split import split_reductions, split_scans
from .attention import plan_attention
from .grids import AxisTile, Coverage, Grid, folded_axes, with_workspace
from .online import with_online_softmax
from .rewrite import flattened, recomputed, with_checks_outside_scans
from .scatters import in_repeatable_order
from .sequences import plan_sequence
from .tiles import SERIAL_ITERATIONS, Tiler, with_alternatives

_LEAST_OCCUPANCY = 0.8
_TUNED_ITERATIONS = 16 * SERIAL_ITERATIONS  # less takes the time of a launch, whatever the blocks


def schedule(
    program: Program, machine: Machine, runs_on: Callable[[torch.device], bool], tunes: bool
) -> Program:
    """If it `tunes`, large grids get several variants for the runtime to time."""
    serial, steps = itertools.count(), list[Any](program.steps)
    planners: dict[int, _Planner] = {}
    for number, step in enumerate(program.steps):
        if isinstance(step, Attention) and runs_on(step.device):
            steps[number] = dataclasses.replace(
                step, tiling=plan_attention(program, machine, step, tunes)
            )
        elif isinstance(step, Nest) and runs_on(step.device):
            context = Context(program, machine, step.device, serial)
            if step.is_sequential:
                steps[number] = plan_sequence(context, step)
            elif number - 1 in planners and planners[number - 1].absorbs(step):
                planners[number], steps[number - 1] = planners.pop(number - 1), None
            else:
                planners[number] = _Planner(context, step, tunes)
    for number, planner in planners.items():
        steps[number] = planner.finish()
    return program.with_steps(step for step in steps if step is not None)


class _Tail(NamedTuple):
    """A loop that combines partial results, and small ones that follow it."""

    stages: Sequence[Loop]
    shared: frozenset[Variable]


class _Planner:
    """The loops that combine partial results are planned last, so that small work can join them."""

    def __init__(self, context: Context, nest: Nest, tunes: bool) -> None:
        self.context, self.program, self.tunes = context, context.program, tunes
        self.results = set(nest.writes)
        self.grids: list[Grid] = []
        self.tails: list[_Tail] = []
        stages = [with_checks_outside_scans(stage) for stage in nest.stages]
        stages = [each for stage in stages for each in in_repeatable_order(context, stage)]
        shared = [axis.variable for axis in nest.shared]
        stays_apart = len(stages) == 1 or len(stages) > len(nest.stages)
        if stays_apart or not self._add_together(stages, shared, nest.locals):
            for stage in with_online_softmax(recomputed(stages, nest.locals)):
                if not self._joins_a_tail(stage):
                    self._add_tails()
                    self._add_alone(merge_axes([stage])[0])

    def absorbs(self, following: Nest) -> bool:
        if len(following.stages) > 1 or not self._joins_a_tail(following.stages[0]):
            return False
        self.results.update(following.writes)
        return True

    def finish(self) -> Nest:
        self._add_tails()
        grids = tuple(grid.tree() for grid in self.grids)
        stored = unique(buffer for grid in grids for buffer in grid.writes)
        return with_workspace(grids, (buffer for buffer in stored if buffer not in self.results))

    def _joins_a_tail(self, stage: Loop) -> bool:
        """A mean's division, say, would otherwise cost a launch of its own."""
        writes = lambda tail: {buffer for each in tail.stages for buffer in each.writes}
        needed = [tail for tail in self.tails if not writes(tail).isdisjoint(stage.reads)]
        touched = {b for t in self.tails for s in (stage, *t.stages) for b in s.reads}
        if len(needed) != 1 or touched.union(*map(writes, self.tails)).intersection(stage.writes):
            return False
        is_small = self.program.estimate(stage.iterations) <= SERIAL_ITERATIONS
        if not is_small or stage.overwrites or stage.body.having("reduce", "scan"):
            return False
        stages, shared, stage = align(*needed[0], stage, lambda b: self.program.estimate(b.numel))
        shared &= {axis.variable for axis in stage.axes}
        for earlier in stages:
            shared = still_shared(shared, earlier, stage)
        first, *others = stages = [*stages, stage]
        if any(len(each.axes) != len(shared) for each in others):
            return False
        if any(first.reduced_by(fold) & shared for fold in first.body.having("reduce")):
            return False
        self.tails[self.tails.index(needed[0])] = _Tail(stages, shared)
        return True

    def _add_tails(self) -> None:
        tails, self.tails = self.tails, []
        for tail in tails:
            if len(tail.stages) == 1 or not self._add_together(tail.stages, tail.shared, ()):
                for stage in tail.stages:
                    self._add_alone(stage)
                    self._add_tails()

    def _add_together(
        self, stages: Sequence[Loop], shared: Collection[Variable], local: Collection[Buffer]
    ) -> bool:
        tiler = Tiler(self.context, stages, shared)
        grid = tiler.grid()
        if tiler.is_starved or _misplaced_loop(grid):
            return False
        stages = recomputed(stages, set(local) - _in_registers(grid, local))
        if any(grid.inner_loops(stage) for stage in stages):
            stages = with_online_softmax(stages)
        grid = dataclasses.replace(grid, stages=tuple(stages))
        self._add(dataclasses.replace(grid, registers=_in_registers(grid, local)))
        return True

    def _add_alone(self, stage: Loop) -> None:
        tiler = Tiler(self.context, [stage], (axis.variable for axis in stage.axes))
        grid = tiler.grid()
        if _is_better_flat(tiler, grid):
            return self._add_alone(flattened(stage, [Axis(t.variable, t.size) for t in grid.tiles]))
        while loop := _misplaced_loop(grid):
            spread = lambda tile: tile._replace(coverage=Coverage.SPREAD, splits=1)
            tiles = [spread(tile) if tile.variable == loop else tile for tile in grid.tiles]
            grid = dataclasses.replace(grid, tiles=tuple(tiles))
        for tile in grid.tiles:
            if tile.is_shared_out and tile.variable in stage.scanned:
                part, others = Axis(tile.part, tile.parts), [t for t in grid.tiles if t != tile]
                axes = [Axis(t.variable, t.size) for t in others]
                *firsts, stage = split_scans(stage, part, tile.block, axes, self.context.allocate)
                for totals, prefixes in zip(*firsts):
                    self.grids.append(dataclasses.replace(grid, stages=(totals,)))
                    self._add_alone(prefixes)
        self._add(dataclasses.replace(grid, stages=(stage,)))

    def _add(self, grid: Grid) -> None:
        folded = frozenset().union(*itertools.starmap(folded_axes, grid.folds()))
        stages, finishes = zip(*(self._with_partials(s, grid.tiles) for s in grid.stages))
        grid = dataclasses.replace(grid, stages=stages)
        iterations = max(self.program.estimate(stage.iterations) for stage in stages)
        if self.tunes and iterations >= _TUNED_ITERATIONS:
            # These blocks have settled the size of the workspace.
            fixed = [
                t.variable
                for t in grid.tiles
                if t.coverage is Coverage.SPREAD and t.variable in folded
            ]
            grid = with_alternatives(grid, fixed)
        self.grids.append(grid)
        for finish in itertools.chain(*finishes):
            self.tails.append(_Tail([finish], frozenset(axis.variable for axis in finish.axes)))

    def _with_partials(self, stage: Loop, tiles: Sequence[AxisTile]) -> tuple[Loop, list[Loop]]:
        """The stage with each program storing its own totals, and the loops that combine them."""
        apart, own = {}, [tile for tile in tiles if Axis(tile.variable, tile.size) in stage.axes]
        for number, fold in stage.body.numbered():
            reduced = stage.reduced_by(fold) if fold.op == "reduce" else frozenset()
            if parts := [
                Axis(t.part, t.parts) for t in own if t.variable in reduced and t.is_shared_out
            ]:
                kept = [Axis(t.variable, t.size) for t in own if t.variable not in reduced]
                apart[number] = list(map(Level.over, parts + kept))
        body, made = split_reductions(stage.body, apart, self.context.allocate)
        # A finish is tiled in its turn, and its axes must not be named like its own parts.
        names = {tile.part: Variable(f"{tile.variable}_totals") for tile in tiles}
        finishes = []
        for number, finish in made.items():
            axes = tuple(level.axis for level in apart[number])
            renamed = [Axis(names.get(variable, variable), size) for variable, size in axes]
            finishes.append(retraced(Loop(axes, finish.body), renamed, names))
        return dataclasses.replace(stage, body=body), finishes


def _is_better_flat(tiler: Tiler, grid: Grid) -> bool:
    """Rows that fit no block waste lanes, and those of odd length cannot be loaded as vectors."""
    if len(grid.tiles) < 2 or any(grid.folds()) or len(tiler.contiguous) > 1:
        return False
    if not all(tile.size.is_Integer and tile.size > 0 for tile in grid.tiles):
        return False
    return tiler.occupancy < _LEAST_OCCUPANCY or grid.tiles[-1].size % 4 != 0


def _misplaced_loop(grid: Grid) -> Variable | None:
    """A reduced axis whose loop would make some fold keep a state for each of another's trips."""
    scanned = frozenset().union(*(stage.scanned for stage in grid.stages))
    for stage, fold in grid.folds():
        loops = [tile.variable for tile in grid.outer_loops + grid.inner_loops(stage)]
        folded = folded_axes(stage, fold)
        for outer, inner in itertools.pairwise(loops):
            if outer in folded and inner not in folded:
                return outer if inner in scanned else inner
    return None


def _reloads(grid: Grid) -> dict[int, set[Buffer]]:
    """By stage, what it must read from memory although an earlier stage computed it."""
    at_hand: set[Element] = set()
    written: set[Buffer] = set()
    found = {}
    for number, stage in enumerate(grid.stages):
        if missed := {r.buffer for r in stage.body.reads if r not in at_hand} & written:
            found[number] = missed
        loops = {tile.variable for tile in grid.inner_loops(stage)}
        stores = [s.attrs[0] for s in stage.body.having("store") if len(s.args) == 1 and not loops]
        results = [e for fold in stage.body.having("reduce") for e in fold.elements]
        at_hand.update(
            stores, (each for each in results if loops.isdisjoint(variables(each.offset)))
        )
        written.update(stage.writes)
    return found


def _in_registers(grid: Grid, local: Collection[Buffer]) -> frozenset[Buffer]:
    written = frozenset(buffer for stage in grid.stages for buffer in stage.writes)
    return written.intersection(local).difference(*_reloads(grid).values())
