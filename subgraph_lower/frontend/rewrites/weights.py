"""Tells lowering which inputs the option `freezing` applies to."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ...lowering.nodes import is_plain
from ..aot_record import metadata
from .context import Context


def mark_weights(graph: fx.GraphModule, context: Context) -> None:
    """Marks the parameters and buffers that an inference graph only reads.

    Those on a GPU are left out, since looking for a change in one would stall it in every call.
    """
    if not context.options.freezing or (facts := metadata()) is None:
        return
    tokens, static = len(facts.tokens), set(facts.static_input_indices)
    nodes = graph.graph.find_nodes(op="placeholder")[tokens:]
    for number, (node, use) in enumerate(zip(nodes, facts.input_info)):
        changes = use.mutates_data or use.mutates_metadata
        is_unversioned = len(nodes) == len(context.input_names) and number in context.unversioned
        if tokens + number in static and not (changes or is_unversioned):
            node.meta["frozen"] = is_plain(value := node.meta.get("val")) and value.is_cpu


def is_inference_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_inference()
