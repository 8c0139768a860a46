"""Splits a training graph in two. torch finds the cut; we say what is cheap to recompute."""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import compat
from ..compat.operators import OpOverload
from ..compat.tracing import detect_fake_mode, min_cut_rematerialization_partition
from ..ir import leaves
from ..ir.dtypes import NAMES
from ..lowering.nodes import aten, base_of, example, is_view, mutates, size_hint
from ..lowering.reasons import missing_rule
from ..lowering.registry import LOOPS, POINTWISE
from .operators.loops.graph import is_random
from .operators.loops.operators import steps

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
    for node in joint.graph.nodes:
        if node not in forward and _widens_indices(node):
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
        if node not in forward or node.op != "call_function" or _is_free(node):
            continue
        if node.target is steps and is_random(node):  # Even a checkpoint cannot replay its draws.
            for each in (node, *node.users):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif not _is_cheap(node) or not all(map(_fuses_operands, _consumers(node) - forward)):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        elif _is_better_recomputed(node, forward):
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    _save_early_gradients(joint.graph, forward)
    _save_what_reads_old_values(joint.graph, forward)
    with compat.functorch_settings(_SETTINGS):
        halves = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **kwargs
        )
    _drop_stray_draws(halves[0], "backward")
    _drop_stray_draws(halves[1], "forward")
    _describe_replayed_draws(halves[1])
    return halves


def _save_early_gradients(joint: fx.Graph, forward: set[fx.Node]) -> None:
    """Keeps in the forward the products that an `autograd.Function` does there for its backward.

    No result needs them, so torch would move them, and save their larger operands instead.
    """
    early: set[fx.Node] = set()
    for node in joint.nodes:
        is_spare = node not in forward and _tag(node) == "is_forward"
        if is_spare and (node.target is aten.mm.default or early & {*node.all_input_nodes}):
            early.add(node)
    for node in filter(lambda each: not early.issuperset(each.users), early):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _save_what_reads_old_values(joint: fx.Graph, forward: set[fx.Node]) -> None:
    """Recomputing from an input that the forward overwrites would take a copy of all of it."""
    for node in joint.nodes:
        if mutates(node.target) and not _tag(node).endswith("backward"):
            for reader in _consumers(node.args[0]) & forward:
                reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _drop_stray_draws(half: fx.GraphModule, other: str) -> None:
    """Random operators count as effects, so torch leaves each in both halves if it can."""
    stays = lambda node: node.is_impure(impure_random=not _tag(node).endswith(other))
    if half.graph.eliminate_dead_code(stays):
        half.recompile()


def _tag(node: fx.Node) -> str:
    """Such as "is_forward" or "must_be_in_backward"."""
    return str(node.meta.get("partitioner_tag", ""))


def _describe_replayed_draws(backward: fx.GraphModule) -> None:
    """torch leaves a checkpoint's draw without sizes, and then no kernel could read it."""
    for node in backward.graph.nodes:
        if getattr(node.target, "__name__", "") == "run_with_rng_state" and "val" not in node.meta:
            _, draw, *args = example(node.args)
            with detect_fake_mode(args) or contextlib.nullcontext():
                node.meta["val"] = draw(*args, **example(node.kwargs))


def _ancestors(outputs: list[Any]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = [output for output in outputs if isinstance(output, fx.Node)]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _widens_indices(node: fx.Node) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    return (example(node.args[0]).dtype, example(node).dtype) == (torch.int32, torch.int64)


def _is_free(node: fx.Node) -> bool:
    is_number = isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))
    is_arithmetic = is_number and not isinstance(node.target, OpOverload)
    return is_arithmetic or node.target is operator.getitem or is_view(node.target)


def _is_cheap(node: fx.Node) -> bool:
    if any(
        getattr(each, "dtype", torch.bool) not in NAMES for each in leaves(node.meta.get("val"))
    ):
        return False
    packet = getattr(node.target, "overloadpacket", None)
    return node.target in POINTWISE or packet in _ONLY_MOVE_DATA or packet is aten.sym_size


def _consumers(node: fx.Node) -> set[fx.Node]:
    """The operators that read the node's value, or a view of it."""
    found = set()
    for user in node.users:
        if is_view(user.target) or user.target is operator.getitem:
            found |= _consumers(user)
        elif user.op == "call_function":
            found.add(user)
    return found


def _is_better_recomputed(node: fx.Node, forward: set[fx.Node]) -> bool:
    """Whether saving it means writing it, where its operands are in memory and hardly larger.

    torch would save `x + bias` beside `x` whenever Inductor's list lacks an operator that reads it.
    """
    consumers = _consumers(node)
    if consumers <= forward or not all(map(_fuses_operands, consumers)) or _is_returned(node):
        return False
    # A clone is how torch keeps the old value of an input that the function changes.
    if node.target not in POINTWISE or node.target is aten.clone.default:
        return False
    operands = {base_of(each) for each in node.all_input_nodes}
    return all(map(_stays_in_memory, operands)) and sum(map(_bytes, operands)) <= 1.1 * _bytes(node)


def _is_returned(node: fx.Node) -> bool:
    return any(
        user.op == "output" or (is_view(user.target) and _is_returned(user)) for user in node.users
    )


def _stays_in_memory(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return not any(mutates(user.target) for user in _consumers(node))
    return node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE


def _bytes(node: fx.Node) -> int:
    """With typical values for symbolic sizes, which sets no guard."""
    tensors = [each for each in leaves(example(node)) if isinstance(each, torch.Tensor)]
    return sum(math.prod(map(size_hint, each.shape)) * each.element_size() for each in tensors)


def _fuses_operands(node: fx.Node) -> bool:
    if node.target is torch.ops.higher_order.associative_scan or node.target in POINTWISE:
        return True
    if node.target is aten.bmm.default:
        sizes = [size for operand in example(node.args) for size in operand.shape[1:]]
        return any(isinstance(size, int) and size == 1 for size in sizes)
    why = missing_rule(node.target)
    return why is None or (node.target in LOOPS and not why.expected)
