"""Rewrites folds whose axis several programs share. No atomics, so results are reproducible."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from ...index import Expr, Max, Variable, dot, substitute, variables
from ...ir import (
    Axis,
    Buffer,
    Combiner,
    Element,
    Instruction,
    Loop,
    Replay,
    TracingOpsHandler,
    Value,
    contiguous_strides,
)
from ...ir.gpu_plan import Tile

Allocate = Callable[[str, torch.dtype, Sequence[Expr]], Buffer]


def _per_part(
    allocate: Allocate, stem: str, combiner: Combiner, axes: Sequence[Axis]
) -> list[Element]:
    """A state for each point of `axes`."""
    sizes = [axis.size for axis in axes]
    offset = dot([axis.variable for axis in axes], contiguous_strides(sizes))
    return [Element(allocate(stem, dtype, sizes), offset) for dtype in combiner.dtypes]


def _in_tile_order(stage: Loop, tiles: Sequence[Tile], wanted: Iterable[Variable]) -> list[Axis]:
    kept = {axis.variable for axis in stage.axes}.intersection(wanted)
    return [Axis(tile.variable, tile.size) for tile in tiles if tile.variable in kept]


def split_reductions(
    stage: Loop, tiles: Sequence[Tile], allocate: Allocate
) -> tuple[Loop, list[Loop]]:
    """The stage with each program storing its own totals, and the loops that then combine them."""
    ops, finishes = TracingOpsHandler(), []
    replay = Replay(stage.body, ops)
    for number, instruction in stage.body.numbered():
        reduced = stage.reduced_by(instruction) if instruction.op == "reduce" else frozenset()
        parts = [Axis(t.part, t.parts) for t in tiles if t.variable in reduced and t.is_shared_out]
        if not parts:
            replay.run(number)
            continue
        combiner, *targets = instruction.attrs
        axes = (*parts, *_in_tile_order(stage, tiles, variables(instruction.elements[0].offset)))
        partials = _per_part(allocate, "partial", combiner, axes)
        finish = TracingOpsHandler()
        ops.origin = finish.origin = stage.body.origin(number)
        ops.reduce(combiner, [replay.values[n] for n in instruction.args], partials)
        # The finish is tiled in its turn, and its axes must not be named like its own parts.
        names = {tile.part: Variable(f"{tile.variable}_totals") for tile in tiles}
        loaded = [finish.load(buffer, substitute(offset, names)) for buffer, offset in partials]
        finish.reduce(combiner, loaded, targets)
        finishes.append(Loop(tuple(Axis(names.get(v, v), n) for v, n in axes), finish.finish()))
    return Loop(stage.axes, ops.finish(), stage.overwrites) if finishes else stage, finishes


def split_scans(
    stage: Loop, tiles: Sequence[Tile], allocate: Allocate
) -> tuple[list[tuple[Loop, Loop]], Loop]:
    """Makes scans right when each program has one block of the axis, without an identity.

    For each scan, a first loop stores every block's total, on the stage's own tiles, and a second
    scans those totals. The returned stage then puts the total of earlier blocks before its own.
    """
    tile = next(tile for tile in tiles if tile.variable in stage.scanned)
    others = _in_tile_order(stage, tiles, {t.variable for t in tiles} - stage.scanned)
    # No block needs the last one's total, and its last lane may be padding.
    axes = (
        Axis(tile.part, tile.parts - 1 if tile.size.is_Integer else Max(tile.parts - 1, 0)),
        *others,
    )
    ops, preparations = TracingOpsHandler(), []
    replay = Replay(stage.body, ops)
    for number, scan in stage.body.numbered():
        replay.run(number)
        if scan.op != "scan":
            continue
        combiner, within = scan.attrs[0], replay.values[number]
        captures = [replay.values[n] for n in scan.args[len(within) :]]
        totals = _per_part(allocate, "total", combiner, axes)
        prefixes = _per_part(allocate, "prefix", combiner, axes)
        is_last_lane = ops.nonnegative(tile.variable - (tile.part + 1) * tile.block + 1)
        is_needed = is_last_lane & ops.nonnegative(axes[0].size - 1 - tile.part)
        for total, value in zip(totals, within):
            ops.store(*total, value, is_needed)
        first = Loop(stage.axes, ops.finish(unused=_all_but(totals)))
        preparations.append(
            (first, _scan_of_totals(ops, combiner, captures, axes, totals, prefixes))
        )

        has_earlier = ops.nonnegative(tile.part - 1)
        before = lambda offset: substitute(offset, {tile.part: tile.part - 1})
        earlier = [ops.load(buffer, before(offset), has_earlier) for buffer, offset in prefixes]
        joined = combiner.body.replay(ops, *earlier, *within, *captures)
        replay.values[number] = tuple(ops.where(has_earlier, a, b) for a, b in zip(joined, within))
    stored = {buffer for first, _ in preparations for buffer in first.writes}
    is_total = lambda effect: any(each.buffer in stored for each in effect.elements)
    return preparations, Loop(stage.axes, ops.finish(unused=is_total))


def _all_but(elements: Sequence[Element]) -> Callable[[Instruction], bool]:
    return lambda effect: set(effect.elements).isdisjoint(elements)


def _scan_of_totals(
    source: TracingOpsHandler,
    combiner: Combiner,
    captures: Sequence[Value],
    axes: tuple[Axis, ...],
    totals: Sequence[Element],
    prefixes: Sequence[Element],
) -> Loop:
    ops = TracingOpsHandler()
    captured = source.finish(*captures, unused=lambda _: True).replay(ops)
    ops.locate(source.origin)
    values = [ops.load(*total) for total in totals]
    for prefix, value in zip(prefixes, ops.scan(combiner, axes[0].variable, values, captured)):
        ops.store(*prefix, value)
    return Loop(axes, ops.finish())
