"""Schedules a product for AMX: packs its weights, and marks the levels that tiles take."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence

import torch

from ...index import (
    ZERO,
    Expr,
    FloorDiv,
    Min,
    Mod,
    Variable,
    as_expr,
    dot,
    round_up,
    simplify,
    stride_of,
    substitute,
    variables,
)
from ...ir import (
    Axis,
    Element,
    FoldingTracer,
    Level,
    Loop,
    Mark,
    Nest,
    Replay,
    Value,
    contiguous_strides,
)
from ...ir.axes import digit, retraced
from ...ir.loops import Hints
from ..context import Context
from ..dots import Dot, dot_in
from .blocks import SPLIT_TILE, panel_columns
from .cost import Ranked
from .profile import Profile
from .walks import Walk

# These match tiles.h. A tile has 16 rows of 64 bytes, and sums are kept in 2×2 tiles.
_PANEL, _ROW_BYTES, _BLOCK = 16, 64, 32
_PARTS = 3  # bfloat16 values in a float32
_BYTES_PER_CYCLE = 512  # of narrow factors that are multiplied: half of the unit's peak
# Cycles in float32: for a multiplication, an input, a result, a call, and a vector that is copied.
_MULTIPLYING, _SPLITTING, _STORING, _CALLING, _COPYING = 1 / 56, 0.7, 0.4, 800, 6
_LEAST_SPLIT_ROWS = 40  # With fewer, reading half as many bytes again costs more than is gained.


def with_longer_rows(context: Context, nest: Nest) -> Nest | None:
    """Joins two axes of a product's rows, as an image's, where only reads tell them apart."""
    for stage in nest.stages:
        found = dot_in(stage, nest, context.program, context.machine)
        if not found or context.estimate(dict(stage.axes)[found.rows]) >= SPLIT_TILE[0] // 2:
            continue
        (product,) = stage.products
        rows = product.rows if found.rows in product.rows else product.columns
        for outer, inner in itertools.permutations(
            [a for a in stage.axes if a.variable in rows], 2
        ):
            if joined := _joined(nest, outer, inner):
                return joined
    return None


def _joined(nest: Nest, outer: Axis, inner: Axis) -> Nest | None:
    (major, height), (minor, width) = outer, inner
    if not (height.is_Integer and width.is_Integer and {outer, inner} <= set(nest.shared)):
        return None
    for stage in nest.stages:
        if stage.ordered or stage.overwrites:
            return None
        own = [each for each in stage.body.reads if each.buffer in nest.writes + nest.locals]
        for _, offset in (*stage.body.writes, *own):
            far, near = stride_of(offset, major), stride_of(offset, minor)
            if far is None or near is None or far != near * width:
                return None
    longer = Axis(minor, height * width)
    axes = lambda old: tuple(longer if each == inner else each for each in old if each != outer)
    position = {major: FloorDiv(minor, width), minor: Mod(minor, width)}
    stages = [retraced(stage, axes(stage.axes), position) for stage in nest.stages]
    is_linear = all(stride_of(x.offset, minor) is not None for s in stages for x in s.body.writes)
    return Nest.of(axes(nest.shared), stages, nest.locals) if is_linear else None


def on_tiles(profile: Profile, found: Dot) -> list[Ranked]:
    """The candidate, unless it is known to be slow."""
    inputs = (x for x in profile.accesses if found.rows in x.moving)
    strides = next((x.strides for x in inputs if found.columns not in x.moving), {})
    inside = sorted((v for v, _ in found.summed), key=lambda v: -abs(strides.get(v) or 0))
    walk = Walk(
        found.columns,
        _BLOCK,
        tuple(inside),
        jams=((found.rows, _PANEL if found.is_split else _BLOCK),),
    )
    cycles = profile.iterations * found.dtype.itemsize / _BYTES_PER_CYCLE
    if found.is_split:
        target = profile.folds[0].target
        uses = min(profile.reuse(x) for x in profile.accesses if found.columns in x.moving)
        is_in_rows = target and (target.is_local or target.strides[found.columns] == 1)
        if uses < _LEAST_SPLIT_ROWS or not is_in_rows:
            return []
        cycles = _split_cycles(profile, found, inside, strides)
    return [Ranked(cycles, walk._replace(has_panels=True, dot=found), cycles)]


def _split_cycles(
    profile: Profile, found: Dot, summed: Sequence[Variable], strides: Mapping[Expr, int | None]
) -> float:
    rows, columns = profile.sizes[found.rows], profile.sizes[found.columns]
    depth, run = profile.count(summed), profile.sizes[summed[-1]]
    copying = 0.0 if len(summed) == 1 else _COPYING * math.ceil(run / _PANEL) / run
    copying = copying if strides.get(summed[-1]) == 1 else _COPYING / 2
    padded = round_up(rows, _PANEL) * round_up(columns, _BLOCK) * round_up(depth, _BLOCK)
    splits = rows * depth * math.ceil(columns / SPLIT_TILE[1])
    each = (
        padded * _MULTIPLYING
        + splits * (_SPLITTING + copying)
        + rows * columns * _STORING
        + _CALLING
    )
    return each * profile.iterations / (rows * columns * depth)


def with_packed_weights(context: Context, stage: Loop, walk: Walk) -> tuple[list[Loop], Loop]:
    """Panels of 16 columns, as a run of tiles, in which a column has four bytes of terms at a time.

    The terms are padded with zeros to whole tiles, and the columns to pairs of panels. The tiles of
    a float32's parts follow each other.
    """
    found = walk.dot
    assert found
    sizes, body, column = dict(stage.axes), stage.body, found.columns
    (source,) = (e for n in body.needed_by([found.weights]) for e in body.instructions[n].elements)
    term, depth, padded = _terms(sizes, walk)
    dtype, parts = (torch.bfloat16, _PARTS) if found.is_split else (found.dtype, 1)
    group, unit = 4 // dtype.itemsize, _ROW_BYTES // dtype.itemsize
    batch = [a for a in stage.axes if a.variable in variables(source.offset) - walk.walked]
    panels = round_up(int(sizes[column]), _BLOCK) // _PANEL
    counts = {"panel": panels, "step": padded // unit, "row": _PANEL, "lane": _PANEL, "term": group}
    inner = [Axis(Variable(f"{column}_{name}"), as_expr(n)) for name, n in counts.items()]
    shape = [size for _, size in (*batch, *inner)]
    shape.insert(len(batch) + 2, as_expr(parts))
    packed = context.allocate(f"{source.buffer.name}_packed", dtype, shape)
    context.frozen_copies.add(packed)

    def elements(*place: Expr) -> list[Element]:
        outer = [*(variable for variable, _ in batch), *place[:2]]
        return [packed.whole.at([*outer, as_expr(part), *place[2:]]) for part in range(parts)]

    panel, step, row, lane, last = place = [variable for variable, _ in inner]
    at, lengths = step * unit + row * group + last, [sizes[v] for v in walk.inside]
    position = {column: Min(panel * _PANEL + lane, sizes[column] - 1)}
    for variable, stride in zip(walk.inside, contiguous_strides(lengths)):
        position[variable] = digit(at, stride, sizes[variable])
    ops = FoldingTracer([*batch, *inner])
    value = Replay(body, ops, indices=position).compute(found.weights)
    value = ops.where(ops.nonnegative(depth - 1 - at), value, 0)
    for element, part in zip(elements(*place), _split(ops, value) if found.is_split else [value]):
        ops.store(*element, part)

    in_tile = FloorDiv(Mod(term, unit), group), Mod(column, _PANEL), Mod(term, group)
    read = elements(FloorDiv(column, _PANEL), FloorDiv(term, unit), *in_tile)
    return [Loop((*batch, *inner), ops.finish())], _reading(stage, found, weights=read)


def _split(ops: FoldingTracer, value: Value) -> list[Value]:
    """Three values of one sign that add up to it exactly. An infinity or NaN is the first."""

    def leading(x: Value) -> Value:
        bits = ops.bitcast(x, torch.int32, torch.float32) & ops.constant(-1 << 16, torch.int32)
        return ops.bitcast(bits, torch.float32, torch.int32)

    is_finite = ops.eq(value - value, 0)
    rest = ops.where(is_finite, value - leading(value), 0)
    return [ops.where(is_finite, leading(value), value), leading(rest), rest - leading(rest)]


def tiled_tree(profile: Profile, walk: Walk, stage: Loop, levels: Sequence[Level]) -> Nest:
    """Some rows at a time go past a block of the weights. `stage` reads those packed."""
    found = walk.dot
    assert found
    by_axis, context = {level.variable: level for level in levels}, profile.context
    leading = [level for level in levels if level.variable not in walk.walked]
    columns = by_axis[found.columns].but(mark=Mark.SERIAL, lanes=as_expr(1))
    assert columns.start == 0 or columns.length % _BLOCK == 0, "a window splits a pair of panels"
    if (most := panel_columns(profile, walk)) and context.estimate(columns.length) > most:
        block, columns = columns.tiled("block", most)
        leading.insert(0, block)
    (fold,) = stage.body.having("reduce")
    inputs, weights = stage.body.instructions[fold.args[0]].args
    if found.dtype == torch.int8:  # They are widened.
        inputs, weights = (stage.body.instructions[each].args[0] for each in (inputs, weights))
    term, _, padded = _terms(dict(stage.axes), walk)
    is_in_rows = _is_in_rows(stage, inputs, found, term)
    at_once = SPLIT_TILE[0] if found.is_split else _BLOCK
    if not is_in_rows:  # Their copy should leave half of the cache.
        room = math.ceil(context.machine.l2_bytes / 2 / found.dtype.itemsize / padded)
        at_once = min(
            at_once, round_up(min(room, context.estimate(by_axis[found.rows].length)), _BLOCK)
        )
    row_tiles, rows = by_axis[found.rows].tiled("jam", at_once)
    summed = [by_axis[variable] for variable in walk.inside]
    marked = tuple(level.but(is_dot=True) for level in (rows, columns, *summed))
    hints = Hints(() if found.is_split else _next_block(profile, stage, marked, row_tiles))
    product = lambda loop: Nest(marked, (Loop((), loop.body, hints=hints),))
    if is_in_rows:
        return Nest((*leading, row_tiles), (product(stage),))

    staged = context.allocate("rows", found.dtype, [as_expr(at_once), as_expr(padded)])
    element = staged.whole.at([found.rows - row_tiles.variable, term])
    ops = FoldingTracer(stage.axes)
    ops.store(*element, Replay(stage.body, ops).compute(inputs))
    lanes = summed[-1].but(mark=Mark.LANES, lanes=as_expr(context.machine.lanes))
    copy = Nest((rows, *summed[:-1], lanes), (Loop((), ops.finish()),))
    from_copy = _reading(stage, found._replace(weights=weights), inputs=[element])
    return Nest((*leading, row_tiles), (copy, product(from_copy)), (staged,))


def _next_block(
    profile: Profile, stage: Loop, marked: Sequence[Level], row_tiles: Level
) -> tuple[Element, ...]:
    """Each tile of rows fetches its share of the next columns, if the cache has room for them."""
    (rows, columns, *summed), context = marked, profile.context
    (weights,) = (x for x in stage.body.reads if x.buffer in context.frozen_copies)
    corner = {level.variable: ZERO for level in summed}
    at = lambda column: substitute(weights.offset, {**corner, columns.variable: column})
    block, cache = int(at(columns.length) - at(ZERO)), context.machine.l2_bytes
    itemsize = weights.buffer.dtype.itemsize
    if not 0 < block * itemsize <= cache // 4 or weights.buffer.numel * itemsize <= cache // 2:
        return ()
    share = math.ceil(block / profile.sizes[rows.variable]) * row_tiles.variable
    return (Element(weights.buffer, at(columns.start) + block + share),)


def _terms(sizes: Mapping[Variable, Expr], walk: Walk) -> tuple[Expr, int, int]:
    """A term's position in the sum, their number, and that number padded to whole tiles."""
    assert walk.dot
    lengths, unit = [sizes[v] for v in walk.inside], _ROW_BYTES // min(walk.dot.dtype.itemsize, 2)
    depth = int(math.prod(lengths))
    return dot(walk.inside, contiguous_strides(lengths)), depth, round_up(depth, unit)


