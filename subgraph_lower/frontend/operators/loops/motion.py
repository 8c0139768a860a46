"""Decides which of a step's work stays in the loop. The rest is done before it or after it.

Outside the loop, work is done for all steps at once, so that many small products with one matrix
are one large product. Only small values are ever stacked for that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ....compat.operators import HigherOrderOperator
from ....lowering.nodes import aten, example, size_hint
from .batching import can_batch, for_all_steps
from .graph import StepGraph, elements, has_weight, is_alias
from .saving import is_costly, stacking_limit

__all__ = ["Motion"]


class Motion:
    """One step's graph, with the values that it is given from outside."""

    def __init__(
        self,
        graph: StepGraph,
        carried: int,
        xs: Sequence[Tensor],
        captures: Sequence[Any],
        length: Any,
    ) -> None:
        self._is_counted = size_hint(length, -1) < 0
        self.graph, self.carries = graph, graph.inputs[:carried]
        # For a node that varies, this holds its values at all steps.
        self.known: dict[fx.Node, Any] = dict(zip(graph.inputs[carried:], [*xs, *captures]))
        rows = graph.inputs[carried : carried + len(xs)]
        self.sizes = {node: x for node, x in self.known.items() if not _is_tensor(node)}
        self._pinned = graph.descendants([*graph.effects, *filter(_is_pinned, graph.nodes)])
        self.varying = graph.descendants([*self.carries, *rows]) | self._pinned
        self._rows = rows
        self._before: set[fx.Node] = set()  # what can be computed before the loop
        self._given: set[fx.Node] = set()  # what the step is given and does not compute
        self._after: set[fx.Node] = set()
        self._stacked: dict[fx.Node, None] = {}

    def hoist(self, outputs: Sequence[fx.Node], spare: int | None) -> None:
        """Moves out all that is the same at every step, and what is costly and needs no carry.

        Unless `spare` is None, a value with more elements is not stacked for being a cell's vector.
        """
        graph, rows = self.graph, [*self._rows, *outputs]
        self._limit = stacking_limit(graph, self.carries, rows)
        if spare is not None:
            self._limit = min(self._limit, max(2 * stacking_limit(graph, (), rows), spare))
        constants = [x for x in graph.nodes if x.op == "get_attr" and _is_tensor(x)]
        captured = graph.descendants([*filter(_is_tensor, self.known), *constants]) - self.varying
        self._before = {*self._rows, *[node for node in graph.nodes if node not in self.varying]}
        for node in graph.nodes:
            if self._before.issuperset(graph.sources(node)) and self._is_movable(node):
                self._before.add(node)
        costly = [x for x in self._before & self.varying if x.op != "placeholder" and is_costly(x)]
        parts = [user for node in costly if not _is_tensor(node) for user in node.users]
        # Constants made from nothing cost less in the step than in memory.
        self._given = set(filter(_is_tensor, [*captured, *self._rows, *costly, *parts]))

    def sink(self, nexts: Sequence[fx.Node]) -> None:
        """Moves out each product with a fixed matrix that no carry needs, and what follows it."""
        graph = self.graph
        needed = set(graph.ancestors([*nexts, *graph.effects], self._given))
        for node in graph.nodes:
            sources = [source for source in graph.sources(node) if source in self.varying]
            if node in needed or node in self._before:
                continue
            follows = not self._after.isdisjoint(sources)
            gains = follows or has_weight(node, self.varying)
            if gains and self._is_movable(node) and all(map(self.can_stack, sources)):
                self._after.add(node)

    def can_stack(self, node: fx.Node) -> bool:
        node = self._base(node)
        return node in self._after or (
            self.graph.has_fixed_shape(node) and elements(node) <= self._limit
        )

    def is_at_hand(self, node: fx.Node) -> bool:
        """Whether its values at all steps are in memory anyway."""
        return any(x in self._stacked or x in self._rows for x in (node, self._base(node)))

    def stack(self, node: fx.Node, or_its_base: bool = False) -> None:
        """Makes sure that `at_all_steps` can give this node after the loop."""
        if or_its_base and node not in self._stacked:
            node = self._base(node)
        if node in self._after:
            for source in self.graph.sources(node):
                self.stack(source, or_its_base=True)
        elif node not in self._before:
            self._stacked[node] = None

    @property
    def stacked(self) -> list[fx.Node]:
        """What the loop has to output."""
        return list(self._stacked)

    def operands(self, wanted: Sequence[fx.Node]) -> dict[fx.Node, Any]:
        """Computes what a step needs from outside to give these nodes."""
        nodes = [x for x in self.graph.ancestors(wanted, self._given) if x in self._given]
        self._compute([node for node in nodes if node not in self.varying])
        self.at_all_steps([node for node in nodes if node in self.varying])
        return {node: self.known[node] for node in [*nodes, *self.sizes]}

    def apply(self, node: fx.Node, operands: dict[fx.Node, Tensor]) -> Any:
        """Runs one node on other values for those of its operands that vary."""
        self._compute([source for source in self.graph.sources(node) if source not in self.varying])
        return self.graph.evaluate(self._fixed() | operands, [node])[0]

    def once(self, node: fx.Node) -> Any:
        self._compute([node])
        return self.known[node]

    def at_all_steps(self, nodes: Sequence[fx.Node]) -> list[Tensor]:
        """The values of nodes that vary, stacked."""
        if missing := [node for node in nodes if node not in self.known]:
            involved = self.graph.ancestors(missing, self.known)
            self._compute([x for x in involved if x not in self.varying and _is_tensor(x)])
            stacks = [node for node in involved if node in self.known and node in self.varying]
            fixed = self._fixed()
            step: Callable[..., Any] = lambda *rows: self.graph.evaluate(
                fixed | dict(zip(stacks, rows)), missing
            )
            self.known.update(zip(missing, for_all_steps(step, [self.known[x] for x in stacks])))
        return [self.known[node] for node in nodes]

    def _compute(self, nodes: Sequence[fx.Node]) -> None:
        self.known.update(zip(nodes, self.graph.evaluate(self._fixed(), nodes)))

    def _fixed(self) -> dict[fx.Node, Any]:
        return {node: x for node, x in self.known.items() if node not in self.varying}

    def _is_movable(self, node: fx.Node) -> bool:
        is_small = is_alias(node) or elements(node) <= self._limit
        return is_small and node not in self._pinned and self._can_batch(node)

    def _can_batch(self, node: fx.Node) -> bool:
        return can_batch(node, self.varying, self._is_counted)

    def _base(self, node: fx.Node) -> fx.Node:
        """What the node only rearranges or repeats. Stacking that is never more work."""
        source = node
        while is_alias(source) and self._can_batch(source):
            source = source.all_input_nodes[0]
            if _is_tensor(source) and elements(source) <= elements(node):
                node = source
        return node


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(example(node), Tensor)


def _is_pinned(node: fx.Node) -> bool:
    """Inner loops and branches, and whatever reads a number or a size out of data."""
    tags = getattr(node.target, "tags", ())
    reads_data = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    is_lookup = node.target is aten.index.Tensor and not node.meta.get("unbacked_bindings")
    return isinstance(node.target, HigherOrderOperator) or (reads_data and not is_lookup)
