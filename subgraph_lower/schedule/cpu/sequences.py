"""Loops with state on a CPU: which slices to cut them into, and the schedule of those."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence

from ...index import ZERO, Expr, IndirectIndex, Min, Variable, as_expr, product, symbols
from ...ir import Axis, Buffer, Element, Leaf, Level, Loop, Mark, Nest
from ...ir.tree import WORK_PER_CYCLE, WORK_PER_THREAD, Choice
from ..context import Context
from ..independence import Analysis, Slicing
from .bands import in_bands
from .cost import ranked
from .plan import Planned, chunk_count, chunks_per_thread, plan_nest
from .profile import Profile
from .rotation import with_carries

_THREAD_CYCLES = WORK_PER_THREAD // WORK_PER_CYCLE
_LEAST_CYCLES = 6  # that a loop in a step takes, since the next one waits for its result
_SHORT_RUN_BYTES = 1024  # the processor does not foresee the row after one this short
_LINE_BYTES, _LINE_CYCLES = 64, 12
_UNNOTICED_WORK = 1 << 24  # a loop of less need not look out for Ctrl-C
_LEAST_TRIP_WORK = _LEAST_CYCLES * WORK_PER_CYCLE
_UNEVEN_ROWS = 0.2  # the slowest of n rows is taken to make n ** this times the trips of one
_LONGEST_WHILE = 16  # trips that a `while_loop` is taken to make


def sliced(context: Context, nest: Nest) -> Nest:
    analysis = Analysis(nest, context.estimate)
    model = _SliceCosts(context, analysis)
    candidates = (
        each for each in _candidates(context, analysis) if not _repeats_a_loop(nest, each)
    )
    if best := min(candidates, key=model.cycles):
        return analysis.sliced(best)
    return _sliced_within(context, nest)


def _repeats_a_loop(nest: Nest, slicings: Sequence[Slicing]) -> bool:
    """Whether each slice would run all of an inner loop that feeds them, such as the twister."""
    numbers = {id(leaf.loop): number for number, leaf in enumerate(nest.leaves)}
    inner = (x for x in nest.walk() if x.levels and not x.carries and not x.levels[0].condition)
    return any(
        each.axis.variables.keys().isdisjoint(numbers[id(leaf.loop)] for leaf in loop.leaves)
        for loop in inner
        for each in slicings
    )


def _sliced_within(context: Context, nest: Nest) -> Nest:
    """Where a loop mixes everything, those in its step may still have slices of their own."""

    def visit(child: Nest | Loop) -> Nest | Loop:
        if isinstance(child, Loop):
            return child
        if not child.levels:
            return sliced(context, child)
        return in_bands(context, child) or _sliced_within(context, child)

    return nest.but(children=tuple(map(visit, nest.children)))


def _candidates(context: Context, analysis: Analysis) -> Iterator[list[Slicing]]:
    """The outer axes go outside whole and the next one in part, or one of them takes the lanes."""
    axes, machine = analysis.axes, context.machine
    looks_up = any(
        element.buffer in analysis.locals and _is_indirect(element)
        for loop in analysis.loops
        for element in loop.body.reads + loop.body.writes
    )
    yield []
    for number, axis in enumerate(axes):
        outside = list(map(Slicing, axes[:number]))
        size = int(axis.size) if axis.size.is_Integer else 1
        divisors = [n for n in range(1, min(size, 4097)) if size % n == 0] or [1]
        limits = 1, 4, 8, 64, 512, size // max(machine.threads, 2)
        for length in sorted({max(n for n in divisors if n <= max(most, 1)) for most in limits}):
            yield [*outside, Slicing(axis, length)]
        for lanes in (machine.lanes, 2 * machine.lanes) if not looks_up else ():
            if lanes == machine.lanes or context.estimate(axis.size) >= lanes:
                yield [*(Slicing(a) for a in axes if a is not axis), Slicing(axis, 1, lanes)]


def _is_indirect(element: Element) -> bool:
    return any(isinstance(variable, IndirectIndex) for variable in symbols(element.offset))


def _likely_trips(level: Level) -> Expr:
    return Min(level.size, as_expr(_LONGEST_WHILE)) if level.condition else level.size


def _trips(context: Context, path: Sequence[Level]) -> int:
    return max(math.prod(context.estimate(_likely_trips(level)) for level in path), 1)


class _SliceCosts:
    def __init__(self, context: Context, analysis: Analysis) -> None:
        self.context, self.analysis = context, analysis
        self.leaves = analysis.nest.leaves
        self.changing = analysis.locals.union(analysis.nest.writes)
        self.trips = [
            _trips(context, [x for x in leaf.path if x.mark is Mark.SEQUENTIAL])
            for leaf in self.leaves
        ]
        self._leaf = functools.cache(self._leaf_cycles)

    def cycles(self, slicings: Sequence[Slicing]) -> float:
        estimate, machine = self.context.estimate, self.context.machine
        threads = max(machine.threads, 2)
        tasks = math.prod(-(-estimate(s.axis.size) // (s.length * s.lanes)) for s in slicings)
        lanes = max((each.lanes for each in slicings), default=1)
        total = 0.0
        for number, trips in enumerate(self.trips):
            lengths = {s.axis.variables[number]: s for s in slicings if number in s.axis.variables}
            along = next((v for v, s in lengths.items() if s.lanes > 1), None)
            cycles = self._leaf(
                number, tuple((v, s.length) for v, s in lengths.items()), along, lanes
            )
            total += trips * (
                cycles if slicings else min(cycles, cycles / threads + _THREAD_CYCLES)
            )
        state = lanes * sum(
            estimate(buffer.numel)
            * buffer.dtype.itemsize
            * math.prod(
                s.length / max(estimate(s.axis.size), 1)
                for s in slicings
                if buffer in s.axis.strides
            )
            for nest in self.analysis.nest.walk()
            for buffer, _ in nest.carries
        )
        total *= 1 + 0.3 * (2 * state > machine.l1_bytes) + (4 * state > machine.l2_bytes)
        if any(level.is_by_rows for level in self.analysis.nest.all_levels):
            total /= max(tasks, 1) ** _UNEVEN_ROWS
        return min(tasks * total, math.ceil(tasks / threads) * total + _THREAD_CYCLES)

    def _leaf_cycles(
        self,
        number: int,
        lengths: tuple[tuple[Variable, int], ...],
        along: Variable | None,
        lanes: int,
    ) -> float:
        """Of one trip of one slice."""
        loop, machine = self.analysis.loops[number], self.context.machine
        context = self.context.but(
            repeats=self.trips[number], changing=self.changing, has_lanes=lanes == 1
        )
        profile = Profile(context, loop, lengths=dict(lengths))
        cycles = ranked(profile, [v for v, length in lengths if length == 1])[0].cycles
        if lanes > 1:  # it was costed as scalar code, whose loops will be unrolled
            cycles = (
                profile.iterations
                * (profile.cost + len(profile.accesses) / 2)
                / 2
                * lanes
                / machine.lanes
            )
        for access in profile.accesses:
            if access.element.buffer in self.analysis.locals:
                continue
            count, stride = profile.count(access.moving), access.strides.get(along, 0)
            is_gathered = stride not in (0, 1) or (stride and _is_indirect(access.element))
            cycles += count * lanes * bool(is_gathered)
            run = 1 if stride != 1 else lanes
            for variable in sorted(access.moving, key=lambda v: abs(access.strides[v] or 0)):
                run *= profile.sizes[variable] if access.strides[variable] == run else 1
            step = _step_of(self.leaves[number], access.element)
            if run * access.itemsize < _SHORT_RUN_BYTES and abs(context.estimate(step)) > 2 * run:
                lines = math.ceil(run * access.itemsize / _LINE_BYTES)
                cycles += _LINE_CYCLES * lines * max(count * (lanes if stride else 1) // run, 1)
        return cycles + _LEAST_CYCLES


def _step_of(leaf: Leaf, element: Element) -> Expr:
    """How far an access moves from one trip to the next."""
    trips = [level.variable for level in leaf.path if level.mark is Mark.SEQUENTIAL]
    return element.offset.coeff(trips[-1]) if trips else ZERO


def plan_sequence(context: Context, nest: Nest) -> Planned:
    """Threads take the slices if there are any, and else each nest of each trip."""
    slices = nest.levels
    has_lanes = not any(level.mark is Mark.LANES for level in slices)
    changing = context.changing.union(nest.all_locals, nest.writes)
    planner = _TripPlanner(nest.all_locals if has_lanes else ())
    inside = context.but(changing=changing, has_threads=not slices, has_lanes=has_lanes)
    tree, work = planner.nest(inside, nest.but(levels=()), ())
    work *= product(level.passes for level in slices)
    if slices and not (work.is_Integer and work < 2 * WORK_PER_THREAD):
        *outer, last = slices
        rest = () if has_lanes else last.tiled("tile", int(last.lanes))
        distributed = [
            level.but(mark=Mark.DISTRIBUTED) for level in (*outer, *(rest[:1] or [last]))
        ]
        # A chunk that may never end has a thread of its own, so that one is left to hear Ctrl-C.
        may_never_end = any(level.condition for level in nest.all_levels)
        several = 1 if may_never_end else chunks_per_thread(context, work)
        count = chunk_count(product(level.trips for level in distributed), work, several)
        slices = Level.over(Axis(Variable("chunk"), count), Mark.THREADS), *distributed, *rest[1:]
    choices = max(planner.choices, key=lambda each: each[0].cost, default=())
    return Planned(tree.but(levels=tuple(slices)), planner.copies, work, choices)


class _TripPlanner:
    def __init__(self, arrays: Collection[Buffer]) -> None:
        self.arrays = arrays  # the locals that have no copy for each lane
        self.copies: list[Loop] = []  # of what no trip changes, so they are made once
        self.choices: list[tuple[Choice, ...]] = []

    def nest(self, context: Context, nest: Nest, path: tuple[Level, ...]) -> tuple[Nest, Expr]:
        path += nest.levels
        context = context.but(repeats=_trips(context, path))
        nest = with_carries(context, nest, self.arrays) if nest.levels else nest
        children, work = [], ZERO
        for child in nest.children:
            assert isinstance(child, Nest)
            if child.is_sequential and any(x.mark is not Mark.SEQUENTIAL for x in child.levels):
                tree, copies, more, choices = plan_sequence(context, child)
                self.copies += copies
            elif child.is_sequential:
                tree, more = self.nest(context, child, path)
            else:
                tree, copies, more, choices = plan_nest(context, child)
                self.copies += copies
                self.choices.append(choices)
            children.append(tree)
            work += more
        trips = product(map(_likely_trips, nest.levels))
        whole = work * product(level.size for level in nest.levels)
        if nest.levels and not (whole.is_Integer and whole < _UNNOTICED_WORK):
            nest = nest.but(levels=(nest.levels[0].but(trip_work=work + _LEAST_TRIP_WORK),))
        return nest.but(children=tuple(children)), work * trips
