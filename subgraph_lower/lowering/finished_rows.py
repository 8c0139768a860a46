"""Proves that the rows of a `while_loop` which have finished no longer change.

Such a loop asks whether any row still runs, and updates each carry under `where`. The trips that a
row makes after its last are then of no effect, so any group of rows may stop on its own.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from .nodes import aten, example, packet_of

_AND = aten.bitwise_and, aten.logical_and
_OR = aten.bitwise_or, aten.logical_or
_NOT = aten.bitwise_not, aten.logical_not
_COPIES = aten.clone, aten.alias
_REARRANGE = aten.unsqueeze, aten.view, aten._unsafe_view, aten.expand, aten.permute, aten.squeeze


def running_rows(
    test: fx.GraphModule, body: fx.GraphModule, read: Collection[Any]
) -> fx.GraphModule | None:
    """A graph that gives a mask of the rows that run, and the other terms of the condition.

    None unless the carries that the mask needs, and those `read` after the loop, stay as they are
    once it is false.
    """
    terms = _terms(test.graph.output_node().all_input_nodes[0])
    for term in terms:
        if (found := _asked_of_rows(term)) is None:
            continue
        rows, when_finished = found
        facts = _Facts(test.graph, body.graph)
        facts.assume(rows, when_finished)
        nexts = list(body.graph.output_node().args[0])  # type: ignore[arg-type]
        inputs = test.graph.find_nodes(op="placeholder")
        needed = _ancestors(rows)
        fixed = [n for n in range(len(nexts)) if n in read or inputs[n] in needed]
        if all(facts.is_unchanged(n, nexts[n]) for n in fixed):
            return _returning(test, rows, when_finished, [x for x in terms if x is not term])
    return None


def _is_bool(node: Any) -> bool:
    return getattr(example(node), "dtype", None) == torch.bool


def _terms(node: Any) -> list[fx.Node]:
    """Of a conjunction."""
    if packet_of(node) in _COPIES:
        return _terms(node.args[0])
    is_and = packet_of(node) in _AND and all(map(_is_bool, node.args))
    return [term for each in node.args for term in _terms(each)] if is_and else [node]


def _asked_of_rows(term: Any) -> tuple[fx.Node, bool] | None:
    """For `x.any()` and `~x.all()`: `x`, and its value in a row that has finished."""
    is_negated = packet_of(term) in _NOT and _is_bool(term.args[0])
    fold = term.args[0] if is_negated else term
    if fold.target is not (aten.all if is_negated else aten.any).default:
        return None
    return (fold.args[0], is_negated) if _is_bool(fold.args[0]) else None


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found = {node}
    for each in reversed(node.graph.nodes):
        found.update(each.all_input_nodes if each in found else ())
    return found


def _returning(
    test: fx.GraphModule, rows: fx.Node, negates: bool, others: list[fx.Node]
) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(test.graph, copies)
    mask = copies[rows]
    if negates:
        mask = graph.call_function(aten.logical_not.default, (mask,))
        mask.meta = copy.copy(rows.meta)
    graph.output((mask, *(copies[each] for each in others)))
    graph.eliminate_dead_code()
    return fx.GraphModule(test, graph)


class _Facts:
    """What is known of the nodes of both subgraphs, in a row that has finished."""

    def __init__(self, *graphs: fx.Graph) -> None:
        # Nodes that apply one operator to the same values have the same number.
        self._numbers: dict[fx.Node, int] = {}
        formulas: dict[Any, int] = {}
        for graph in graphs:
            for position, node in enumerate(graph.nodes):
                operands = fx.map_arg((node.args, node.kwargs), lambda x: f"%{self._numbers[x]}")
                formula: Any = position if node.op == "placeholder" else node
                if node.op == "call_function":
                    formula = node.target, repr(operands)
                self._numbers[node] = formulas.setdefault(formula, len(formulas))
        self._inputs = graphs[-1].find_nodes(op="placeholder")
        self._truths: dict[int, bool | None] = {}

    def assume(self, node: Any, truth: bool) -> None:
        self._truths[self._numbers[node]] = truth
        if packet_of(node) in _NOT and _is_bool(node.args[0]):
            self.assume(node.args[0], not truth)

    def truth(self, node: Any) -> bool | None:
        if not isinstance(node, fx.Node) or not _is_bool(node):
            return None
        if (number := self._numbers[node]) not in self._truths:
            self._truths[number] = self._deduce(packet_of(node), node.args)
        return self._truths[number]

    def _deduce(self, operator: Any, args: Any) -> bool | None:
        if operator in _COPIES + _REARRANGE:
            return self.truth(args[0])
        if operator in _NOT and (truth := self.truth(args[0])) is not None:
            return not truth
        decisive = operator in _OR
        return decisive if operator in _AND + _OR and decisive in map(self.truth, args) else None

    def is_unchanged(self, carry: int, node: Any) -> bool:
        """Whether this next value of a carry is its last one."""
        old = self._inputs[carry]
        if node is old or (self.truth(old) is not None and self.truth(node) == self.truth(old)):
            return True
        if not isinstance(node, fx.Node) or node.kwargs.keys() - {"memory_format"}:
            return False
        operator, args = packet_of(node), node.args
        if operator is aten.where and (truth := self.truth(args[0])) is not None:
            return self.is_unchanged(carry, args[1 if truth else 2])
        counts = operator is aten.add and not example(node).is_floating_point()
        is_same = operator in _COPIES or (counts and self._is_zero(args[1]))
        return is_same and self.is_unchanged(carry, args[0])

    def _is_zero(self, node: Any) -> bool:
        is_cast = isinstance(node, fx.Node) and node.target is aten._to_copy.default
        return self.truth(node.args[0] if is_cast else node) is False
