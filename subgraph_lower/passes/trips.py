"""Applies a pass inside loops with state, where one trip is a program of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..ir import Carry, Loop, Nest, Program, unique

Pass = Callable[[Program], Program]


def also_in_trips(change: Pass, inside: Pass | None = None) -> Pass:
    """`change` for the graph, and `inside`, if that differs, for each trip."""
    return lambda program: change(_with_trips(program, inside or change))


def _with_trips(program: Program, change: Pass) -> Program:
    steps = [
        _trip(program, step, change) if isinstance(step, Nest) and step.is_sequential else step
        for step in program.steps
    ]
    return program.with_steps(steps)


def _trip(outer: Program, nest: Nest, change: Pass) -> Nest:
    """A carry is to a trip what a mutated input is to a graph."""
    results = [buffer.whole for buffer in nest.writes if buffer not in dict(nest.carries)]
    trip = Program("trip", (), (), {}, nest.children, results, nest.carries, outer.hints)
    trip = change(_with_trips(trip, change))
    written = (buffer for step in trip.steps for buffer in step.writes)
    local = unique(buffer for buffer in written if buffer not in nest.writes)
    carries = tuple(Carry(*pair) for pair in trip.updates)
    return dataclasses.replace(
        nest,
        children=tuple(step for step in trip.steps if isinstance(step, (Loop, Nest))),
        locals=local,
        carries=carries,
    )
