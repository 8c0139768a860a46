"""Loops with state on a GPU: a program for each slice, with its state in registers."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...index import (
    ONE,
    Expr,
    Variable,
    as_expr,
    ceil_div,
    dot,
    exact_quotient,
    expand,
    linear,
    power_of_two,
    product,
    simplify,
    variables,
)
from ...ir import (
    Axis,
    Body,
    Buffer,
    Element,
    Instruction,
    Level,
    Loop,
    Mark,
    Nest,
    TracingOpsHandler,
    contiguous_strides,
)
from ...ir.axes import retraced, split_axis, strides_in, unused_variable
from ...ir.tree import Unit, Variant
from ..context import Context
from ..names import with_names
from .dots import DotTiler, Invariants
from .grids import folded_axes, with_workspace
from .place import placed
from .rewrite import with_checks_outside_scans
from .scatters import in_repeatable_order

_WARP, _LARGEST_TILE = 32, 8192
_OPEN_BLOCK = 64  # lanes for an axis of symbolic size
_WORDS_PER_TILE, _WORDS_HELD = 8, 32  # for each thread: of one tile, and of what is loaded once
_LEAST_COST = 64  # of those words, since many threads hold a copy of a small tile
_MOST_WARPS, _MOST_DOT_WARPS = 16, 8  # with 8, a thread may still have 255 registers


def plan_sequence(context: Context, nest: Nest) -> Nest:
    """One grid. The locals that registers cannot hold are its workspace, with a part per slice."""
    flat = _unfused(context, nest.but(levels=()))
    loops = _on_common_axes([leaf.loop for leaf in flat.leaves], frozenset(flat.all_locals))
    lanes = [level for level in nest.levels if level.mark is Mark.LANES]
    budget = _LARGEST_TILE // _lanes(lanes)
    dots = DotTiler(context.machine, Invariants(flat))

    def tiles(loop: Loop) -> list[tuple[list[Level], Loop]]:
        if levels := None if lanes else dots.levels(loop):
            return [(levels, loop)]
        return [_tiled(context, part, budget) for part in _by_fold(loop, budget)]

    tiled = list(map(tiles, loops))
    parts = [part for each in tiled for part in each]
    rank = max(sum(level.mark is Mark.LANES for level in levels) for levels, _ in parts)
    namer = _Namer(rank + len(lanes))
    children = [tuple(namer.nest(*part) for part in each) for each in tiled]
    tree = _with_leaves(flat, iter(children))

    spilled = [buffer for buffer in tree.all_locals if not _fits_registers(tree, buffer)]
    counts = [level.size for level in nest.levels]
    slice_number = dot([level.variable for level in nest.levels], contiguous_strides(counts))
    memory = {b: context.allocate(b.name, b.dtype, [*counts, b.span]) for b in spilled}
    move = lambda _, e: (
        Element(memory[e.buffer], expand(slice_number * e.buffer.span + e.offset))
        if e.buffer in memory
        else e
    )
    tree = _without_locals(tree.with_loops(lambda loop: loop.with_elements(move)), memory)

    grid = [level.but(mark=Mark.GRID) for level in nest.levels if level not in lanes]
    for level in lanes:
        part = Axis(Variable(f"{level.variable}_part"), simplify(ceil_div(level.size, level.lanes)))
        window = Level.window(level.axis, Mark.LANES, part.variable * level.lanes, level.lanes)
        grid += [Level.over(part, Mark.GRID), window.but(lanes=level.lanes)]
    largest = _lanes(lanes) * max(_lanes(x for x in levels if not x.is_dot) for levels, _ in parts)
    warps = min(max(largest // (_WORDS_PER_TILE * _WARP), 1), _MOST_WARPS)
    if any(level.is_dot for level in tree.all_levels):
        warps = min(max(warps, power_of_two(dots.held // 2048), 4), _MOST_DOT_WARPS)
    first = _loaded_once(tree, _WORDS_HELD * _WARP * warps // _lanes(lanes))
    tree = tree.but(children=(*first, *tree.children))
    work = sum(stage.iterations for stage in nest.stages)
    unit = with_names(tree.but(levels=tuple(grid), unit=Unit(work, (), (Variant(warps),))))
    return with_workspace([placed(unit)], memory.values())


def _lanes(levels: Iterable[Level]) -> int:
    return math.prod(int(level.lanes) for level in levels)


def _loaded_once(tree: Nest, room: int) -> list[Nest]:
    """Loads that bring weights into registers before the loop, where its trips will reuse them."""
    found, invariants = dict[Element, Nest](), Invariants(tree)
    for leaf in tree.leaves:
        held = [x for x in leaf.path if x.mark is Mark.LANES and x.passes == 1]
        others = {level.variable for level in leaf.path if level not in held}
        is_in_loop = any(level.mark is Mark.SEQUENTIAL for level in leaf.path)
        is_whole_dot = any(x.is_dot for x in held) and all(
            x in held or x.mark is Mark.SEQUENTIAL for x in leaf.path
        )
        for number, load in leaf.loop.body.numbered() if is_in_loop else ():
            if load.op != "load" or load.inputs or (element := load.attrs[0]) in found:
                continue
            used = variables(element.offset)
            levels = tuple(level for level in held if level.variable in used)
            cost = 0 if is_whole_dot else max(_lanes(levels), _LEAST_COST)
            if cost <= room and not used & others and invariants.has(leaf.loop, number):
                body = Body((), (load,), (), (leaf.loop.body.origin(number),))
                found[element], room = Nest(levels, (Loop((), body),)), room - cost
    return list(found.values())


def _unfused(context: Context, nest: Nest) -> Nest:
    """A program hands values on in registers anyway, so each stage becomes a loop of its own."""
    children: list[Nest | Loop] = []
    local = list(nest.locals)
    for child in nest.children:
        assert isinstance(child, Nest)
        if child.is_sequential:
            children.append(_unfused(context, child))
        else:
            for stage in child.stages:
                loops = in_repeatable_order(context, with_checks_outside_scans(stage))
                children += loops
                local += loops[0].writes if loops[1:] else ()
            local += child.locals
    return nest.but(children=tuple(children), locals=tuple(local))


def _on_common_axes(loops: list[Loop], local: frozenset[Buffer]) -> list[Loop]:
    """Splits axes until every loop walks each local by the same dimensions."""
    strides: dict[Buffer, set[Expr]] = defaultdict(set)
    is_settled = False
    while not is_settled:
        is_settled = True
        for number, loop in enumerate(loops):
            for buffer, offset in loop.body.reads + loop.body.writes:
                for axis, step in strides_in(offset, loop.axes) if buffer in local else ():
                    is_settled &= step in strides[buffer]
                    strides[buffer].add(step)
                    inners = (exact_quotient(each, step) for each in strides[buffer])
                    inner = next((n for n in inners if _divides(n, axis.size)), None)
                    if inner and loops[number] is loop and axis.variable not in loop.scanned:
                        loops[number] = split_axis(
                            loop, axis.variable, inner, unused_variable([loop])
                        )
                        is_settled = False
    return loops


def _divides(part: Expr | None, size: Expr) -> bool:
    return bool(
        part is not None
        and part.is_Integer
        and size.is_Integer
        and 1 < part < size
        and size % part == 0
    )


def _by_fold(loop: Loop, budget: int) -> list[Loop]:
    """Where a tile cannot hold the loop, folds over different axes need different loop orders."""
    kinds = dict.fromkeys(loop.reduced_by(fold) for fold in loop.body.having("reduce"))
    is_static = loop.iterations.is_Integer
    if len(kinds) + bool(loop.scanned) < 2 or (
        is_static and math.prod(power_of_two(int(n)) for _, n in loop.axes) <= budget
    ):
        return [loop]
    ops = TracingOpsHandler()
    loop.body.replay(ops)
    kind_of = lambda effect: loop.reduced_by(effect) if effect.op == "reduce" else None
    # The stores go last, since they may replace what the folds read.
    bodies = [ops.finish(unused=lambda e, kind=kind: kind_of(e) != kind) for kind in (*kinds, None)]  # type: ignore[misc]
    return [Loop(loop.axes, body) for body in bodies if body.instructions]


def _tiled(context: Context, loop: Loop, budget: int) -> tuple[list[Level], Loop]:
    """Lanes go to the contiguous axes first, and what is looped over and folded goes innermost."""
    widest = max(
        loop.body.writes + loop.body.reads, key=lambda e: len(strides_in(e.offset, loop.axes))
    )
    steps = {axis: abs(context.estimate(s)) for axis, s in strides_in(widest.offset, loop.axes)}
    levels: list[Level] = []
    for axis in sorted(
        loop.axes, key=lambda a: (a.variable not in loop.scanned, steps.get(a, math.inf))
    ):
        lanes = min(power_of_two(int(axis.size)) if axis.size.is_Integer else _OPEN_BLOCK, budget)
        level, budget = Level.over(axis, Mark.SERIAL), budget // lanes
        levels.insert(0, level.but(mark=Mark.LANES, lanes=as_expr(lanes)) if lanes > 1 else level)
    return levels, loop


class _Namer:
    """Gives equal levels one variable, so that a program defines each once."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._names: dict[tuple[object, ...], Variable] = {}

    def nest(self, levels: Sequence[Level], loop: Loop) -> Nest:
        dimension = self._rank - sum(level.mark is Mark.LANES for level in levels)
        renamed, names = [], {}
        for number, level in enumerate(levels):
            has_lanes = level.mark is Mark.LANES
            key = (
                level.size,
                level.lanes,
                has_lanes,
                level.is_dot,
                dimension if has_lanes else number,
            )
            names[level.variable] = self._names.setdefault(key, Variable(f"a{len(self._names)}"))
            renamed.append(
                level.but(variable=names[level.variable], dimension=dimension * has_lanes)
            )
            dimension += has_lanes
        loop = retraced(loop, [level.axis for level in renamed], names)
        folded = frozenset().union(
            *(folded_axes(loop, f) for f in loop.body.having("reduce", "scan"))
        )
        renamed.sort(key=lambda level: (level.variable in folded, level.passes == 1))
        return Nest(
            tuple(renamed), (dataclasses.replace(loop, axes=(), is_atomic=loop.accumulates),)
        )


