"""Cuts a pointwise loop where a condition on one axis flips, so that no piece needs the mask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from ..index import ONE, ZERO, Expr, Max, Min, linear, simplify, substitute
from ..ir import Axis, FoldingTracer, Loop, Program, Value

_SMALLEST_LOOP = 2048
_THINNEST_SHARE = 1 / 8  # a thinner border costs less as a mask than as another loop
_MOST_PIECES = 12


def cut_at_conditions(program: Program) -> Program:
    updated = {value for _, value in program.updates}
    steps = []
    for step in program.steps:
        if isinstance(step, Loop) and not step.body.having("reduce", "scan"):
            # Of an input's new value, pieces that only copy the old one will cost nothing.
            steps += _pieces(program, step, always=not updated.isdisjoint(step.writes))
        else:
            steps.append(step)
    return program.with_steps(steps)


def _pieces(program: Program, loop: Loop, always: bool) -> list[Loop]:
    done: list[Loop] = []
    pending = [loop]
    while pending:
        piece = pending.pop()
        roomy = len(done) + len(pending) + 2 <= _MOST_PIECES
        if roomy and (cut := next(_cuts(program, piece, always, loop), None)):
            pending += reversed(_cut(piece, *cut))
        else:
            done.append(piece)
    return done


def _cuts(
    program: Program, piece: Loop, always: bool, whole: Loop
) -> Iterator[tuple[Axis, Expr, Expr]]:
    """Each axis, with a condition on it and the first position at which that has flipped."""
    if not always and program.estimate(whole.iterations) < _SMALLEST_LOOP:
        return
    for axis in piece.axes:
        for condition in piece.body.having("nonnegative"):
            terms = dict(linear(condition.attrs[0]))
            constant = terms.pop(ONE, ZERO)
            if terms not in ({axis.variable: 1}, {axis.variable: -1}):
                continue
            flip = -constant if terms[axis.variable] == 1 else constant + 1
            share = program.estimate(flip) / max(program.estimate(axis.size), 1)
            if always or _THINNEST_SHARE <= share <= 1 - _THINNEST_SHARE:
                yield axis, condition.attrs[0], simplify(Min(Max(flip, 0), axis.size))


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
