"""Traces the pointwise work of attention that is written out, at the position of one score."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ...index import ZERO, Expr, FloorDiv, Mod, simplify
from ...ir import Axis, FoldingTracer, HostValue, Value, View
from ..elementwise import apply_rule
from ..nodes import aten, by_schema, example, origin_of, packet_of
from ..registry import POINTWISE
from ..site import Position, Site
from .pattern import COPIES, GROUP, VIEWS, Pattern, Stage
from .places import RESHAPES, Dim, same, shape_of

_TRIANGLES = {aten.tril.default: -1, aten.triu.default: 1}


def is_formula(node: fx.Node) -> bool:
    """Whether `Formulas` can compute any one element of the node from its operands."""
    if not isinstance(example(node), torch.Tensor):
        return False
    if node.target in _TRIANGLES:
        return len(node.all_input_nodes) == 1
    if packet_of(node) in RESHAPES:
        source = node.args[0]
        keeps_dims = same(_without_ones(shape_of(node)), _without_ones(shape_of(source)))
        is_alike = example(node).dtype == example(source).dtype
        return is_alike and (keeps_dims or packet_of(node) is aten.expand)
    return node.target in POINTWISE


class Formulas:
    """`given` has the value of each placeholder, and `known` of what the kernel supplies."""

    def __init__(
        self, site: Site, pattern: Pattern, given: Mapping[fx.Node, Any], axes: Sequence[Axis]
    ) -> None:
        self.site, self.pattern, self.given, self.axes = site, pattern, given, axes
        self.ops = FoldingTracer(axes)
        self.known: dict[fx.Node, Value] = {}

    def of(self, node: fx.Node) -> Value:
        """For a node with an element for each score."""
        if node not in self.known:
            is_scaled = self.pattern.stages[node] is Stage.WEIGHTS  # a factor is not rounded
            if packet_of(node) in VIEWS or (is_scaled and packet_of(node) in COPIES):
                self.known[node] = self.of(self.pattern.operand(node))
            else:
                self.known[node] = self._pointwise(node, self.position(node))
        return self.known[node]

    def set_product(self, raw: Value) -> None:
        node = self.pattern.product
        if len(node.args) == 3:
            arguments, at = by_schema(node.target, node.args, node.kwargs), self.position(node)
            number = lambda name: self.site.read(
                self.ops, self._read(arguments[name], ()), (), raw.dtype
            )
            raw = raw * number("alpha")
            if arguments["beta"] != 0:  # or even NaN is ignored
                raw = raw + self._read(arguments["self"], at) * number("beta")
        self.known[node] = raw

    def position(self, node: fx.Node) -> Position:
        sizes = self.site.program.sizes.of(shape_of(node))
        return tuple(self._index(*each) for each in zip(self.pattern.places[node], sizes))

    def _index(self, dim: Dim | None, size: Expr) -> Expr:
        if dim is None:
            return ZERO
        step, (batch, head) = self.site.program.sizes(dim.step), self.axes[:2]
        if dim.axis != GROUP:
            variable, whole = self.axes[1 + dim.axis]
        elif step == 1:
            variable, whole = head
        else:
            (variable, whole), step = batch, simplify(step / head.size)
        if size == whole:
            return variable
        return simplify(Mod(FloorDiv(variable, step), size), self.ops.ranges)

    def _pointwise(self, node: fx.Node, at: Position) -> Value:
        def read(operand: Any) -> Any:
            value = self._read(operand, at)
            self.ops.locate(origin_of(node))
            return value

        arguments = by_schema(node.target, node.args, node.kwargs)
        return apply_rule(self.ops, node, arguments, read, emulate_precision=False)[0]

    def _read(self, node: Any, at: Position) -> Any:
        """An operand, broadcast to the position `at`."""
        if not isinstance(node, fx.Node):
            return node
        if node in self.pattern.places:
            return self.of(node)
        if node in self.given:
            given = self.given[node]
            is_stored = isinstance(given, (View, HostValue))
            return self.site.read(self.ops, given, at) if is_stored else given
        shape = shape_of(node)
        at = tuple(ZERO if same(n, 1) else i for n, i in zip(shape, at[len(at) - len(shape) :]))
        if node.target in POINTWISE:
            return self._pointwise(node, at)
        source = node.args[0]
        if node.target in _TRIANGLES:
            diagonal = by_schema(node.target, node.args, node.kwargs)["diagonal"]
            inside = self.ops.nonnegative(_TRIANGLES[node.target] * (at[-1] - at[-2] - diagonal))
            return self.ops.where(inside, self._read(source, at), 0)
        if packet_of(node) is not aten.expand:
            moving = (i for n, i in zip(shape, at) if not same(n, 1))
            at = tuple(ZERO if same(n, 1) else next(moving) for n in shape_of(source))
        return self._read(source, at)


def hides(score: Value, raw: Value) -> Value:
    """Where a choice has made `score` minus infinity, whatever finite `raw` it started from."""
    ops, tainted = score.tracer, _computed_from(raw)
    found: dict[int, Value] = {}

    def visit(value: Value) -> Value:
        if value.number not in found:
            found[value.number] = derive(value.definition.op, value, *value.operands)
        return found[value.number]

    def derive(op: str, value: Value, *operands: Value) -> Value:
        if op == "where" and operands[0].number not in tainted:
            return (operands[0] & visit(operands[1])) | (~operands[0] & visit(operands[2]))
        if op == "add":
            return visit(operands[0]) | visit(operands[1])
        is_scaled = op in ("mul", "div") and 0 < (operands[1].constant or 0) < math.inf
        if is_scaled or op == "sub" or (op == "cast" and value.dtype.is_floating_point):
            return visit(operands[0])
        return ops.constant(value.constant == -math.inf, torch.bool)

    return visit(score)


def where_kept(score: Value, raw: Value) -> Value:
    """`score` without a last choice of minus infinity, which `hides` has found."""
    if score.definition.op == "where" and score.operands[0].number not in _computed_from(raw):
        for one, other in itertools.permutations(score.operands[1:]):
            if one.constant == -math.inf:
                return where_kept(other, raw)
    return score


def _computed_from(value: Value) -> set[int]:
    found = {value.number}
    for number, instruction in enumerate(value.tracer.instructions):
        if found.intersection(instruction.inputs):
            found.add(number)
    return found


def _without_ones(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(size for size in shape if not same(size, 1))
