"""Schedules one fused nest: ranks each stage's walks, blocks the shared axes, and applies both."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...index import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Variable,
    ceil_div,
    product,
    simplify,
    stride_of,
)
from ...ir import Axis, Buffer, Level, Loop, Mark, Nest
from ...ir.level import THREAD_COUNT
from ...ir.tree import WORK_PER_CYCLE, WORK_PER_THREAD, Choice
from ..context import Context
from ..dots import dot_in
from ..scratch import shrunk
from ..split import split_reductions, split_scans
from .blocks import Blocker, Blocking
from .caching import hints_for
from .cost import Ranked, ranked
from .pack import packed, transposed
from .profile import Profile
from .stage import StageBuilder, levels_of
from .tiles import on_tiles, tiled_tree, with_longer_rows, with_packed_weights
from .walks import Walk

_CHUNK_CYCLES, _CHUNKING_SHARE, _MOST_CHUNKS_PER_THREAD = 200, 0.01, 16
_LONG_ROW = 96
_LONG_SCAN = 4096
_SCAN_UNIT = 64  # a multiple of every number of lanes


class Planned(NamedTuple):
    tree: Nest
    copies: list[Loop]  # of operands, to be made before it
    work: Expr
    choices: tuple[Choice, ...]


def chunk_count(tasks: Expr, work: Expr, per_thread: int = 1) -> Expr:
    worthwhile = simplify(Min(tasks, FloorDiv(work, WORK_PER_THREAD)))
    return Min(THREAD_COUNT * per_thread, simplify(Max(worthwhile, 1)))


def chunks_per_thread(context: Context, work: Expr, partials: Expr = ZERO) -> int:
    """As many as cost next to nothing. Each has `partials` elements, which one thread folds."""
    if not partials.is_Integer:  # A later call may have far more.
        return 1
    threads = max(context.machine.threads, 2)
    cycles = context.estimate(work) / WORK_PER_CYCLE / threads
    affordable = cycles * _CHUNKING_SHARE / (_CHUNK_CYCLES + threads * int(partials) / 2)
    return min(max(int(affordable), 1), _MOST_CHUNKS_PER_THREAD)


def plan_nest(context: Context, nest: Nest, rank: int = 0) -> Planned:
    """`rank` says which of the costliest stage's candidates to take."""
    if _is_outermost(context) and (joined := with_longer_rows(context, nest)):
        planned = _Planner(context, joined, rank).planned()
        if any(level.is_dot for level in planned.tree.all_levels):
            return planned
    return _Planner(context, nest, rank).planned()


def _is_outermost(context: Context) -> bool:
    return context.has_lanes and context.repeats == 1 and not context.changing


