"""`flex_attention` with gradients on CPU."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.attention.flex_attention as torch_flex
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from ...compat.operators import sdpa_dense
from ...compat.tracing import ComptimeContext, comptime, mark_static
from ...lowering.attention.unfused import NO_BLOCKS, attend, check_shapes, format_shape
from ..rewrites.context import Context

__all__ = ["flex_attention", "mark_dense_form", "not_compiled", "patches"]

_NOT_COMPILED = "subgraph_lower_attention_not_compiled"  # a key of `node.meta["custom"]`

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_torch_validate_device = torch_flex._validate_device
_attend_plainly = torch.compiler.disable(attend)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, which also trains on CPU.

    Under `torch.compile(backend="subgraph_lower")` both passes are fused kernels that never store
    the scores. Outside `torch.compile` it runs as plain torch operators, so mods can be debugged.
    Tensors that `score_mod` captures get gradients too.

    Args:
        query: `[batches, heads, queries, dim]`.
        key: `[batches or 1, key heads, keys, dim]`.
        value: `[batches or 1, key heads, keys, value dim]`.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, on scalars, after scaling.
        block_mask: from torch's `create_block_mask`, for these lengths.
        scale: by default `1 / sqrt(dim)`.
        enable_gqa: lets groups of query heads share a key head.
        return_lse: returns `(out, logsumexp)`.
        kernel_options: passed on to torch's operator, but for FLASH. This backend has none.
        return_aux: returns `(out, AuxOutput)` with the logsumexp and maximum score as asked for.
    """
    _check_tensors(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("flex_attention takes return_lse or return_aux, not both")
    if block_mask is None:
        block_mask = _one_block(query.device)
    else:
        _check_block_mask(block_mask, query, key)
    if score_mod is None:
        score_mod = _unmodified
    out, logsumexp, top = _attend(query, key, value, score_mod, block_mask, scale, kernel_options)
    if return_aux is not None:
        return out, AuxOutput(
            logsumexp if return_aux.lse else None, top if return_aux.max_scores else None
        )
    return (out, logsumexp) if return_lse else out


def patches() -> list[tuple[Any, str, Any]]:
    """What `enable()` replaces so that torch's own `flex_attention` trains on CPU.

    Libraries bind that function as they are imported, so only the check inside it is replaced.
    """
    return [(torch_flex, "_validate_device", _validate_device)]


def mark_dense_form(module: torch.fx.GraphModule, context: Context) -> None:
    """Marks the pieces that Dynamo compiles of torch's `flex_attention`, if it gave up on that."""
    callers = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    if sdpa_dense.__code__.co_filename in callers:
        for node in module.graph.nodes:
            node.meta["custom"] = {**node.meta.get("custom", {}), _NOT_COMPILED: "its score_mod"}


def not_compiled(node: torch.fx.Node) -> str | None:
    """The reason, if the node is left of a call that Dynamo gave up on."""
    mod = node.meta.get("custom", {}).get(_NOT_COMPILED)
    return mod and (
        f"Dynamo could not trace the call or {mod}, so all the scores are stored. fullgraph=True "
        "shows why. A mod cannot mix slices with its indices, as in w[:, h]: write w.T[h]"
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: BlockMask,
    scale: float | None,
    options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    # This is a loop because Dynamo cannot resume inside one: a graph break in a mod sends the whole
    # call down the plain path. Torch's operator, run eagerly, would drop the gradients of captures.
    for _ in range(int(torch.compiler.is_dynamo_compiling())):
        for tensor in (query, key, value):  # kernels are built for one head size
            mark_static(tensor, -1)
        out, logsumexp, top = torch.ops.higher_order.flex_attention(
            query,
            key,
            value,
            _explaining_floats(score_mod, key.requires_grad or value.requires_grad),
            block_mask.as_tuple(),
            _scale(scale, query),
            _without_flash(options),
        )
        if query.dtype == torch.float64:
            logsumexp, top = logsumexp.double(), top.double()
        fused = out, logsumexp * math.log(2), top * math.log(2)
    if torch.compiler.is_dynamo_compiling():
        return fused
    _mark_as_not_compiled(getattr(score_mod, "__qualname__", type(score_mod).__name__))
    query, key, value = map(_autocast, (query, key, value))
    return _attend_plainly(
        query, key, value, score_mod, block_mask.as_tuple(), _scale(scale, query)
    )


def _mark_as_not_compiled(name: str) -> Tensor | None:
    """If Dynamo gave up on the caller, it compiles this on its own, and so the back end is told."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    with torch.fx.traceback.annotate({_NOT_COMPILED: f"the score_mod {name}"}):
        return torch.empty(0)


def _without_flash(options: Any) -> dict[str, Any]:
    """That back end would change the base of the logarithms, in some versions of torch."""
    given = {} if options is None else options
    return {name: x for name, x in given.items() if name != "BACKEND" or x != "FLASH"}


def _validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.device.type != "cpu":
        _torch_validate_device(query, key, value)


def _unmodified(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return score


def _explaining_floats(score_mod: Callable[..., Tensor], trains: bool) -> Callable[..., Tensor]:
    def traced(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        result = score_mod(score, b, h, q_idx, kv_idx)
        if torch.is_grad_enabled() and (trains or result.requires_grad):
            comptime(_refuse_any_float)
        else:
            comptime(_refuse_float_operand)
        return result

    return traced


def _refuse_any_float(context: ComptimeContext) -> None:
    _refuse_floats(context, context.graph().nodes)


def _refuse_float_operand(context: ComptimeContext) -> None:
    _refuse_floats(context, context.graph().find_nodes(op="placeholder"))


def _refuse_floats(context: ComptimeContext, nodes: Iterable[torch.fx.Node]) -> None:
    """Torch's operator would fail on a symbolic float later, with no hint of the cause."""
    if any(isinstance(node.meta.get("example_value"), torch.SymFloat) for node in nodes):
        context.graph_break(
            "score_mod uses a Python float that torch.compile treats as a variable, because it "
            "changed or because of dynamic=True, and torch cannot trace that in flex_attention. "
            "Capture a tensor instead, made outside score_mod: cap = torch.ones(()) * cap. Or "
            "set torch._dynamo.config.specialize_float = True, which compiles once for each value."
        )


def _scale(scale: float | None, query: Tensor) -> float:
    return 1 / math.sqrt(max(query.size(-1), 1)) if scale is None else scale


def _autocast(tensor: Tensor) -> Tensor:
    """What torch's operator does to its inputs under autocast."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _one_block(device: torch.device) -> BlockMask:
    """Written out, because `BlockMask.from_kv_blocks` would put a sort into every graph."""
    counts = torch.ones(1, 1, 1, dtype=torch.int32, device=device)
    indices = torch.zeros(1, 1, 1, 1, dtype=torch.int32, device=device)
    lists = (counts, indices, None, None)
    return BlockMask((1, 1), *lists, *lists, (NO_BLOCKS, NO_BLOCKS), torch_flex.noop_mask)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            raise TypeError(f"flex_attention needs a dense tensor as its {name}")
    if query.dtype not in _DTYPES or key.dtype != query.dtype or value.dtype != query.dtype:
        raise ValueError(
            "flex_attention needs all float32, float64, bfloat16 or float16, but query is "
            f"{query.dtype}, key is {key.dtype} and value is {value.dtype}"
        )
    if key.device != query.device or value.device != query.device:
        raise ValueError(
            f"flex_attention needs one device, but query is on {query.device}, key on {key.device} "
            f"and value on {value.device}"
        )
    check_shapes(query, key, value, enable_gqa)


def _check_block_mask(mask: BlockMask, query: Tensor, key: Tensor) -> None:
    if not isinstance(mask, BlockMask):
        raise TypeError("block_mask must be a BlockMask; create_block_mask makes one")
    if mask.kv_num_blocks.device != query.device:
        raise ValueError(
            f"block_mask is on {mask.kv_num_blocks.device}, but query is on {query.device}"
        )
    if mask.BLOCK_SIZE[0] == NO_BLOCKS and mask.BLOCK_SIZE[1] == NO_BLOCKS:
        return
    queries, keys = mask.seq_lengths
    if queries != query.size(2) or keys != key.size(2):
        raise ValueError(
            f"block_mask was made for {int(queries)} queries and {int(keys)} keys, but there are "
            f"{int(query.size(2))} queries and {int(key.size(2))} keys; make one for these lengths"
        )
    batches, heads = (1, 1, *mask.kv_num_blocks.shape[:-1])[-2:]
    if (batches != 1 and batches < query.size(0)) or (heads != 1 and heads != query.size(1)):
        raise ValueError(
            f"block_mask was made for a batch of {int(batches)} with {int(heads)} heads, but query "
            f"is {format_shape(query.shape)}"
        )
