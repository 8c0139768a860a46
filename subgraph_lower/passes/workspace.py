"""Finds the runs of kernels, and gives each run's temporaries offsets in one workspace."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..index import ZERO, Expr, is_nonnegative
from ..ir import Buffer, Call, Program, unique
from ..ir.runs import KernelRun, lifetimes, room_for
from .bundle import LARGE_BYTES

_MOST_HELD_BYTES = 16 << 20


def plan_workspaces(program: Program, is_native: Callable[[Any], bool]) -> Program:
    program = _without_unused_allocations(program)
    uses = _Uses(program)
    is_kernel = lambda n: not isinstance(program.steps[n], Call) and is_native(program.steps[n])
    runs: list[KernelRun] = []
    for are_kernels, group in itertools.groupby(range(len(program.steps)), is_kernel):
        numbers = list(group)
        runs += _runs(uses, range(numbers[0], numbers[-1] + 1)) if are_kernels else ()
    worthwhile = (run for run in runs if run.offsets or len(run.steps) > 1)
    return dataclasses.replace(program, runs=tuple(worthwhile))


def _runs(uses: _Uses, steps: range) -> list[KernelRun]:
    """One run with all the temporaries, if that takes little memory at fixed sizes.

    Otherwise the large ones stay tensors, whose memory the pool also lends to other graphs.
    """
    program, parts = uses.program, list(uses.cut(steps))
    if len(parts) > 1:
        whole = place(program, steps, uses.made_and_used_in(steps))
        if uses.can_afford(whole):
            return [whole]
    small = lambda part: [b for b in uses.made_and_used_in(part) if uses.is_temporary(b, part)]
    return [place(program, part, small(part)) for part in parts]


def _without_unused_allocations(program: Program) -> Program:
    """Lowering allocates each result that its rule leaves out, which would end a run."""
    users, kept = program.users(), program.kept_buffers
    is_blank = lambda step: isinstance(step, Call) and step.target is torch.empty_strided
    is_unused = lambda call: len(users[call.results]) == 1 and call.results not in kept
    return program.with_steps(s for s in program.steps if not (is_blank(s) and is_unused(s)))


@dataclasses.dataclass
class _Slot:
    room: Expr
    busy: int = 0  # a bit for each moment
    buffers: list[Buffer] = dataclasses.field(default_factory=list)


def place(program: Program, steps: range, buffers: Iterable[Buffer]) -> KernelRun:
    """Largest first, each takes the smallest slot that is free and fits it at all sizes."""
    lives = lifetimes(program.steps[number] for number in steps)
    rooms = {buffer: room_for(buffer) for buffer in buffers}
    fits = functools.cache(lambda room, slot: is_nonnegative(slot - room))
    slots: list[_Slot] = []
    for buffer in sorted(rooms, key=lambda each: -program.estimate(rooms[each])):
        busy = (1 << lives[buffer].stop) - (1 << lives[buffer].start)
        free = (x for x in reversed(slots) if not x.busy & busy and fits(rooms[buffer], x.room))
        if (slot := next(free, None)) is None:
            slots.append(slot := _Slot(rooms[buffer]))
        slot.busy |= busy
        slot.buffers.append(buffer)
    slots.sort(key=lambda slot: not slot.room.is_Integer)  # so that most offsets are numbers
    *starts, end = itertools.accumulate((slot.room for slot in slots), initial=ZERO)
    offsets = {buffer: start for slot, start in zip(slots, starts) for buffer in slot.buffers}
    return KernelRun(steps, {buffer: offsets[buffer] for buffer in rooms}, end)


class _Uses:
    """The first and the last step that touch each buffer."""

    def __init__(self, program: Program) -> None:
        self.program, self.kept = program, program.kept_buffers
        self.given: set[Any] = {*program.inputs, *program.constants}
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        for number, step in enumerate(program.steps):
            for buffer in step.reads + step.writes:
                self.first.setdefault(buffer, -1 if buffer in self.given else number)
                self.last[buffer] = number

    def nbytes(self, buffer: Buffer) -> int:
        return self.program.estimate(buffer.span) * buffer.dtype.itemsize

    def is_inside(self, buffer: Buffer, steps: range) -> bool:
        is_inside = self.first[buffer] in steps and self.last[buffer] in steps
        return is_inside and buffer not in self.kept

    def is_temporary(self, buffer: Buffer, steps: range) -> bool:
        return self.is_inside(buffer, steps) and self.nbytes(buffer) < LARGE_BYTES

    def made_and_used_in(self, steps: range) -> list[Buffer]:
        written = unique(buffer for n in steps for buffer in self.program.steps[n].writes)
        return [buffer for buffer in written if self.is_inside(buffer, steps)]

    def can_afford(self, run: KernelRun) -> bool:
        """The tensors that a run makes all exist from its start, and those it frees to its end."""
        steps = [self.program.steps[number] for number in run.steps]
        tensors = {b for step in steps for b in step.reads + step.writes} - run.offsets.keys()
        made = {b for b in tensors if self.first[b] in run.steps}
        freed = {b for b in tensors - self.kept - self.program.frozen if self.last[b] in run.steps}
        held = run.nbytes + sum(b.span * b.dtype.itemsize for b in made | freed)
        return bool(held.is_Integer and held <= _MOST_HELD_BYTES)

    def cut(self, steps: range) -> Iterator[range]:
        """A run's tensors all exist at once, so it ends where that would raise the peak."""
        start, freed, made_since, lasting = steps.start, 0, 0, self.kept | self.program.frozen
        for number in steps if len(steps) > 1 else ():
            step = self.program.steps[number]
            tensors = [b for b in {*step.reads, *step.writes} if not self.is_temporary(b, steps)]
            made = sum(self.nbytes(b) for b in tensors if self.first[b] == number)
            made_since += made if freed >= LARGE_BYTES else 0
            if made_since >= LARGE_BYTES:
                yield range(start, number)
                start, freed, made_since = number, 0, 0
            freed += sum(
                self.nbytes(b) for b in tensors if self.last[b] == number and b not in lasting
            )
        yield range(start, steps.stop)
