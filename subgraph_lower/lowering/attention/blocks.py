"""Lists of blocks for attention that was given none, so that kernels pass over what is hidden."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...index import ONE, ZERO, Expr, FloorDiv, Min, as_expr, estimate, simplify, variables
from ...ir import Axis, Body, FoldingTracer, Value, View, combiners
from ...ir.attention import BATCH, HEAD, POSITION, BlockList, BlockSparsity
from ..site import Position, Site

_BLOCK = as_expr(128)
# The C++ kernels skip small hidden tiles by themselves, at the price of evaluating the mask there.
_FEWEST_KEYS = {"cpp": 2048, "triton": 256}


def causal_blocks(site: Site, axes: Sequence[Axis]) -> BlockSparsity | None:
    """The block on the diagonal is partial, and those before it are full."""
    if all(size.is_Integer and size <= 2 * _BLOCK for _, size in axes[2:]):
        return None
    rows, columns = (_count(size) for _, size in axes[2:])

    def table(formula: Callable[..., Expr], *sizes: Expr) -> View:
        index = lambda ops, at: ops.index_value(formula(*at[2:]), torch.int32)
        return _table(site, (ONE, ONE, *sizes), index)

    diagonal = BlockList(
        table(lambda row: Min(row + 1, columns) - Min(row, columns), rows),
        table(lambda row, _: row, rows, ONE),
    )
    before = BlockList(
        table(lambda row: Min(row, columns), rows), table(lambda _, column: column, rows, columns)
    )
    return BlockSparsity(_BLOCK, _BLOCK, diagonal, before)


def blocks_around(
    site: Site, axes: Sequence[Axis], mask: Body | None, sees_all: Body | None = None
) -> BlockSparsity | None:
    """Each row of blocks lists those from the first that `mask` keeps something of to the last.

    That suits causal masks, windows, padding and packed documents. If `sees_all` holds for one of
    its queries, a row lists every block.
    """
    keys, hints = axes[3].size, site.program.sizes.hints
    target = site.program.options.target_for(site.result.buffer.device.type)
    if mask is None or estimate(keys, hints) < _FEWEST_KEYS[str(target)]:
        return None
    is_kept, columns = _any_in_block(site, axes, mask, by_keys=True), _count(keys)
    sizes = is_kept.sizes[:4]

    def column_or(otherwise: Expr) -> Callable[..., Value]:
        return lambda ops, at: ops.where(
            site.read(ops, is_kept, at),
            ops.index_value(at[3], torch.int32),
            ops.index_value(otherwise, torch.int32),
        )

    (first,) = site.reduce(combiners.extremum(torch.int32, False), sizes, [3], column_or(columns))
    (last,) = site.reduce(combiners.extremum(torch.int32, True), sizes, [3], column_or(-ONE))
    is_whole = sees_all and _any_in_block(site, axes, sees_all, by_keys=False)
    rows = [a if a != 1 else b for a, b in zip(sizes[:3], (is_whole or is_kept).sizes)]

    def unless_whole(ops: FoldingTracer, at: Position, value: Value, whole: Expr) -> Value:
        if not is_whole:
            return value
        return ops.where(site.read(ops, is_whole, at), ops.index_value(whole, torch.int32), value)

    def count(ops: FoldingTracer, at: Position) -> Value:
        at = (*at, ZERO)
        length = ops.maximum(site.read(ops, last, at) - site.read(ops, first, at) + 1, 0)
        return unless_whole(ops, at, length, columns)

    def index(ops: FoldingTracer, at: Position) -> Value:
        start = unless_whole(ops, at, site.read(ops, first, at), ZERO)
        return start + ops.index_value(at[3], torch.int32)

    lists = BlockList(_table(site, rows, count), _table(site, (*rows, columns), index))
    return BlockSparsity(_BLOCK, _BLOCK, lists, None)


def _any_in_block(site: Site, axes: Sequence[Axis], test: Body, by_keys: bool) -> View:
    """Of [batches or 1, heads or 1, rows, columns or 1]: whether `test` holds anywhere in it."""
    mentioned = {variable for index in test.indices for variable in variables(index)}
    outer = [size if v in mentioned else ONE for v, (_, size) in zip((BATCH, HEAD), axes)]
    queries, keys = axes[2].size, axes[3].size if by_keys else ONE
    sizes = (*outer, _count(queries), _count(keys), Min(queries, _BLOCK), Min(keys, _BLOCK))

    def holds(ops: FoldingTracer, at: Position) -> Value:
        inside = [
            Min(at[2 + n] * _BLOCK + at[4 + n], end - 1) for n, end in enumerate((queries, keys))
        ]
        return test.replay(ops, indices=dict(zip(POSITION, (*at[:2], *inside))))[0]

    (found,) = site.reduce(combiners.total(torch.bool), list(map(simplify, sizes)), [4, 5], holds)
    return View(found.buffer, found.sizes[:4], found.strides[:4])


def _count(length: Expr) -> Expr:
    return simplify(FloorDiv(length + _BLOCK - 1, _BLOCK))


def _table(site: Site, sizes: Sequence[Expr], formula: Any) -> View:
    view = site.temporary(sizes, torch.int32, "blocks")
    site.define(view, formula)
    return view