def _is_in_rows(stage: Loop, number: int, found: Dot, term: Expr) -> bool:
    """Whether a value is loaded just as tiles are: each row's terms together, and rows evenly."""
    op, _, mask, attrs = stage.body.instructions[number]
    if op != "load" or mask or attrs[0].buffer.dtype != found.dtype:
        return False
    rest = simplify(attrs[0].offset - term)
    return variables(rest).isdisjoint(variables(term)) and stride_of(rest, found.rows) is not None


def _reading(
    stage: Loop, found: Dot, inputs: Sequence[Element] = (), weights: Sequence[Element] = ()
) -> Loop:
    """The product alone, inputs first, with a factor that is now the sum of some elements."""
    ops = FoldingTracer(stage.axes)
    ((number, fold),) = (each for each in stage.body.numbered() if each[1].op == "reduce")

    def factor(value: int, parts: Sequence[Element]) -> Value:
        ops.locate(stage.body.origin(value))
        terms = [ops.load(*each) for each in parts] or [Replay(stage.body, ops).compute(value)]
        return ops.cast(functools.reduce(operator.add, terms), fold.attrs[0].dtypes[0])

    left, right = factor(found.inputs, inputs), factor(found.weights, weights)
    ops.locate(stage.body.origin(number))
    ops.reduce(fold.attrs[0], [left * right], fold.attrs[1:])
    return Loop(stage.axes, ops.finish())