class _Planner:
    def __init__(self, context: Context, nest: Nest, rank: int) -> None:
        self.context, self.nest, self.rank = context, nest, rank
        self.profiles: list[Profile] = []
        self.rankings: list[list[Ranked]] = []

    def planned(self) -> Planned:
        context, nest = self.context, self.nest
        self._rank({})
        costliest = max(self.rankings, key=lambda ranking: ranking[0].cycles)
        costliest.insert(0, costliest.pop(min(self.rank, len(costliest) - 1)))
        choices = tuple(Choice(str(each.walk), each.cost) for each in costliest)
        work: Expr = sum(map(_work, self.profiles, (ranking[0] for ranking in self.rankings)))
        walks = [ranking[0].walk for ranking in self.rankings]
        if len(walks) == 1:
            nest, walks = transposed(nest, self.profiles[0], walks[0])
            self.nest, self.profiles = nest, self.profiles * len(walks)
        is_small = work.is_Integer and work < 2 * WORK_PER_THREAD
        has_threads = context.has_threads and not is_small
        blocks = Blocker(context, nest, self.profiles, walks).blocks(has_threads)
        if len(walks) > 1 and any(walk.jams for walk in walks):
            self._rank(blocks.tiles)
            walks = [w if w.jams else _fitting(r, blocks) for w, r in zip(walks, self.rankings)]
        pack = lambda stage, w: (with_packed_weights if w.dot else packed)(context, stage, w)
        copies, stages = zip(*map(pack, nest.stages, walks))
        self.nest = Nest.of(nest.shared, stages, nest.locals) if any(copies) else nest
        if (
            has_threads
            and blocks.tasks < max(context.machine.threads, 2)
            and self._can_split_scan()
        ):
            tree = self._scan_in_parts(walks[0], work)
        else:
            tree = self._blocked(walks, blocks, work)
        return Planned(tree, [loop for each in copies for loop in each], work, choices)

    def _rank(self, lengths: Mapping[Variable, int]) -> None:
        """A stage with lanes across the rows lays its locals out so, which later ones pay for."""
        nest = self.nest
        fixed = [axis.variable for axis in nest.shared] if len(nest.stages) > 1 else []
        found = [self._rank_in_turn(lengths, fixed, ())]
        if any(
            ranking[0].walk.along in fixed and len(stage.axes) > len(fixed)
            for stage, ranking in zip(nest.stages, found[0][1])
        ):
            found.append(self._rank_in_turn(lengths, fixed, avoided=fixed))
        self.profiles, self.rankings = min(found, key=lambda each: sum(r[0].cost for r in each[1]))

    def _rank_in_turn(
        self,
        lengths: Mapping[Variable, int],
        fixed: Sequence[Variable],
        avoided: Sequence[Variable],
    ) -> tuple[list[Profile], list[list[Ranked]]]:
        """Each stage takes its cheapest walk, given the layouts that earlier ones have left."""
        nest, earlier = self.nest, self.rankings
        written = {buffer for stage in nest.stages for buffer in stage.writes}
        inner: dict[Buffer, int | None] = dict.fromkeys(nest.locals)
        longest = max(
            (self.context.estimate(s.iterations) for s in nest.stages if not s.is_product),
            default=0,
        )
        profiles, rankings = list[Profile](), list[list[Ranked]]()
        for number, stage in enumerate(nest.stages):
            # Lanes across long rows would make each row leave the cache before the next stage.
            is_minor = self.context.estimate(stage.iterations) * _LONG_ROW <= longest
            is_minor &= not any(each[0].walk.along in fixed for each in rankings)
            is_settled = earlier and earlier[number][0].walk.jams
            profile = Profile(
                self.context, stage, written, dict(inner), {} if is_settled else lengths
            )
            ranking = earlier[number] if is_settled else self._ranked(profile, fixed, is_minor)
            if avoided and not is_settled and len(stage.axes) > len(fixed):
                ranking = sorted(ranking, key=lambda each: each.walk.along in avoided)
            profiles.append(profile)
            rankings.append(ranking)
            along = ranking[0].walk.along
            for buffer, offset in stage.body.writes:
                if buffer in inner and along and (stride := stride_of(offset, along)):
                    inner[buffer] = self.context.estimate(stride)
        return profiles, rankings

    def _ranked(self, profile: Profile, fixed: Sequence[Variable], is_minor: bool) -> list[Ranked]:
        context = self.context
        found = _is_outermost(context) and dot_in(
            profile.loop, self.nest, context.program, context.machine
        )
        if found and not found.is_split:
            return on_tiles(profile, found)
        tiles = on_tiles(profile, found) if found else []
        return sorted([*ranked(profile, fixed, is_minor), *tiles], key=lambda each: each.cost)

    def _blocked(self, walks: Sequence[Walk], blocks: Blocking, work: Expr) -> Nest:
        nest = self.nest
        outer: list[Level] = []
        windows: dict[Variable, Level | None] = {}
        for axis in blocks.parallel + blocks.serial:
            level, window = Level.over(axis, Mark.SERIAL), None
            if axis.variable in blocks.tiles:
                level, window = level.tiled("tile", blocks.tiles[axis.variable])
            outer.append(level.but(mark=Mark.DISTRIBUTED) if axis in blocks.parallel else level)
            windows[axis.variable] = window
        left = {a.variable: windows.get(a.variable, Level.over(a)) for a in nest.shared}
        spans = {v: (window.start, window.length) for v, window in left.items() if window}
        stages, smaller = shrunk(nest, spans, lambda number, v: v == walks[number].along)
        finishes: list[Nest] = []
        shared = [buffer for buffer in nest.locals if buffer not in smaller]
        if blocks.parallel:
            tasks = product(level.trips for level in outer[: len(blocks.parallel)])
            kept = [_kept_apart(stage, blocks) for stage in nest.stages]
            sizes = (product(a.size for a in axes) for each in kept for axes in each.values())
            several = chunks_per_thread(self.context, work, sum(sizes, ZERO))
            count = chunk_count(tasks, work, several)
            outer.insert(0, Level.over(Axis(Variable("chunk"), count), Mark.THREADS))
            for number, stage in enumerate(stages):
                apart = {n: [outer[0], *map(Level.over, axes)] for n, axes in kept[number].items()}
                stages[number] = self._with_partials(stage, apart, finishes, shared)
        children = self._children(stages, walks, outer, windows, list(smaller.values()))
        tree = Nest(tuple(outer), children, tuple(smaller.values()))
        return Nest((), (tree, *finishes), tuple(shared))

    def _children(
        self,
        stages: Sequence[Loop],
        walks: Sequence[Walk],
        outer: Sequence[Level],
        windows: Mapping[Variable, Level | None],
        local: Sequence[Buffer] = (),
    ) -> tuple[Nest, ...]:
        inner = []
        for stage, profile, walk in zip(stages, self.profiles, walks):
            own = {
                a.variable: windows.get(a.variable, Level.over(a, Mark.SERIAL)) for a in stage.axes
            }
            inner.append(levels_of(profile, walk, {v: each for v, each in own.items() if each}))
        hints = hints_for(self.context, self.nest, stages, outer, inner)
        hinted = (dataclasses.replace(stage, hints=each) for stage, each in zip(stages, hints))
        depths = dict.fromkeys(local, len(outer))
        return tuple(
            tiled_tree(profile, walk, stage, levels)
            if walk.dot
            else StageBuilder(profile, walk, stage, depths).tree(tuple(outer), levels)
            for profile, walk, stage, levels in zip(self.profiles, walks, hinted, inner)
        )

    def _with_partials(
        self, stage: Loop, apart: dict[int, list[Level]], finishes: list[Nest], local: list[Buffer]
    ) -> Loop:
        """Each chunk folds its own share of a reduction, and one thread then folds the shares."""
        body, made = split_reductions(stage.body, apart, self.context.allocate)
        for number, finish in made.items():
            local += finish.partials
            axes = tuple(level.axis for level in apart[number])
            finishes.append(self._serial(Loop(axes, finish.body)))
        return dataclasses.replace(stage, body=body)

    def _serial(self, loop: Loop) -> Nest:
        context = self.context.but(has_threads=False, changing=frozenset(loop.reads))
        return plan_nest(context, Nest.of(loop.axes, [loop])).tree

    def _can_split_scan(self) -> bool:
        stage, *others = self.nest.stages
        scans = stage.body.having("scan")
        if others or len(scans) != 1 or stage.body.having("reduce", "check", "as_index"):
            return False
        has_masks = any(len(store.args) > 1 for store in stage.body.having("store"))
        in_place = not set(stage.reads).isdisjoint(stage.writes)
        return not (has_masks or in_place) and self.profiles[0].count(stage.scanned) >= _LONG_SCAN

    def _scan_in_parts(self, walk: Walk, work: Expr) -> Nest:
        """There is one more part than threads: the first needs no prefix, the last no total."""
        (stage,), index = self.nest.stages, Variable("part")
        (axis,) = [each for each in stage.axes if each.variable in stage.scanned]
        wanted = chunk_count(axis.size, work) + 1
        length = _SCAN_UNIT * Max(ceil_div(axis.size, wanted * _SCAN_UNIT), 1)
        part = Axis(index, ceil_div(axis.size, length))
        others = [each for each in stage.axes if each != axis]
        split = split_scans(stage, part, length, others, self.context.allocate, finishes_first=True)
        window = {axis.variable: Level.window(axis, Mark.SERIAL, index * length, length)}
        every, count = Level.over(part, Mark.THREADS), Max(part.size - 1, 1)
        first, later = every.but(end=count, length=count), every.but(start=ONE, length=count)
        in_parts = lambda level, loop: Nest(
            (level,), self._children([loop], [walk], [level], window)
        )
        (totals,), (prefixes,) = split.totals, split.prefixes
        children = in_parts(first, totals), self._serial(prefixes), in_parts(later, split.rest)
        return Nest(
            (), children, (*prefixes.writes, *(b for b in totals.writes if b not in stage.writes))
        )


def _kept_apart(stage: Loop, blocks: Blocking) -> dict[int, list[Axis]]:
    """For each reduction over a distributed axis, the axes of its result."""
    distributed, apart = {axis.variable for axis in blocks.parallel}, {}
    for number, fold in stage.body.numbered():
        if fold.op == "reduce" and distributed & (reduced := stage.reduced_by(fold)):
            apart[number] = [axis for axis in stage.axes if axis.variable not in reduced]
    return apart


def _work(profile: Profile, best: Ranked) -> Expr:
    each = max(round(best.cycles * WORK_PER_CYCLE / profile.iterations), 1)
    return profile.loop.iterations * each


def _fitting(ranking: Sequence[Ranked], blocks: Blocking) -> Walk:
    """The best walk that does not jam, and whose panels do not straddle the tiles."""
    return next(
        walk
        for _, walk, _ in ranking
        if not walk.jams and not (walk.has_panels and blocks.tiles.get(walk.along, 0) % walk.lanes)
    )
