"""The parts of attention that is written out in an ATen graph, with its backward pass if any.

    scores  = pointwise(query @ key.T)        incoming = linear(of_out @ value.T)
    weights = linear(softmax(scores))         gradient = pointwise(softmax_backward(incoming))
    out     = weights @ value                 of_query, of_key, of_value = three more products

The front end finds them, and leaves the pattern with each region that it cuts out.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from ..nodes import aten, packet_of
from .places import PERMUTATIONS, RESHAPES, Matrix, Place, Size, same, shape_of

GROUP, QUERIES, KEYS = range(3)  # the axes of the scores; a group is one head of one batch

SOFTMAXES = aten._softmax.default, aten._safe_softmax.default
VIEWS = RESHAPES | PERMUTATIONS
COPIES = {aten.clone, aten._to_copy}
SCALINGS = {aten.mul, aten.div, aten.native_dropout_backward, aten.masked_fill}


class Stage(enum.Enum):
    SCORES, WEIGHTS, INCOMING, GRADIENT = range(4)


class Exit(NamedTuple):
    """A product that sums over one axis of `scores`. Both matrices have a head's width last."""

    scores: fx.Node
    other: Matrix
    result: Matrix


@dataclasses.dataclass
class Pattern:
    """`places` holds every node that has an element for each score."""

    product: fx.Node
    softmax: fx.Node
    query: Matrix
    key: Matrix
    places: dict[fx.Node, Place]
    stages: dict[fx.Node, Stage]
    exits: dict[str, Exit]  # "out", "of_query", "of_key" and "of_value"
    sums: list[fx.Node]  # gradients of what the scores were computed with
    incoming: fx.Node | None = None
    softmax_backward: fx.Node | None = None
    of_out: Matrix | None = None

    def moved_to(self, nodes: Mapping[Any, Any]) -> Pattern:
        """The same over other nodes, or over names. What has no counterpart is left out."""
        matrix = lambda each: Matrix(nodes[each.node], each.is_swapped)
        exits = {
            name: Exit(nodes[scores], matrix(other), matrix(result))
            for name, (scores, other, result) in self.exits.items()
            if result.node in nodes
        }
        sums = [nodes[each] for each in self.sums if each in nodes]
        return Pattern(
            *(nodes[self.product], nodes[self.softmax], matrix(self.query), matrix(self.key)),
            {nodes[node]: place for node, place in self.places.items() if node in nodes},
            {nodes[node]: stage for node, stage in self.stages.items() if node in nodes},
            *(exits, sums, nodes.get(self.incoming), nodes.get(self.softmax_backward)),
            matrix(self.of_out) if sums or len(exits) > 1 else None,
        )

    @property
    def value(self) -> Matrix:
        return self.exits["out"].other

    @property
    def batches_and_heads(self) -> tuple[Size, Size]:
        """The groups, split as the softmax has them, so that a bias is read without divisions."""
        dims = zip(self.places[self.softmax], shape_of(self.softmax))
        groups = [(same(dim.step, 1), size) for dim, size in dims if dim and dim.axis == GROUP]
        batches = math.prod(size for is_last, size in groups if not is_last)
        return batches, math.prod(size for is_last, size in groups if is_last)

    @property
    def empty_weight(self) -> float:
        """In a row whose scores are all minus infinity."""
        scalings = self.scalings(self.exits["out"].scores)
        is_zeroed = any(packet_of(each) is aten.masked_fill for each in scalings)
        return 0.0 if is_zeroed or self.softmax.target is aten._safe_softmax.default else math.nan

    def operand(self, node: fx.Node) -> fx.Node:
        """The first one that has an element for each score."""
        return next(each for each in node.all_input_nodes if each in self.places)

    def behind_views(self, node: fx.Node) -> fx.Node:
        while packet_of(node) in VIEWS or packet_of(node) is aten.clone:
            node = self.operand(node)
        return node

    def scalings(self, last: fx.Node) -> list[fx.Node]:
        """The operators that scale weights, or their gradient, on the way to `last`."""
        found = []
        while last not in (self.softmax, self.incoming):
            found += [last] * (packet_of(last) in SCALINGS)
            last = self.operand(last)
        return found
