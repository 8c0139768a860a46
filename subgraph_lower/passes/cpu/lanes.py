"""Chooses the axis that a stage's vector lanes run along, and how many lanes it uses."""

from __future__ import annotations

import math

import torch

from ...index import Variable, product, stride_of, variables
from ...ir import Axis, Instruction, Loop, Nest, Program

_LONG_ROW = 96  # beside rows this long, work that is done once per row may as well be scalar
_PACKING_REUSE = 16
_WORTH_COMPILING = 1 << 16  # iterations


def reuse(program: Program, stage: Loop, access: Instruction) -> int:
    """How many iterations touch each element, as far as the index's variables tell."""
    moving = variables(access.elements[0].offset)
    if access.inputs != access.args:
        return 1
    return program.estimate(product(a.size for a in stage.axes if a.variable not in moving))


def is_packable(program: Program, nest: Nest, stage: Loop, access: Instruction) -> bool:
    """Whether a load is repeated so often that copying its operand to a better layout pays."""
    return (
        access.op == "load"
        and not access.args
        and all(access.attrs[0].buffer not in each.writes for each in nest.stages)
        and reuse(program, stage, access) >= _PACKING_REUSE
        and program.estimate(stage.iterations) >= 1 << 14
    )


def lane_axes(program: Program, nest: Nest, width: int) -> list[Axis | None]:
    return [_lane_axis(program, nest, stage, width) for stage in nest.stages]


def _lane_axis(program: Program, nest: Nest, stage: Loop, width: int) -> Axis | None:
    """The cheapest by a rough count of instructions per element, or None if scalar code is."""
    iterations = program.estimate(stage.iterations)
    longest = max(program.estimate(each.iterations) for each in nest.stages)
    is_static = stage.iterations.is_Integer
    is_once_per_row = len(stage.axes) == len(nest.shared) and iterations * _LONG_ROW <= longest
    if is_once_per_row or (is_static and iterations < width // 2):
        return None
    axes = list(stage.axes)
    if stage.accumulates:  # lanes must not collide, and across rows they are slower than none
        axes = [axis for axis in axes[-1:] if axis.variable not in stage.ordered]
    costs: dict[Axis | None, float] = {
        axis: _vector_cost(program, nest, stage, axis, width) for axis in reversed(axes)
    }
    if is_static:
        costs[None] = stage.body.cost + len(stage.body.reads) + len(stage.body.writes) + 1
    return min(costs, key=costs.__getitem__, default=None)


def _vector_cost(program: Program, nest: Nest, stage: Loop, axis: Axis, width: int) -> float:
    size = max(program.estimate(axis.size), 1 if axis.size.is_Integer else width)
    cost: float = stage.body.cost + 1
    for access in stage.body.having("load", "store"):
        stride = _lane_stride(stage, access, axis.variable)
        if stride in (0, 1):
            cost += 1 if stride else 0.25
        elif is_packable(program, nest, stage, access):
            cost += 1.25
        elif stride == -1 or (stride == 2 and access.op == "load"):
            cost += 3
        else:
            cost += width * (2 if access.op == "store" else 1.5 if stride is None else 1.25)
    steps = math.log2(width)
    for fold in stage.body.having("scan", "reduce"):
        shuffle_and_combine = fold.attrs[0].body.cost + 2 * len(fold.attrs[0].dtypes)
        if fold.op == "scan":
            cost += steps * shuffle_and_combine * (fold.attrs[1] == axis.variable)
            continue
        reduced = stage.reduced_by(fold)
        extent = max(
            program.estimate(product(a.size for a in stage.axes if a.variable in reduced)), 1
        )
        if axis.variable in reduced:
            cost += 1.5 * steps * shuffle_and_combine * min(width / extent, 1)
        elif stride_of(fold.elements[0].offset, axis.variable) != 1:
            cost += 2 * width / extent
    vectors = math.ceil(size / width)
    tail = cost / 2 if size % width else 0
    if size == 2:  # a masked store of so little is slower than a strided one
        tail += width * len(stage.body.having("store"))
    return (cost * vectors + tail) / size


def _lane_stride(stage: Loop, access: Instruction, variable: Variable) -> object:
    """The stride from lane to lane, or None if each lane has its own index."""
    for number in access.inputs[len(access.args) :]:
        feeding = (stage.body.instructions[n] for n in stage.body.needed_by([number]))
        if any(variable in variables(index) for each in feeding for index in each.indices):
            return None
    return stride_of(access.attrs[0].offset, variable)


def transposed_axis(program: Program, stage: Loop, along: Axis) -> Axis | None:
    """The axis along which an operand is contiguous, if one is far apart along the lanes."""
    if program.estimate(stage.iterations) >= 1 << 14:
        for element in stage.body.reads + stage.body.writes:
            if abs(program.estimate(stride_of(element.offset, along.variable) or 0)) >= 8:
                for axis in stage.axes:
                    if stride_of(element.offset, axis.variable) == 1:
                        return axis
    return None


def lane_count(program: Program, stage: Loop, axis: Axis, width: int) -> int:
    """Several registers at a time hide latency and loop overhead, but take longer to compile."""
    size, body, iterations = (
        program.estimate(axis.size),
        stage.body,
        program.estimate(stage.iterations),
    )
    if body.cost > 150 or iterations < 4096:
        return width
    if axis.variable in stage.scanned:
        return 2 * width if size >= _WORTH_COMPILING and body.cost < 14 else width
    fits = lambda lanes: size >= 16 * lanes or (axis.size.is_Integer and size % lanes == 0)
    is_wide = any(each.dtype in (torch.float64, torch.int64) for each in body.instructions)
    in_registers = [f for f in body.having("reduce") if axis.variable in stage.reduced_by(f)]
    accumulators = sum(len(fold.args) for fold in in_registers)
    has_latency = accumulators > 0 or body.cost >= 14
    is_light = accumulators <= 1 and body.cost <= 70 and not is_wide
    is_long = iterations >= _WORTH_COMPILING and size >= 16 * width
    if has_latency and is_light and is_long and fits(4 * width):
        return 4 * width
    is_worth_two = has_latency or iterations >= _WORTH_COMPILING
    return 2 * width if is_worth_two and accumulators <= 4 and fits(2 * width) else width
