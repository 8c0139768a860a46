"""What the attention kernels share: operands, tiles of scores, and the walk over listed blocks.

This is Triton source, which generated modules import. Its tuples mix values with compile-time
constants, and Triton turns those into values on assignment: pass such tuples on unnamed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....faults import Fault

BAD_INDEX = tl.constexpr(int(Fault.BAD_INDEX))
INFINITY = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(1.4426950408889634)


class Tensor(NamedTuple):
    """A pointer and strides. A tile of it has `lanes` columns, of which `width` exist."""

    start: Any
    batch: Any
    head: Any
    row: Any
    column: Any
    width: Any
    lanes: Any


class Axis(NamedTuple):
    """The queries or the keys. A tile lies within one block of the mask."""

    size: Any
    block: Any
    tile: Any
    packed_heads: Any  # this many heads take turns along a tile; None for one
    is_ragged: Any  # whether a tile can pass the end of its block or of the axis


class Lists(NamedTuple):
    """For each row of blocks, the blocks that are listed. The last four are the lists' sizes."""

    counts: Any
    indices: Any
    batches: Any
    heads: Any
    rows: Any
    capacity: Any


class Mod(NamedTuple):
    """A generated function, and the captured pointers and sizes that end its arguments."""

    function: Any
    captures: Any


class Problem(NamedTuple):
    query: Any
    key: Any
    value: Any
    heads: Any
    group: Any  # heads of the query for each head of the key
    queries: Any
    keys: Any
    partial: Any  # Lists; None stands for one partial block
    full: Any  # Lists or None
    mask: Any  # Mod or None
    score: Any  # Mod or None
    factor: Any  # Mod or None
    scale: Any  # for products, before `score`
    unit: Any  # for scores, after `score`; positive
    log_unit: Any  # as in `Attention`
    empty_weight: Any
    dtype: Any  # of scores and sums
    precision: Any
    faults: Any  # the word that the host reads, or None if nothing can fault


class Span(NamedTuple):
    """The rows of a tensor that one tile holds. `head` is a vector if heads are packed."""

    batch: Any
    head: Any
    position: Any
    live: Any


class Scores(NamedTuple):
    """Where a tile of scores is. Each part is a scalar, a row or a column."""

    batch: Any
    head: Any
    query: Any
    key: Any
    query_live: Any
    key_live: Any


@triton.jit
def count_tiles(axis: Axis) -> tl.tensor:
    whole = axis.size // axis.block * _tiles_in(axis, axis.block)
    return whole + _tiles_in(axis, axis.size % axis.block)


@triton.jit
def _tiles_in(axis: Axis, length: tl.tensor) -> tl.tensor:
    if axis.packed_heads is not None:
        length *= axis.packed_heads
    return (length + (axis.tile - 1)) // axis.tile


@triton.jit
def _span(axis: Axis, batch: tl.tensor, head: tl.tensor, block: tl.tensor, tile: tl.tensor) -> Span:
    within = tile * axis.tile + tl.arange(0, axis.tile).to(batch.dtype)
    if axis.packed_heads is not None:
        head += within % axis.packed_heads
        within //= axis.packed_heads
    start = block * axis.block
    if axis.is_ragged:
        live = within < tl.minimum(axis.size - start, axis.block)
    else:
        live = tl.full([axis.tile], True, tl.int1)
    return Span(batch, head, start + within, live)


