"""Splits a training graph in two. torch finds the cut; we say what is cheap to recompute."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from .. import compat
from ..ir import leaves
from ..ir.dtypes import NAMES
from .nodes import aten, example, is_view
from .reasons import missing_rule
from .registry import LOOPS, POINTWISE

# Rules that are as cheap as a pointwise one. The others pass over a row, or more, per element.
_ONLY_MOVE_DATA = {
    aten.arange,
    aten.cat,
    aten.constant_pad_nd,
    aten.embedding,
    aten.flip,
    aten.gather,
    aten.index,
    aten.index_select,
    aten.repeat,
    aten.roll,
    aten.scatter,
    aten.select_scatter,
    aten.slice_scatter,
    aten.tril,
    aten.triu,
    torch.ops.prims.iota,
}
_SETTINGS = {
    "cse": False,  # it would import Inductor's code generators
    # These two go by a fixed list of Inductor's operators. The tags below take their place.
    "ban_recompute_not_in_allowlist": False,
    "ban_recompute_materialized_backward": False,
}


def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **kwargs: Any) -> Any:
    forward = _ancestors(list(leaves(joint.graph.output_node().args))[:num_fwd_outputs])
    for node in forward:
        is_work = node.op == "call_function" and not _is_free(node)
        if is_work and (not _is_cheap(node) or _backward_needs_it_in_memory(node, forward)):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    with compat.functorch_settings(_SETTINGS):
        return min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **kwargs
        )


def _ancestors(outputs: list[Any]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = [output for output in outputs if isinstance(output, fx.Node)]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is_free(node: fx.Node) -> bool:
    is_number = isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))
    is_arithmetic = is_number and not isinstance(node.target, torch._ops.OpOverload)
    return is_arithmetic or node.target is operator.getitem or is_view(node.target)


def _is_cheap(node: fx.Node) -> bool:
    if any(
        getattr(each, "dtype", torch.bool) not in NAMES for each in leaves(node.meta.get("val"))
    ):
        return False
    packet = getattr(node.target, "overloadpacket", None)
    return node.target in POINTWISE or packet in _ONLY_MOVE_DATA or packet is aten.sym_size


def _backward_needs_it_in_memory(node: fx.Node, forward: set[fx.Node]) -> bool:
    """Recomputing such a value would only add a pass over memory."""
    for user in node.users:
        if is_view(user.target) or user.target is operator.getitem:
            if _backward_needs_it_in_memory(user, forward):
                return True
        elif user not in forward and user.op == "call_function" and not _fuses_operands(user):
            return True
    return False


def _fuses_operands(node: fx.Node) -> bool:
    if node.target is torch.ops.higher_order.associative_scan or node.target in POINTWISE:
        return True
    if node.target is aten.bmm.default:
        sizes = [size for operand in example(node.args) for size in operand.shape[1:]]
        return any(isinstance(size, int) and size == 1 for size in sizes)
    why = missing_rule(node.target)
    return why is None or (node.target in LOOPS and not why.expected)
