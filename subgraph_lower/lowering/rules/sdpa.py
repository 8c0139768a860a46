"""`scaled_dot_product_attention` on the CPU, as the `Attention` step that flex attention uses."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...index import ZERO, Expr, estimate
from ...ir import Body, FoldingTracer, Value, View
from ...ir.attention import Attention, BlockSparsity, Gradients, position_axes
from ...ir.dtypes import HALVES
from ..attention.blocks import blocks_around, causal_blocks
from ..attention.cost import Work, wins
from ..nodes import Unsupported, aten
from ..reasons import missing_rule
from ..registry import loops
from ..site import Site
from .validity import require_broadcast, require_dtype, require_sizes

_USUAL_LENGTH = 256  # a symbolic length may start short, but the choice holds for every later call


@loops(aten._scaled_dot_product_flash_attention_for_cpu.default)
def sdpa(
    site: Site,
    query: View,
    key: View,
    value: View,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: View | None,
    scale: Any,
) -> None:
    out, logsumexp = site.results
    is_used = any(user.args[1:] == (1,) and user.users for user in site.node.users)
    _require_suitable(site, query, key, value, dropout, is_causal)
    inputs = _inputs(site, query, key, value, scale, is_causal, attn_mask)
    name = site.program.fresh_name("attention")
    site.steps.append(
        Attention(name, *inputs, out, logsumexp if is_used else None, None, site.origin)
    )


@loops(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def sdpa_backward(
    site: Site,
    grad: View,
    query: View,
    key: View,
    value: View,
    out: View,
    logsumexp: View,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: View | None,
    scale: Any,
) -> None:
    """It trusts the saved logsumexp as ATen does, even in a row that is all -1e9."""
    _require_suitable(site, query, key, value, dropout, is_causal)
    for view in grad, out:
        require_sizes(view, query.sizes)
    require_sizes(logsumexp, query.sizes[:3])
    require_dtype([grad, out], query.dtype)
    require_dtype([logsumexp], torch.float32)
    ops = FoldingTracer(position_axes(query, key))
    score, _, gradient = map(ops.param, (torch.float32, torch.bool, torch.float32))
    joint = ops.finish(_biased(site, ops, query, key, score, attn_mask), gradient)
    of_query, of_key, of_value = site.results
    gradients = Gradients(grad, None, of_query, of_key, of_value, (), joint, recounts=False)
    inputs = _inputs(site, query, key, value, scale, is_causal, attn_mask)
    name = site.program.fresh_name("attention_backward")
    site.steps.append(Attention(name, *inputs, out, logsumexp, None, site.origin, gradients))


def _require_suitable(
    site: Site, query: View, key: View, value: View, dropout: float, is_causal: bool
) -> None:
    options, hints = site.program.options, site.program.sizes.hints
    if not (
        not dropout
        and options.target_for("cpu") == "cpp"
        and query.dtype == key.dtype == value.dtype
        and query.dtype in (torch.float32, *HALVES)
        and query.sizes[3].is_Integer
        and key.sizes == value.sizes
        and key.sizes[::3] == query.sizes[::3]
        and (query.sizes[1] / key.sizes[1]).is_Integer
    ):
        raise missing_rule(site.node.target) or Unsupported("it is attention")

    def length(size: Expr) -> int:
        return int(size) if size.is_Integer else max(estimate(size, hints), _USUAL_LENGTH)

    batches, heads, queries, width = query.sizes
    sizes = estimate(batches * heads, hints), length(queries), length(key.sizes[2]), int(width)
    group = int(heads / key.sizes[1]) or 1
    work = Work(*sizes, query.dtype, is_causal, group)
    if not wins(work, options.machine_for("cpp"), options.freezing):
        reason = "a fused library kernel, which is about as fast at this size on this machine"
        raise Unsupported(reason, expected=True)


def _inputs(
    site: Site, query: View, key: View, value: View, scale: Any, is_causal: bool, bias: View | None
) -> tuple[View, View, View, float, BlockSparsity | None, Body | None, Body]:
    if not isinstance(scale, (int, float, type(None))):
        raise Unsupported("its scale is not a constant", expected=True)
    scale = int(query.sizes[3]) ** -0.5 if scale is None else float(scale)
    axes = position_axes(query, key)
    ops = FoldingTracer(axes)
    raw, _ = ops.param(torch.float32), ops.param(torch.bool)
    score = ops.finish(_biased(site, ops, query, key, raw, bias))
    ops, at = FoldingTracer(axes), _position(query, key)
    if is_causal:
        keeps = ops.finish(ops.nonnegative(at[2] - at[3]))
        return query, key, value, scale, causal_blocks(site, axes), keeps, score
    # torch has turned a boolean mask into zeros and minus infinities.
    mask = ops.finish(ops.ne(site.read(ops, bias, at), -math.inf)) if bias else None
    return query, key, value, scale, blocks_around(site, axes, mask), mask, score


def _biased(
    site: Site, ops: FoldingTracer, query: View, key: View, score: Value, bias: View | None
) -> Value:
    if bias is None:
        return score
    require_dtype([bias], torch.float32 if bias.dtype == torch.float32 else query.dtype)
    require_broadcast(bias.sizes, (*query.sizes[:3], key.sizes[2]))
    return score + site.read(ops, bias, _position(query, key))


def _position(query: View, key: View) -> list[Expr]:
    return [ZERO if size == 1 else variable for variable, size in position_axes(query, key)]
