"""Lowers torch's `flex_attention` and `flex_attention_backward` operators to `Attention` steps."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ... import compat
from ...errors import SubgraphLowerError, SubgraphLoweringException
from ...index import ONE, ZERO, as_expr
from ...ir import HostValue, View, leaves
from ...ir.attention import Attention, BlockList, BlockSparsity, Gradients, position_axes
from ..graph import GraphLowering
from ..nodes import Unsupported, aten, example, origin_of
from ..reasons import require_supported
from ..registry import higher_order
from .mods import Mods
from .unfused import (
    NO_BLOCKS,
    check_shapes,
    flex_attention_backward_unfused,
    flex_attention_unfused,
    log_unit,
)


@higher_order("flex_attention")
def flex_attention(graph: GraphLowering, node: fx.Node, *args: Any) -> Any:
    try:
        return _forward(graph, node, *args)
    except (SubgraphLoweringException, Unsupported) as refusal:
        return graph.call(node, flex_attention_unfused, args, {}, _reason(refusal), aliases=False)


@higher_order("flex_attention_backward")
def flex_attention_backward(graph: GraphLowering, node: fx.Node, *args: Any) -> Any:
    try:
        return _backward(graph, node, *args)
    except (SubgraphLoweringException, Unsupported) as refusal:
        wanted = _wanted_gradients(node)
        args, why = (*args[:8], wanted, *args[9:]), _reason(refusal)
        *inputs, captured = node.meta["val"]
        results = [*inputs, [each if n in wanted else None for n, each in enumerate(captured)]]
        facts = {"reason": why.reason, "expected": why.expected}
        target, origin = flex_attention_backward_unfused, origin_of(node)
        return graph.program.call(target, args, {}, results, origin, **facts)


def _forward(
    graph: GraphLowering,
    node: fx.Node,
    query: View,
    key: View,
    value: View,
    score_graph: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> list[View | None]:
    program, mods = graph.program, _checked_mods(graph, node, query, key, scale)
    blocks, mask = _blocks(block_mask), mods.mask(block_mask[-1], mask_captures)
    score = mods.score(score_graph, score_captures)
    out = program.buffer_like(node.name, node.meta["val"][0]).whole
    dtype, device = score.params[0], out.buffer.device
    logsumexp, top = (
        program.dense(f"{node.name}_{name}", query.sizes[:3], dtype, device)
        if _parts(node, number)
        else None
        for number, name in enumerate(("logsumexp", "max"), 1)
    )
    name, origin = program.fresh_name("attention"), origin_of(node)
    inputs = query, key, value, float(scale), blocks, mask, score
    facts: dict[str, Any] = {"log_unit": log_unit(options), "may_repeat_blocks": True}
    program.add([Attention(name, *inputs, out, logsumexp, top, origin, **facts)])
    return [out, _as_declared(graph, node, 1, logsumexp), _as_declared(graph, node, 2, top)]


def _backward(
    graph: GraphLowering,
    node: fx.Node,
    query: View,
    key: View,
    value: View,
    out: View,
    logsumexp: View,
    of_out: View | None,
    of_logsumexp: View | None,
    score_graph: fx.GraphModule,
    joint_graph: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> list[Any]:
    program, mods = graph.program, _checked_mods(graph, node, query, key, scale)
    *of_inputs, of_captures = node.meta["val"]
    adds_atomically = program.options.target_for(query.buffer.device.type) == "triton"
    if adds_atomically and _wanted_gradients(node) and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("atomics would sum the captures' gradients in any order", expected=True)
    targets = {
        number: program.buffer_like(f"{node.name}_captured", of_captures[number])
        for number in _wanted_gradients(node)
    }
    blocks, mask = _blocks(block_mask), mods.mask(block_mask[-1], mask_captures)
    score = mods.score(score_graph, score_captures)
    joint = mods.joint(score_graph, joint_graph, score_captures, targets)
    of_query, of_key, of_value = (
        program.buffer_like(f"{node.name}_{name}", tensor).whole
        for name, tensor in zip(("query", "key", "value"), of_inputs)
    )
    if of_logsumexp and _converts(node.args[6], torch.float64, torch.float32):
        of_logsumexp = graph.env[node.args[6].args[0]]  # type: ignore[union-attr, index, assignment]
    captured = tuple(targets.values())
    recounts = bool(score.instructions) or query.dtype == torch.float64
    gradients = Gradients(
        of_out, of_logsumexp, of_query, of_key, of_value, captured, joint, recounts
    )
    name, origin = program.fresh_name("attention_backward"), origin_of(node)
    inputs = query, key, value, float(scale), blocks, mask, score
    facts: dict[str, Any] = {"log_unit": log_unit(options), "may_repeat_blocks": True}
    program.add([Attention(name, *inputs, out, logsumexp, None, origin, gradients, **facts)])
    views = [targets[n].whole if n in targets else None for n in range(len(of_captures))]
    return [of_query, of_key, of_value, views]


def _checked_mods(graph: GraphLowering, node: fx.Node, query: View, key: View, scale: Any) -> Mods:
    tensors = example(node.args[:3])
    # Torch's wrapper lets some mismatches through. With symbolic sizes this adds guards.
    try:
        check_shapes(tensors[0], tensors[1], tensors[2], enable_gqa=True)
    except ValueError as error:  # the user's, so not to be reported as a bug of ours
        raise SubgraphLowerError(str(error)) from None
    require_supported(example(node.args), None, graph.options)
    if any(tensor.dtype != query.dtype for tensor in tensors) or not query.dtype.is_floating_point:
        raise Unsupported("query, key and value do not share a floating-point dtype")
    if not all(isinstance(tensor.size(3), int) and tensor.size(3) > 0 for tensor in tensors):
        raise Unsupported("its head size is symbolic or zero")
    values, _ = graph.fetch_args_kwargs_from_env(node)
    if not isinstance(scale, (int, float)) or any(isinstance(x, HostValue) for x in leaves(values)):
        raise Unsupported("its scale is not a constant, or it captures what is not a plain tensor")
    return Mods(graph.program, position_axes(query, key), query.dtype)


def _blocks(block_mask: Sequence[Any]) -> BlockSparsity | None:
    """The lists for the queries. Kernels that want those for the keys can derive them."""
    query_block, key_block = map(as_expr, compat.block_sizes(block_mask))
    if query_block == key_block == NO_BLOCKS:
        return None
    full = None if block_mask[4] is None else _block_list(*block_mask[4:6])
    return BlockSparsity(query_block, key_block, _block_list(*block_mask[2:4]), full)


def _block_list(counts: View, indices: View) -> BlockList:
    if {counts.dtype, indices.dtype} != {torch.int32} or not counts.rank == indices.rank - 1 <= 3:
        raise Unsupported("its block lists are not int32 tensors of [batch, heads, rows]")
    added = 3 - counts.rank
    return BlockList(
        *(
            View(v.buffer, (ONE,) * added + v.sizes, (ZERO,) * added + v.strides, v.offset)
            for v in (counts, indices)
        )
    )


def _as_declared(graph: GraphLowering, node: fx.Node, number: int, row: View | None) -> View | None:
    """Torch declares row statistics float32 even for float64 inputs, where eager gives float64.

    Whoever converts them to float64 gets the values from before the rounding.
    """
    if row is None or row.dtype == torch.float32:
        return row
    parts = _parts(node, number)
    for user in (user for part in parts for user in part.users):
        if _converts(user, torch.float32, torch.float64):
            graph.env[user] = row
    return graph.at_site(parts[0], lambda site: site.copy(site.result, row))


def _converts(node: Any, source: torch.dtype, result: torch.dtype) -> bool:
    return (
        node.target in (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
        and (example(node.args[0]).dtype, example(node).dtype) == (source, result)
        and example(node.args[0]).device == example(node).device
    )


def _parts(node: fx.Node, number: int) -> list[fx.Node]:
    """The nodes that take result `number` of `node` and are used."""
    taken = (user for user in node.users if user.target is operator.getitem and user.users)
    return [user for user in taken if user.args[1] == number]


def _wanted_gradients(node: fx.Node) -> list[int]:
    """Which captures of a backward node have a gradient that is used."""
    numbers = range(len(node.meta["val"][3]))
    return [n for n in numbers if any(_parts(captured, n) for captured in _parts(node, 3))]


def _reason(refusal: Exception) -> Unsupported:
    return refusal if isinstance(refusal, Unsupported) else Unsupported(str(refusal))
