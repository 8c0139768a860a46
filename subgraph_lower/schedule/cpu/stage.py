"""Applies a walk: one loop becomes the levels that run it, under a nest's outer ones."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from ...index import Max, Min, Mod, Variable, as_expr, product, simplify, symbols
from ...ir import (
    Buffer,
    Instruction,
    Leaf,
    Level,
    Loop,
    Mark,
    Nest,
    Replay,
    TracingOpsHandler,
    combiners,
)
from ...ir.level import THREAD_COUNT
from ..split import split_reductions
from .blocks import panel_columns, transposed_axis
from .caching import next_weights
from .profile import Profile
from .walks import STRIP, Slab, Walk

_LONGEST_FLOAT32_SUM = 4096  # terms per accumulator; past that its rounding errors would show
_WORTH_DRAINING = 8  # terms

Levels = tuple[Level, ...]
Branch = tuple[Levels, Levels]  # levels for here, and levels that go innermost


def levels_of(profile: Profile, walk: Walk, windows: Mapping[Variable, Level]) -> list[Level]:
    """In the walk's order, before any is cut. `windows` has the axes that are left to the stage."""
    across = walk.across or (not walk.packed and transposed_axis(profile, walk.along))
    others = [v for v in windows if v not in (*dict(walk.jams), walk.along, *walk.inside)]
    others.sort(key=lambda variable: variable == across)
    jammed = sorted(dict(walk.jams), key=lambda variable: -profile.sizes[variable])
    order = [*others, *jammed, walk.along, *walk.inside]
    levels = [windows[variable] for variable in order if variable and variable in windows]
    return [_marked(profile.loop, walk, level) for level in levels]


def _marked(loop: Loop, walk: Walk, level: Level) -> Level:
    if walk.across and level.variable in (walk.across, walk.along):
        return level.but(mark=Mark.SQUARES)
    if level.variable in walk.unrolled and (level.end - level.start).is_Integer:
        return level.but(mark=Mark.UNROLLED)
    if level.variable != walk.along:
        return level
    level = level.but(mark=Mark.LANES, lanes=as_expr(walk.lanes))
    # A masked tail is slow on some processors.
    has_state = loop.overwrites or loop.body.having("reduce", "scan")
    can_repeat = not has_state and set(loop.reads).isdisjoint(loop.writes)
    is_long = level.end.is_Integer and level.start == 0 and level.end > walk.lanes
    return level.but(overlaps=True) if level.is_ragged and can_repeat and is_long else level