def _with_leaves(nest: Nest, leaves: Iterator[tuple[Nest, ...]]) -> Nest:
    parts = (
        (_with_leaves(c, leaves),) if isinstance(c, Nest) else next(leaves) for c in nest.children
    )
    return nest.but(children=tuple(child for part in parts for child in part))


def _without_locals(nest: Nest, gone: dict[Buffer, Buffer]) -> Nest:
    children = (_without_locals(c, gone) if isinstance(c, Nest) else c for c in nest.children)
    return nest.but(children=tuple(children), locals=tuple(b for b in nest.locals if b not in gone))


def _fits_registers(tree: Nest, buffer: Buffer) -> bool:
    """Whether every access is to all of it at once, and by the same dimensions."""
    layouts = set()
    for leaf in tree.leaves:
        held = {x.variable: x.size for x in leaf.path if x.mark is Mark.LANES and x.passes == 1}
        for access in leaf.loop.body.having("load", "store", "reduce"):
            for offset in (each.offset for each in access.elements if each.buffer == buffer):
                terms = {atom: step for atom, step in linear(offset).items() if step != 0}
                if _is_partial(leaf.loop, access) or not terms.keys() <= held.keys():
                    return False
                if product(held[v] for v in terms) != buffer.numel or any(
                    s < ONE for s in terms.values()
                ):
                    return False
                layouts.add(frozenset((step, held[v]) for v, step in terms.items()))
    return len(layouts) == 1


def _is_partial(loop: Loop, access: Instruction) -> bool:
    return access.op == "store" and (len(access.args) > 1 or loop.overwrites)
