"""Matrix products, as sums over the product of two loads. A bias or scale follows as a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...index import ONE, ZERO, product
from ...ir import FoldingTracer, LibraryCall, Value, View, combiners, unique
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten
from ..registry import loops
from ..site import Formula, Position, Site
from .validity import require, require_broadcast, require_dtype

Rule = Callable[..., None]

PRODUCTS: set[Any] = set()


def sum_of_products(*operators: Any) -> Callable[[Rule], Rule]:
    """Registers a rule whose loops give way if the schedule prefers the library's call."""

    def register(rule: Rule) -> Rule:
        @functools.wraps(rule)
        def unless_in_library(site: Site, *args: Any, **kwargs: Any) -> None:
            rule(site, *args, **kwargs)
            call = _library_call(site, [each for each in args if isinstance(each, View)])
            if call and (reason := site.program.in_library(call)):
                raise Unsupported(reason, expected=True)

        PRODUCTS.update(operators)
        loops(*operators)(unless_in_library)
        return rule

    return register


def _library_call(site: Site, operands: list[View]) -> LibraryCall | None:
    """None for a product with a vector: that is bound by memory, so fusing it always wins."""
    summing, looped = tuple(loop for loop in site.steps if loop.products), site.program.looped
    if not summing or site.node.target in (aten.mv.default, aten.dot.default):
        return None
    if site.node.target in (aten.mm.default, aten.bmm.default):
        (a, b), (*batch, rows, columns) = operands, site.result.sizes
        # But one with a stored matrix, as in a layer's weights, is what the library is tuned for.
        is_ours = lambda matrix: product(batch) != 1 or matrix.buffer in looped
        if (columns == 1 and is_ours(a)) or (rows == 1 and is_ours(b)):
            return None
    fusable = [each for each in operands if each.buffer in looped] + site.results
    tensors, buffers = (*operands, *site.results), unique(each.buffer for each in fusable)
    return LibraryCall(site.origin, summing, tensors, buffers, site.program.sizes.hints)


def contract(site: Site, into: View, summed: Position, left: Formula, right: Formula) -> None:
    """Fills `into` with sums of `left * right`, whose positions end with axes of sizes `summed`."""
    rank, extra, dtype = into.rank, len(summed), value_dtype(into.dtype)
    kept = View(
        into.buffer, into.sizes + (ONE,) * extra, into.strides + (ZERO,) * extra, into.offset
    )
    term = lambda ops, at: ops.cast(left(ops, at), dtype) * ops.cast(right(ops, at), dtype)
    dims = range(rank, rank + extra)
    site.reduce(combiners.total(dtype), (*into.sizes, *summed), dims, term, [kept])


def _multiply(site: Site, into: View, a: View, b: View) -> None:
    """`a @ b`, where a vector has no row or column. A batch that `into` lacks is summed over."""
    depth = a.sizes[-1]
    require(b.sizes[-min(b.rank, 2)] == depth and a.sizes[:-2] == b.sizes[:-2], "its sizes")
    require_dtype([b], a.dtype)
    require(a.dtype != torch.bool, "the dtypes of its operands")
    if into.rank < a.rank == b.rank == 3:
        left = lambda ops, at: site.read(ops, a, (at[2], at[0], at[3]))
        right = lambda ops, at: site.read(ops, b, (at[2], at[3], at[1]))
        return contract(site, into, (a.sizes[0], depth), left, right)
    left = lambda ops, at: site.read(ops, a, (*at[: a.rank - 1], at[-1]))
    right = lambda ops, at: site.read(ops, b, (*at[:-3], at[-1], at[-2]) if b.rank > 1 else at[-1:])
    contract(site, into, (depth,), left, right)


@sum_of_products(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(site: Site, a: View, b: View) -> None:
    _multiply(site, site.result, a, b)


@sum_of_products(aten._int_mm.default)
def int_matmul(site: Site, a: View, b: View) -> None:
    require_dtype([a], torch.int8)
    _multiply(site, site.result, a, b)


@sum_of_products(aten.addmm.default, aten.baddbmm.default, aten.addmv.default, aten.addbmm.default)
def add_matmul(site: Site, bias: View, a: View, b: View, *, beta: Any, alpha: Any) -> None:
    result, dtype = site.result, value_dtype(site.result.dtype)
    require_dtype([bias, a], result.dtype)
    require_broadcast(bias.sizes, result.sizes)
    require(dtype.is_floating_point or type(alpha) is type(beta) is int, "its scales")
    if alpha == 0:
        raise Unsupported("only ATen knows whether a scale of zero hides a NaN", expected=True)
    total = site.temporary_like(result, dtype, "product")
    _multiply(site, total, a, b)

    def scaled(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, total, at)
        if a.numel != 0:
            value *= site.read(ops, alpha, (), dtype)
        if beta == 0:
            return value  # even if the bias is NaN
        scale = site.read(ops, beta, (), dtype)
        added = value + site.read(ops, bias, at) * scale
        return added if scale.constant else ops.where(ops.eq(scale, 0), value, added)

    site.define(result, scaled)
