"""Writes the new values of mutated inputs: in place where that is safe, else by a final copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..index import ZERO, Expr
from ..ir import (
    Axis,
    Buffer,
    Call,
    Combiner,
    Element,
    FoldingTracer,
    Loop,
    Nest,
    Program,
    Value,
    View,
    axis_variable,
    map_leaves,
)
from .align import meet_only_within
from .axes import merge_axes


def update_inputs(program: Program) -> Program:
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
        if isinstance(step, Nest):
            if not _nest_can_share(old, new, step, written):
                return False
        elif (written and old in step.reads) or (new in step.reads and not isinstance(step, Call)):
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
                meet_only_within(axis.variable, writer, write.offset, stage, read)
                for writer, write in later
                if write.buffer == new
                for read in reads
                for axis in nest.shared
            ):
                return False
        written |= bool(stores)
    return True


def renamed_views(tree: Any, renames: Mapping[Buffer, Buffer]) -> Any:
    def rename(leaf: Any) -> Any:
        is_renamed = isinstance(leaf, View) and leaf.buffer in renames
        return dataclasses.replace(leaf, buffer=renames[leaf.buffer]) if is_renamed else leaf

    return map_leaves(rename, tree)


def renamed(step: Any, renames: Mapping[Buffer, Buffer]) -> Any:
    """The step on other buffers, or None if that leaves it nothing to do."""
    if renames.keys().isdisjoint(step.reads + step.writes):
        return step
    if isinstance(step, Call):
        args, kwargs = renamed_views((step.args, step.kwargs), renames)
        return dataclasses.replace(step, args=args, kwargs=kwargs)
    stages = []
    for stage in step.stages:
        ops = _InPlace(stage.axes, renames)
        stage.body.replay(ops)
        ops.flush()
        if (body := ops.finish()).writes:
            stages.append(Loop(stage.axes, body, stage.overwrites))
    return dataclasses.replace(step, stages=tuple(stages)) if stages else None


class _InPlace(FoldingTracer):
    """Redirects accesses, holds stores back until every load is done, and drops `x[i] = x[i]`."""

    def __init__(self, axes: Iterable[Axis], renames: Mapping[Buffer, Buffer]) -> None:
        super().__init__(axes)
        self._renames = renames
        self._stores: list[tuple[Any, ...]] = []

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        return super().load(self._renames.get(buffer, buffer), index, mask)

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Value | None = None) -> None:
        element = Element(self._renames.get(buffer, buffer), index)
        if (value.definition.op, *value.definition.attrs) != ("load", element):
            self._stores.append((self.origin, *element, value, mask))

    def reduce(
        self, combiner: Combiner, values: Sequence[Value], targets: Sequence[Element | None]
    ) -> None:
        redirected = [
            t and Element(self._renames.get(t.buffer, t.buffer), t.offset) for t in targets
        ]
        super().reduce(combiner, values, redirected)

    def flush(self) -> None:
        for origin, *store in self._stores:
            self.locate(origin)
            super().store(*store)


def _copy(target: Buffer, value: Buffer) -> Nest:
    position = [ZERO if size == 1 else axis_variable(n) for n, size in enumerate(target.sizes)]
    axes = tuple(Axis(index, size) for index, size in zip(position, target.sizes) if size != 1)
    ops = FoldingTracer(axes)
    ops.store(*target.whole.at(position), ops.load(*value.whole.at(position)))
    (loop,) = merge_axes([Loop(axes, ops.finish())])
    return Nest(loop.axes, (loop,))
