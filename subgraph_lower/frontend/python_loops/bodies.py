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
        placeholder = _input(first, [self.trip, *self._carries][-1])
        self._carries[placeholder] = first
        return placeholder

    def capture(self, node: fx.Node) -> fx.Node:
        if node.op == "get_attr":
            self._attributes[node.target] = operator.attrgetter(str(node.target))(self._outer)
            return self.graph.node_copy(node)
        if node not in self._captures:
            inputs = [self.trip, *self._carries, *self._captures.values()]
            self._captures[node] = _input(node, inputs[-1])
        return self._captures[node]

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
        lasts = [new_like(value_of(x), value_of(x).shape) for x in nexts]
        stacks = [new_like(value_of(y), (value_of(count), *value_of(y).shape)) for y in ys]
        placed(loop, like, lasts + stacks)
        results = [
            placed(graph.call_function(operator.getitem, (loop, n)), like, value)
            for n, value in enumerate(lasts + stacks)
        ]
        return loop, results[: len(nexts)], results[len(nexts) :]


def new_like(value: Any, shape: Sequence[Any]) -> torch.Tensor:
    with value.fake_mode, torch.enable_grad():
        empty = torch.empty(shape, dtype=value.dtype, device=value.device)
        return empty.requires_grad_().clone() if value.requires_grad else empty


class Opened:
    """The body of a loop that is in a graph already, for a rewrite to add to."""

    def __init__(self, loop: fx.Node) -> None:
        self.loop, self.module = loop, subgraph_of(loop.args[0])
        self.graph: fx.Graph = self.module.graph
        self.trip, *self._inputs = self.graph.find_nodes(op="placeholder")
        self.carried = len(loop.args[2])  # type: ignore[arg-type]

    @property
    def captures(self) -> dict[fx.Node, fx.Node]:
        """From each node of the outer graph to its placeholder."""
        return dict(zip(self.loop.args[3], self._inputs[self.carried :]))  # type: ignore[arg-type]

    def capture(self, node: fx.Node) -> fx.Node:
        if node not in self.captures:
            self._inputs.append(_input(node, [self.trip, *self._inputs][-1]))
            self.loop.update_arg(3, [*self.loop.args[3], node])  # type: ignore[misc]
        return self.captures[node]

    def release(self, node: fx.Node) -> None:
        """Drops a capture that the body no longer reads."""
        self._inputs.remove(placeholder := self.captures[node])
        self.graph.erase_node(placeholder)
        self.loop.update_arg(3, [x for x in self.loop.args[3] if x is not node])  # type: ignore


def _input(like: fx.Node, after: fx.Node) -> fx.Node:
    with after.graph.inserting_after(after):
        placeholder = after.graph.placeholder(like.name)
    placeholder.target = placeholder.name
    placeholder.meta["example_value"] = value_of(like)
    return placeholder
