"""Gives torch's own `associative_scan` operator our backward pass.

Torch's takes memory that is quadratic in the length, and in some versions it silently drops the
gradient that flows from one leaf to another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan_op

from .scan_dispatch import scan

__all__ = ["repair"]


def repair(graph_module: torch.fx.GraphModule) -> None:
    """Reroutes the scans in a Dynamo graph and its subgraphs, in place, ahead of AOTAutograd."""
    for module in graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            nodes = [node for node in module.graph.nodes if node.target is associative_scan_op]
            for node in nodes:
                with module.graph.inserting_before(node):
                    rerouted = module.graph.call_function(_rerouted_scan, node.args, node.kwargs)
                node.replace_all_uses_with(rerouted, propagate_meta=True)
                module.graph.erase_node(node)
            if nodes:
                module.recompile()


def _rerouted_scan(
    combine_fn: torch.fx.GraphModule, xs: Sequence[Tensor], additional_inputs: Sequence[Any]
) -> tuple[Tensor, ...]:
    def step(left: Sequence[Tensor], right: Sequence[Tensor], *captures: Any) -> list[Tensor]:
        return pytree.tree_leaves(torch.fx.Interpreter(combine_fn).run(*left, *right, *captures))

    return tuple(scan(step, xs, additional_inputs, dim=0, reverse=False))
