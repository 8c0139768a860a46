"""Writes into an ATen graph what AOTAutograd leaves to the backend to notice."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

from torch import fx
from torch._guards import TracingContext

from ..lowering.nodes import aten, is_plain, is_view, mutates
from ..runtime import streams

_UPDATE = aten.copy_.default


def metadata() -> Any:
    """What AOTAutograd found out about the graph that it is compiling, if it still is."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def prepare(module: fx.GraphModule, kind: str) -> None:
    graph, facts, count = module.graph, metadata(), len(module.graph.nodes)
    if kind != "backward" and facts is not None:
        _separate_results(graph, facts.num_forward_returns + len(facts.tokens))
        if kind == "forward":
            _save_old_values(graph, facts)
    _switch_streams(graph)
    if len(graph.nodes) != count:
        module.recompile()


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory this one is a view of, or else itself."""
    source = node.all_input_nodes[0] if node.all_input_nodes else node
    is_piece = node.target is operator.getitem and is_view(source.target)
    return base_of(source) if is_piece or is_view(node.target) else node


def _separate_results(graph: fx.Graph, count: int) -> None:
    """To lowering, `y` and `y[:]` are one view. To the user they are two objects."""
    first: dict[Hashable, fx.Node] = {}
    aliases: dict[fx.Node, fx.Node] = {}
    results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for number, node in enumerate(results[:count]):
        value: Any = node.meta.get("val") if isinstance(node, fx.Node) else None
        if is_plain(value):
            window = base_of(node), str((value.shape, value.stride(), value.storage_offset()))
            if first.setdefault(window, node) is not node:
                if node not in aliases:  # A packet, unlike an overload, is simply called.
                    aliases[node] = _before_output(graph, aten.alias, node, value)
                results[number] = aliases[node]
    graph.output_node().args = (tuple(results),)


def _save_old_values(graph: fx.Graph, facts: Any) -> None:
    """The backward gets a copy of any input that it reads and that the forward overwrites."""
    inputs = graph.find_nodes(op="placeholder")[len(facts.tokens) :]
    changed = {node.args[0] for node in graph.find_nodes(op="call_function", target=_UPDATE)}
    changed.update(inputs[number] for number in facts.mutated_inp_runtime_indices)
    results = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for number, node in list(enumerate(results))[facts.num_forward_returns + len(facts.tokens) :]:
        if isinstance(node, fx.Node) and base_of(node) in changed:
            with graph.inserting_after(inputs[-1] if node in inputs else node):
                results[number] = copy = graph.call_function(aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                copy.meta["val"] = node.meta["val"].clone()
    graph.output_node().args = (tuple(results),)


def _before_output(graph: fx.Graph, target: Any, source: fx.Node, value: Any) -> fx.Node:
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(target, (source,))
    node.meta["val"] = value
    return node


def _switch_streams(graph: fx.Graph) -> None:
    """A call whose result is unused is a barrier, so no fusion crosses from stream to stream."""
    # The copies that update inputs may come last of all, and then on the caller's stream.
    joins = any(mutates(node.target) for node in graph.nodes)
    current = None
    for node in list(graph.nodes):
        if node.op in ("call_function", "output") and node.target is not operator.getitem:
            wanted = node.meta.get("custom", {}).get("stream") if node.op != "output" else None
            with graph.inserting_before(node):
                if current not in (wanted, None):
                    graph.call_function(streams.leave_stream, (current, joins))
                if wanted not in (current, None):
                    graph.call_function(streams.enter_stream, (wanted,))
            current = wanted
