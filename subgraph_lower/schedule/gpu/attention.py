"""Chooses the tiles of flex attention. The figures suit a data-centre GPU and affect only speed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from ...index import ONE, Expr, FloorDiv, Max, Min, ceil_div, exact_quotient, stride_of, variables
from ...ir import Body, Program, unique
from ...ir.attention import KEY, QUERY, Attention, ScoreTile, Tiling
from ...machine import Machine

_LEAST_TILE = 16  # the shortest side that tensor cores take
_MOST_SPLITS = 64  # one tile must hold all the parts of a query
_WARP_GROUP_ROWS = 64  # what one matrix instruction of sm_90 covers
_KEYS_PER_SPLIT, _DECODING_BYTES = 128, 16384
_USUAL_BLOCK = 128

# By the bytes of an element and the widest padded head: forward, query gradients, key gradients.
_TILINGS = {
    (2, 64): (ScoreTile(128, 64, 4, 3), ScoreTile(128, 64, 8, 3), ScoreTile(64, 128, 8, 3)),
    (2, 128): (ScoreTile(128, 64, 8, 3), ScoreTile(128, 64, 8, 3), ScoreTile(32, 128, 8, 3)),
    (2, 256): (ScoreTile(64, 32, 4, 3), ScoreTile(64, 32, 4, 2), ScoreTile(32, 32, 8, 2)),
    (4, 64): (ScoreTile(64, 32, 4, 2), ScoreTile(64, 32, 4, 2), ScoreTile(16, 64, 4, 2)),
    (4, 128): (ScoreTile(64, 16, 4, 2), ScoreTile(64, 16, 4, 2), ScoreTile(16, 32, 8, 2)),
    (8, 64): (ScoreTile(32, 32, 4, 2), ScoreTile(32, 16, 4, 2), ScoreTile(16, 32, 4, 2)),
}
_SMALLEST = (ScoreTile(_LEAST_TILE, _LEAST_TILE, 8, 1),) * 3


def plan_attention(program: Program, machine: Machine, step: Attention, tunes: bool) -> Tiling:
    estimate = program.estimate
    (batches, heads, queries, key_dim), (_, _, keys, value_dim) = step.query.sizes, step.value.sizes
    query_block, key_block = (
        _block(size, step.blocks and step.blocks[n], estimate)
        for n, size in enumerate((queries, keys))
    )
    packed = _packed_heads(step, estimate)
    rows, columns = (_length(each, estimate) for each in (query_block * packed, key_block))
    itemsize, width = step.query.dtype.itemsize, int(max(key_dim, value_dim))
    fitting = (t for (size, most), t in _TILINGS.items() if size == itemsize and width <= most)
    forward, by_queries, by_keys = (
        next(fitting, _SMALLEST) if machine.has_matrix_units else _SMALLEST
    )
    if any(map(_scatters_addresses, step.mods)):
        forward = forward._replace(queries=min(forward.queries, 16 * forward.vectors))
        forward, by_queries = (t._replace(keys=min(t.keys, 32)) for t in (forward, by_queries))
        by_keys = by_keys._replace(queries=min(by_keys.queries, 32))
    if estimate(batches * heads * queries) < machine.threads * forward.queries:
        forward = _within(forward, _WARP_GROUP_ROWS, columns)
    is_plain = not (step.score.instructions or step.factor or (step.mask and step.mask.reads))
    if is_plain and itemsize == 2 and width <= 64 and rows >= _WARP_GROUP_ROWS:
        forward = forward._replace(keys=2 * forward.keys)  # registers allow half as many rescalings
    if rows <= _LEAST_TILE and 2 * forward.keys * width * itemsize <= _DECODING_BYTES:
        forward = forward._replace(keys=2 * forward.keys)  # decoding waits for memory alone
    forward = _within(forward, rows, columns)
    plan = Tiling(query_block, key_block, packed, ONE, _MOST_SPLITS, _precision(machine, step))
    if step.gradients:
        by_keys = _within(by_keys, _length(query_block, estimate), columns)
        return plan._replace(
            query_gradients=_choices(_within(by_queries, rows, columns), tunes),
            key_gradients=_choices(by_keys, tunes),
        )
    tiles = ceil_div(queries * packed, forward.queries)
    programs = batches * FloorDiv(heads, packed) * tiles
    splits = _splits(machine, programs, queries, keys, estimate)
    return plan._replace(forward=_choices(forward, tunes), splits=splits)


def _precision(machine: Machine, step: Attention) -> str | None:
    """On matrix units, six products of bfloat16 parts give float32's accuracy."""
    if step.query.dtype != torch.float32 or not machine.has_matrix_units:
        return "ieee"
    return None if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"


