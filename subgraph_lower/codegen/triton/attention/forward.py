"""The forward pass of flex attention, as Triton source: an online softmax over tiles of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import tiles
from .tiles import INFINITY, LOG2E, Problem, Span, Sweep


class Results(NamedTuple):
    """Each is a Tensor, or None if it is not wanted."""

    out: Any
    logsumexp: Any
    max_score: Any


class Parts(NamedTuple):
    """What each split of the keys found. The batches of these Tensors run over batch and split."""

    splits: Any
    weighted: Any
    top: Any
    total: Any


@triton.jit
def forward(p: Problem, program: tl.tensor, results: Results) -> None:
    rows, weighted, top, total = _attend(p, program, 0, 1)
    _finish(p.unit, p.log_unit, p.empty_weight, results, rows, weighted, top, total)


@triton.jit
def forward_part(p: Problem, program: tl.tensor, parts: Parts) -> None:
    split = program % parts.splits
    rows, weighted, top, total = _attend(p, program // parts.splits, split, parts.splits)
    rows = Span(rows.batch * parts.splits + split, rows.head, rows.position, rows.live)
    tiles.store_tile(parts.weighted, rows, weighted)
    tl.store(tiles.addresses(parts.top, rows), top, rows.live)
    tl.store(tiles.addresses(parts.total, rows), total, rows.live)


@triton.jit
def merge(
    program: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    unit: tl.constexpr,
    log_unit: tl.constexpr,
    empty_weight: tl.constexpr,
    parts: Parts,
    results: Results,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """Combines the parts of one query."""
    query, rest = program % queries, program // queries
    batch, head = rest // heads, rest % heads
    split = tl.arange(0, MOST_SPLITS)
    each = Span(batch * parts.splits + split, head, query, split < parts.splits)
    tops = tl.load(tiles.addresses(parts.top, each), each.live, -INFINITY)[None, :]
    totals = tl.load(tiles.addresses(parts.total, each), each.live, 0.0)[None, :]
    top = tl.reduce(tops, 1, tiles.greater)
    shares = tiles.below(unit, tops, tiles.finite(top)[:, None])
    weighted = tl.sum(tiles.load_tile(parts.weighted, each) * tl.trans(shares), 0)[None, :]
    row = Span(batch, head, query + tl.full([1], 0, tl.int32), tl.full([1], True, tl.int1))
    _finish(unit, log_unit, empty_weight, results, row, weighted, top, tl.sum(totals * shares, 1))


@triton.jit
def _attend(p: Problem, program: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tl.tuple:
    rows, head, block = tiles.query_tile(p, program)
    query = tiles.load_tile(p.query, rows)
    weighted = tl.full([p.queries.tile, p.value.lanes], 0, p.dtype)
    top = tl.full([p.queries.tile], -INFINITY, p.dtype)
    row = Span(rows.batch, head, block, True)
    state, failed = tiles.sweep(
        p,
        Sweep(p.keys, p.partial, p.full, row, head // p.group, part, parts),
        _visit,
        (rows, query),
        (weighted, top, tl.zeros_like(top)),
        tl.full([p.queries.tile], 0, tl.int32),
    )
    tiles.report(p, failed)
    weighted, top, total = state
    return rows, weighted, top, total


@triton.jit
def _visit(
    p: Problem,
    own: tl.tuple,
    keys: Span,
    state: tl.tuple,
    failed: tl.tensor,
    IS_PARTIAL: tl.constexpr,
) -> tl.tuple:
    rows, query = own
    weighted, top, total = state
    raw = tiles.scaled(tiles.products(p, query, tiles.load_tile(p.key, keys)), p.scale)
    at = tiles.queries_by_keys(rows, keys)
    scores, _, failed = tiles.modified(p, raw, at, failed, IS_PARTIAL)
    weights, decay, top, total = tiles.advanced(p.unit, scores, top, total)
    weights, value = tiles.times_factor(p, weights, at, failed), tiles.load_tile(p.value, keys)
    weighted = tiles.add_weighted(p, weights, value, weighted * decay[:, None])
    return (weighted, top, total), failed


@triton.jit
def _finish(
    unit: tl.constexpr,
    log_unit: tl.constexpr,
    empty_weight: tl.constexpr,
    results: Results,
    rows: Span,
    weighted: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
) -> None:
    if results.out is not None:
        inverse = tl.where(total == 0, empty_weight, 1 / total)
        tiles.store_tile(results.out, rows, weighted * inverse[:, None])
    top = tiles.scaled(top, unit * log_unit)
    if results.logsumexp is not None:
        logsumexp = tl.where(
            top == INFINITY, top, top + tiles.scaled(tl.log2(total), log_unit / LOG2E)
        )
        tl.store(tiles.addresses(results.logsumexp, rows), logsumexp, rows.live)
    if results.max_score is not None:
        tl.store(tiles.addresses(results.max_score, rows), top, rows.live)
