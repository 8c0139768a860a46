"""Copies operands that would be read across the lanes to where that is cheaper."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...index import Expr, stride_of, variables
from ...ir import (
    Axis,
    Buffer,
    Element,
    FoldingTracer,
    Loop,
    Nest,
    Program,
    Value,
    contiguous_strides,
)
from .lanes import is_packable, transposed_axis


class Turn(NamedTuple):
    """All stages of a nest but the last copy a tile that is contiguous `across` the lanes."""

    across: Axis
    along: Axis


def pack_operands(
    program: Program, nest: Nest, lane_axes: Sequence[Axis | None], serial: Iterator[int]
) -> list[Nest]:
    """The nests that make the copies, and then `nest` reading from those."""
    copies: list[Nest] = []
    stages = []
    for stage, along in zip(nest.stages, lane_axes):
        packed: dict[Element, Element] = {}
        for number, load in stage.body.numbered():
            if along is None or not is_packable(program, nest, stage, load):
                continue
            source = load.attrs[0]
            if stride_of(source.offset, along.variable) not in (0, 1):
                moving = [a for a in stage.axes if a.variable in variables(source.offset)]
                axes = (*(axis for axis in moving if axis != along), along)
                packed[source] = _dense(source.buffer, axes, next(serial))
                copies.append(_copy(axes, source, packed[source], stage.body.origin(number)))
        stages.append(_redirected(stage, packed) if packed else stage)
    return [*copies, dataclasses.replace(nest, stages=tuple(stages))]


def stage_transposes(
    program: Program, nest: Nest, along: Axis | None, width: int, serial: Iterator[int]
) -> tuple[Nest, Turn | None]:
    """Gives each operand that is contiguous across the lanes a stage that turns a tile of it.

    Read in place, it would take a load per lane, from rows that may evict each other.
    """
    stage, *others = nest.stages
    across = along and transposed_axis(program, stage, along)
    if others or not along or not across or stage.overwrites or stage.body.having("reduce", "scan"):
        return nest, None
    staged: dict[Element, Element] = {}
    copies = []
    for number, load in stage.body.numbered():
        if load.op == "load" and not load.inputs and load.attrs[0].buffer not in stage.writes:
            source = load.attrs[0]
            step, unit = (stride_of(source.offset, axis.variable) for axis in (along, across))
            if unit == 1 and step not in (None, 0, 1) and program.estimate(across.size) >= width:
                axes = (*(axis for axis in stage.axes if axis != along), along)
                staged[source] = _dense(source.buffer, axes, next(serial))
                copies.append(_copy(stage.axes, source, staged[source], stage.body.origin(number)))
    if not staged:
        return nest, None
    stages = (*(copy.stages[0] for copy in copies), _redirected(stage, staged))
    tiles = tuple(each.buffer for each in staged.values())
    return Nest(nest.shared, stages, tiles), Turn(across, along)


def _dense(like: Buffer, axes: tuple[Axis, ...], number: int) -> Element:
    position, sizes = zip(*axes)
    name = f"{like.name.rstrip('_')}_packed{number}_"
    return Buffer(name, like.dtype, like.device, sizes, contiguous_strides(sizes)).whole.at(
        position
    )


def _copy(axes: tuple[Axis, ...], source: Element, target: Element, origin: Any) -> Nest:
    ops = FoldingTracer(axes)
    ops.locate(origin)
    ops.store(*target, ops.load(*source))
    return Nest(axes, (Loop(axes, ops.finish()),))


def _redirected(stage: Loop, packed: Mapping[Element, Element]) -> Loop:
    ops = _Redirector(stage.axes, packed)
    stage.body.replay(ops)
    return Loop(stage.axes, ops.finish(), stage.overwrites)


class _Redirector(FoldingTracer):
    def __init__(self, axes: Iterable[Axis], packed: Mapping[Element, Element]) -> None:
        super().__init__(axes)
        self._packed = packed

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        element = Element(buffer, index)
        return super().load(*self._packed.get(element, element), mask)
