"""Copies a user's lists of blocks so that each block is in them once, as Triton source."""

import triton
import triton.language as tl

from . import tiles
from .tiles import BAD_INDEX, Lists, Span

_COLUMNS = tl.constexpr(128)
_SLOTS = tl.constexpr(64)


@triton.jit
def without_repeats(
    program: tl.tensor,
    heads: tl.tensor,
    partial: Lists,
    distinct_partial: Lists,
    full: Lists,
    distinct_full: Lists,
    faults: tl.tensor,
) -> None:
    """Of one row, in ascending order. A block that is in both lists is full."""
    rest, blocks = program // distinct_partial.rows, distinct_partial.capacity
    row = Span(rest // heads, rest % heads, program % distinct_partial.rows, True)
    partial_count, full_count = tl.zeros_like(program), tl.zeros_like(program)
    for first in range(0, blocks, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)
        is_partial = _are_listed(partial, row, columns, blocks, faults)
        if full is not None:
            is_full = _are_listed(full, row, columns, blocks, faults)
            is_partial &= ~is_full
            full_count = _append(distinct_full, row, full_count, columns, is_full)
        partial_count = _append(distinct_partial, row, partial_count, columns, is_partial)
    tl.store(tiles.addresses(distinct_partial.counts, row), partial_count.to(tl.int32))
    if full is not None:
        tl.store(tiles.addresses(distinct_full.counts, row), full_count.to(tl.int32))


@triton.jit
def _are_listed(
    lists: Lists, row: Span, columns: tl.tensor, blocks: tl.tensor, faults: tl.tensor
) -> tl.tensor:
    count, is_bad = tiles.listed(lists, row)
    found = tl.full([_COLUMNS], 0, tl.int32)
    for start in range(0, count, _SLOTS):
        slot = start + tl.arange(0, _SLOTS)
        pointers = tiles.addresses(lists.indices, row) + slot * lists.indices.column
        entries = tl.load(pointers, slot < count, -1)
        is_bad |= tl.max(((slot < count) & ((entries < 0) | (entries >= blocks))).to(tl.int32)) != 0
        found |= tl.max((columns[:, None] == entries[None, :]).to(tl.int32), 1)
    tl.store(faults, BAD_INDEX, is_bad)
    return (found != 0) & (columns < blocks)


@triton.jit
def _append(
    lists: Lists, row: Span, count: tl.tensor, columns: tl.tensor, is_kept: tl.tensor
) -> tl.tensor:
    slots = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
    tl.store(tiles.addresses(lists.indices, row) + slots, columns.to(tl.int32), is_kept)
    return count + tl.sum(is_kept.to(tl.int32))
