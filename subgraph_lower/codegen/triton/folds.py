"""Reductions and scans over a tile, and the state that they carry from block to block."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...index import Variable
from ...ir import Combiner, Element, Level, combiners
from .body import BodyPrinter, Operand
from .function import Function, Module
from .spelling import filled

_SUMS = [combiners.total(t) for t in (torch.float32, torch.float64, torch.int32, torch.int64)]


class Fold:
    """`axes` are the tile's dimensions in the fold's stage, and `folded` is what it runs over."""

    def __init__(
        self,
        module: Module,
        ops: BodyPrinter,
        combiner: Combiner,
        axes: frozenset[Variable],
        folded: frozenset[Variable],
    ) -> None:
        self.module, self.ops, self.out, self.combiner = module, ops, ops.out, combiner
        self.axes, self.folded = axes, folded
        self.state: list[Operand] = []

    def _declare(self, stem: str, values: Sequence[float], axes: frozenset[Variable]) -> None:
        for value, dtype in zip(values, self.combiner.dtypes):
            self.state.append(Operand(self.out.fresh(stem), dtype, axes))
            self.out.line(f"{self.state[-1].text} = {filled(value, dtype, self.ops.shape(axes))}")

    def _combine_function(self) -> str:
        """Triton's combiners cannot capture, so captures travel as further parts of the state."""
        combiner, function, width = self.combiner, Function(), len(self.combiner.dtypes)
        left, right = (
            [Operand(f"{side}{n}", dtype) for n, dtype in enumerate(combiner.body.params[width:])]
            for side in ("left", "right")
        )
        results = combiner.body.replay(BodyPrinter(function, {}), *left[:width], *right)
        function.out.line(f"return {', '.join(each.text for each in (*results, *right[width:]))}")
        parameters = [each.text for each in left + right]
        return self.module.combiner(f"{combiner.name}_of", parameters, function)

    def _broadcast(self, value: Operand, axes: frozenset[Variable]) -> Operand:
        if value.axes == axes:
            return value
        text = f"tl.broadcast_to({value.text}, {self.ops.shape(axes)})"
        return self.ops.define(text, value.dtype, axes)

    def _dimension(self, axis: Variable) -> int:
        return self.ops.dimension(axis)

    def _across_lanes(
        self, call: str, values: Sequence[Operand], rest: str, axes: frozenset[Variable]
    ) -> list[Operand]:
        results = [Operand(self.out.value_name(), each.dtype, axes) for each in values]
        names, operands = (", ".join(each.text for each in side) for side in (results, values))
        self.out.line(f"{names} = {call}({f'({operands})' if values[1:] else operands}, {rest})")
        return results


class Reduction(Fold):
    """In a loop, each lane keeps its own total, and the lanes are combined once afterwards."""

    def begin(self) -> None:
        assert self.combiner.identity is not None
        self._declare(self.combiner.name + "_so_far", self.combiner.identity, self.axes)

    def add(self, values: Sequence[Operand]) -> None:
        ops, live = self.ops, self.ops.live(self.folded)
        if self.state:
            for old, new in zip(self.state, self.combiner.body.replay(ops, *self.state, *values)):
                update = f"tl.where({live}, {new.text}, {old.text})" if live else new.text
                self.out.line(f"{old.text} = {update}")
            return
        assert self.combiner.identity is not None
        axes = (self.axes & self.folded).union(*(each.axes for each in values))
        for value, identity in zip(values, self.combiner.identity):
            value = self._broadcast(value, axes)
            text = f"tl.where({live}, {value.text}, {filled(identity, value.dtype)})"
            self.state.append(ops.define(text, value.dtype, axes) if live else value)

    def finish(self, targets: Sequence[Element | None]) -> None:
        for value, target in zip(self._totals(), targets):
            if target:
                self.ops.store(*target, value)

    def _totals(self) -> list[Operand]:
        values = self.state
        for axis in sorted(self.axes & self.folded, key=self._dimension, reverse=True):
            dimension, axes = self._dimension(axis), values[0].axes - {axis}
            if self.combiner in _SUMS:
                values = self._across_lanes("tl.sum", values, f"{dimension}, keep_dims=True", axes)
            else:
                rest = f"{dimension}, {self._combine_function()}, keep_dims=True"
                values = self._across_lanes("tl.reduce", values, rest, axes)
        return values


class Scan(Fold):
    """Padding comes after the data and the first block takes no carry, so no identity is needed."""

    def begin(self) -> None:
        self._declare("carry", [0] * len(self.combiner.dtypes), self.axes - self.folded)

    def run(self, tile: Level, operands: Sequence[Operand]) -> Sequence[Operand]:
        ops, width = self.ops, len(self.combiner.dtypes)
        values, captures = operands[:width], operands[width:]
        if has_lanes := tile.variable in self.axes:
            rest = f"{self._dimension(tile.variable)}, {self._combine_function()}"
            whole = [self._broadcast(each, self.axes) for each in operands]
            rest += ", reverse=True" * tile.descends
            values = self._across_lanes("tl.associative_scan", whole, rest, self.axes)[:width]
        if not self.state:
            return values
        joined = self.combiner.body.replay(ops, *self.state, *values, *captures)
        values = [self._broadcast(each, self.axes) for each in values]
        values = [
            ops.define(
                f"tl.where({tile.variable}_start > 0, {a.text}, {b.text})", a.dtype, self.axes
            )
            for a, b in zip(joined, values)
        ]
        last = f"{tile.variable}_lane == {0 if tile.descends else ops.spell(tile.lanes - 1)}"
        for carry, value in zip(self.state, values):
            picked = (
                has_lanes and f"sl.pick({value.text}, {last}, {self._dimension(tile.variable)})"
            )
            self.out.line(f"{carry.text} = {picked or value.text}")
        return values
