"""Copies operands that would be read across the lanes to where that is cheaper."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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
from .lanes import is_packable, lane_axis, transposed_axis

_SET_BYTES = 512  # rows this far apart, or a multiple of it, share an eighth of the cache sets


def pack_operands(program: Program, nest: Nest, width: int, serial: Iterator[int]) -> list[Nest]:
    """The nests that make the copies, and then `nest` reading from those."""
    copies: list[Nest] = []
    stages = []
    for stage in nest.stages:
        along = lane_axis(program, nest, stage, width)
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


def stage_transposes(program: Program, nest: Nest, width: int, serial: Iterator[int]) -> Nest:
    """Has a first stage copy each tile of an operand that is contiguous across the lanes.

    Read in place, its rows would fall into a few sets of the cache and evict each other.
    """
    stage, *others = nest.stages
    along = lane_axis(program, nest, stage, width)
    across = along and transposed_axis(program, stage, along)
    if others or not along or not across or stage.overwrites or stage.body.having("reduce", "scan"):
        return nest
    staged: dict[Element, Element] = {}
    copier = FoldingTracer(stage.axes)
    for number, load in stage.body.numbered():
        if load.op == "load" and not load.inputs and load.attrs[0].buffer not in stage.writes:
            source = load.attrs[0]
            step = stride_of(source.offset, along.variable) or 0
            row_bytes = program.estimate(step) * source.buffer.dtype.itemsize
            conflicts = row_bytes and row_bytes % _SET_BYTES == 0
            if conflicts and stride_of(source.offset, across.variable) == 1:
                axes = (*(axis for axis in stage.axes if axis != across), across)
                staged[source] = _dense(source.buffer, axes, next(serial))
                copier.locate(stage.body.origin(number))
                copier.store(*staged[source], copier.load(*source))
    if not staged:
        return nest
    stages = Loop(stage.axes, copier.finish()), _redirected(stage, staged)
    return Nest(nest.shared, stages, tuple(element.buffer for element in staged.values()))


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
