"""Blocks a stencil in time: each thread takes a band of the grid's rows through several steps.

A row's next value needs only rows near it. So a band that also copies a halo of its neighbours'
rows can make some steps alone, while errors creep in from the halo's edges. The band stays in the
cache meanwhile, and the threads meet once for all those steps.

The grid's ends are treated as joined. That serves `roll`, and any other border masks those reads.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...index import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    Variable,
    as_expr,
    bounds,
    ceil_div,
    exact_quotient,
    expand,
    simplify,
    size_symbol,
    variables,
)
from ...ir import (
    Axis,
    Buffer,
    Carry,
    Element,
    FoldingTracer,
    Instruction,
    Level,
    Loop,
    Mark,
    Nest,
    Value,
    axis_variable,
    contiguous_strides,
)
from ...ir.axes import split_axis, strides_in, unused_variable
from ..context import Context

_LEAST_GRID, _LEAST_ROW = 1 << 14, 32  # elements
_FARTHEST = 8  # rows that a read may reach, and by which staggered or padded grids may differ
_FEWEST_STEPS, _MOST_STEPS = 8, 32  # Fewer do not repay copying a band in and out.
_ROWS_PER_HALO = 8  # so a quarter of the work is done twice
_BAND = Variable("b0")


class _NoStencil(Exception):
    pass


class _Grid(NamedTuple):
    """A local, as rows."""

    rows: int
    stride: Expr


class _Placed(NamedTuple):
    """A loop that works on row `variable + shift`, or without a variable on that one row."""

    loop: Loop
    axis: Axis | None
    shift: int
    places: Mapping[Element, tuple[int, Expr]]  # how many rows further, and where in that row


class _Plan(NamedTuple):
    period: int  # the rows of the tallest grid
    rows: int  # that a band owns
    halo: int
    steps: int


def in_bands(context: Context, nest: Nest) -> Nest | None:
    """The sequential nest as one over blocks of its trips, if it is a stencil and gains by that."""
    loops = [child for child in nest.children if isinstance(child, Loop)]
    if len(loops) < len(nest.children) or nest.levels[0].condition or not nest.carries:
        return None
    states = [carry.current for carry in nest.carries]
    if set(nest.reads).intersection(nest.writes).difference(states):
        return None
    grids = _grids(context, max(states, key=lambda b: context.estimate(b.numel)), nest)
    try:
        placed = [_placed(loop, grids, nest.locals) for loop in loops] if grids else []
    except _NoStencil:
        return None
    if any((a in grids) != (b in grids) for a, b in nest.carries):
        return None
    plan = _plan(context, placed, grids) if placed else None
    return plan and _blocked(context, nest, placed, grids, plan)


def _rows_of(buffer: Buffer) -> _Grid | None:
    dims = [(n, step) for n, step in zip(buffer.sizes, buffer.strides) if n != 1]
    is_dense = buffer.strides == contiguous_strides(buffer.sizes)
    return (
        _Grid(int(dims[0][0]), dims[0][1]) if is_dense and dims and dims[0][0].is_Integer else None
    )


def _grids(context: Context, seed: Buffer, nest: Nest) -> dict[Buffer, _Grid]:
    grid, estimate = _rows_of(seed), context.estimate
    if not grid or estimate(seed.numel) < _LEAST_GRID or estimate(grid.stride) < _LEAST_ROW:
        return {}
    found = {b: _rows_of(b) for b in (*nest.locals, *(carry.current for carry in nest.carries))}
    is_alike = lambda each: abs(each.rows - grid.rows) <= _FARTHEST and each.stride != 1
    return {buffer: each for buffer, each in found.items() if each and is_alike(each)}


def _placed(loop: Loop, grids: Mapping[Buffer, _Grid], local: Sequence[Buffer]) -> _Placed:
    """Anything that a halo's wrong values could reach from there is refused."""
    touched = [each for each in loop.body.writes + loop.body.reads if each.buffer in grids]
    if not touched:
        is_plain = len(loop.writes) == 1 and not (loop.overwrites or loop.body.having("reduce"))
        if not (is_plain or set(loop.writes) <= set(local)):
            raise _NoStencil
        return _Placed(loop, None, 0, {})
    if loop.body.having("reduce", "scan", "check", "as_index") or len(loop.body.writes) != 1:
        raise _NoStencil
    if loop.writes[0] not in grids and (loop.overwrites or loop.writes[0] in local):
        raise _NoStencil
    loop, axis = _with_row_axis(loop, touched[0], grids[touched[0].buffer])
    variable, period = axis.variable if axis else ZERO, max(each.rows for each in grids.values())
    rows: dict[Element, tuple[Expr, Expr]] = {}
    for number, access in reversed(list(loop.body.numbered())):
        if access.op in ("load", "store") and (element := access.elements[0]).buffer in grids:
            stride = grids[element.buffer].stride
            row = simplify(FloorDiv(element.offset, stride), loop.ranges_at(access))
            rest = simplify(expand(element.offset - row * stride), loop.ranges_at(access))
            wraps = row.func is Mod and row.args[1] == period
            distance = expand((row.args[0] if wraps else row) - variable)
            if axis and row.is_Integer:  # A point source, or a wall, is used in one row only.
                low, high = bounds(distance, loop.ranges_where_used(number))
                distance = low if low is not None and low == high else distance
            if not distance.is_Integer or variable in variables(rest):
                raise _NoStencil
            if rows.setdefault(element, (distance, rest)) != (distance, rest):
                raise _NoStencil  # Under another mask, the same element is at another distance.
    shift = int(next(iter(rows.values()))[0])
    nearest = lambda n: (int(n) - shift + period // 2) % period - period // 2
    places = {element: (nearest(n), rest) for element, (n, rest) in rows.items()}
    if any(abs(n) > _FARTHEST for n, _ in places.values()):
        raise _NoStencil
    if axis and not (shift >= 0 and axis.size.is_Integer and shift + axis.size <= period):
        raise _NoStencil
    grid = grids.get(loop.writes[0])
    if grid and grid.rows < period and not (loop.overwrites or (axis and axis.size == grid.rows)):
        raise _NoStencil  # A row past its end would be left unwritten.
    return _Placed(loop, axis, shift, places)


def _with_row_axis(loop: Loop, element: Element, grid: _Grid) -> tuple[Loop, Axis | None]:
    for axis, step in strides_in(element.offset, loop.axes):
        if step == grid.stride:
            return loop, axis
    for (variable, size), step in strides_in(element.offset, loop.axes):
        inner = exact_quotient(grid.stride, step)
        if inner is not None and (rows := exact_quotient(size, inner)) not in (None, 1):
            outer = unused_variable([loop])
            return split_axis(loop, variable, inner, outer), Axis(outer, rows)
    return loop, None


def _plan(
    context: Context, placed: Sequence[_Placed], grids: Mapping[Buffer, _Grid]
) -> _Plan | None:
    """The band fits the second cache, or else a thread's share of the last."""
    machine, period = context.machine, max(grid.rows for grid in grids.values())
    reach: dict[Buffer, int] = {}  # how far from a row its value may come from, within one step
    for loop, _, _, places in placed:
        reads = (abs(places[x][0]) + reach.get(x.buffer, 0) for x in loop.body.reads if x in places)
        farthest = max(reads, default=0)
        reach |= {buffer: max(farthest, reach.get(buffer, 0)) for buffer in loop.writes}
    radius = max(*reach.values(), 1)
    size = lambda buffer: context.estimate(buffer.numel) * buffer.dtype.itemsize
    largest = max(map(size, grids))
    read = {buffer for each in placed for buffer in each.loop.reads if size(buffer) <= 2 * largest}
    total = sum(map(size, read.union(grids)))
    threads = machine.threads
    if total > machine.last_cache_bytes:
        caches = [machine.l2_bytes, machine.last_cache_bytes // max(2 * threads, 4)]
    else:  # Then the one gain is that threads share a grid too small to share at every step.
        caches = [machine.l2_bytes] * (threads > 1 and total <= threads * machine.l2_bytes)
    for cache in caches:
        bands = -(-2 * total // cache // threads) * threads
        rows = -(-period // bands)
        steps = min(rows // (_ROWS_PER_HALO * radius), _MOST_STEPS)
        if steps >= _FEWEST_STEPS:
            return _Plan(period, rows, steps * radius, steps)
    return None


def _blocked(
    context: Context,
    nest: Nest,
    placed: Sequence[_Placed],
    grids: Mapping[Buffer, _Grid],
    plan: _Plan,
) -> Nest:
    (level,), height = nest.levels, plan.rows + 2 * plan.halo
    block = size_symbol(f"{level.variable}_block", 0)
    states = [carry.current for carry in nest.carries]
    renamed = lambda b, suffix: dataclasses.replace(b, name=f"{b.name}_{suffix}")
    own = {b: renamed(b, "own") for b in (*states, *nest.locals)}
    for buffer, grid in grids.items():
        own[buffer] = context.allocate(buffer.name, buffer.dtype, [as_expr(height), grid.stride])
    following = {state: renamed(state, "later") for state in states}
    before = {state: renamed(state, "before") for state in states}  # not to be taken for a band's

    def in_band(each: _Placed) -> Loop:
        return _in_band(
            each, own, grids, plan, {level.variable: block * plan.steps + level.variable}
        )

    def copies(pairs: Iterator[tuple[Buffer, Buffer]]) -> list[Loop]:
        return [in_band(_placed(_copy(*pair), grids, nest.locals)) for pair in pairs]

    real = {alias: state for state, alias in before.items()}
    to_real = lambda _, element: element._replace(buffer=real.get(element.buffer, element.buffer))
    loads = [loop.with_elements(to_real) for loop in copies(iter(before.items()))]
    stores = copies((later, state) for state, later in following.items())
    steps, end = as_expr(plan.steps), simplify(Min(plan.steps, level.end - block * plan.steps))
    trips = Nest(
        (level.but(size=steps, length=steps, end=end),),
        tuple(map(in_band, placed)),
        tuple(own[buffer] for buffer in nest.locals),
        tuple(Carry(own[a], own[b]) for a, b in nest.carries),
    )
    bands = Level.over(Axis(_BAND, as_expr(-(-plan.period // plan.rows))), Mark.SERIAL)
    band = Nest((bands,), (*loads, trips, *stores), tuple(own[state] for state in states))
    most, count = (simplify(ceil_div(each, plan.steps)) for each in (level.size, level.end))
    blocks = Level.over(Axis(block, most), Mark.SEQUENTIAL).but(end=count)
    carries = tuple(Carry(*pair) for pair in following.items())
    return Nest((blocks,), (band,), tuple(following.values()), carries)


def _copy(target: Buffer, source: Buffer) -> Loop:
    axes = tuple(Axis(axis_variable(0), size) for size in [target.span] if size != 1)
    ops, at = FoldingTracer(axes), axes[0].variable if axes else ZERO
    ops.store(target, at, ops.load(source, at))
    return Loop(axes, ops.finish())


def _in_band(
    placed: _Placed,
    own: Mapping[Buffer, Buffer],
    grids: Mapping[Buffer, _Grid],
    plan: _Plan,
    indices: Mapping[Expr, Expr],
) -> Loop:
    """A loop that fills a grid covers the halo too, and any other only the band's own rows."""
    loop, axis, shift, places = placed
    period, rows, halo, _ = plan
    first, height, target = _BAND * rows, rows + 2 * halo, loop.writes[0]
    axes = [each for each in loop.axes if each != axis]
    if not places:
        within, facts = ZERO, [] if own.keys() >= set(loop.writes) else [-_BAND]
    elif axis is None:
        within = Mod(shift + halo - first, period) if target in grids else shift + halo - first
        facts = (
            [height - 1 - within] if target in grids else [shift - first, first + rows - 1 - shift]
        )
    else:
        count = unused_variable([loop])
        axes.insert(0, Axis(count, as_expr(height if target in grids else rows)))
        within = count if target in grids else count + halo
        row = Mod(first + count - halo, period) if target in grids else first + count
        is_whole = target in grids and not loop.overwrites and axis.size == grids[target].rows
        facts = [] if is_whole else [row - shift, axis.size - 1 + shift - row]
        indices = {**indices, axis.variable: Min(Max(row - shift, ZERO), axis.size - ONE)}

    def moved(_: Instruction, element: Element) -> Element:
        if element not in places:
            return element._replace(buffer=own.get(element.buffer, element.buffer))
        further, rest = places[element]
        near = Min(Max(within + further, ZERO), as_expr(height - 1))
        return Element(own[element.buffer], near * grids[element.buffer].stride + rest)

    ops = _OnlyWhere(axes, facts)
    loop.with_elements(moved).body.replay(ops, indices=indices)
    return Loop(tuple(axes), ops.finish(), loop.overwrites)


class _OnlyWhere(FoldingTracer):
    """Stores only where all of some indices are not negative."""

    def __init__(self, axes: Sequence[Axis], facts: Sequence[Expr]) -> None:
        super().__init__(axes)
        self._facts = facts

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Value | None = None) -> None:
        for holds in map(self.nonnegative, self._facts):
            mask = holds if mask is None else mask & holds
        super().store(buffer, index, value, mask)
