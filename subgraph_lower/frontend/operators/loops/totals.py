"""Carries that only add up a term, as the gradient of a captured tensor does.

A sum over the steps commutes with whatever is linear. So a weight's gradient is one product after
the loop, and a sum over the batch waits until then too, which keeps the batch's rows independent.
All of that is done in the carry's dtype. A cast that rounds is not linear, and stays in the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ....lowering.nodes import aten, by_schema, example, packet_of, size_hint
from .batching import rearranges
from .graph import elements, is_tiny, is_zero
from .motion import Motion

__all__ = ["Totals", "term_added_to"]

Later = Callable[[], Tensor]  # A value that can be computed once the loop has run.

_LINEAR = {aten.clone, aten.neg, aten.mul, aten._to_copy, aten.mm}
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_POSITIONS = torch.int32, torch.int64


class Running(NamedTuple):
    """A new carry, to which each step adds `term` of the values of these nodes."""

    nodes: list[fx.Node]
    term: Callable[..., Tensor]
    start: Tensor


def term_added_to(carry: fx.Node, following: fx.Node) -> fx.Node | None:
    """The term, if the step does nothing else with this carry."""
    is_alone = list(carry.users) == [following] and len(following.users) == 1
    if not (is_alone and _is_plain_sum(following)):
        return None
    terms = [term for term in following.all_input_nodes if term is not carry]
    return terms[0] if terms and example(carry).dtype in (torch.float32, torch.float64) else None


def _is_plain_sum(node: fx.Node) -> bool:
    kind = lambda x: (str(getattr(x, "shape", "")), getattr(x, "dtype", None))
    alike = all(kind(operand) == kind(example(node)) for operand in example(node.args))
    return node.target is aten.add.Tensor and not node.kwargs and alike


class Totals:
    def __init__(self, motion: Motion) -> None:
        self._motion, self._graph = motion, motion.graph
        self._planned: dict[tuple[fx.Node, torch.dtype], Later] = {}
        self.running: list[Running] = []
        self.results: list[Tensor] = []  # their last values, once the loop has run

    def gains(self, term: fx.Node) -> bool:
        """Whether adding up this term after the loop saves work."""
        operands = [x for x in self._graph.sources(term) if isinstance(example(x), Tensor)]
        if term not in self._motion.varying or not all(map(self._graph.has_fixed_shape, operands)):
            return False
        if _is_plain_sum(term) or self._is_linear(term):
            return any(map(self.gains, self._terms(term)))
        return self._is_sum(term) or self._is_outer(term) or self._is_scatter(term)

    def of(self, node: fx.Node, dtype: torch.dtype) -> Later:
        """The sum of a node over all steps, in a dtype that is at least as wide as its own."""
        if (node, dtype) not in self._planned:
            self._planned[node, dtype] = functools.cache(self._plan(node, dtype))
        return self._planned[node, dtype]

    def _plan(self, node: fx.Node, dtype: torch.dtype) -> Later:
        motion = self._motion
        if node in motion.varying and motion.is_at_hand(node):
            motion.stack(node, or_its_base=True)
            return lambda: motion.at_all_steps([node])[0].sum(0, dtype=dtype)
        if not self.gains(node):
            return self._carried(node, [], dtype)
        if terms := self._terms_for_each_row(node):
            return self._carried_by_rows(node, terms, dtype)
        if self._is_outer(node) or self._is_scatter(node):
            for source in self._graph.sources(node):
                motion.stack(source, or_its_base=True)
            return lambda: (self._product if self._is_outer(node) else self._scatter)(node, dtype)
        sources = self._terms(node)
        if self._is_sum(node) and not (motion.is_at_hand(sources[0]) or self.gains(sources[0])):
            totals = [self._carried(sources[0], _inner_axes(node), dtype)]
        else:
            totals = [self.of(source, dtype) for source in sources]
        return lambda: self._apply(node, dict(zip(sources, [total() for total in totals])))

    def _carried(self, node: fx.Node, axes: list[int], dtype: torch.dtype) -> Later:
        sizes = self._graph.shape_of(node, self._motion.sizes)
        shape = [1 if axis in axes else size for axis, size in enumerate(sizes)]
        return self._running([node], lambda x: x.sum(axes, True) if axes else x, shape, dtype)

    def _running(self, nodes: list[fx.Node], term: Any, shape: Any, dtype: torch.dtype) -> Later:
        position, device = len(self.running), example(nodes[0]).device
        self.running.append(Running(nodes, term, torch.zeros(shape, dtype=dtype, device=device)))
        return lambda: self.results[position]

    def _terms_for_each_row(self, node: fx.Node) -> int:
        """Of a tiny product that sums over a wide batch: how many terms a row has. Else 0."""
        if node.target is not aten.mm.default or not self._is_outer(node):
            return 0
        depth = example(node.args[0]).size(1)
        for batch in (x.size(0) for x in example(self._motion.carries) if x.dim()):
            terms = size_hint(depth) // max(size_hint(batch), 1)
            if is_tiny(batch, terms, *example(node).shape):  # noqa: SIM102
                if statically_known_true(batch * terms == depth):
                    return int(terms)
        return 0

    def _carried_by_rows(self, node: fx.Node, terms: int, dtype: torch.dtype) -> Later:
        """A total for each row is smaller than the stacks of both factors, and as independent."""
        left, right = self._graph.sources(node)
        (height, depth), width = (
            self._graph.shape_of(left, self._motion.sizes),
            example(node).size(1),
        )
        by_rows = lambda x: x.unflatten(0, (-1, terms))
        term = lambda a, b: by_rows(a.T).mT @ by_rows(b)
        totals = self._running([left, right], term, (depth // terms, height, width), dtype)
        return lambda: totals().sum(0)

    def _apply(self, node: fx.Node, totals: dict[fx.Node, Tensor]) -> Tensor:
        total = next(iter(totals.values()))
        if packet_of(node) is aten._to_copy:
            return total
        if self._is_sum(node):  # Some of its axes may have one element by now.
            return aten.sum(total, *node.args[1:])
        fixed = {x: self._motion.once(x) for x in self._graph.sources(node) if x not in totals}
        floats = [x for x in fixed if isinstance(fixed[x], Tensor) and fixed[x].is_floating_point()]
        return self._motion.apply(node, totals | {x: fixed[x].to(total.dtype) for x in floats})

    def _product(self, node: fx.Node, dtype: torch.dtype) -> Tensor:
        """The steps become part of the axis that the product sums over."""
        a, b = self._motion.at_all_steps(self._graph.sources(node))
        larger, axis = (a, -1) if elements(a) >= elements(b) else (b, -2)
        # Whichever order of the two axes needs no copy of the larger operand.
        inside = size_hint(larger.stride(0)) < size_hint(larger.stride(axis))
        a = a.movedim(0, -1 if inside else -2).flatten(-2)
        return a.to(dtype) @ b.movedim(0, -2 if inside else -3).flatten(-3, -2).to(dtype)

    def _scatter(self, node: fx.Node, dtype: torch.dtype) -> Tensor:
        """The steps become one more axis of the indices."""
        table, indices, values = self._scatter_operands(node)
        stacks = self._motion.at_all_steps([*indices, values])
        rank = max(index.dim() for index in stacks[:-1])
        ranks = [rank] * len(indices) + [rank + example(table).dim() - len(indices)]
        *at, terms = [x[(slice(None), *[None] * (n - x.dim()))] for x, n in zip(stacks, ranks)]
        zeros = self._motion.once(table).to(dtype)
        return torch.index_put(zeros, tuple(at), terms.to(dtype), accumulate=True)

    def _scatter_operands(self, node: fx.Node) -> tuple[Any, Any, Any]:
        return node.args[0], node.args[1], node.args[2]

    def _is_scatter(self, node: fx.Node) -> bool:
        """The gradient of a lookup, which would otherwise cost the whole table at each step."""
        if node.target is not aten.index_put.default or node.args[3:] != (True,):
            return False
        table, indices, values = self._scatter_operands(node)
        if not all(x is not None and example(x).dtype in _POSITIONS for x in indices):
            return False
        rank = max(example(x).dim() for x in indices) + example(table).dim() - len(indices)
        fits = example(values).dim() <= rank
        return is_zero(table) and fits and self._can_stack([*indices, values])

    def _is_outer(self, node: fx.Node) -> bool:
        """A product of two small things that vary."""
        sources = self._graph.sources(node)
        is_product = node.target in (aten.mm.default, aten.bmm.default)
        return is_product and len(sources) == 2 and self._can_stack(sources)

    def _can_stack(self, nodes: list[fx.Node]) -> bool:
        return all(node in self._motion.varying and self._motion.can_stack(node) for node in nodes)

    def _is_sum(self, node: fx.Node) -> bool:
        is_sum = node.target in (aten.sum.dim_IntList, aten.sum.default)
        return is_sum and _widens(*example([node.args[0], node]))

    def _is_linear(self, node: fx.Node) -> bool:
        """In the one operand that varies."""
        sources, packet, args = self._terms(node), packet_of(node), node.args
        if len(sources) != 1 or args.count(sources[0]) != 1:
            return False
        if not _widens(*example([sources[0], node])):
            return False
        if packet is aten.where:
            return any(map(is_zero, args[1:]))
        if packet is aten.masked_fill:
            return is_zero(args[2])
        if packet is aten.div:
            return args[0] is sources[0] and not node.kwargs
        return rearranges(node) or packet in _LINEAR

    def _terms(self, node: fx.Node) -> list[fx.Node]:
        """The operands whose totals give this node's."""
        sources = self._graph.sources(node)
        return sources if _is_plain_sum(node) else [x for x in sources if x in self._motion.varying]


def _widens(operand: Any, result: Any) -> bool:
    """Whether both are floats on one device, and the result's dtype holds every operand."""
    if not all(isinstance(x, Tensor) and x.dtype in _FLOATS for x in (operand, result)):
        return False
    is_wide = torch.promote_types(operand.dtype, result.dtype) == result.dtype
    return bool(is_wide and operand.device == result.device)


def _inner_axes(total: fx.Node) -> list[int]:
    """The summed axes after the first that is kept. Those before it are taken for the batch."""
    rank = example(total.args[0]).dim()
    named = by_schema(total.target, total.args, total.kwargs).get("dim") or range(rank)
    summed = {axis % max(rank, 1) for axis in named}
    first_kept = min(set(range(rank)) - summed, default=rank)
    return sorted(axis for axis in summed if axis > first_kept)
