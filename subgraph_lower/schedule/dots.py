"""Finds the products that a processor's matrix unit can run: AMX, on frozen narrow weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..index import Variable
from ..ir import Axis, Body, Loop, Nest, Program
from ..ir.products import Factor, Product
from ..machine import Machine

TOTALS = {torch.bfloat16: torch.float32, torch.int8: torch.int32}  # what each dtype adds up in
_LEAST_ROWS = 4  # fewer are bound by reading the weights, which vectors do as fast
_LEAST_SIDE = 16


class Dot(NamedTuple):
    """`inputs` and `weights` are the numbers of values that `dtype` holds exactly."""

    reduce: int
    inputs: int
    weights: int
    dtype: torch.dtype
    rows: Variable  # the longest axis that only the inputs move along
    columns: Variable  # likewise for the weights
    summed: tuple[Axis, ...]


def dot_in(stage: Loop, nest: Nest, program: Program, machine: Machine) -> Dot | None:
    """For a stage of one product and nothing else, whose sum no other stage waits within."""
    effects = stage.body.having("store", "reduce", "scan", "check", "as_index")
    if not machine.has_amx or nest.is_sequential or not len(effects) == len(stage.products) == 1:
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
    narrow = _narrow(body, inputs.value), _narrow(body, weights.value)
    if not (narrow[0] and narrow[1]) or (dtype := narrow[0][1]) != narrow[1][1]:
        return None
    rows, columns = (
        max((v for v in sizes if v in own.axes - other.axes), key=sizes.__getitem__, default=None)
        for own, other in ((inputs, weights), (weights, inputs))
    )
    summed = tuple(axis for axis in stage.axes if axis.variable in product.summed)
    is_accepted = (
        rows is not None
        and columns is not None
        and product.summed <= inputs.axes & weights.axes
        and product.summed.isdisjoint((rows, columns))
        and sizes.keys() == inputs.axes | weights.axes
        and all(size.is_Integer for v, size in stage.axes if v in weights.axes)
        and sizes[rows] >= _LEAST_ROWS
        and min(sizes[columns], math.prod(sizes[v] for v, _ in summed)) >= _LEAST_SIDE
        and _is_frozen(body, narrow[1][0], dtype, program)
    )
    if not (is_accepted and rows and columns):
        return None
    return Dot(product.reduce, narrow[0][0], narrow[1][0], dtype, rows, columns, summed)


def _narrow(body: Body, number: int) -> tuple[int, torch.dtype] | None:
    """The value of a narrow dtype that a factor is, or is widened from, and that dtype."""
    op, dtype, args, attrs = body.instructions[number]
    if op == "cast" and (body.instructions[args[0]].dtype, dtype) == (torch.int8, torch.int32):
        return args[0], torch.int8
    held = attrs[0].buffer.dtype if op == "load" else attrs[0] if op == "cast" else None
    return (number, held) if held == torch.bfloat16 else None


def _is_frozen(body: Body, number: int, dtype: torch.dtype, program: Program) -> bool:
    """Whether it is a frozen weight, whose packed copy is no larger than itself."""
    first, *others = (body.instructions[each] for each in body.needed_by([number]))
    return (
        first.op == "load"
        and first.attrs[0].buffer in program.frozen
        and first.attrs[0].buffer.dtype.itemsize >= dtype.itemsize
        and all(each.op == "cast" for each in others)
    )
