"""Finds attention that is written out in an ATen graph, with its backward pass if that is there.

Every tensor with an element for each score is followed to all of its uses, and each product is
checked by its operands. So what is found means attention, whoever wrote the backward pass.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import fx

from ...ir.dtypes import value_dtype
from ...lowering.attention.pattern import (
    COPIES,
    GROUP,
    KEYS,
    QUERIES,
    SCALINGS,
    VIEWS,
    Exit,
    Pattern,
    Stage,
)
from ...lowering.attention.places import (
    SAME_TENSOR,
    Dim,
    Matrix,
    Place,
    after_view,
    matrix_behind,
    same,
    shape_of,
    whole_axes,
)
from ...lowering.nodes import aten, example, packet_of
from ...lowering.registry import POINTWISE

_PRODUCTS = {aten.mm.default, aten.bmm.default}
_WITH_ADDEND = {aten.addmm.default, aten.baddbmm.default}
_SUMS = {aten.sum.default, aten.sum.dim_IntList}


class _Mismatch(Exception):
    pass


def find_attention(softmax: fx.Node) -> Pattern | None:
    for product in _products_behind(softmax.all_input_nodes[0]):
        for axes in (QUERIES, KEYS), (KEYS, QUERIES):
            try:
                return _Matcher(product, axes, softmax)
            except _Mismatch:
                continue
    return None


class _Matcher(Pattern):
    """Fills itself in from the first product on, or raises `_Mismatch`."""

    def __init__(self, product: fx.Node, axes: tuple[int, int], softmax: fx.Node) -> None:
        sides = dict(zip(axes, _sides(product)))
        super().__init__(product, softmax, sides[QUERIES], sides[KEYS], {}, {}, {}, [])
        self._pending: list[fx.Node] = []
        self._add(product, self._place_of_product(product, axes), Stage.SCORES)
        while self._pending:
            node = heapq.heappop(self._pending)  # in the graph's order, so operands come first
            if node not in self._pending:
                self._visit(node)
        self._check_whole()

    def _add(self, node: fx.Node, place: Place | None, stage: Stage) -> None:
        _require(place is not None)
        self.places[node], self.stages[node] = place or (), stage
        for user in node.users:
            heapq.heappush(self._pending, user)

    def _place_of_product(self, node: fx.Node, axes: tuple[int, int]) -> Place:
        shape = shape_of(node)
        _require(len(shape) == len(shape_of(self.product)))
        return whole_axes((GROUP, *axes)[-len(shape) :], shape)

    def _visit(self, node: fx.Node) -> None:
        operand = self.operand(node)
        place, stage = self.places[operand], self.stages[operand]
        if packet_of(node) in VIEWS:
            self._add(node, after_view(node, place), stage)
        elif node.target in POINTWISE:
            self._visit_pointwise(node)
        elif node is self.softmax:
            self._require_along_keys(place, node.args[1])
            self._add(node, place, Stage.WEIGHTS)
        elif node.target is aten._softmax_backward_data.default:
            self._visit_softmax_backward(node)
        elif node.target in _PRODUCTS:
            self._visit_product(node, operand)
        else:
            _require(node.target in _SUMS and stage is Stage.GRADIENT)
            self.sums.append(node)

    def _visit_pointwise(self, node: fx.Node) -> None:
        operands = [each for each in node.all_input_nodes if each in self.places]
        place, stages = self.places[operands[0]], {self.stages[each] for each in operands}
        _require(hasattr(example(node), "shape"))
        for each in operands:
            _require(same(self.places[each], place) and same(shape_of(each), shape_of(node)))
        if stages <= {Stage.SCORES, Stage.GRADIENT}:
            return self._add(node, place, max(stages, key=lambda stage: stage.value))
        # The backward kernel takes sum(of_out * out) for the weighted mean of `incoming`, which
        # holds only if the weights are merely scaled.
        dtype = example(self.product).dtype
        _require(len(operands) == 1 and example(node).dtype in (dtype, value_dtype(dtype)))
        if packet_of(node) is aten.masked_fill:
            _require(self._hides_again(node))
        elif packet_of(node) not in COPIES:
            _require(packet_of(node) in SCALINGS and node.args.count(operands[0]) == 1)
            _require(not node.kwargs and (node.args[0] in operands or packet_of(node) is aten.mul))
        self._add(node, place, *stages)

    def _hides_again(self, fill: fx.Node) -> bool:
        """Whether it zeroes just what was hidden before the softmax, as is done for empty rows."""
        before = self.behind_views(self.operand(self.softmax))
        return (
            before.target is fill.target is aten.masked_fill.Scalar
            and (before.args[2], fill.args[2]) == (-math.inf, 0)
            and same(self.places[before], self.places[self.operand(fill)])
            and _is_same_formula(before.args[1], fill.args[1])
        )

    def _visit_softmax_backward(self, node: fx.Node) -> None:
        incoming, weights = node.all_input_nodes[0], node.all_input_nodes[-1]
        _require(weights in self.places and self.behind_views(weights) is self.softmax)
        _require("out" in self.exits and self.softmax_backward is None)
        if self.incoming is None:
            self._start_incoming(incoming)
            return heapq.heappush(self._pending, node)
        _require(self.stages.get(incoming) is Stage.INCOMING)
        _require(same(self.places[incoming], self.places[weights]))
        self._require_along_keys(self.places[weights], node.args[2])
        self.softmax_backward = node
        self._add(node, self.places[weights], Stage.GRADIENT)

    def _start_incoming(self, last: fx.Node) -> None:
        for product in _products_behind(last):
            sides = _sides(product)
            if product.target in _PRODUCTS and self.value in sides:
                axes = (QUERIES, KEYS) if sides[1] == self.value else (KEYS, QUERIES)
                self._set_of_out(sides[axes.index(QUERIES)])
                self.incoming = product
                return self._add(product, self._place_of_product(product, axes), Stage.INCOMING)
        raise _Mismatch

    def _visit_product(self, node: fx.Node, scores: fx.Node) -> None:
        left, right = node.args
        _require((left in self.places) != (right in self.places))
        is_left, place = scores is left, self.places[scores]
        other = matrix_behind(right) if is_left else matrix_behind(left).swapped
        orders = (QUERIES, KEYS), (KEYS, QUERIES)
        axes = next((x for x in orders if same(place, self._place_of_product(scores, x))), None)
        _require(axes is not None)
        over_keys = (axes == orders[0]) == is_left
        if self.stages[scores] is Stage.WEIGHTS:
            name = "out" if over_keys else "of_value"
            if not over_keys:
                self._set_of_out(other)
        else:
            name = "of_query" if over_keys else "of_key"
            _require(self.stages[scores] is Stage.GRADIENT)
            _require(other == (self.key if over_keys else self.query))
        _require(name not in self.exits and (name == "out" or "out" in self.exits))
        self.exits[name] = Exit(scores, other, Matrix(node, not is_left))

    def _set_of_out(self, matrix: Matrix) -> None:
        _require(self.of_out in (None, matrix))
        self.of_out = matrix

    def _require_along_keys(self, place: Place, dim: Any) -> None:
        along = [each for each in place if each and each.axis == KEYS]
        _require(len(along) == 1 and same(place[dim], Dim(KEYS, 1)))

    def _check_whole(self) -> None:
        _require("out" in self.exits)
        dtype = example(self.product).dtype
        _require(dtype.is_floating_point and example(self.value.node).dtype == dtype)
        for each in self.softmax, self.softmax.args[0]:
            _require(value_dtype(example(each).dtype) == value_dtype(dtype))
        scores = {name: self.behind_views(each.scores) for name, each in self.exits.items()}
        _require(scores.get("of_value", scores["out"]) is scores["out"])
        _require(len({scores[name] for name in ("of_query", "of_key") if name in scores}) <= 1)
        if self.of_out:
            _require(same(self.of_out.sizes[1], self.value.sizes[1]))
        if self.softmax_backward:
            incoming = self.softmax_backward.all_input_nodes[0]
            _require(self._factors(incoming) == self._factors(scores["out"]))

    def _factors(self, last: fx.Node) -> Counter[Any]:
        def identity(arg: Any) -> Any:
            is_alias = isinstance(arg, fx.Node) and packet_of(arg) in SAME_TENSOR
            return identity(arg.args[0]) if is_alias else arg

        def factor(node: fx.Node) -> Any:
            others = tuple(identity(arg) for arg in node.args if arg not in self.places)
            return packet_of(node), others, str(self.places[node])

        return Counter(map(factor, self.scalings(last)))


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch


def _is_same_formula(a: Any, b: Any) -> bool:
    if not isinstance(a, fx.Node) or not isinstance(b, fx.Node) or a is b:
        return bool(a == b)
    is_alike = (a.target, a.kwargs, len(a.args)) == (b.target, b.kwargs, len(b.args))
    is_pure = a.target in POINTWISE or packet_of(a) in VIEWS
    return is_alike and is_pure and all(map(_is_same_formula, a.args, b.args))


def _sides(product: fx.Node) -> tuple[Matrix, Matrix]:
    """The operands, each with the summed dimension last."""
    left, right = product.args[-2:]
    return matrix_behind(left), matrix_behind(right).swapped


def _products_behind(last: fx.Node) -> Iterator[fx.Node]:
    """Those that `last` is computed from, element for element."""
    count, pending, seen = example(last).numel(), [last], {last}
    while pending:
        node = pending.pop()
        if not hasattr(example(node), "shape") or not same(example(node).numel(), count):
            continue
        if node.target in _PRODUCTS or node.target in _WITH_ADDEND:
            yield node
        elif node.target in POINTWISE or packet_of(node) in VIEWS:
            pending += reversed([each for each in node.all_input_nodes if each not in seen])
            seen.update(node.all_input_nodes)