@dataclasses.dataclass
class StageBuilder:
    profile: Profile
    walk: Walk
    loop: Loop
    depths: Mapping[Buffer, int]

    def tree(self, outer: Levels, levels: Sequence[Level]) -> Nest:
        walk, jams = self.walk, dict(self.walk.jams)
        leading: list[Level] = []
        branches: list[list[Branch]] = []
        trailing: list[Level] = []
        if walk.slab:
            leading, levels = _around_slabs(walk, walk.slab, levels)
        for level in levels:
            if level.variable in jams:
                branches.append(_jammed(level, jams[level.variable]))
            elif level.variable == walk.along and walk.has_panels:
                most = panel_columns(self.profile, walk)
                if most and self.profile.context.estimate(level.length) > most:
                    block, level = level.tiled("block", most)
                    leading.insert(0, block)
                branches.append(_in_panels(level, self.profile.context.machine.lanes))
            elif level.variable == walk.strip and level.length != STRIP:
                strips, level = level.tiled("strip", STRIP)
                leading.append(strips)
                trailing.append(level)
            else:
                is_row = walk.slab and level.variable in walk.slab.rows
                is_inner = level.variable in walk.walked and not is_row
                (trailing if is_inner else leading).append(level)
        if not branches:
            return self._chain(outer, (*leading, *trailing))
        return Nest(tuple(leading), self._branches((*outer, *leading), branches, tuple(trailing)))

    def _branches(
        self, path: Levels, pending: list[list[Branch]], last: Levels
    ) -> tuple[Nest, ...]:
        if not pending:
            # The inner jam's operands stay in registers throughout, so it is the shorter one.
            jams = dict(self.walk.jams)
            order = lambda x: (True, -int(x.length)) if x.variable in jams else (False, 0)
            return (self._chain(path, tuple(sorted(last, key=order))),)
        return tuple(
            Nest(here, self._branches(path + here, pending[1:], last + inner))
            for here, inner in pending[0]
        )

    def _chain(self, path: Levels, levels: Levels) -> Nest:
        """Reductions stay in registers over inner levels, and drain into what outlives them."""
        loop = dataclasses.replace(self.loop, axes=())
        folds = {n: each for n, each in loop.body.numbered() if each.op == "reduce"}
        for fold in filter(_is_float32_sum, folds.values()):
            levels = self._with_short_runs(Leaf(loop, path + levels, self.depths), fold, len(path))
        leaf = Leaf(loop, path + levels, self.depths)
        jams = dict(self.walk.jams)
        is_rest = any(x.length < jams[x.variable] for x in levels if x.variable in jams)
        if self.walk.has_panels and not is_rest:  # Earlier rows have fetched what the rest would.
            ahead = next_weights(self.profile.context, leaf)
            loop = dataclasses.replace(loop, hints=loop.hints._replace(prefetches=tuple(ahead)))
        starts = {n: self._drain_depth(leaf, fold, len(path)) for n, fold in folds.items()}
        apart = {
            n: [x for d, x in enumerate(leaf.path) if d >= start and d not in leaf.folded(folds[n])]
            for n, start in starts.items()
            if start is not None
        }
        body, finishes = split_reductions(loop.body, apart, self.profile.context.allocate)
        depths, drains = dict(self.depths), defaultdict(list)
        for number, finish in finishes.items():
            start = starts[number]
            assert start is not None
            depths.update(dict.fromkeys(finish.partials, start))
            around = (*leaf.path[:start], *apart[number])
            drain = _wide_enough(Leaf(Loop((), finish.body), around, depths))
            drains[start].append((Nest(tuple(apart[number]), (drain,)), finish.partials))
        node: Nest | Loop = _wide_enough(
            Leaf(dataclasses.replace(loop, body=body), leaf.path, depths)
        )
        end = len(leaf.path)
        for start in sorted(drains, reverse=True):
            after, partials = zip(*drains[start])
            node = Nest((), (Nest(leaf.path[start:end], (node,)), *after), sum(partials, ()))
            end = start
        return Nest(leaf.path[len(path) : end], (node,))

    def _run(self, leaf: Leaf, fold: Instruction, first: int) -> list[int]:
        """The innermost levels that are all folded, jammed trips aside, from the outermost."""
        folded, run = leaf.folded(fold), []
        lanes = next((d for d in folded if leaf.path[d].mark is Mark.LANES), len(leaf.path))
        for depth in reversed(range(first, len(leaf.path))):
            if depth in folded:
                run.append(depth)
            elif leaf.path[depth].variable not in dict(self.walk.jams) and depth < lanes:
                break
        return run[::-1]

    def _with_short_runs(self, leaf: Leaf, fold: Instruction, first: int) -> Levels:
        """Tiles a long sum, so that float64 is needed only for the tiles' totals."""
        levels, budget = list(leaf.path), _LONGEST_FLOAT32_SUM
        for depth in reversed(self._run(leaf, fold, first)):
            level = levels[depth]
            if THREAD_COUNT in symbols(level.passes):
                break
            if not level.passes.is_Integer or level.passes > budget:
                is_scanned = level.variable in leaf.settled_by(leaf.loop.scanned)
                if budget >= 2 * _WORTH_DRAINING and not is_scanned and level.step == 1:
                    levels[depth : depth + 1] = level.tiled("run", budget // 2 * int(level.lanes))
                break
            budget //= max(int(level.passes), 1)
        return tuple(levels[first:])

    def _drain_depth(self, leaf: Leaf, fold: Instruction, first: int) -> int | None:
        run, folded, scope = self._run(leaf, fold, first), leaf.folded(fold), leaf.scope(fold)
        if not run:
            return None
        if _is_float32_sum(fold) and not _is_short(leaf, folded):
            tails = (run[n:] for n in range(len(run)))
            short = next((each for each in tails if _is_short(leaf, each)), [])
            has_lanes = all(leaf.path[d].mark is not Mark.LANES for d in run if d not in short)
            if (
                short
                and has_lanes
                and math.prod(leaf.path[d].passes for d in short) >= _WORTH_DRAINING
            ):
                return short[0]
        return run[0] if any(depth not in folded for depth in range(scope, run[0])) else None


def _around_slabs(walk: Walk, slab: Slab, levels: Sequence[Level]) -> tuple[list[Level], Levels]:
    """The levels that go from one slab to the next, and those within one."""
    own = {level.variable: level for level in levels}
    outer = [own.pop(v) for v in list(own) if v not in walk.walked]
    assert walk.along
    if own[walk.along].length > walk.lanes:
        block, own[walk.along] = own[walk.along].tiled("block", walk.lanes)
        outer.append(block)
    for number, variable in enumerate(walk.inside):
        each = math.prod(int(own[v].length) for v in walk.inside[number + 1 :])
        if variable in walk.unrolled or each * own[variable].length <= slab.terms:
            break
        if each < slab.terms:
            slabs, own[variable] = own[variable].tiled("slab", slab.terms // each)
            outer.append(slabs)
            break
        outer.append(own.pop(variable))
    return outer, tuple(own.values())


def _split(level: Level, count: int) -> tuple[Level | None, Level | None]:
    """The part of a level that whole groups of `count` cover, and the rest."""
    rest = simplify(Mod(level.size, count))
    whole = level.size - rest
    if rest == 0:
        return level, None
    if level.length == level.size:
        main, tail = level.but(end=whole, length=whole), level.but(start=whole)
    else:
        main = level.but(end=Min(level.start + level.length, whole))
        tail = level.but(start=Max(level.start, whole))
    return None if whole == 0 else main, tail.but(
        length=rest if rest.is_Integer else as_expr(count)
    )


def _groups(level: Level, name: str, count: int) -> tuple[Level, Level]:
    outer, inner = level.tiled(name, count)
    return outer, inner.but(end=outer.variable + count)


def _jammed(level: Level, count: int) -> list[Branch]:
    main, tail = _split(level, count)
    branches: list[Branch] = []
    for part in filter(None, (main, tail)):
        if part is main or part.size.is_Integer:
            outer, inner = _groups(part, "jam", count if part is main else int(part.length))
            branches.append(((outer,), (inner.but(mark=Mark.UNROLLED),)))
        else:
            branches.append(((part,), ()))
    return branches


def _in_panels(level: Level, width: int) -> list[Branch]:
    lanes = int(level.lanes)
    main, tail = _split(level, lanes)
    branches: list[Branch] = [(_groups(main, "panel", lanes), ())] if main else []
    if tail and tail.size.is_Integer:
        outer, inner = _groups(tail, "panel", int(tail.length))
        enough = next(n for n in (width, 2 * width, 4 * width) if n >= tail.length)
        branches.append(((outer, inner.but(lanes=as_expr(enough))), ()))
    elif tail:
        branches.append((tail.tiled("panel", lanes), ()))
    return branches


def _is_float32_sum(fold: Instruction) -> bool:
    return fold.op == "reduce" and fold.attrs[0] == combiners.total(torch.float32)


def _is_short(leaf: Leaf, depths: Sequence[int]) -> bool:
    passes = (leaf.path[depth].passes for depth in depths)
    terms = product(each for each in passes if THREAD_COUNT not in symbols(each))
    return bool(terms.is_Integer and terms <= _LONGEST_FLOAT32_SUM)


def _wide_enough(leaf: Leaf) -> Loop:
    """The leaf's loop, with its long float32 sums in float64."""
    body = leaf.loop.body
    long = [
        n for n, f in body.numbered() if _is_float32_sum(f) and not _is_short(leaf, leaf.folded(f))
    ]
    if not long:
        return leaf.loop
    ops = TracingOpsHandler()
    replay = Replay(body, ops)
    for number, instruction in body.numbered():
        if number in long:
            term = ops.cast(replay.values[instruction.args[0]], torch.float64)
            ops.reduce(combiners.total(torch.float64), [term], instruction.attrs[1:])
        else:
            replay.run(number)
    return dataclasses.replace(leaf.loop, body=ops.finish())
