"""Builds the body of a Python loop, and the node that runs it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..dynamo_nodes import add_subgraph, placed, subgraph_of, value_of
from .loop import python_loop
from .notes import Note


class Body:
    """A graph of `(trip, *carries, *captures)`, whose operands are nodes of the graph in `outer`.

    That is a graph module, or anything else with a `graph`, `add_submodule` and attributes.
    """

    def __init__(self, outer: Any) -> None:
        self._outer, self.graph = outer, fx.Graph()
        self.trip = self.graph.placeholder("trip")
        self.trip.meta["example_value"] = 0
        self._carries: dict[fx.Node, fx.Node] = {}  # from the placeholder to the first value
        self._captures: dict[fx.Node, fx.Node] = {}  # from the outer node to the placeholder
        self._attributes: dict[Any, Any] = {}

    def carry(self, first: fx.Node) -> fx.Node:
        placeholder = self._input(first, [self.trip, *self._carries][-1])
        self._carries[placeholder] = first
        return placeholder

    def capture(self, node: fx.Node) -> fx.Node:
        if node.op == "get_attr":
            self._attributes[node.target] = operator.attrgetter(str(node.target))(self._outer)
            return self.graph.node_copy(node)
        if node not in self._captures:
            inputs = [self.trip, *self._carries, *self._captures.values()]
            self._captures[node] = self._input(node, inputs[-1])
        return self._captures[node]

    def _input(self, like: fx.Node, after: fx.Node) -> fx.Node:
        with self.graph.inserting_after(after):
            placeholder = self.graph.placeholder(like.name)
        placeholder.target = placeholder.name
        placeholder.meta["example_value"] = value_of(like)
        return placeholder

    def copy(self, node: fx.Node, leaves: Sequence[Any]) -> fx.Node:
        """`node`, with these for the leaves of its arguments."""
        given = iter(leaves)
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), lambda _: next(given))  # type: ignore[misc]
        copy = self.graph.create_node(node.op, node.target, args, kwargs, node.name)
        copy.meta = dict(node.meta)
        return copy

    def finish(
        self, count: Any, nexts: Sequence[fx.Node], ys: Sequence[fx.Node], note: Note
    ) -> tuple[fx.Node, list[fx.Node], list[fx.Node]]:
        """Adds the loop to the outer graph. Returns it, its last carries and its stacks."""
        like = next((x for x in reversed(self.graph.nodes) if x.stack_trace), self.trip)
        self.graph.output((*nexts, *ys))
        module, graph = fx.GraphModule(self._attributes, self.graph), self._outer.graph
        note.attach(module)
        operands = list(self._carries.values()), list(self._captures)
        body = add_subgraph(self._outer, "loop_body", module)
        loop = graph.call_function(python_loop, (body, count, *operands))
        lasts = [_new_like(value_of(x), value_of(x).shape) for x in nexts]
        stacks = [_new_like(value_of(y), (value_of(count), *value_of(y).shape)) for y in ys]
        placed(loop, like, lasts + stacks)
        results = [
            placed(graph.call_function(operator.getitem, (loop, n)), like, value)
            for n, value in enumerate(lasts + stacks)
        ]
        return loop, results[: len(nexts)], results[len(nexts) :]


def _new_like(value: Any, shape: Sequence[Any]) -> torch.Tensor:
    with value.fake_mode, torch.enable_grad():
        empty = torch.empty(shape, dtype=value.dtype, device=value.device)
        return empty.requires_grad_().clone() if value.requires_grad else empty


def parts_of(loop: fx.Node) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node], dict[fx.Node, fx.Node]]:
    """A loop's body, and the operand behind each of its carries and each of its captures."""
    body = subgraph_of(loop.args[0])
    _, *inputs = body.graph.find_nodes(op="placeholder")
    carries: Any = loop.args[2]
    return body, dict(zip(inputs, carries)), dict(zip(inputs[len(carries) :], loop.args[3]))  # type: ignore[arg-type]
