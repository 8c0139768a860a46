"""Splits reductions and scans into parts, for threads, programs or registers.

There are no atomics, so a result depends on the number of parts alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..index import Expr, Max, dot, substitute
from ..ir import (
    Axis,
    Body,
    Buffer,
    Combiner,
    Element,
    Instruction,
    Level,
    Loop,
    Replay,
    TracingOpsHandler,
    Value,
    contiguous_strides,
)

Allocate = Callable[[str, torch.dtype, Sequence[Expr]], Buffer]


class Finish(NamedTuple):
    """A body that folds `partials` into the targets that a reduction had."""

    body: Body
    partials: tuple[Buffer, ...]


def _states(
    allocate: Allocate, stem: str, combiner: Combiner, levels: Sequence[Level]
) -> list[Element]:
    """One for each trip of `levels`."""
    sizes = [level.length for level in levels]
    offset = dot([level.variable - level.start for level in levels], contiguous_strides(sizes))
    return [Element(allocate(stem, dtype, sizes), offset) for dtype in combiner.dtypes]


def split_reductions(
    body: Body, apart: Mapping[int, Sequence[Level]], allocate: Allocate
) -> tuple[Body, dict[int, Finish]]:
    """Has each of these reductions keep a partial result for every trip of its levels."""
    if not apart:
        return body, {}
    ops, finishes = TracingOpsHandler(), {}
    replay = Replay(body, ops)
    for number, instruction in body.numbered():
        if number not in apart:
            replay.run(number)
            continue
        combiner, *targets = instruction.attrs
        partials, finish = (
            _states(allocate, "partial", combiner, apart[number]),
            TracingOpsHandler(),
        )
        ops.origin = finish.origin = body.origin(number)
        ops.reduce(combiner, [replay.values[n] for n in instruction.args], partials)
        finish.reduce(combiner, [finish.load(*each) for each in partials], targets)
        finishes[number] = Finish(finish.finish(), tuple(each.buffer for each in partials))
    return ops.finish(), finishes


class SplitScan(NamedTuple):
    """For each scan, `totals` stores every part's total and `prefixes` then scans those.

    `rest` is the loop itself, which now puts the total of the earlier parts before its own scans.
    """

    totals: list[Loop]
    prefixes: list[Loop]
    rest: Loop


def split_scans(
    loop: Loop,
    part: Axis,
    length: Expr,
    others: Sequence[Axis],
    allocate: Allocate,
    finishes_first: bool = False,
) -> SplitScan:
    """Makes scans right when each `part` has `length` positions of the axis, with no identity.

    The first part needs no prefix, so if it `finishes_first`, `totals` stores its results too.
    """
    (scanned,), (index, count) = loop.scanned, part
    # No part needs the last one's total, and its last position may lie past the end.
    axes = Axis(index, count - 1 if count.is_Integer else Max(count - 1, 0)), *others
    levels = list(map(Level.over, axes))
    ops, firsts, seconds = TracingOpsHandler(), [], []
    replay = Replay(loop.body, ops)
    for number, scan in loop.body.numbered():
        replay.run(number)
        if scan.op != "scan":
            continue
        combiner, within = scan.attrs[0], replay.values[number]
        captures = [replay.values[n] for n in scan.args[len(within) :]]
        totals, prefixes = (_states(allocate, s, combiner, levels) for s in ("total", "prefix"))
        is_last = ops.nonnegative(scanned - (index + 1) * length + 1)
        is_needed = is_last & ops.nonnegative(axes[0].size - 1 - index)
        for total, value in zip(totals, within):
            ops.store(*total, value, is_needed)
        if finishes_first:
            _finish_first_part(replay, number, ops.nonnegative(-index))
        kept = _all_but([*totals, *(loop.body.writes if finishes_first else ())])
        firsts.append(Loop(loop.axes, ops.finish(unused=kept)))
        seconds.append(_scan_of_totals(ops, combiner, captures, axes, totals, prefixes))

        has_earlier = ops.nonnegative(index - 1)
        before = lambda offset: substitute(offset, {index: index - 1})
        earlier = [ops.load(buffer, before(offset), has_earlier) for buffer, offset in prefixes]
        joined = combiner.body.replay(ops, *earlier, *within, *captures)
        replay.values[number] = tuple(ops.where(has_earlier, a, b) for a, b in zip(joined, within))
    done = {each for first in firsts for each in first.body.having("store")}
    places = {store.attrs[0] for store in done}
    is_done = lambda each: each.op == "store" and len(each.args) == 2 and each.attrs[0] in places
    return SplitScan(firsts, seconds, Loop(loop.axes, ops.finish(unused=is_done)))


def _finish_first_part(replay: Replay, scan: int, is_first: Value) -> None:
    """Records what follows the loop's only scan, whose stores have no masks of their own."""
    ahead = Replay(replay.body, replay.handler, indices=replay.indices)
    ahead.values = dict(replay.values)
    for number, instruction in replay.body.numbered():
        if instruction.op == "store":
            value = ahead.values[instruction.args[0]]
            replay.handler.store(*ahead.element(instruction.attrs[0]), value, is_first)
        elif number > scan:
            ahead.run(number)


def _all_but(elements: Sequence[Element]) -> Callable[[Instruction], bool]:
    """Picks out every effect but the masked stores to these."""
    return lambda effect: set(effect.elements).isdisjoint(elements) or len(effect.args) != 2


def _scan_of_totals(
    source: TracingOpsHandler,
    combiner: Combiner,
    captures: Sequence[Value],
    axes: tuple[Axis, ...],
    totals: Sequence[Element],
    prefixes: Sequence[Element],
) -> Loop:
    ops = TracingOpsHandler()
    captured: tuple[Value, ...] = source.finish(*captures, unused=lambda _: True).replay(ops)
    ops.locate(source.origin)
    values = [ops.load(*total) for total in totals]
    for prefix, value in zip(prefixes, ops.scan(combiner, axes[0].variable, values, captured)):
        ops.store(*prefix, value)
    return Loop(axes, ops.finish())
