"""Keeps a gradient that does not exist from becoming NaN.

Eager does not differentiate an update of a carry that nothing reads, such as the last. A loop runs
the same backward at every step, there with a cotangent of zero, and zero times infinity is NaN. So
at such steps, what follows from that cotangent alone is replaced by zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ....lowering.nodes import aten, example, packet_of
from .batching import rearranges
from .graph import StepGraph, is_zero

__all__ = ["Unreached"]

Pattern = tuple[bool, ...]  # whether a gradient exists, at each trip of the backward loop

_MOVES_AND_SUMS = {
    *(aten._to_copy, aten.add, aten.cat, aten.clone, aten.constant_pad_nd, aten.flip, aten.neg),
    *(aten.roll, aten.select_scatter, aten.slice_scatter, aten.stack, aten.sub, aten.sum),
    *(aten.index_add, aten.index_put, aten.scatter, aten.scatter_add, aten.where),
}
_PRODUCTS = {aten.mm, aten.bmm}


class Unreached:
    def __init__(
        self, reads: Sequence[set[int]], carried: int, given: Collection[int], length: Any
    ) -> None:
        """`reads` has the inputs that each output's gradient reaches. Some are `given` one."""
        stacked = {i for i in given if i >= carried}
        self._trips: list[set[int]] = []  # the outputs that have a gradient, until that repeats
        now = set(given)
        while now not in self._trips:
            self._trips.append(now)
            now = stacked | {j for i in now for j in reads[i] if j < carried}
        self._repeats_from, self._length = self._trips.index(now), length
        if isinstance(length, int):
            del self._trips[max(length, 1) :]
        self._flagged: list[Pattern] = []
        self._patterns: dict[fx.Node, Pattern] = {}
        self._masks: dict[fx.Node, tuple[Pattern, int | None]] = {}  # of an operand, or the result

    def plan(
        self,
        joint: StepGraph,
        cotangents: dict[int, fx.Node],
        gradients: Sequence[fx.Node],
        varying: Collection[fx.Node],
    ) -> None:
        """Finds where to put zeros."""
        patterns = self._patterns
        patterns |= {node: self._pattern(i) for i, node in cotangents.items()}
        due = set(gradients)  # what must be zero where it does not exist
        nodes = joint.ancestors(gradients)
        for node in nodes:
            if sources := [x for x in joint.sources(node) if x in patterns]:
                patterns[node] = tuple(map(any, zip(*[patterns[x] for x in sources])))
                due.update(x for x in sources if patterns[x] != patterns[node])
        for node in reversed(nodes):
            if node not in due or node.op == "placeholder" or all(patterns.get(node, ())):
                continue
            others = [x for x in joint.sources(node) if x not in patterns]
            # A factor that is the same at all steps spoils eager's gradient at the others too.
            is_finite = any(patterns[node]) and not any(x in varying for x in others)
            if self._keeps_zero(node, others, is_finite):
                due.update(joint.sources(node))
            elif packet_of(node) in _PRODUCTS and others and others[0] in varying:
                # With its factors masked, it can still become one product for all steps.
                self._masks[node] = patterns[node], node.args.index(others[0])
                due.update(joint.sources(node))
            elif isinstance(example(node), Tensor):
                self._masks[node] = patterns[node], None
        self._flagged = sorted({pattern for pattern, _ in self._masks.values()})

    def groups(self, outputs: Sequence[int], step: StepGraph) -> dict[Pattern, list[int]]:
        """Instead of `plan`: outputs to pull back together, whose gradients are masked whole."""
        always = [i for i in outputs if all(self._pattern(i))]
        # All that a cotangent for one of these passes through is differentiated at every step.
        covered = step.ancestors(step.outputs[i] for i in always if i < len(step.outputs))
        groups: dict[Pattern, list[int]] = {}
        for i in outputs:
            is_covered = i in always or step.outputs[i] in covered
            groups.setdefault(() if is_covered else self._pattern(i), []).append(i)
        self._flagged = sorted(filter(None, groups))
        return groups

    def flags(self, reverse: bool, device: torch.device) -> list[Tensor]:
        """Further inputs of the backward, which have one bool for each step of the forward."""
        if not self._flagged:
            return []
        trip = torch.arange(self._length, device=device)
        return self.at(trip if reverse else self._length - 1 - trip)

    def at(self, trip: Tensor) -> list[Tensor]:
        """The flags for these trips of the backward."""
        start, period = self._repeats_from, len(self._trips) - self._repeats_from
        if period > 0 and self._flagged:
            trip = torch.where(trip < start, trip, start + (trip - start) % period)
        matches = lambda pattern: [trip == n for n, exists in enumerate(pattern) if exists]
        return [functools.reduce(torch.logical_or, matches(x), trip < 0) for x in self._flagged]

    def named(self, flags: Sequence[Tensor]) -> dict[Pattern, Tensor]:
        return dict(zip(self._flagged, flags))

    def wrappers(self, flags: Sequence[Tensor]) -> dict[fx.Node, Callable[..., Any]]:
        """For `StepGraph.evaluate`, given one step's `flags`."""
        exists = self.named(flags)
        return {
            node: functools.partial(_masked, exists[pattern], operand)
            for node, (pattern, operand) in self._masks.items()
        }

    def _pattern(self, output: int) -> Pattern:
        return tuple(output in trip for trip in self._trips)

    def _keeps_zero(self, node: fx.Node, others: list[fx.Node], is_finite: bool) -> bool:
        packet = packet_of(node)
        counted = [isinstance(x, fx.Node) and x in self._patterns for x in node.args[:2]]
        if packet in _MOVES_AND_SUMS:
            is_index = lambda x: example(x).dtype in (torch.bool, torch.int32, torch.int64)
            has_numbers = packet in (aten.add, aten.sub) and counted != [True, True]
            return not has_numbers and all(is_zero(x) or is_index(x) for x in others)
        if packet is aten.mul or packet in _PRODUCTS:
            return is_finite
        return (is_finite and counted == [True, False]) if packet is aten.div else rearranges(node)


def _masked(exists: Tensor, operand: int | None, target: Any, *args: Any, **kwargs: Any) -> Tensor:
    mask = lambda x: torch.where(exists, x, x.new_zeros(()))
    if operand is None:
        return mask(target(*args, **kwargs))
    result: Tensor = target(*[mask(x) if n == operand else x for n, x in enumerate(args)])
    return result
