"""Copies operands to where a walk reads them more cheaply."""

from __future__ import annotations

from collections.abc import Sequence

from ...index import (
    ZERO,
    Expr,
    FloorDiv,
    Mod,
    Variable,
    as_expr,
    ceil_div,
    simplify,
    substitute,
    variables,
)
from ...ir import PRIMITIVES, Axis, Element, FoldingTracer, Loop, Nest, Origin
from ...ir.axes import merge_axes, redirected
from ..context import Context
from .blocks import fits_the_caches, transposed_axis
from .profile import Profile
from .walks import Walk

_LITTLE_WORK = 4
_NEAR_ROWS = 64  # rows this close together can be written a square at a time


def packed(context: Context, stage: Loop, walk: Walk) -> tuple[list[Loop], Loop]:
    """The loops that make the copies, and the stage reading from those."""
    copies: list[Loop] = []
    moves: dict[Element, Element] = {}
    for number, load in stage.body.numbered():
        if load.op == "load" and (source := load.attrs[0]) in walk.packed and source not in moves:
            moving = [axis for axis in stage.axes if axis.variable in variables(source.offset)]
            along = [axis for axis in moving if axis.variable == walk.along]
            inner = [axis for v in walk.inside for axis in moving if axis.variable == v]
            outer = [axis for axis in moving if axis not in along + inner]
            origin = stage.body.origin(number)
            if walk.has_panels and inner and along:
                moves[source], made = _panels(
                    context, source, outer, inner, along[0], walk.lanes, origin
                )
            else:
                moves[source] = _dense(context, source, [*outer, *inner, *along])
                made = [_copy([*outer, *inner, *along], source, moves[source], origin)]
            if source.buffer in context.program.frozen:
                context.frozen_copies.add(moves[source].buffer)
            copies += (merge_axes([each])[0] for each in made)
    return copies, redirected(stage, moves)


def _panels(
    context: Context,
    source: Element,
    outer: list[Axis],
    inner: list[Axis],
    along: Axis,
    lanes: int,
    origin: Origin | None,
) -> tuple[Element, list[Loop]]:
    """All that one register tile reads, in a row. The last panel may be narrower."""
    panel, lane = Variable(f"{along.variable}_panel"), along.variable
    count = simplify(ceil_div(along.size, lanes))
    whole, rest = simplify(FloorDiv(along.size, lanes)), simplify(Mod(along.size, lanes))
    target = _dense(
        context, source, [*outer, Axis(panel, count), *inner, Axis(lane, as_expr(lanes))]
    )
    at = lambda element, mapping: Element(element.buffer, substitute(element.offset, mapping))
    copies = []
    if whole != 0:
        axes = [*outer, Axis(panel, whole), *inner, Axis(lane, as_expr(lanes))]
        copies.append(_copy(axes, at(source, {lane: panel * lanes + lane}), target, origin))
    if rest != 0:
        last = at(source, {lane: whole * lanes + lane})
        copies.append(
            _copy([*outer, *inner, Axis(lane, rest)], last, at(target, {panel: whole}), origin)
        )
    # A reader's variable for the panel is where that starts, which is `lanes` times its number.
    return at(target, {panel: panel / lanes, lane: lane - panel}), copies


def transposed(nest: Nest, profile: Profile, walk: Walk) -> tuple[Nest, list[Walk]]:
    """Gives each operand that is contiguous across the lanes a stage that turns a tile of it.

    Read in place, it would take a load per lane, from rows that may evict each other.
    """
    (stage, *others), context = nest.stages, profile.context
    across = transposed_axis(profile, walk.along)
    if others or not across or stage.overwrites or profile.folds:
        return nest, [walk]
    turning = Walk(walk.along, context.machine.lanes, across=across)
    sources = [
        access.element
        for access in profile.accesses
        if not (access.is_store or access.is_masked or access.element.buffer in stage.writes)
        and access.strides.get(across) == 1
        and access.strides.get(walk.along, 0) not in (None, 0, 1)
        and None not in access.strides.values()
        and variables(access.element.offset) <= access.moving
        and access.element not in walk.packed
    ]
    if not sources or profile.sizes[across] < context.machine.lanes:
        return nest, [walk]
    is_copy = [each.op for each in stage.body.instructions] == ["load", "store"]
    is_cached = fits_the_caches(profile)
    if is_copy or (is_cached and _maps_one_element(profile, across)):
        store, is_alike = profile.accesses[1], stage.reads[0].dtype == stage.writes[0].dtype
        apart = store.strides.get(across) or 0
        is_near = apart > 0 and (apart <= _NEAR_ROWS or is_cached)
        if is_alike and is_near and store.strides[walk.along] == 1:
            return nest, [turning]
    axes = sorted(stage.axes, key=lambda axis: axis.variable == walk.along)
    tiles = {source: _dense(context, source, axes) for source in sources}
    copies = [_copy(stage.axes, *pair, stage.body.origin(0)) for pair in tiles.items()]
    stages = [*copies, redirected(stage, tiles)]
    fused = Nest.of(nest.shared, stages, [tile.buffer for tile in tiles.values()])
    return fused, [*[turning] * len(copies), walk]


def _maps_one_element(profile: Profile, across: Variable) -> bool:
    """Whether it is a copy with a little arithmetic, which can be done to each square."""
    body = profile.loop.body
    others = [each for each in body.instructions if each.op not in PRIMITIVES]
    is_plain = [each.op for each in others if each.op != "constant"] == ["load", "store"]
    is_float = all(
        each.dtype.is_floating_point for each in profile.loop.reads + profile.loop.writes
    )
    is_whole = not any(x.is_masked or x.strides.get(across) is None for x in profile.accesses)
    return is_plain and is_float and is_whole and body.cost <= _LITTLE_WORK


def _dense(context: Context, like: Element, axes: Sequence[Axis]) -> Element:
    buffer = context.allocate(f"{like.buffer.name}_packed", like.buffer.dtype, [n for _, n in axes])
    return buffer.whole.at([variable for variable, _ in axes])


def _copy(axes: Sequence[Axis], source: Element, target: Element, origin: Origin | None) -> Loop:
    once: dict[Variable, Expr] = {variable: ZERO for variable, size in axes if size == 1}
    axes = [axis for axis in axes if axis.size != 1]
    ops = FoldingTracer(axes)
    ops.locate(origin)
    value = ops.load(source.buffer, substitute(source.offset, once))
    ops.store(target.buffer, substitute(target.offset, once), value)
    return Loop(tuple(axes), ops.finish())
