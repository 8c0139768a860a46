"""Tells lowering which inputs the option `freezing` applies to."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ..lowering.nodes import is_plain
from .aten_graph import metadata


def mark_weights(graph: fx.GraphModule, unversioned: Collection[int], count: int) -> None:
    """Marks the parameters and buffers that an inference graph only reads.

    `unversioned` are those of Dynamo's `count` inputs whose changes could not be noticed.
    """
    if (facts := metadata()) is None:
        return
    tokens, static = len(facts.tokens), set(facts.static_input_indices)
    nodes = graph.graph.find_nodes(op="placeholder")[tokens:]
    for number, (node, use) in enumerate(zip(nodes, facts.input_info)):
        changes = use.mutates_data or use.mutates_metadata
        is_unversioned = len(nodes) == count and number in unversioned
        if tokens + number in static and not (changes or is_unversioned):
            node.meta["frozen"] = is_plain(node.meta.get("val"))


def is_inference_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_inference()
