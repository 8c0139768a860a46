"""The backward pass of flex attention, as Triton source.

One kernel holds a tile of queries and another a tile of keys. Each recomputes the scores, so that
only the gradients of captured tensors need atomics.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import tiles
from .tiles import INFINITY, LOG2E, Lists, Problem, Scores, Span, Sweep, Tensor

_ROWS = tl.constexpr(32)
_SLOTS = tl.constexpr(32)
_LARGEST_FINE_LOGARITHM = tl.constexpr(128)  # below this, float32 holds one to 2^-18


class Backward(NamedTuple):
    """What both kernels read. The first kernel writes `mean`, `top` and `rest`."""

    of_out: Any  # a Tensor, or None for zero
    logsumexp: Any
    mean: Any  # for each query, the weighted mean of the gradients of its weights
    top: Any  # with `rest`, the logsumexp in two parts; None if the saved one is trusted
    rest: Any  # to base 2; infinite for a row with no score, which makes its weights 0
    joint: Any  # a Mod, or None if scores are not modified


@triton.jit
def query_gradients(
    p: Problem, program: tl.tensor, g: Backward, out: Tensor, of_logsumexp: Tensor, of_query: Tensor
) -> None:
    rows, head, block = tiles.query_tile(p, program)
    of_out = _incoming(p, g, rows)
    mean = tl.sum(of_out.to(p.dtype) * tiles.load_tile(out, rows).to(p.dtype), 1)
    if of_logsumexp is not None:
        direct = tl.load(tiles.addresses(of_logsumexp, rows), rows.live, 0.0)
        mean -= tiles.scaled(direct.to(p.dtype), p.log_unit)
    tl.store(tiles.addresses(g.mean, rows), mean, rows.live)
    row, query = Span(rows.batch, head, block, True), tiles.load_tile(p.query, rows)
    softmax = _trusted(p, g, rows) if g.top is None else _recount(p, g, rows, row, query)
    tl.store(tiles.addresses(g.rest, rows), softmax[1], rows.live)
    total, failed = tiles.sweep(
        p,
        Sweep(p.keys, p.partial, p.full, row, head // p.group, 0, 1),
        _visit_keys,
        (g, rows, query, of_out, softmax, mean),
        tl.full([p.queries.tile, p.query.lanes], 0, p.dtype),
        tl.full([p.queries.tile], 0, tl.int32),
    )
    tiles.report(p, failed)
    tiles.store_tile(of_query, rows, tiles.scaled(total, p.scale * p.unit))


@triton.jit
def _recount(p: Problem, g: Backward, rows: Span, row: Span, query: tl.tensor) -> tl.tuple:
    """The saved logsumexp where that is fine enough, and otherwise one from a sweep."""
    saved = tl.load(tiles.addresses(g.logsumexp, rows), rows.live, 0.0).to(p.dtype)
    top = tiles.scaled(saved, 1 / (p.log_unit * p.unit))
    total = tl.full(top.shape, 1, p.dtype)
    is_coarse = ~(tl.abs(saved) < _LARGEST_FINE_LOGARITHM) | p.dtype.is_fp64()
    if tl.max(is_coarse.to(tl.int32)) != 0:
        state, _ = tiles.sweep(
            p,
            Sweep(p.keys, p.partial, p.full, row, row.head // p.group, 0, 1),
            _count_keys,
            (rows, query),
            (tl.full(top.shape, -INFINITY, p.dtype), tl.zeros_like(top)),
            tl.full(top.shape, 0, tl.int32),
        )
        top, total = state
    top, rest = tiles.finite(top), tl.where(total == 0, INFINITY + p.empty_weight, tl.log2(total))
    tl.store(tiles.addresses(g.top, rows), top, rows.live)
    return top, rest


@triton.jit
def _count_keys(
    p: Problem,
    own: tl.tuple,
    keys: Span,
    state: tl.tuple,
    failed: tl.tensor,
    IS_PARTIAL: tl.constexpr,
) -> tl.tuple:
    rows, query = own
    raw = tiles.scaled(tiles.products(p, query, tiles.load_tile(p.key, keys)), p.scale)
    scores = tiles.modified(p, raw, tiles.queries_by_keys(rows, keys), failed, IS_PARTIAL)[0]
    _, _, top, total = tiles.advanced(p.unit, scores, state[0], state[1])
    return (top, total), failed


@triton.jit
def _visit_keys(
    p: Problem,
    own: tl.tuple,
    keys: Span,
    total: tl.tensor,
    failed: tl.tensor,
    IS_PARTIAL: tl.constexpr,
) -> tl.tuple:
    rows, query, of_out, softmax, mean = own[1:]
    at, key = tiles.queries_by_keys(rows, keys), tiles.load_tile(p.key, keys)
    raw = tiles.scaled(tiles.products(p, query, key), p.scale)
    scores, visible, failed = tiles.modified(p, raw, at, failed, IS_PARTIAL)
    weights = _weights(p, own[0], scores, softmax[0][:, None], softmax[1][:, None])
    of_weights = tiles.products(p, of_out, tiles.load_tile(p.value, keys))
    of_weights = tiles.times_factor(p, of_weights, at, failed)
    of_scores = weights * (of_weights - mean[:, None])
    of_raw, failed = _before_mods(own[0], raw, visible, of_scores, at, failed)
    return tiles.add_weighted(p, of_raw, key, total), failed


@triton.jit
def key_gradients(
    p: Problem,
    program: tl.tensor,
    g: Backward,
    key_heads: tl.tensor,
    sharers: tl.tensor,
    of_key: Tensor,
    of_value: Tensor,
) -> None:
    """`sharers` heads of the query, over all batches, use each head of keys.

    The lists of `p` are by columns of blocks. The first kernel has reported all faults.
    """
    count = tiles.count_tiles(p.keys)
    batch, head = program // count // key_heads, program // count % key_heads
    keys, block = tiles.own_span(p.keys, batch, head, program % count)
    key, value = tiles.load_tile(p.key, keys), tiles.load_tile(p.value, keys)
    state = tl.full(key.shape, 0, p.dtype), tl.full(value.shape, 0, p.dtype)
    failed = tl.full([p.keys.tile], 0, tl.int32)
    for sharer in range(sharers):
        column = Span(batch + sharer // p.group, head * p.group + sharer % p.group, block, True)
        state, failed = tiles.sweep(
            p,
            Sweep(p.queries, p.partial, p.full, column, column.head, 0, 1),
            _visit_queries,
            (g, keys, key, value),
            state,
            failed,
        )
    tiles.store_tile(of_key, keys, tiles.scaled(state[0], p.scale * p.unit))
    tiles.store_tile(of_value, keys, state[1])


@triton.jit
def _visit_queries(
    p: Problem,
    own: tl.tuple,
    rows: Span,
    state: tl.tuple,
    failed: tl.tensor,
    IS_PARTIAL: tl.constexpr,
) -> tl.tuple:
    keys, key, value = own[1:]
    of_key, of_value = state
    at, query = tiles.keys_by_queries(keys, rows), tiles.load_tile(p.query, rows)
    raw = tiles.scaled(tiles.products(p, key, query), p.scale)
    scores, visible, failed = tiles.modified(p, raw, at, failed, IS_PARTIAL)
    rest = tl.load(tiles.addresses(own[0].rest, rows), rows.live, 0.0)
    top = rest  # which is not read then
    if own[0].top is not None:
        top = tl.load(tiles.addresses(own[0].top, rows), rows.live, 0.0)
    weights = _weights(p, own[0], scores, top[None, :], rest[None, :])
    of_out = _incoming(p, own[0], rows)
    of_value = tiles.add_weighted(p, tiles.times_factor(p, weights, at, failed), of_out, of_value)
    mean = tl.load(tiles.addresses(own[0].mean, rows), rows.live, 0.0)
    of_weights = tiles.times_factor(p, tiles.products(p, value, of_out), at, failed)
    of_scores = weights * (of_weights - mean[None, :])
    of_raw, failed = _before_mods(own[0], raw, visible, of_scores, at, failed)
    return (tiles.add_weighted(p, of_raw, query, of_key), of_value), failed


@triton.jit
def _incoming(p: Problem, g: Backward, rows: Span) -> tl.tensor:
    if g.of_out is None:
        return tl.full([p.queries.tile, p.value.lanes], 0, p.dtype).to(
            p.value.start.dtype.element_ty
        )
    else:
        return tiles.load_tile(g.of_out, rows)


@triton.jit
def _trusted(p: Problem, g: Backward, rows: Span) -> tl.tuple:
    saved = tl.load(tiles.addresses(g.logsumexp, rows), rows.live, 0.0)
    rest = tiles.scaled(saved, LOG2E / p.log_unit)
    return rest, tl.where(saved == -INFINITY, INFINITY + p.empty_weight, rest)


@triton.jit
def _weights(
    p: Problem, g: Backward, scores: tl.tensor, top: tl.tensor, rest: tl.tensor
) -> tl.tensor:
    if g.top is None:  # Rounds as the forward pass did: with an FMA, a huge score would overflow.
        return tiles.weight(tiles.scaled(scores, p.unit * LOG2E) - rest)
    else:
        return tiles.weight(tl.fma(scores - top, tl.full([], p.unit * LOG2E, p.dtype), -rest))


@triton.jit
def _before_mods(
    g: Backward,
    raw: tl.tensor,
    visible: tl.tensor,
    gradient: tl.tensor,
    at: Scores,
    failed: tl.tensor,
) -> tl.tuple:
    if g.joint is not None:
        gradient, failed = g.joint.function(
            raw, visible, gradient, failed, *at, *g.joint.captures, at.key.dtype
        )
    return tl.where(visible, gradient, 0), failed


@triton.jit
def turn_lists(
    program: tl.tensor,
    by_rows: Lists,
    by_columns: Lists,
    heads: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Lists in order, for up to 32 columns of blocks, the rows that list them."""
    groups = (by_columns.rows + (COLUMNS - 1)) // COLUMNS
    batch, head = program // groups // heads, program // groups % heads
    first, bit = program % groups * COLUMNS, tl.arange(0, COLUMNS)
    columns = Span(batch, head, first + bit, first + bit < by_columns.rows)
    found = tl.full([COLUMNS], 0, tl.int32)
    for start in range(0, by_columns.capacity, _ROWS):
        row = start + tl.arange(0, _ROWS).to(program.dtype)
        rows = Span(batch, head, row, row < by_columns.capacity)
        bits = _columns_listed(by_rows, rows, first, COLUMNS)
        holds = (bits[:, None] >> bit[None, :]) & 1
        slots = tiles.addresses(by_columns.indices, columns)[None, :] + found[None, :]
        is_stored = (holds != 0) & columns.live[None, :]
        tl.store(slots + tl.cumsum(holds, 0) - 1, row[:, None].to(tl.int32), is_stored)
        found += tl.sum(holds, 0)
    tl.store(tiles.addresses(by_columns.counts, columns), found, columns.live)


@triton.jit
def _columns_listed(lists: Lists, rows: Span, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """For each row, a bit for each listed column from `first` on."""
    counts, _ = tiles.listed(lists, rows)
    bits = tl.full([_ROWS, _SLOTS], 0, tl.int32)
    for start in range(0, tl.max(counts), _SLOTS):
        slot = start + tl.arange(0, _SLOTS)[None, :].to(counts.dtype)
        pointers = tiles.addresses(lists.indices, rows)[:, None] + slot * lists.indices.column
        bit = tl.load(pointers, slot < counts[:, None], -1) - first
        is_ours = (bit >= 0) & (bit < COLUMNS)
        bits |= is_ours.to(tl.int32) << tl.where(is_ours, bit, 0).to(tl.int32)
    return tl.reduce(bits, 1, _either)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def round_sums(
    program: tl.tensor, sums: tl.tensor, gradient: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    """A captured tensor's gradient is summed in the dtype of the scores, and rounded once."""
    index = program * TILE + tl.arange(0, TILE)
    total = tl.load(sums + index, index < count)
    tl.store(gradient + index, total.to(gradient.dtype.element_ty), index < count)
