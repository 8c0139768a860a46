"""Writes the new values of mutated inputs: in place where that is safe, else by a final copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..index import ZERO
from ..ir import (
    Axis,
    Buffer,
    Call,
    Element,
    FoldingTracer,
    Loop,
    Nest,
    Program,
    axis_variable,
)
from ..ir.align import meet_only_within
from ..ir.axes import merge_axes
from .handover import hand_over
from .rename import renamed


def update_inputs(program: Program) -> Program:
    program = hand_over(program)
    if not program.updates:
        return program
    users = program.users()
    order = {id(step): number for number, step in enumerate(program.steps)}
    outputs = program.output_buffers
    renames, copies = {}, []
    for target, value in program.updates:
        by_identity = {id(step): step for step in users[target] + users[value]}
        involved = sorted(by_identity.values(), key=lambda step: order[id(step)])
        if value not in outputs and can_share_memory(target, value, involved):
            renames[value] = target
        else:
            copies.append(_copy(target, value))
    steps = [*filter(None, (renamed(step, renames) for step in program.steps)), *copies]
    return dataclasses.replace(program.with_steps(steps), updates=())


def can_share_memory(old: Buffer, new: Buffer, steps: Sequence[Any]) -> bool:
    """Whether no element of `old` is read after that element of `new` has been written."""
    written = False
    for step in steps:
        if isinstance(step, Call) and step.aliases and old in step.reads:
            return False
        if written and old in step.writes:
            return False
        if isinstance(step, Nest) and not step.is_sequential:
            if not _nest_can_share(old, new, step, written):
                return False
        elif old in step.reads and (written or new in step.writes):
            return False
        written |= new in step.writes
    return True


def _nest_can_share(old: Buffer, new: Buffer, nest: Nest, written: bool) -> bool:
    for number, stage in enumerate(nest.stages):
        reads = [read.offset for read in stage.body.reads if read.buffer == old]
        stores = [write.offset for write in stage.body.writes if write.buffer == new]
        if reads and (stores or written):
            # Only this iteration writes the element that it reads, and stores are put last.
            plain = {
                s.attrs[0].offset for s in stage.body.having("store") if new == s.attrs[0].buffer
            }
            if stage.overwrites or not plain.issuperset(reads):
                return False
        elif reads:
            later = [(each, w) for each in nest.stages[number + 1 :] for w in each.body.writes]
            if not all(
                meet_only_within(axis.variable, writer, write.offset, stage, Element(old, read))
                for writer, write in later
                if write.buffer == new
                for read in reads
                for axis in nest.shared
            ):
                return False
        written |= bool(stores)
    return True


def _copy(target: Buffer, value: Buffer) -> Nest:
    position = [ZERO if size == 1 else axis_variable(n) for n, size in enumerate(target.sizes)]
    axes = tuple(Axis(index, size) for index, size in zip(position, target.sizes) if size != 1)
    ops = FoldingTracer(axes)
    ops.store(*target.whole.at(position), ops.load(*value.whole.at(position)))
    (loop,) = merge_axes([Loop(axes, ops.finish())])
    return Nest.of(loop.axes, [loop])
