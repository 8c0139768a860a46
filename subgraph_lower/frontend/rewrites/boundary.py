"""Writes into an ATen graph what AOTAutograd leaves to the backend to notice."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

from torch import fx

from ...lowering.nodes import aten, base_of, is_plain, mutates
from ...runtime import streams
from ..aot_record import metadata
from .context import Context

_UPDATE = aten.copy_.default


def separate_results(module: fx.GraphModule, context: Context) -> None:
    """Returns an alias for a repeated view. To the user, `y` and `y[:]` are two objects."""
    if (facts := metadata()) is None:
        return
    graph, count = module.graph, facts.num_forward_returns + len(facts.tokens)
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


def save_old_values(module: fx.GraphModule, context: Context) -> None:
    """Gives the backward a copy of any input that it reads and that the forward overwrites."""
    if (facts := metadata()) is None:
        return
    graph = module.graph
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


def switch_streams(module: fx.GraphModule, context: Context) -> None:
    """Adds calls that enter and leave streams. They are barriers, so no fusion crosses them."""
    graph = module.graph
    # The copies that update inputs may come last of all, and then on the caller's stream.
    joins = any(mutates(node.target) for node in graph.nodes)
    current, holder = None, None
    made_on: dict[fx.Node, int | None] = {}
    for node in list(graph.nodes):
        if node.op in ("call_function", "output") and node.target is not operator.getitem:
            wanted = node.meta.get("custom", {}).get("stream") if node.op != "output" else None
            with graph.inserting_before(node):
                if current not in (wanted, None):
                    graph.call_function(streams.leave_stream, (current, joins))
                if wanted not in (current, None):
                    graph.call_function(streams.enter_stream, (wanted,))
                if wanted != current and node.op != "output":
                    holder = graph.call_function(streams.use_on_current_stream)
            current = wanted
        made_on[node] = current
        # A buffer is freed after its last launch, and that may be on another stream than its own.
        for owner in map(base_of, node.all_input_nodes if node.op != "output" else ()):
            is_foreign = made_on[owner] != current and is_plain(owner.meta.get("val"))
            if holder and is_foreign and owner not in holder.args:
                holder.args = (*holder.args, owner)
