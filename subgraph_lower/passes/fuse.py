"""Groups loops into nests, greedily and in order. `join` says which groupings are allowed."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from typing import Any

from ..index import ZERO, Variable, stride_of
from ..ir import (
    Axis,
    Buffer,
    Call,
    FoldingTracer,
    Loop,
    Nest,
    Program,
    Replay,
    axis_variable,
)
from ..ir.axes import merge_axes, retraced, short_last_axis, unused_variable
from ..machine import Machine
from .handover import handovers
from .join import Group, Limits, join
from .lifetimes import Lifetimes

_MOST_CANDIDATES = 4
_WORTHWHILE_SHARE = 1 / 6  # of a loop's traffic, which a group must have in common with it


@dataclasses.dataclass(eq=False)
class _Slot:
    """A place in the schedule. Positions are tuples, so that there is always one in between."""

    position: tuple[int, ...]
    content: Any  # a Group, or a step that is not a loop
    buffers: set[Buffer]
    last: int = 0  # the number of the last step that it has
    dependents: list[_Slot] = dataclasses.field(default_factory=list)


def fuse(program: Program, machine: Machine, has_threads: bool = True) -> Program:
    """Inside a loop with state, the threads have been used further out."""
    limits = Limits.of(machine, has_threads)
    slots = _Schedule(program, limits, machine).slots
    if any(map(_feeds_another_group, slots)):
        # A loop joins one group only. Now that loops have grown, whole groups can follow it.
        parts = (s.content.stages if isinstance(s.content, Group) else [s.content] for s in slots)
        grown = program.with_steps(itertools.chain.from_iterable(parts))
        slots = _Schedule(grown, limits, machine).slots
    users: dict[Buffer, int] = defaultdict(int)
    for slot in slots:
        for buffer in slot.buffers:
            users[buffer] += 1
    private = {buffer for buffer, count in users.items() if count == 1} - program.kept_buffers
    contents = [slot.content for slot in slots]
    steps = [
        _as_nest(program, each, private) if isinstance(each, Group) else each for each in contents
    ]
    return program.with_steps(step for step in steps if step is not None)


def _feeds_another_group(slot: _Slot) -> bool:
    is_group = lambda each: isinstance(each.content, Group)
    return is_group(slot) and any(map(is_group, slot.dependents))


class _Schedule:
    def __init__(self, program: Program, limits: Limits, machine: Machine) -> None:
        self.program = program
        self.slots: list[_Slot] = []
        self._clock = itertools.count()
        self._barrier: tuple[int, ...] = ()
        self._sources: dict[Any, list[_Slot]] = defaultdict(list)  # by buffer or size
        self._groups: dict[Buffer, list[_Slot]] = defaultdict(list)
        self._takes_over = {each.new: each.old for each in handovers(program)}
        self._reach = _largest_consumers(program)
        self._limits = limits
        self._lifetimes = Lifetimes(program, machine.own_cache_bytes)
        for number, step in enumerate(program.steps):
            self._add(step).last = number
        self.slots.sort(key=lambda slot: slot.position)

    def _add(self, step: Any) -> _Slot:
        inputs = [*step.reads, *step.writes, *getattr(step, "sizes", ())]
        needs = list({slot: None for each in inputs for slot in self._sources[each]})
        # A write in place stays apart, and after whatever reads the old value.
        replaced = [self._takes_over[each] for each in step.writes if each in self._takes_over]
        needs += [slot for old in replaced for slot in self._groups[old]]
        may_fuse = isinstance(step, Loop) and not replaced
        slot = self._join_best(step, needs) if may_fuse else None
        if slot is None:
            content = Group.of(step) if isinstance(step, Loop) else step
            slot = _Slot((next(self._clock),), content, set())
            self.slots.append(slot)
        for need in needs:
            if need is not slot:
                need.dependents.append(slot)
        for buffer in {*step.reads, *step.writes} - slot.buffers:
            slot.buffers.add(buffer)
            self._groups[buffer] += [slot] * may_fuse
        bound = [binding.symbol for binding in step.bindings] if isinstance(step, Call) else []
        for made in (*step.writes, *bound):
            self._sources[made].append(slot)
        if isinstance(step, Call) and step.barrier:
            self._barrier = slot.position
        return slot

    def _join_best(self, loop: Loop, needs: list[_Slot]) -> _Slot | None:
        iterations = self.program.estimate(loop.iterations)
        is_reread = any(self._reach.get(buffer, 0) >= 4 * iterations for buffer in loop.writes)
        for slot in self._candidates(loop, needs):
            # The loop moves up to the group, or the group down to just after what the loop needs.
            latest = max((need.position for need in needs if need is not slot), default=())
            position = slot.position if slot.position > latest else (*latest, next(self._clock))
            if slot.position < self._barrier or any(d.position < position for d in slot.dependents):
                continue
            if position != slot.position and self._piles_up(slot, position):
                continue
            largest = max(self.program.estimate(each.iterations) for each in slot.content.stages)
            rereads = is_reread or iterations * 2 >= largest
            if joined := join(self.program, slot.content, loop, self._limits, rereads):
                slot.content, slot.position = joined, position
                return slot
        return None

    def _piles_up(self, slot: _Slot, position: tuple[int, ...]) -> bool:
        stages = slot.content.stages
        contents = (s.content for s in self.slots if slot.position < s.position < position)
        passed = (
            x for each in contents for x in (each.stages if isinstance(each, Group) else [each])
        )
        reads, writes = (b for s in stages for b in s.reads), (b for s in stages for b in s.writes)
        return self._lifetimes.piles_up(reads, writes, slot.last, passed)

    def _candidates(self, loop: Loop, needs: list[_Slot]) -> list[_Slot]:
        """The groups that have enough memory in common with the loop, most first."""
        iterations = self.program.estimate(loop.iterations)
        traffic = {
            buffer: min(self.program.estimate(buffer.numel), iterations) * buffer.dtype.itemsize
            for buffer in loop.reads + loop.writes
        }
        common: dict[_Slot, int] = defaultdict(int)
        for buffer, size in traffic.items():
            for slot in self._groups[buffer][-_MOST_CANDIDATES:]:
                common[slot] += size
        least = _WORTHWHILE_SHARE * max(traffic.values())
        worthwhile = [slot for slot, size in common.items() if size >= least]
        is_frozen = lambda each: self.program.frozen.issuperset(each.writes)
        worthwhile = [s for s in worthwhile if is_frozen(s.content.stages[0]) == is_frozen(loop)]
        ranked = sorted(worthwhile, key=lambda slot: (common[slot], slot in needs, slot.position))
        return ranked[: -_MOST_CANDIDATES - 1 : -1]


def _largest_consumers(program: Program) -> dict[Buffer, int]:
    """For each buffer, the iterations of the largest loop that needs it through loops alone."""
    reach: dict[Buffer, int] = {}
    for loop in reversed(program.steps):
        if isinstance(loop, Loop):
            largest = max(
                program.estimate(loop.iterations), *(reach.get(b, 0) for b in loop.writes)
            )
            for buffer in loop.reads:
                reach[buffer] = max(reach.get(buffer, 0), largest)
    return reach


def _as_nest(program: Program, group: Group, private: set[Buffer]) -> Nest | None:
    stages: list[Loop] = []
    read: set[Buffer] = set()
    for stage in reversed(group.stages):
        stage = _without_writes(stage, private.intersection(stage.writes) - read)
        read.update(stage.reads)
        stages[:0] = [stage] * bool(stage.writes)
    if not stages:
        return None
    shared = group.shared if len(stages) > 1 else Group.of(stages[0]).shared
    stages, shared = _with_short_axis_merged(program, merge_axes(stages, shared), shared)

    writes = [element.buffer for stage in stages for element in stage.body.writes]
    local = tuple(buffer for buffer in writes if buffer in private and writes.count(buffer) == 1)
    axes = {axis for stage in stages for axis in stage.axes}
    in_order = sorted(axes, key=lambda a: (a.variable not in shared, *_depth(program, stages, a)))
    names = {axis.variable: axis_variable(number) for number, axis in enumerate(in_order)}
    renamed = lambda some: tuple(Axis(names[a.variable], a.size) for a in in_order if a in some)
    return Nest.of(
        renamed([axis for axis in in_order if axis.variable in shared]),
        tuple(retraced(stage, renamed(stage.axes), names) for stage in stages),
        local,
    )


def _with_short_axis_merged(
    program: Program, stages: list[Loop], shared: frozenset[Variable]
) -> tuple[list[Loop], frozenset[Variable]]:
    """Pointwise stages stop sharing a short last axis, if the largest can merge it with its own."""
    largest = max(stages, key=lambda stage: program.estimate(stage.iterations))
    last = short_last_axis(largest)
    is_pointwise = not any(stage.body.having("reduce", "scan") for stage in stages)
    if not (is_pointwise and len(stages) > 1 and last and last.variable in shared):
        return stages, shared
    apart: list[Loop] = []
    for stage in stages:
        own = Axis(unused_variable([*stages, *apart], also=shared), last.size)
        axes = [own if axis == last else axis for axis in stage.axes]
        apart.append(retraced(stage, axes, {last.variable: own.variable}))
    rest = shared - {last.variable}
    merged = merge_axes(apart, rest)
    is_longer = len(merged[stages.index(largest)].axes) < len(largest.axes)
    return (merged, rest) if is_longer else (stages, shared)


def _depth(program: Program, stages: list[Loop], axis: Axis) -> tuple[int, str]:
    """Sorts axes as the largest access that moves along each lays them out in memory."""
    best = 0, 0
    for stage in stages:
        if axis in stage.axes:
            iterations = program.estimate(stage.iterations)
            for buffer, offset in stage.body.writes + stage.body.reads:
                stride = abs(program.estimate(stride_of(offset, axis.variable) or ZERO))
                weight = min(program.estimate(buffer.numel), iterations)
                best = (weight, stride) if stride and weight > best[0] else best
    return -best[1] if best[0] else -(2**63), axis.variable.name


def _without_writes(loop: Loop, unread: set[Buffer]) -> Loop:
    if not unread:
        return loop
    ops = FoldingTracer(loop.axes)
    replay = Replay(loop.body, ops)
    for number, each in loop.body.numbered():
        if each.op == "reduce":
            wanted = [
                (t and t.buffer not in unread and replay.element(t)) or None for t in each.attrs[1:]
            ]
            if any(wanted):
                ops.locate(loop.body.origin(number))
                ops.reduce(each.attrs[0], [replay.values[n] for n in each.args], wanted)
        elif each.op != "store" or each.attrs[0].buffer not in unread:
            replay.run(number)
    return Loop(loop.axes, ops.finish(), loop.overwrites)