def _block(size: Expr, block: Expr | None, estimate: Callable[[Expr], int]) -> Expr:
    if block is not None and estimate(block) <= estimate(size):
        return Max(block, 1) if block.is_Integer else block
    return Max(size if block is None else Min(size, block), 1)


def _length(size: Expr, estimate: Callable[[Expr], int]) -> int:
    """A symbolic length may start short. Small tiles would then be slow for every later call."""
    return estimate(size) if size.is_Integer else max(estimate(size), _USUAL_BLOCK)


def _packed_heads(step: Attention, estimate: Callable[[Expr], int]) -> Expr:
    """A few queries leave a tile mostly empty, so the heads that share keys and lists join them."""
    heads, key_heads = step.query.sizes[1], step.key.sizes[1]
    differ = any(view.sizes[1] != 1 for lists in step.block_lists for view in lists)
    if differ or estimate(step.query.sizes[2]) >= _WARP_GROUP_ROWS:
        return ONE
    return exact_quotient(heads, key_heads) or Max(FloorDiv(heads, Max(key_heads, 1)), 1)


def _splits(
    machine: Machine, programs: Expr, queries: Expr, keys: Expr, estimate: Callable[[Expr], int]
) -> Expr:
    """Decoding has too few tiles of queries to occupy the chip."""
    is_short = 4 * estimate(queries) <= estimate(keys)
    wanted = Min(FloorDiv(2 * machine.threads, Max(programs, 1)), _MOST_SPLITS)
    splits = Max(Min(FloorDiv(keys, _KEYS_PER_SPLIT), wanted), 1)
    # A cache of symbolic length grows, so it is not judged by its length now.
    pays = estimate(splits if keys.is_Integer else wanted) > 2
    return splits if is_short and pays else ONE


def _scatters_addresses(mod: Body) -> bool:
    """Whether each score has an address of its own, which takes registers that a run would not."""
    for number, instruction in mod.numbered():
        for element in instruction.elements:
            needed = filter(None, map(mod.definition, mod.needed_by([number])))
            mentioned = {v for each in needed for index in each.indices for v in variables(index)}
            is_run = stride_of(element.offset, KEY) == 1 and stride_of(element.offset, QUERY) != -1
            if {QUERY, KEY} <= mentioned and not is_run:
                return True
    return False


def _within(tiling: ScoreTile, queries: int, keys: int) -> ScoreTile:
    """A tile stays inside one block of the mask, so a longer one would have idle lanes."""
    queries, keys = _side(tiling.queries, queries), _side(tiling.keys, keys)
    warps = tiling.vectors * queries * keys // (tiling.queries * tiling.keys)
    return tiling._replace(queries=queries, keys=keys, vectors=max(warps, 4))


def _side(side: int, block: int) -> int:
    padded = lambda side: -(-block // side) * side
    while side > _LEAST_TILE and 3 * padded(side) >= 4 * padded(side // 2):
        side //= 2
    return side


def _choices(best: ScoreTile, tunes: bool) -> tuple[ScoreTile, ...]:
    smaller = list(_smaller(best))
    if not tunes:
        return unique([best, *smaller])
    others = [
        best._replace(vectors=4 if best.vectors == 8 else 8),
        best._replace(keys=2 * best.keys),
        best._replace(queries=2 * best.queries),
    ]
    return unique([best, *others, *smaller])


def _smaller(tiling: ScoreTile) -> Iterator[ScoreTile]:
    """For chips with less shared memory."""
    yield (tiling := tiling._replace(in_flight=min(tiling.in_flight, 2)))
    while (longest := max(tiling.queries, tiling.keys)) > _LEAST_TILE:
        yield (tiling := _within(tiling, longest // 2, longest // 2))
    yield tiling._replace(in_flight=1)
