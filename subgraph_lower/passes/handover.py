"""Drops the copy that a partial write begins with, where the original is not needed afterwards.

Lowering gives `x[i] = v` as a copy of `x`, and a loop that overwrites part of the copy. Here the
old value hands its memory over to the new. Inlining and fusion ask `handovers` what they must not
spoil by moving a read of the old value past the write.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..index import ONE, ZERO, always_nonnegative, expand, magnitude, variables
from ..ir import (
    Buffer,
    Call,
    FoldingTracer,
    Loop,
    Nest,
    Program,
    Replay,
    contiguous_strides,
    loops_in,
)
from ..ir.axes import strides_in
from ..ir.dtypes import value_dtype
from .rename import renamed, renamed_views


class Handover(NamedTuple):
    old: Buffer
    new: Buffer
    copy: int  # the numbers of the steps
    write: int


def handovers(program: Program) -> list[Handover]:
    """In order, the copies that are only overwritten, and whose originals nothing reads later."""
    found, users, kept = [], program.users(), program.kept_buffers
    numbers = {id(step): number for number, step in enumerate(program.steps)}
    owners = {target: target for target, _ in program.updates}  # whose memory each value has
    for write in program.steps:
        if not (loop := _only_loop(write)) or not loop.overwrites:
            continue
        new = loop.writes[0]
        copy, *later = (step for step in users[new] if new in step.writes)
        old = _original(copy, new)
        if old is None or len(later) != 1 or numbers[id(users[old][-1])] > numbers[id(write)]:
            continue
        if any(isinstance(s, Call) and s.aliases and old in s.reads for s in users[old]):
            continue
        if owner := owners.get(old):
            others = {value for target, value in program.updates if target != owner}
            is_free = old == owner or old not in kept
            if not is_free or new in others or new in program.output_buffers:
                continue
            owners[new] = owner
        elif old in kept or not is_made_here(users[old][0], old):
            continue
        if new not in kept or owner or old.is_laid_out_like(new):
            found.append(Handover(old, new, numbers[id(copy)], numbers[id(write)]))
    return found


def is_made_here(step: Any, buffer: Buffer) -> bool:
    """Any call but one that is given its result might return memory that someone else holds."""
    return buffer in step.writes and (not isinstance(step, Call) or step.fills)


def _only_loop(step: Any) -> Loop | None:
    loops = loops_in(step)
    return loops[0] if len(loops) == 1 and not getattr(step, "is_sequential", False) else None


def _original(step: Any, new: Buffer) -> Buffer | None:
    """The buffer that the step copies to `new`, whole and offset for offset, if that is all."""
    loop = _only_loop(step)
    if not loop or [each.op for each in loop.body.instructions] != ["load", "store"]:
        return None
    (old, read), (_, written) = *loop.body.reads, *loop.body.writes
    sizes = old.numel - new.numel, old.span - new.span
    is_alike = (old.dtype, old.device) == (new.dtype, new.device) and not any(map(expand, sizes))
    return old if is_alike and read == written else None


def hand_over(program: Program) -> Program:
    renames: dict[Buffer, Buffer] = {}
    replacements: dict[int, Sequence[Loop]] = {}
    targets = {target for target, _ in program.updates}
    for old, new, copy, write in handovers(program):
        (loop,) = loops_in(program.steps[write])
        memory = renames.get(old, old)
        # `memory` may yet be moved onto an input, by a proof that needs to know what overwrites.
        must_say = memory not in targets and not targets.isdisjoint(loop.reads)
        is_plain = not must_say and _stores_distinct_elements(program, loop)
        if loops := _in_place(dataclasses.replace(loop, overwrites=not is_plain), old):
            renames[new] = memory
            replacements |= {copy: (), write: loops}
    if not renames:
        return program
    steps: list[Any] = []
    for number, step in enumerate(program.steps):
        loops = replacements.get(number)
        steps += [step] if loops is None else [Nest.of(loop.axes, [loop]) for loop in loops]
    updates = ((target, renames.get(value, value)) for target, value in program.updates)
    return dataclasses.replace(
        program,
        steps=tuple(filter(None, (renamed(step, renames) for step in steps))),
        outputs=renamed_views(program.outputs, renames),
        updates=tuple((target, value) for target, value in updates if target != value),
    )


def _in_place(loop: Loop, old: Buffer) -> Sequence[Loop] | None:
    """Loops that do what `loop` does even when its target is the memory of `old`."""
    reads = {read.offset for read in loop.body.reads if read.buffer == old}
    if not reads or (not loop.overwrites and reads == {loop.body.writes[0].offset}):
        return [loop]
    first, second = _staged(loop)
    return None if old in second.reads or loop.writes[0] in first.reads else [first, second]


def _stores_distinct_elements(program: Program, loop: Loop) -> bool:
    """Whether each axis strides over all that the finer ones span, where the store's mask holds."""
    (store,) = loop.body.having("store")
    offset = store.attrs[0].offset
    moves = strides_in(offset, loop.axes)
    if len(moves) < len(loop.axes) or variables(offset) - {axis.variable for axis in loop.axes}:
        return False
    ranges, inside = loop.ranges_at(store), ZERO
    for axis, stride in sorted(moves, key=lambda move: abs(program.estimate(move[1]))):
        if not always_nonnegative(expand(magnitude(stride) - ONE - inside), ranges):
            return False
        inside += magnitude(stride) * axis.variable
    return True


def _staged(loop: Loop) -> tuple[Loop, Loop]:
    """One loop that puts aside what `loop` stores or adds, and one that then stores or adds it."""
    body, target = loop.body, loop.writes[0]
    ((last, store),) = ((number, each) for number, each in body.numbered() if each.op == "store")
    value = store.args[0]
    if target in loop.reads:
        value = body.instructions[value].args[-1]
    sizes = tuple(axis.size for axis in loop.axes)
    dtype, strides = value_dtype(target.dtype), contiguous_strides(sizes)
    aside = Buffer(f"{target.name}_aside", dtype, target.device, sizes, strides)
    place = aside.whole.at([axis.variable for axis in loop.axes])

    computes, writes = FoldingTracer(loop.axes), FoldingTracer(loop.axes)
    first, second = Replay(body, computes), Replay(body, writes)
    checks = [number for number, each in body.numbered() if each.op == "check"]
    for number in body.needed_by([value, *checks]):
        first.run(number)
    computes.store(*place, first.values[value])
    for number in body.needed_by([last]):
        second.run(number)
        if number == value:
            second.values[value] = writes.load(*place)
    return Loop(loop.axes, computes.finish()), dataclasses.replace(loop, body=writes.finish())
