"""Turns an associative scan over a large state into a loop that never stacks that state.

Linear attention scans outer products, and reduces each state at once. What makes the scan's leaves
and what reduces its results move into the step. That happens in the Dynamo graph, ahead of
autograd, so the backward too keeps the state only at the start of each chunk.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from ....lowering.nodes import size_hint
from ...dynamo_nodes import add_subgraph, name_of, subgraph_of, value_of
from ...rewrites.context import Context
from ...windows import Axes, elements, is_pointwise, takes_the_end, windows_of
from ..lifting import lift
from ..loops.combiners import joined, split_first
from ..loops.scan import run_loop
from .entry import scan_region

__all__ = ["sweep_large_states"]

_LARGER_BY = 6  # How many times the state must outweigh all that the loop reads and writes.
_CHANGE_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "setitem")


def sweep_large_states(root: fx.GraphModule, context: Context) -> None:
    for module in [each for each in root.modules() if isinstance(each, fx.GraphModule)]:
        for node in [node for node in module.graph.nodes if node.target is lift]:
            sweep = _Sweep(module, node)
            if sweep.find():
                sweep.replace()
                module.recompile()


class _Sweep:
    def __init__(self, module: fx.GraphModule, scan: fx.Node) -> None:
        self.module, self.scan = module, scan
        self.axes: dict[fx.Node, int] = {}  # of all that the step sees one window of
        self.cuts: dict[fx.Node, Axes] = {}  # how each node cuts its operands
        self.inside = {scan}  # what the step computes
        self.consumers = [scan]
        self.stacked: list[fx.Node] = []
        self.ends: list[fx.Node] = []  # views of the last state

    def find(self) -> bool:
        """Whether the scan can become a loop, and should."""
        _, name, *operands = self.scan.args
        region = scan_region(subgraph_of(name), operands)
        if region is None:
            return False
        leaves, self.dim, self.reverse, _ = region.arguments
        self.captures = set(region.captures)
        self.length = size_hint(value_of(leaves[0]).size(self.dim), 0)
        self.state = max(map(elements, self.scan.users), default=0)
        if self.length < 2 or not self._find_consumers():
            return False
        if any(self.axes.setdefault(leaf, self.dim) != self.dim for leaf in leaves):
            return False
        self._find_producers()
        self.nodes = [node for node in self.module.graph.nodes if node in self.inside]
        sources = dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes)
        self.inputs = [node for node in sources if node not in self.inside]
        moved = sum(elements(node) for node in self.inputs + self.stacked if node in self.axes)
        return self.state >= _LARGER_BY * moved and self._is_consistent() and self._can_reorder()

    def _is_large(self, node: fx.Node) -> bool:
        return elements(node) * _LARGER_BY > self.state

    def _find_consumers(self) -> bool:
        """Follows the results until they are small, which all that are used must become."""
        self.axes.update(dict.fromkeys(self.scan.users, self.dim))
        self.consumers += self.scan.users
        large = set(self.scan.users)
        for node in self.module.graph.nodes:
            given = {x: self.axes[x] for x in node.all_input_nodes if x in large}
            if not given:
                continue
            self.consumers.append(node)
            if all(takes_the_end(node, x, axis, self.reverse) for x, axis in given.items()):
                self.ends.append(node)
                continue
            ways = (
                windows_of(node, given, self.length)
                if len(given) == 1 or is_pointwise(node)
                else ()
            )
            if not (way := next(iter(ways), None)):
                return False
            self.cuts[node], self.axes[node] = way
            self.axes = {**way[0], **self.axes}
            (large.add if self._is_large(node) else self.stacked.append)(node)  # type: ignore
        self.inside.update(self.consumers)
        reads_ahead = any(user in self.inside for end in self.ends for user in end.users)
        return bool(self.stacked or self.ends) and not reads_ahead

    def _find_producers(self) -> None:
        for node in reversed(self.module.graph.nodes):
            if node in self.axes and node not in self.inside and self._is_large(node):
                for cut, axis in windows_of(node, {}, self.length):
                    if axis == self.axes[node]:
                        self.cuts[node] = cut
                        self.axes = {**cut, **self.axes}
                        self.inside.add(node)
                        break

    def _is_consistent(self) -> bool:
        """Each tensor must be cut along one axis by all that read it, or by none."""
        return not self.axes.keys() & self.captures and all(
            self.axes.get(x) == cut.get(x)
            for node, cut in self.cuts.items()
            for x in node.all_input_nodes
        )

    def _can_reorder(self) -> bool:
        """The loop runs once all its inputs are there, and before any of its results is read."""
        nodes = list(self.module.graph.nodes)
        position = {node: n for n, node in enumerate(nodes)}
        self.place = max([self.scan, *self.inputs], key=position.__getitem__)
        readers = [
            x for node in self.stacked + self.ends for x in node.users if x not in self.inside
        ]
        span = nodes[position[self.nodes[0]] : position[self.nodes[-1]]]
        is_in_time = all(position[reader] > position[self.place] for reader in readers)
        return is_in_time and not any(map(_has_effect, span))

    def replace(self) -> None:
        graph, step = self.module.graph, fx.Graph()
        copies = {
            node: step.placeholder(node.name) for node in self.inputs if node.op != "get_attr"
        }
        given = list(copies)
        for node in [x for x in self.inputs if x.op == "get_attr"] + self.nodes:
            copies[node] = step.node_copy(node, copies.__getitem__)
        step.output([copies[node] for node in self.stacked + self.ends])
        axes = [self.axes.get(node) for node in given], [self.axes[node] for node in self.stacked]
        with graph.inserting_before(self.place.next):
            body = add_subgraph(self.module, "sweep", fx.GraphModule(self.module, step))
            loop = graph.call_function(_run, (body, given, *axes, self.reverse))
            loop.meta = {**self.scan.meta, "example_value": None}
            for n, node in enumerate(self.stacked + self.ends):
                result = graph.call_function(operator.getitem, (loop, n))
                node.replace_all_uses_with(result, propagate_meta=True)
        for node in reversed(self.nodes):
            if not node.users:
                graph.erase_node(node)


def _has_effect(node: fx.Node) -> bool:
    name = name_of(node)
    in_place = name.endswith("_") or (name[:1] == "i" and hasattr(operator, f"__{name}__"))
    asked = node.kwargs.get("out") is not None or node.kwargs.get("inplace")
    return bool(
        (in_place and name not in ("and_", "or_", "invert")) or asked or name in _CHANGE_MODES
    )


def _run(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    axes: Sequence[int | None],
    stacked_axes: Sequence[int],
    reverse: bool,
) -> list[Tensor]:
    """The first step, whose state is its leaves, and then a loop over the others."""
    cut = [(x, axis) for x, axis in zip(inputs, axes) if axis is not None]
    captures = [x for x, axis in zip(inputs, axes) if axis is None]

    def merged(windows: Sequence[Tensor], fixed: Sequence[Any]) -> list[Any]:
        varying, rest = iter(windows), iter(fixed)
        return [next(rest if axis is None else varying) for axis in axes]

    def step(*args: Any) -> list[Tensor]:
        windows = [x.unsqueeze(axis) for x, (_, axis) in zip(args[count:], cut)]
        now = _Window(module, args[:count], merged(windows, args[count + len(cut) :]))
        return [*now.state, *[y.squeeze(axis) for y, axis in zip(now.results, stacked_axes)]]

    firsts, rests = zip(*[split_first(x, axis, reverse) for x, axis in cut])
    start = _Window(module, (), merged(firsts, captures))
    count, rows = len(start.state), [x.movedim(axis, 0) for x, (_, axis) in zip(rests, cut)]
    results = run_loop(step, start.state, rows, captures, rows[0].size(0), reverse)
    stacks = [
        joined(first, rest.movedim(0, axis), axis, reverse)
        for first, rest, axis in zip(start.results, results[count:], stacked_axes)
    ]
    lasts = [split_first(x, axis, not reverse)[0] for x, axis in cut]
    end = _Window(module, results[:count], merged(lasts, captures), is_last=True)
    return stacks + end.results[len(stacks) :]


class _Window(fx.Interpreter):
    """Runs the graph on one window, where the scan combines its leaves with the state before."""

    def __init__(
        self,
        module: fx.GraphModule,
        state: Sequence[Tensor],
        inputs: list[Any],
        is_last: bool = False,
    ) -> None:
        super().__init__(module)
        self.state, self._is_last = list(state), is_last
        self.results: list[Tensor] = list(self.run(*inputs))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not lift:
            return super().call_function(target, args, kwargs)
        region: Any = scan_region(args[1], args[2:])
        leaves, dim, *_ = region.arguments
        slices = [leaf.squeeze(dim) for leaf in leaves]
        if not self._is_last:
            self.state = region.call(self.state + slices, region.captures) if self.state else slices
        return region.finish([each.unsqueeze(dim) for each in self.state])
