"""Makes a scatter with repeated indices keep the last value, whatever order its lanes run in."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...index import (
    ONE,
    Expr,
    Max,
    Variable,
    bounds,
    dot,
    exact_quotient,
    expand,
    fits_32_bits,
    from_linear,
    linear,
    ranges_of,
    substitute,
    variables,
)
from ...ir import Axis, FoldingTracer, Loop, Replay, Value, contiguous_strides
from ...ir.products import axes_of_values
from ..context import Context


def in_repeatable_order(context: Context, stage: Loop) -> list[Loop]:
    """In deterministic mode: the writers of an element vote for the last, and only it stores.

    The first loop clears the votes. Other stages stay as they are.
    """
    if not (torch.are_deterministic_algorithms_enabled() and stage.overwrites):
        return [stage]
    body, ordered = stage.body, stage.ordered
    store, moving = body.having("store")[0], axes_of_values(body, [v for v, _ in stage.axes])
    if stage.accumulates or ordered.isdisjoint(moving[store.args[0]]):
        return [stage]
    # Along the other axes every element has the same winner, as in a scatter of whole rows.
    choosing = ordered.union(*(moving[number] for number in store.inputs[1:]))
    place, count = _place(context, stage, choosing)
    axes = [axis for axis in stage.axes if axis.variable in choosing | variables(place)]
    order = [axis for axis in stage.axes if axis.variable in ordered]
    rank = dot([v for v, _ in order], contiguous_strides([size for _, size in order]))
    dtype = torch.int32 if fits_32_bits(rank, ranges_of(order)) else torch.int64
    votes = context.allocate("last_writer", dtype, [count])

    def traced(axes: Sequence[Axis], numbers: Sequence[int]) -> tuple[FoldingTracer, Replay, Expr]:
        replay = Replay(body, ops := FoldingTracer(axes))
        for number in numbers:
            replay.run(number)
        return ops, replay, substitute(place, replay.indices)

    def masked(replay: Replay, condition: Value) -> Value:
        return condition & replay.values[store.args[1]] if store.args[1:] else condition

    clear = FoldingTracer(slots := (Axis(Variable("i0"), count),))
    clear.store(votes, slots[0].variable, clear.constant(0, dtype))

    vote, replay, at = traced(axes, body.needed_by(store.inputs[1:]))
    latest = vote.maximum(vote.load(votes, at), vote.index_value(rank, dtype))
    vote.store(votes, at, latest, *(replay.values[number] for number in store.args[1:]))

    ops, replay, at = traced(stage.axes, [n for n, each in body.numbered() if each is not store])
    wins = masked(replay, ops.eq(ops.load(votes, at), ops.index_value(rank, dtype)))
    ops.store(*replay.element(store.attrs[0]), replay.values[store.args[0]], wins)
    return [
        Loop(slots, clear.finish()),
        Loop(tuple(axes), vote.finish(), overwrites=True),
        Loop(stage.axes, ops.finish(), overwrites=True),
    ]


def _place(context: Context, stage: Loop, choosing: frozenset[Variable]) -> tuple[Expr, Expr]:
    """A number that is equal just where two iterations collide, and a size that it stays below."""
    target, offset = stage.body.writes[0]
    wanted = choosing.union(variable for variable, _ in stage.body.indirect)
    terms = {atom: step for atom, step in linear(offset).items() if variables(atom) & wanted}
    unit = min(terms.values(), key=lambda step: abs(context.estimate(step)), default=ONE)
    steps = {atom: exact_quotient(step, unit) for atom, step in terms.items()}
    place = from_linear(terms if None in steps.values() else steps)
    low, high = bounds(place, stage.ranges)
    if low is None or high is None:
        return offset, target.span
    return expand(place - low), Max(expand(high - low + 1), ONE)
