"""Cuts a pointwise loop where a condition on one axis flips, so that no piece needs to test it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import torch

from ..index import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    bounds,
    expand,
    linear,
    operations,
    simplify,
    spell,
    stride_of,
    substitute,
)
from ..ir import Axis, FoldingTracer, Loop, Program, Step, Value
from ..ir.axes import short_last_axis
from ..machine import Machine

_SMALLEST_LOOP = 2048
_THINNEST_SHARE = 1 / 8  # a thinner border costs less as a mask than as another loop
_MANY_MASKED = 9  # with this many masked loads, as of a `cat` in a `cat`, a thin border goes too
_MOST_PIECES = 12
_LONG_ROW = 48
_MOVES = {"load", "store", "constant", "cast", "nonnegative", "and_", "where"}


def cut_at_conditions(program: Program, machine: Machine) -> Program:
    updated = {value for _, value in program.updates}
    fusable = {b for step in program.steps if isinstance(step, Loop) for b in step.reads}
    products = [step for step in program.steps if isinstance(step, Loop) and step.products]
    sums, factors = ({b for s in products for b in getattr(s, x)} for x in ("writes", "reads"))
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Loop) and not (step.overwrites or step.body.having("reduce", "scan")):
            # Of an input's new value, pieces that only copy the old one will cost nothing.
            masked = [load.attrs[0].buffer for load in step.body.having("load") if load.args]
            size = program.estimate(step.iterations)
            always = not updated.isdisjoint(step.writes)
            always |= size >= _SMALLEST_LOOP and len(masked) >= _MANY_MASKED
            # Without its border, an image between two convolutions can follow the first by tiles.
            is_between = not (sums.isdisjoint(masked) or factors.isdisjoint(step.writes))
            always |= is_between and 4 * size >= machine.own_cache_bytes // 2
            pieces = _pieces(program, step, always, is_last=fusable.isdisjoint(step.writes))
            steps += sorted(pieces, key=lambda piece: is_between and not piece.reads)
        else:
            steps.append(step)
    return program.with_steps(steps)


def _only_moves(loop: Loop) -> bool:
    return all(each.op in _MOVES for each in loop.body.instructions)


def _pieces(program: Program, loop: Loop, always: bool, is_last: bool) -> list[Loop]:
    done: list[Loop] = []
    pending = [loop]
    while pending:
        piece = pending.pop()
        roomy = len(done) + len(pending) + 2 <= _MOST_PIECES
        if roomy and (cut := next(_cuts(program, piece, always, is_last, loop), None)):
            pending += reversed(_cut(piece, *cut))
        else:
            done.append(piece)
    return done


def _cuts(
    program: Program, piece: Loop, always: bool, is_last: bool, whole: Loop
) -> Iterator[tuple[Axis, Expr, Expr]]:
    """Each axis, with a condition on it and the first position at which that has flipped."""
    if not always and program.estimate(whole.iterations) < _SMALLEST_LOOP:
        return
    masks = [condition.attrs[0] for condition in piece.body.having("nonnegative")]
    for axis in piece.axes:
        # Along the lanes, a kink turns a plain load into a gather, so even a thin border goes.
        is_inner = stride_of(piece.body.writes[0].offset, axis.variable) == 1
        is_around_short = is_last and _is_around_short_axis(program, piece, axis)
        for condition in masks + (_kinks(piece) if is_inner or is_around_short else []):
            terms = dict(linear(condition))
            constant = terms.pop(ONE, ZERO)
            if terms not in ({axis.variable: 1}, {axis.variable: -1}):
                continue
            flip = -constant if terms[axis.variable] == 1 else constant + 1
            share = program.estimate(flip) / max(program.estimate(axis.size), 1)
            is_kink = condition not in masks
            if is_kink and not (flip.is_Integer and axis.size.is_Integer and 0 < share < 1):
                continue
            # In a lone copy, masks in every vector of a long row would be most of the work.
            is_long = program.estimate(axis.size) >= _LONG_ROW
            if (
                always
                or is_kink
                or is_around_short
                or (is_last and is_inner and is_long and _only_moves(whole))
                or _THINNEST_SHARE <= share <= 1 - _THINNEST_SHARE
            ):
                yield axis, condition, simplify(Min(Max(flip, 0), axis.size))


def _is_around_short_axis(program: Program, loop: Loop, axis: Axis) -> bool:
    """Whether `axis`, once nothing tests it, merges with a short last axis into a long row."""
    last = short_last_axis(loop)
    if last is None or stride_of(loop.body.writes[0].offset, axis.variable) != last.size:
        return False
    return program.estimate(axis.size * last.size) >= _LONG_ROW


def _kinks(loop: Loop) -> list[Expr]:
    """Conditions on either side of which a clamped, reflected or wrapped index is linear."""
    found = []
    for kink in {each for read in loop.body.reads for each in operations(read.offset)}:
        a, b = kink.args
        if isinstance(kink, (Min, Max)):
            terms = linear(a - b)
            scale = math.gcd(*(int(c) if c.is_Integer else 1 for c in terms.values()))
            found.append(expand((a - b) / max(scale, 1)))
        elif isinstance(kink, Mod):
            first, last = bounds(FloorDiv(a, b), loop.ranges)
            if first is not None and last == first + 1:
                found.append(expand(a - last * b))
    return sorted(found, key=spell)


def _cut(loop: Loop, axis: Axis, condition: Expr, flip: Expr) -> list[Loop]:
    rises = linear(condition)[axis.variable] == 1
    pieces = []
    for start, size, holds in (ZERO, flip, not rises), (flip, axis.size - flip, rises):
        axes = [Axis(axis.variable, size) if each == axis else each for each in loop.axes]
        axes = [each for each in axes if each.size != 1]
        shift = {axis.variable: start if size == 1 else axis.variable + start}
        ops = _Knowing(axes, substitute(condition, shift), holds)
        loop.body.replay(ops, indices=shift)
        if size != 0:
            pieces.append(Loop(tuple(axes), ops.finish(), loop.overwrites))
    return pieces


class _Knowing(FoldingTracer):
    """With symbolic sizes, the ranges alone may not prove what holds by construction."""

    def __init__(self, axes: Iterable[Axis], condition: Expr, holds: bool) -> None:
        super().__init__(axes)
        self._truths = {condition: holds, -1 - condition: not holds}

    def nonnegative(self, index: Expr) -> Value:
        if index in self._truths:
            return self.constant(self._truths[index], torch.bool)
        return super().nonnegative(index)
