"""Moves the work that depends on frozen weights alone into a program that runs once.

`mark_frozen` runs before the other passes, so that they keep such work apart from each call's.
`freeze` runs after planning, whose packed copies it moves too. Both see only what a step reads and
writes.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from .. import drivers
from ..ir import Buffer, Call, HostValue, Origin, Program, View, leaves, unique

_PADDING = 1.25  # how much larger than its weights a kept result may be
_STATISTICS = 1 / 16  # likewise for quantized weights, which must not be kept unpacked


def mark_frozen(program: Program) -> Program:
    """Adds to the frozen inputs those results that are worth keeping."""
    if not program.frozen:
        return program
    return dataclasses.replace(program, frozen=program.frozen | _Constancy(program).keepable)


def freeze(program: Program) -> Program:
    if not program.frozen:
        return program
    known = _Constancy(program)
    varying = [step for step in program.steps if not known.is_constant(step)]
    each_call = known.with_makers(varying, lambda buffer: buffer not in known.keepable)
    made = {buffer for step in each_call for buffer in step.writes}
    read = unique(buffer for step in each_call for buffer in step.reads)
    kept = [buffer for buffer in read if buffer in known.keepable and buffer not in made]
    if not kept:
        return program
    once = known.with_makers([s for b in kept for s in known.writers[b]], lambda _: True)
    needed = {buffer for step in once for buffer in step.reads}
    weights = tuple(x for x in program.inputs if isinstance(x, Buffer) and x in needed)
    constants = {buffer: value for buffer, value in program.constants.items() if buffer in needed}
    results = [buffer.whole for buffer in kept]
    preparing = Program("_prepare", weights, (), constants, tuple(once), results)
    args = preparing, [weight.whole for weight in weights]
    call = Call(drivers.invoke, args, {}, kept, Origin("frozen", "freezing"), once=True)
    return program.with_steps([call, *each_call])


class _Constancy:
    """Which buffers hold the same values in every call, and which of those may be kept."""

    def __init__(self, program: Program) -> None:
        self.steps = program.steps
        self.writers: dict[Buffer, list[Any]] = defaultdict(list)
        for step in program.steps:
            for buffer in step.writes:
                self.writers[buffer].append(step)
        self._varying: set[Any] = (set(program.inputs) - program.frozen) | program.kept_buffers
        self._varying.update(buffer for buffer in program.inputs if buffer in self.writers)
        shared: set[Buffer] = set()
        for call in (step for step in program.steps if isinstance(step, Call)):
            self._varying.update(call.reads if call.barrier else ())  # it may write to them
            shared.update(call.reads + call.writes if call.aliases else ())
        self._spread()
        sources: dict[Any, frozenset[Any]] = defaultdict(frozenset)
        sources.update({each: frozenset([each]) for each in program.inputs})
        for step in filter(self.is_constant, program.steps):
            for buffer in step.writes:
                sources[buffer] = sources[buffer].union(*(sources[each] for each in step.reads))
        self.keepable = {
            buffer
            for buffer in self.writers.keys() - self._varying - shared
            if buffer in program.frozen or _is_compact(buffer, sources[buffer])
        }

    def is_constant(self, step: Any) -> bool:
        return bool(step.writes) and self._varying.isdisjoint(step.writes)

    def with_makers(self, steps: Iterable[Any], wants: Callable[[Buffer], bool]) -> list[Any]:
        """In order: `steps`, and all that fill what they write or that they read and `wants`."""
        found, pending = set(), list(steps)
        while pending:
            if id(step := pending.pop()) not in found:
                found.add(id(step))
                for buffer in (*step.writes, *filter(wants, step.reads)):
                    pending += self.writers.get(buffer, ())
        return [step for step in self.steps if id(step) in found]

    def _spread(self) -> None:
        """A later step may overwrite part of a buffer, so one sweep is not always enough."""
        count = -1
        while count != (count := len(self._varying)):
            for step in self.steps:
                if not self._varying.isdisjoint(step.reads + step.writes) or not _repeats(step):
                    self._varying.update(step.writes)


def _repeats(step: Any) -> bool:
    """Whether the same operands always give the same results, of the same sizes."""
    if any(_varies(buffer.whole) for buffer in step.reads + step.writes):
        return False
    if not isinstance(step, Call):
        return not step.sizes
    is_pure = (
        getattr(step.target, "namespace", None) in ("aten", "prims")
        and torch.Tag.nondeterministic_seeded not in step.target.tags
    )
    parts = leaves((step.args, step.kwargs, step.results))
    return is_pure and not step.barrier and not any(map(_varies, parts))


def _varies(leaf: Any) -> bool:
    if isinstance(leaf, View):
        return any(map(_varies, (*leaf.sizes, *leaf.strides, leaf.offset)))
    return isinstance(leaf, HostValue) or (isinstance(leaf, sympy.Expr) and not leaf.is_Integer)


def _is_compact(buffer: Buffer, weights: frozenset[Buffer]) -> bool:
    if not weights:
        return False
    is_quantized = not max(weights, key=lambda w: (_bytes(w), w.name)).dtype.is_floating_point
    return _bytes(buffer) <= sum(map(_bytes, weights)) * (_STATISTICS if is_quantized else _PADDING)


def _bytes(buffer: Buffer) -> int:
    return int(buffer.span) * buffer.dtype.itemsize
