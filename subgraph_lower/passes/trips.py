"""Applies a pass inside loops with state, where one trip is a program of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..ir import Carry, Loop, Mark, Nest, Program, Step, unique

Pass = Callable[[Program], Program]

_LARGE = 1 << 17  # iterations of a loop in a step, which are worth sharing among threads


def also_in_trips(change: Pass, on_one_thread: Pass | None = None) -> Pass:
    """`change` for the graph and for each trip, unless that runs `on_one_thread`."""
    return lambda program: change(_with_trips(program, change, on_one_thread or change))


def _with_trips(program: Program, threaded: Pass, alone: Pass) -> Program:
    def visit(step: Step) -> Step:
        if not (isinstance(step, Nest) and step.is_sequential):
            return step
        is_sliced = any(level.mark is not Mark.SEQUENTIAL for level in step.levels)
        is_large = any(
            program.estimate(x.iterations) >= _LARGE for x in step.stages if not x.is_product
        )
        return _trip(program, step, threaded if is_large and not is_sliced else alone, alone)

    return program.with_steps(map(visit, program.steps))


def _trip(outer: Program, nest: Nest, change: Pass, alone: Pass) -> Nest:
    """A carry is to a trip what a mutated input is to a graph."""
    results = [buffer.whole for buffer in nest.writes if buffer not in dict(nest.carries)]
    trip = Program("trip", (), (), {}, nest.children, results, nest.carries, outer.hints)
    trip = change(_with_trips(trip, change, alone))
    written = (buffer for step in trip.steps for buffer in step.writes)
    local = unique(buffer for buffer in written if buffer not in nest.writes)
    carries = tuple(Carry(*pair) for pair in trip.updates)
    return dataclasses.replace(
        nest,
        children=tuple(step for step in trip.steps if isinstance(step, (Loop, Nest))),
        locals=local,
        carries=carries,
    )
