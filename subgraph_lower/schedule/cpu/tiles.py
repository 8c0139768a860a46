"""Schedules a product for AMX: packs its weights, and marks the levels that tiles take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...index import (
    ZERO,
    Expr,
    FloorDiv,
    Min,
    Mod,
    Variable,
    as_expr,
    dot,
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
from ...ir.axes import digit
from ...ir.loops import Hints
from ..context import Context
from ..dots import TOTALS, Dot
from .blocks import panel_columns
from .cost import Ranked
from .profile import Profile
from .walks import Walk

# These match tiles.h. A tile has 16 rows of 64 bytes, and sums are kept in 2×2 tiles.
_PANEL, _ROW_BYTES, _BLOCK = 16, 64, 32
_BYTES_PER_CYCLE = 512  # of factors that are multiplied: half of the unit's peak


def on_tiles(profile: Profile, found: Dot) -> Ranked:
    """The only candidate worth having, where there is one."""
    inputs = (x for x in profile.accesses if found.rows in x.moving)
    strides = next((x.strides for x in inputs if found.columns not in x.moving), {})
    inside = sorted((v for v, _ in found.summed), key=lambda v: -abs(strides.get(v) or 0))
    walk = Walk(found.columns, _BLOCK, tuple(inside), jams=((found.rows, _BLOCK),))
    cycles = profile.iterations * found.dtype.itemsize / _BYTES_PER_CYCLE
    return Ranked(cycles, walk._replace(has_panels=True, dot=found), cycles)


def with_packed_weights(context: Context, stage: Loop, walk: Walk) -> tuple[list[Loop], Loop]:
    """Panels of 16 columns, in which a column has four bytes of terms at a time.

    The terms are padded with zeros to whole tiles, and the columns to pairs of panels.
    """
    found = walk.dot
    assert found
    sizes, body = dict(stage.axes), stage.body
    (source,) = (e for n in body.needed_by([found.weights]) for e in body.instructions[n].elements)
    term, depth, padded = _terms(sizes, walk)
    group, column = 4 // found.dtype.itemsize, found.columns
    batch = [a for a in stage.axes if a.variable in variables(source.offset) - walk.walked]
    panels = math.ceil(sizes[column] / _BLOCK) * _BLOCK // _PANEL
    counts = {"panel": panels, "group": padded // group, "lane": _PANEL, "term": group}
    inner = [Axis(Variable(f"{column}_{name}"), as_expr(n)) for name, n in counts.items()]
    axes = [*batch, *inner]
    packed = context.allocate(f"{source.buffer.name}_packed", found.dtype, [n for _, n in axes])
    context.frozen_copies.add(packed)

    panel, word, lane, part = (variable for variable, _ in inner)
    at, lengths = word * group + part, [sizes[v] for v in walk.inside]
    position = {column: Min(panel * _PANEL + lane, sizes[column] - 1)}
    for variable, stride in zip(walk.inside, contiguous_strides(lengths)):
        position[variable] = digit(at, stride, sizes[variable])
    ops = FoldingTracer(axes)
    value = _computed(ops, stage, found.weights, position)
    value = ops.where(ops.nonnegative(depth - 1 - at), value, 0)
    ops.store(*packed.whole.at([variable for variable, _ in axes]), value)

    place = FloorDiv(column, _PANEL), FloorDiv(term, group), Mod(column, _PANEL), Mod(term, group)
    element = packed.whole.at([*(variable for variable, _ in batch), *place])
    return [Loop(tuple(axes), ops.finish())], _reading(stage, found, weights=element)


def tiled_tree(profile: Profile, walk: Walk, stage: Loop, levels: Sequence[Level]) -> Nest:
    """32 rows at a time go past a block of the weights. `stage` reads those packed."""
    found = walk.dot
    assert found
    by_axis, context = {level.variable: level for level in levels}, profile.context
    leading = [level for level in levels if level.variable not in walk.walked]
    columns = by_axis[found.columns].but(mark=Mark.SERIAL, lanes=as_expr(1))
    assert columns.start == 0 or columns.length % _BLOCK == 0, "a window splits a pair of panels"
    if (most := panel_columns(profile, walk)) and context.estimate(columns.length) > most:
        block, columns = columns.tiled("block", most)
        leading.insert(0, block)
    row_tiles, rows = by_axis[found.rows].tiled("jam", _BLOCK)
    summed = [by_axis[variable] for variable in walk.inside]
    marked = tuple(level.but(is_dot=True) for level in (rows, columns, *summed))
    hints = Hints(_next_block(profile, stage, marked, row_tiles))
    leaf = lambda loop: Loop((), loop.body, hints=hints)

    (fold,) = stage.body.having("reduce")
    factors = stage.body.instructions[fold.args[0]].args
    inputs = _before_widening(stage, factors[0])
    term, _, padded = _terms(dict(stage.axes), walk)
    if _is_in_rows(stage, inputs, found, term):
        return Nest((*leading, row_tiles), (Nest(marked, (leaf(stage),)),))
    staged = context.allocate("rows", found.dtype, [as_expr(_BLOCK), as_expr(padded)])
    element = staged.whole.at([found.rows - row_tiles.variable, term])
    ops = FoldingTracer(stage.axes)
    ops.store(*element, _computed(ops, stage, inputs, {}))
    lanes = summed[-1].but(mark=Mark.LANES, lanes=as_expr(context.machine.lanes))
    copy = Nest((rows, *summed[:-1], lanes), (Loop((), ops.finish()),))
    now = found._replace(weights=_before_widening(stage, factors[1]))
    product = Nest(marked, (leaf(_reading(stage, now, inputs=element)),))
    return Nest((*leading, row_tiles), (copy, product), (staged,))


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
    lengths, unit = [sizes[v] for v in walk.inside], _ROW_BYTES // walk.dot.dtype.itemsize
    depth = int(math.prod(lengths))
    return dot(walk.inside, contiguous_strides(lengths)), depth, math.ceil(depth / unit) * unit


def _before_widening(stage: Loop, number: int) -> int:
    each = stage.body.instructions[number]
    return each.args[0] if each.op == "cast" and each.attrs[0] in TOTALS.values() else number


def _is_in_rows(stage: Loop, number: int, found: Dot, term: Expr) -> bool:
    """Whether a value is loaded just as tiles are: each row's terms together, and rows evenly."""
    op, _, mask, attrs = stage.body.instructions[number]
    if op != "load" or mask or attrs[0].buffer.dtype != found.dtype:
        return False
    rest = simplify(attrs[0].offset - term)
    return variables(rest).isdisjoint(variables(term)) and stride_of(rest, found.rows) is not None


def _computed(
    ops: FoldingTracer, stage: Loop, number: int, position: Mapping[Variable, Expr]
) -> Value:
    replay = Replay(stage.body, ops, indices=position)
    for each in stage.body.needed_by([number]):
        replay.run(each)
    return replay.values[number]


def _reading(
    stage: Loop, found: Dot, inputs: Element | None = None, weights: Element | None = None
) -> Loop:
    """The product alone, inputs first, with a factor loaded from elsewhere."""
    ops = FoldingTracer(stage.axes)
    ((number, fold),) = (each for each in stage.body.numbered() if each[1].op == "reduce")
    ops.locate(stage.body.origin(number))
    left, right = (
        ops.cast(ops.load(*moved) if moved else _computed(ops, stage, n, {}), TOTALS[found.dtype])
        for moved, n in ((inputs, found.inputs), (weights, found.weights))
    )
    ops.locate(stage.body.origin(number))
    ops.reduce(fold.attrs[0], [left * right], fold.attrs[1:])
    return Loop(stage.axes, ops.finish())
