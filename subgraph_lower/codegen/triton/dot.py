"""Prints a sum of products as `tl.dot`, which wants matrices where a tile has any rank."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...index import Variable
from ...ir import Body, Instruction
from ...ir.dtypes import HALVES
from ...ir.products import Product
from .body import Operand
from .folds import Reduction
from .spelling import type_name


def _half_of(factor: Instruction) -> torch.dtype | None:
    """The type of 16 bits that holds the value exactly, if one is known to."""
    if factor.op not in ("load", "cast"):
        return None
    dtype = factor.attrs[0].buffer.dtype if factor.op == "load" else factor.attrs[0]
    return dtype if dtype in HALVES else None


class DotProduct(Reduction):
    """Its state is a matrix. The wider factor goes first, since a narrow second one wastes less."""

    def __init__(self, body: Body, product: Product, *others: Any) -> None:
        super().__init__(*others)
        self._is_swapped = self._extent(product.columns) > self._extent(product.rows)
        sides = (product.rows, product.columns)[:: -1 if self._is_swapped else 1]
        ordered = lambda axes: sorted(axes, key=self._dimension)
        self._rows, self._columns = map(ordered, sides)
        self._summed = ordered(self.axes & self.folded)
        a, b = (_half_of(body.instructions[each.value]) for each in (product.left, product.right))
        self._half = a if a == b else None

    def begin(self) -> None:
        self.state = [Operand(self.out.fresh("dot_so_far"), torch.float32)]
        shape = self._shape(self._rows, self._columns)
        self.out.line(f"{self.state[0].text} = tl.full({shape}, 0.0, tl.float32)")

    def add(self, values: Sequence[Operand]) -> None:
        """Takes the two factors. Six products of bfloat16 parts give float32's accuracy."""
        first, second = values[:: -1 if self._is_swapped else 1]
        arguments = [
            self._matrix(first, self._rows, self._summed),
            self._matrix(second, self._summed, self._columns),
            *(each.text for each in self.state),
            *['input_precision="bf16x6"'] * (self._half is None),
        ]
        self.state = self.state or [Operand(self.out.value_name(), torch.float32)]
        self.out.line(f"{self.state[0].text} = tl.dot({', '.join(arguments)})")

    def _totals(self) -> list[Operand]:
        axes, text = self._rows + self._columns, self.state[0].text
        in_tile = sorted(axes, key=self._dimension)
        if axes != in_tile:
            text = f"{text}.reshape({self._shape(*([axis] for axis in axes))})"
            text = f"{text}.permute({[axes.index(axis) for axis in in_tile]})"
        return [self.ops.define(f"{text}.reshape({self.ops.shape(axes)})", torch.float32, axes)]

    def _matrix(self, value: Operand, rows: list[Variable], columns: list[Variable]) -> str:
        axes = rows + columns
        text, in_tile = (
            self._broadcast(value, frozenset(axes)).text,
            sorted(axes, key=self._dimension),
        )
        if live := self.ops.live(self._summed):
            text = f"tl.where({live}, {text}, 0.0)"
        if axes != in_tile:
            text = f"{text}.reshape({self._shape(*([axis] for axis in in_tile))})"
            text = f"{text}.permute({[in_tile.index(axis) for axis in axes]})"
        text = f"{text}.reshape({self._shape(rows, columns)})"
        text += f".to({type_name(self._half)})" if self._half else ""
        return self.ops.define(text, torch.float32).text

    def _extent(self, axes: Iterable[Variable]) -> int:
        return math.prod(int(self.ops.lanes[axis].block) for axis in axes)

    def _shape(self, *dims: Iterable[Variable]) -> list[int]:
        return list(map(self._extent, dims))