@triton.jit
def own_span(axis: Axis, batch: tl.tensor, head: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """The rows of the tile with this number along the whole axis, and the number of their block."""
    per_block = _tiles_in(axis, axis.block)
    return _span(axis, batch, head, tile // per_block, tile % per_block), tile // per_block


@triton.jit
def query_tile(p: Problem, program: tl.tensor) -> tl.tuple:
    """Rows, first head and block. Late queries go first: under a causal mask they take longest."""
    tiles = count_tiles(p.queries)
    rest = program // tiles
    if p.queries.packed_heads is not None:
        rest *= p.queries.packed_heads
    head = rest % p.heads
    rows, block = own_span(p.queries, rest // p.heads, head, tiles - 1 - program % tiles)
    return rows, head, block


@triton.jit
def addresses(t: Tensor, rows: Span) -> tl.tensor:
    start = t.start + (rows.batch * t.batch + rows.head * t.head)
    return start + rows.position * t.row


@triton.jit
def _tile_addresses(t: Tensor, rows: Span) -> tl.tuple:
    columns = tl.arange(0, t.lanes)[None, :].to(rows.position.dtype)
    live = rows.live[:, None]
    if t.width < t.lanes:
        live &= columns < t.width
    return addresses(t, rows)[:, None] + columns * t.column, live


@triton.jit
def load_tile(t: Tensor, rows: Span) -> tl.tensor:
    pointers, live = _tile_addresses(t, rows)
    return tl.load(pointers, live, 0.0)


@triton.jit
def store_tile(t: Tensor, rows: Span, tile: tl.tensor) -> None:
    pointers, live = _tile_addresses(t, rows)
    tl.store(pointers, tile.to(t.start.dtype.element_ty), live)


@triton.jit
def add_weighted(p: Problem, weights: tl.tensor, rows: tl.tensor, total: tl.tensor) -> tl.tensor:
    if rows.dtype.is_fp64():
        # Triton lays an operand out for the narrowest load that it is computed from, and then
        # fails to compile a float64 product. It does not look behind a reduction.
        weights = tl.reduce(tl.join(weights, weights), 2, greater)
    return tl.dot(weights.to(rows.dtype), rows, total, p.precision, out_dtype=p.dtype)


@triton.jit
def greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def products(p: Problem, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of each row of `a` with each row of `b`."""
    return tl.dot(a, tl.trans(b), input_precision=p.precision, out_dtype=p.dtype)


@triton.jit
def queries_by_keys(rows: Span, keys: Span) -> Scores:
    head = rows.head
    if len(head.shape) == 1:
        head = head[:, None]
    query, key = rows.position[:, None], keys.position[None, :]
    return Scores(rows.batch, head, query, key, rows.live[:, None], keys.live[None, :])


@triton.jit
def keys_by_queries(keys: Span, rows: Span) -> Scores:
    query, key = rows.position[None, :], keys.position[:, None]
    return Scores(rows.batch, rows.head, query, key, rows.live[None, :], keys.live[:, None])


@triton.jit
def modified(
    p: Problem, raw: tl.tensor, at: Scores, failed: tl.tensor, IS_PARTIAL: tl.constexpr
) -> tl.tuple:
    """The scores after both mods, in multiples of `p.unit`, and which of them exist."""
    visible = at.query_live & at.key_live
    if IS_PARTIAL and p.mask is not None:
        keeps, failed = p.mask.function(failed, *at, *p.mask.captures, at.key.dtype)
        visible &= keeps
    if p.score is not None:
        raw, failed = p.score.function(raw, visible, failed, *at, *p.score.captures, at.key.dtype)
    return tl.where(visible, raw, -INFINITY), visible, failed


@triton.jit
def times_factor(p: Problem, x: tl.tensor, at: Scores, failed: tl.tensor) -> tl.tensor:
    if p.factor is not None:
        factor, _ = p.factor.function(failed, *at, *p.factor.captures, at.key.dtype)
        x *= tl.where(at.query_live & at.key_live, factor, 0)
    return x


def weight(exponent: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """2 to that power, or 0 if it is denormal. Keeping those takes NVIDIA's chips 3 more steps."""
    if _semantic is None:  # the interpreter
        return tl.exp2(exponent)
    if _semantic.builder.options.backend_name != "cuda" or not exponent.dtype.is_fp32():
        return tl.exp2(exponent, _semantic=_semantic)
    instruction = "ex2.approx.ftz.f32 $0, $1;", "=f,f", [exponent], tl.float32
    return tl.inline_asm_elementwise(*instruction, is_pure=True, pack=1, _semantic=_semantic)


# So marked, it runs as the kernel is compiled. Triton's decorator would make the interpreter fail.
setattr(weight, tl.core.TRITON_BUILTIN, True)


@triton.jit
def advanced(unit: tl.constexpr, scores: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """One step of the online softmax: weights, the factor for older ones, and the new state."""
    new_top = greater(top, tl.reduce(scores, 1, greater))
    shift = finite(new_top)
    weights, decay = below(unit, scores, shift[:, None]), below(unit, top, shift)
    return weights, decay, new_top, tl.fma(total, decay, tl.sum(weights, 1))


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """A row with no score so far must get weights of 0, not NaN."""
    return tl.where(top == -INFINITY, 0, top)


@triton.jit
def below(unit: tl.constexpr, scores: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Subtracts first: the lowest float, which models use as a mask, cannot be scaled up."""
    return weight(scaled(scores - shift, unit * LOG2E))


@triton.jit
def scaled(x: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    if factor != 1:
        x *= tl.full([], factor, x.dtype)
    return x


@triton.jit
def noted(failed: tl.tensor, fails: tl.tensor, fault: tl.constexpr) -> tl.tensor:
    """Each row of a tile remembers a fault, which keeps stores out of the loop."""
    if len(fails.shape) == 2:
        fails = tl.max(fails.to(tl.int32), 1) != 0
    return tl.where(fails, fault, failed)


@triton.jit
def report(p: Problem, failed: tl.tensor) -> None:
    if p.faults is not None:
        tl.store(p.faults + tl.zeros_like(failed), failed, failed != 0)


@triton.jit
def accumulate(pointers: tl.tensor, addend: tl.tensor, holds: tl.tensor) -> None:
    """Adds a tile to a captured tensor's gradient. Lanes with one address are summed first."""
    addend, holds = tl.broadcast(tl.where(holds, addend, 0), holds.to(tl.int32))
    for axis in tl.static_range(2):
        if pointers.shape[axis] == 1:
            addend = tl.sum(addend, axis, keep_dims=True)
            holds = tl.max(holds, axis, keep_dims=True)
    tl.atomic_add(pointers, addend, holds != 0, sem="relaxed")


@triton.jit
def listed(lists: Lists, rows: Span) -> tl.tuple:
    """How many blocks the rows of blocks list, and whether that is bad. A bad row lists none."""
    exists = (rows.batch < lists.batches) & (rows.head < lists.heads) & (rows.position < lists.rows)
    count = tl.load(addresses(lists.counts, rows), exists & rows.live, -1).to(rows.position.dtype)
    is_bad = (count < 0) | (count > lists.capacity)
    return tl.where(is_bad, 0, count), is_bad


class Sweep(NamedTuple):
    """A pass along `axis`, over one row of blocks, of which this program takes one of `parts`."""

    axis: Any
    partial: Any
    full: Any
    row: Any  # a Span of scalars: the row's place in the lists
    head: Any  # of the tiles along the axis
    part: Any
    parts: Any


@triton.jit
def sweep(
    p: Problem, walk: Sweep, visit: tl.constexpr, own: tl.tuple, state: tl.tuple, failed: tl.tensor
) -> tl.tuple:
    """Runs `state, failed = visit(p, own, span, state, failed, IS_PARTIAL)` on each listed tile."""
    if walk.partial is None:
        first, end = _share(walk, count_tiles(walk.axis))
        for tile in range(first, end):
            span = _span(walk.axis, walk.row.batch, walk.head, 0, tile)
            state, failed = visit(p, own, span, state, failed, True)
    else:
        state, failed = _sweep_list(p, walk, walk.partial, visit, own, state, failed, True)
    if walk.full is not None:
        state, failed = _sweep_list(p, walk, walk.full, visit, own, state, failed, False)
    return state, failed


@triton.jit
def _share(walk: Sweep, steps: tl.tensor) -> tl.tuple:
    steps = tl.cast(steps, walk.row.batch.dtype)
    each = (steps + (walk.parts - 1)) // walk.parts
    return walk.part * each, tl.minimum(walk.part * each + each, steps)


@triton.jit
def _sweep_list(
    p: Problem,
    walk: Sweep,
    lists: Lists,
    visit: tl.constexpr,
    own: tl.tuple,
    state: tl.tuple,
    failed: tl.tensor,
    IS_PARTIAL: tl.constexpr,
) -> tl.tuple:
    count, is_bad = listed(lists, walk.row)
    blocks = (walk.axis.size + (walk.axis.block - 1)) // walk.axis.block
    per_block = _tiles_in(walk.axis, walk.axis.block)
    first, end = _share(walk, count * per_block)
    indices, stride = addresses(lists.indices, walk.row), lists.indices.column
    # Each index is read one step early. In its own step, it would cost a stage of the pipeline.
    upcoming = tl.load(indices + first // per_block * stride, first < end, 0)
    for step in range(first, end):
        exists = (upcoming >= 0) & (upcoming < blocks)
        is_bad |= ~exists
        block = tl.where(exists, upcoming, 0).to(count.dtype)
        upcoming = tl.load(indices + (step + 1) // per_block * stride, step + 1 < end, 0)
        span = _span(walk.axis, walk.row.batch, walk.head, block, step % per_block)
        state, failed = visit(p, own, span, state, failed, IS_PARTIAL)
    return state, noted(failed, is_bad, BAD_INDEX)
