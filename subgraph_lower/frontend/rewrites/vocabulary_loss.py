"""Trains `cross_entropy(linear(x, weight), target)` without keeping its logits.

The loss is one number, so its gradients are known in the forward, up to a factor. They are worked
out for a piece of the rows at a time, with the same three products as ever.
"""

from __future__ import annotations

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...compat.functorch import has_dual_level, is_transforming
from ...lowering.nodes import is_plain
from ..dynamo_nodes import (
    add_call,
    changes_metadata,
    name_of,
    placed,
    storage_of,
    value_of,
    written_storages,
)
from .context import Context

# Each piece adds to the weight's whole gradient, which fewer rows would not repay.
_LEAST_ROWS, _LEAST_PIECES, _MOST_PIECES = 512, 4, 16
_LEAST_BYTES = 32 << 20  # of the logits
_KEEP_THE_ORDER = "view", "reshape", "flatten", "contiguous", "float", "to"


def train_without_logits(module: fx.GraphModule, context: Context) -> None:
    graph = module.graph
    losses = [node for node in graph.nodes if node.target is F.cross_entropy]
    if any(name_of(node) == "grad" or changes_metadata(node) for node in graph.nodes if losses):
        return  # It might ask for a second derivative, or a node's value might be out of date.
    for loss in losses:
        given = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
        given.apply_defaults()
        chain = _chain_from_product(given.arguments["input"])
        if chain and _is_accepted(given.arguments, chain, loss):
            _replace(loss, given.arguments, chain)


def _chain_from_product(node: fx.Node) -> list[fx.Node]:
    """A layer, and the nodes that only choose and arrange its rows, if nothing else uses them."""
    if len(node.users) != 1 or not _is_static(result := value_of(node)):
        return []
    if _operands(node):
        return [node]
    source = node.args[0] if node.args else None
    if not (isinstance(source, fx.Node) and _is_static(before := value_of(source))):
        return []
    is_alike = (before.dtype, before.device) == (result.dtype, result.device)
    keeps_rows = name_of(node) in _KEEP_THE_ORDER and before.shape[-1:] == result.shape[-1:]
    if not is_alike or not (keeps_rows or _row_index(node) is not None):
        return []
    chain = _chain_from_product(source)
    return chain and [*chain, node]


def _operands(node: fx.Node) -> tuple[Any, ...]:
    """The input, the weight and the bias of a linear layer or a product with a matrix."""
    is_linear = node.target is F.linear
    if node.kwargs or not (is_linear or name_of(node) == "matmul"):
        return ()
    x, weight, bias = (*node.args, None)[:3]
    tensors = [value_of(each) for each in (x, weight, bias) if each is not None]
    is_alike = all(_is_static(each) and each.dtype == value_of(node).dtype for each in tensors)
    is_layer = is_alike and tensors[0].dim() >= 2 and tensors[1].dim() == 2
    is_per_word = is_layer and (bias is None or tensors[2].shape == value_of(node).shape[-1:])
    return (x, weight, bias) if is_per_word else ()


def _row_index(node: fx.Node) -> tuple[Any, ...] | None:
    """The index, if the node takes constant slices that leave the last axis whole."""
    if node.target is not operator.getitem or len(node.all_input_nodes) != 1:
        return None
    source, index = node.args
    parts, rank = list(index) if isinstance(index, tuple) else [index], value_of(source).dim()
    if parts[:1] == [...]:
        parts[:1] = [slice(None)] * (rank - len(parts) + 1)
    is_basic = all(isinstance(each, slice) or type(each) is int for each in parts)
    return (
        tuple(parts[: rank - 1]) if is_basic and parts[rank - 1 :] in ([], [slice(None)]) else None
    )


def _is_static(value: Any) -> bool:
    is_ordinary = is_plain(value) and not hasattr(value, "__tensor_flatten__")
    return is_ordinary and all(type(size) is int for size in value.shape)


