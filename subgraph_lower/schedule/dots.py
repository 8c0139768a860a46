"""Finds the products that a processor's matrix unit can run: AMX, on frozen weights.

It multiplies bfloat16 or int8. A float32 is exactly three of the first, so it takes those too.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..index import Variable, stride_of
from ..ir import Axis, Body, Loop, Nest, Program
from ..ir.products import Factor, Product
from ..machine import Machine

NARROW = torch.bfloat16, torch.int8
_RESULTS = {  # of factors of each dtype
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float32),
    (torch.int8, torch.int32),
}
_LEAST_ROWS = 4  # fewer are bound by reading the weights, which vectors do as fast
_LEAST_SIDE = 16
_MOST_TERMS = 1 << 14  # of float32, whose rounding errors would show in a longer run


class Dot(NamedTuple):
    """`inputs` and `weights` are the numbers of values that `dtype` holds exactly."""

    reduce: int
    inputs: int
    weights: int
    dtype: torch.dtype
    rows: Variable  # the longest axis that only the inputs move along
    columns: Variable  # likewise for the weights
    summed: tuple[Axis, ...]

    @property
    def is_split(self) -> bool:
        return self.dtype not in NARROW


def dot_in(stage: Loop, nest: Nest, program: Program, machine: Machine) -> Dot | None:
    """For a stage of one product and nothing else, whose sum no other stage waits within."""
    if not (machine.has_amx and program.frozen) or nest.is_sequential:
        return None
    effects = stage.body.having("store", "reduce", "scan", "check", "as_index")
    if not len(effects) == len(stage.products) == 1:
        return None
    (product,) = stage.products
    if len(nest.stages) > 1 and product.summed & {axis.variable for axis in nest.shared}:
        return None
    for inputs, weights in (product.left, product.right), (product.right, product.left):
        if dot := _with_weights(stage, product, inputs, weights, program):
            return dot
    return None


def _with_weights(
    stage: Loop, product: Product, inputs: Factor, weights: Factor, program: Program
) -> Dot | None:
    body, sizes = stage.body, {v: program.estimate(size) for v, size in stage.axes}
    (left, dtype), (right, other) = _narrow(body, inputs.value), _narrow(body, weights.value)
    if dtype != other:
        left, right, dtype = inputs.value, weights.value, body.instructions[inputs.value].dtype
    rows, columns = (
        max((v for v in sizes if v in own.axes - other.axes), key=sizes.__getitem__, default=None)
        for own, other in ((inputs, weights), (weights, inputs))
    )
    summed = tuple(axis for axis in stage.axes if axis.variable in product.summed)
    depth = math.prod(sizes[variable] for variable, _ in summed)
    (target,) = body.writes
    is_accepted = (
        (dtype, target.buffer.dtype) in _RESULTS
        and (dtype in NARROW or depth <= _MOST_TERMS)
        and all(stride_of(target.offset, variable) is not None for variable in sizes)
        and rows is not None
        and columns is not None
        and product.summed <= inputs.axes & weights.axes
        and product.summed.isdisjoint((rows, columns))
        and sizes.keys() == inputs.axes | weights.axes
        and all(size.is_Integer for v, size in stage.axes if v in weights.axes)
        and sizes[rows] >= _LEAST_ROWS
        and min(sizes[columns], depth) >= _LEAST_SIDE
        and _is_frozen(body, right, dtype, program)
    )
    if not (is_accepted and rows and columns):
        return None
    return Dot(product.reduce, left, right, dtype, rows, columns, summed)


def _narrow(body: Body, number: int) -> tuple[int, Any]:
    """The value that a factor is, or is widened from, and the narrowest dtype known to hold it."""
    op, dtype, args, attrs = body.instructions[number]
    if op == "cast" and (body.instructions[args[0]].dtype, dtype) == (torch.int8, torch.int32):
        return args[0], torch.int8
    held = attrs[0].buffer.dtype if op == "load" else attrs[0] if op == "cast" else None
    return number, held if held == torch.bfloat16 else dtype


def _is_frozen(body: Body, number: int, dtype: torch.dtype, program: Program) -> bool:
    """Whether it is a frozen weight, that is stored in a dtype at least as wide."""
    first, *others = (body.instructions[each] for each in body.needed_by([number]))
    return (
        first.op == "load"
        and first.attrs[0].buffer in program.frozen
        and first.attrs[0].buffer.dtype.itemsize >= dtype.itemsize
        and all(each.op == "cast" for each in others)
    )
