"""`scaled_dot_product_attention` on the CPU, as the `Attention` step that flex attention uses."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...index import ONE, ZERO, FloorDiv, Min, as_expr, estimate, product, simplify
from ...ir import Body, FoldingTracer, View
from ...ir.attention import Attention, BlockList, Blocks, Gradients, position_axes
from ..nodes import Unsupported, aten
from ..reasons import missing_rule
from ..registry import loops
from ..site import Site
from .validity import require_broadcast, require_dtype, require_sizes

_BLOCK = as_expr(128)
_FEWEST_PRODUCTS = 1 << 24  # below this, what a call saves would not repay a second of compiling
_LN2 = math.log(2)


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
    # Under a mask such as -1e9, a logsumexp would not survive the change of base.
    _require_suitable(site, query, key, value, not dropout and not (attn_mask and is_used))
    in_bits = site.temporary(logsumexp.sizes, torch.float32, "logsumexp")
    inputs = _inputs(site, query, key, value, scale, is_causal, attn_mask)
    name = site.program.fresh_name("attention")
    site.steps.append(
        Attention(name, *inputs, out, in_bits if is_used else None, None, site.origin)
    )
    if is_used:
        site.define(logsumexp, lambda ops, at: site.read(ops, in_bits, at) * _LN2)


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
    _require_suitable(site, query, key, value, not dropout and not attn_mask)
    for view in grad, out:
        require_sizes(view, query.sizes)
    require_dtype([grad, out], torch.float32)
    in_bits = site.temporary(query.sizes[:3], torch.float32, "logsumexp")
    site.define(in_bits, lambda ops, at: site.read(ops, logsumexp, at) / _LN2)
    ops = FoldingTracer(position_axes(query, key))
    score, _, gradient = map(ops.param, (torch.float32, torch.bool, torch.float32))
    of_query, of_key, of_value = site.results
    gradients = Gradients(grad, None, of_query, of_key, of_value, (), ops.finish(score, gradient))
    inputs = _inputs(site, query, key, value, scale, is_causal, None)
    name = site.program.fresh_name("attention_backward")
    site.steps.append(Attention(name, *inputs, out, in_bits, None, site.origin, gradients))


def _require_suitable(site: Site, query: View, key: View, value: View, is_plain: bool) -> None:
    """Half precision stays in ATen, which can use matrix units that our tiles do not."""
    products = product((*query.sizes, key.sizes[2]))
    if not (
        is_plain
        and site.program.options.target_for("cpu") == "cpp"
        and query.dtype == key.dtype == value.dtype == torch.float32
        and query.sizes[3].is_Integer
        and key.sizes == value.sizes
        and key.sizes[::3] == query.sizes[::3]
        and (query.sizes[1] / key.sizes[1]).is_Integer
        and estimate(products, site.program.sizes.hints) >= _FEWEST_PRODUCTS
    ):
        raise missing_rule(site.node.target) or Unsupported("it is attention")


def _inputs(
    site: Site, query: View, key: View, value: View, scale: Any, is_causal: bool, bias: View | None
) -> tuple[View, View, View, float, Blocks | None, Body | None, Body]:
    if not isinstance(scale, (int, float, type(None))):
        raise Unsupported("its scale is not a constant", expected=True)
    scale = int(query.sizes[3]) ** -0.5 if scale is None else float(scale)
    axes = position_axes(query, key)
    at = [ZERO if size == 1 else variable for variable, size in axes]
    ops = FoldingTracer(axes)
    score, _ = ops.param(torch.float32), ops.param(torch.bool)
    if bias:
        require_dtype([bias], torch.float32)
        require_broadcast(bias.sizes, [size for _, size in axes])
        score += site.read(ops, bias, at)
    if not is_causal:
        return query, key, value, scale, None, None, ops.finish(score)
    mask = FoldingTracer(axes)
    keeps = mask.finish(mask.nonnegative(at[2] - at[3]))
    return query, key, value, scale, _causal_blocks(site, query, key), keeps, ops.finish(score)


def _causal_blocks(site: Site, query: View, key: View) -> Blocks:
    """The block on the diagonal is partial, and those before it are full."""
    rows, columns = (simplify(FloorDiv(x.sizes[2] + _BLOCK - 1, _BLOCK)) for x in (query, key))

    def table(formula: Any, *sizes: Any) -> View:
        view = site.temporary((ONE, ONE, *sizes), torch.int32, "blocks")
        site.define(view, lambda ops, at: ops.index_value(formula(*at[2:]), torch.int32))
        return view

    diagonal = BlockList(
        table(lambda row: Min(row + 1, columns) - Min(row, columns), rows),
        table(lambda row, _: row, rows, ONE),
    )
    before = BlockList(
        table(lambda row: Min(row, columns), rows), table(lambda _, column: column, rows, columns)
    )
    return Blocks(_BLOCK, _BLOCK, diagonal, before)