def _is_accepted(given: dict[str, Any], chain: list[fx.Node], loss: fx.Node) -> bool:
    logits, target, operands = value_of(chain[-1]), value_of(given["target"]), _operands(chain[0])
    nodes = list(loss.graph.nodes)
    between = nodes[nodes.index(chain[0]) : nodes.index(loss)]
    read = {storage_of(value_of(each)) for each in (*operands, *chain)}
    return (
        logits.requires_grad
        and logits.device.type == "cpu"
        and logits.dtype in (torch.float32, torch.float64)  # A scaler's factor comes too late.
        and logits.dim() == 2
        and logits.numel() * logits.element_size() >= _LEAST_BYTES
        and _pieces(len(logits), value_of(operands[0]).size(-1)) >= _LEAST_PIECES
        and _is_static(target)
        and (target.dtype, target.shape) == (torch.int64, logits.shape[:1])
        and given["weight"] is given["size_average"] is given["reduce"] is None
        and given["reduction"] in ("mean", "sum")
        and type(given["ignore_index"]) is int
        and type(given["label_smoothing"]) in (int, float)
        # The product moves past these. What switches a mode gives no tensor.
        and all(isinstance(value_of(each), Tensor) for each in between)
        and read.isdisjoint(written_storages(nodes))
    )


def _pieces(rows: int, width: int) -> int:
    return min(rows // max(width, _LEAST_ROWS), _MOST_PIECES)


def _replace(loss: fx.Node, given: dict[str, Any], chain: list[fx.Node]) -> None:
    graph, (x, weight, bias) = loss.graph, _operands(chain[0])
    width = value_of(x).size(-1)
    with graph.inserting_before(loss):
        if chain[0].target is not F.linear:
            weight = add_call(chain[0], graph, "t", weight)
        for node in chain[1:]:
            if (index := _row_index(node)) is not None:
                x = add_call(node, graph, operator.getitem, x, index)
            else:
                x = add_call(node, graph, "reshape", x, (*value_of(node).shape[:-1], width))
        settings = (given[x] for x in ("target", "ignore_index", "reduction", "label_smoothing"))
        fused = graph.call_function(linear_cross_entropy, (x, weight, bias, *settings))
    loss.replace_all_uses_with(placed(fused, loss, value_of(loss)))
    for node in loss, *reversed(chain):
        graph.erase_node(node)


def linear_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    if is_transforming() or has_dual_level():
        return _loss(F.linear(x, weight, bias), *settings)
    return _InPieces.apply(x, weight, bias, *settings)


def _loss(logits: Tensor, target: Tensor, ignored: int, reduction: str, smoothing: float) -> Tensor:
    return F.cross_entropy(
        logits, target, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
    )


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
        target, ignored, reduction, smoothing = settings
        count = (target != ignored).sum().to(x.dtype) if reduction == "mean" else x.new_ones(())
        pieces, (of_x, of_weight, of_bias) = _pieces(*x.shape), ctx.needs_input_grad[:3]
        total: Any = 0
        for_rows: list[Tensor] = []
        for_weight: Any = None
        for_bias: Any = None
        for rows, words in zip(x.tensor_split(pieces), target.tensor_split(pieces)):
            logits = F.linear(rows, weight, bias).requires_grad_()
            with torch.enable_grad():
                part = _loss(logits, words, ignored, "sum", smoothing)
            (gradient,) = torch.autograd.grad(part, logits, 1 / count)
            total = total + part.detach()
            if of_x:
                for_rows.append(gradient @ weight)
            if of_weight:
                for_weight = _added(for_weight, gradient.t() @ rows)
            if of_bias:
                for_bias = _added(for_bias, gradient.sum(0))
        ctx.save_for_backward(torch.cat(for_rows) if of_x else None, for_weight, for_bias)
        return total / count

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> Any:
        return *(x if x is None else x * factor for x in ctx.saved_tensors), *[None] * 4


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total + part
