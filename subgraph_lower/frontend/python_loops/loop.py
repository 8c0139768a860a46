"""The node that stands for a Python loop in Dynamo's graph.

It means its trips, run one after another, and is run so wherever `steps` cannot prove that a loop
operator would do the same. So whoever makes the node need only show that the trips are alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..operators.lifting import is_traced_for_us
from . import notes
from .notes import Unrollable, Unsettled
from .numbers import Series
from .steps import Steps, Trip

_MOST_PEELED = 2


def python_loop(
    body: fx.GraphModule,
    count: Any,
    carries: Sequence[Tensor],
    captures: Sequence[Any],
    dim: int = 0,
    unused: Sequence[int] = (),
) -> list[Tensor]:
    """Runs `body(trip, *carries, *captures) -> (*next_carries, *ys)` for `count` trips.

    Returns the last carries, and then each `y` stacked along a first axis. The body may write to
    its operands. `dim` is where that axis had best lie in memory, and nobody reads the last carries
    that are `unused`.
    """
    run, done = _Run(body, carries, captures), 0
    while is_traced_for_us([*carries, *captures]):
        try:
            steps = Steps(body, done, count, run.carries, captures, unused)
            run.carries, stacks = steps.run(dim)
        except Unrollable as reason:
            if isinstance(reason, Unsettled) and done < _MOST_PEELED:
                run.trip(done)
                done += 1
                continue
            if any(isinstance(each, Series) for each in captures):
                raise  # The loop around this one must be unrolled first.
            notes.left_unrolled(body, str(reason))
            break
        run.stacks.append(stacks)
        for left in range(steps.trips_left, 0, -1):
            run.trip(count - left)
        return run.results(dim)
    for trip in range(done, count):
        run.trip(trip)
    return run.results(dim)


class _Run:
    def __init__(self, body: fx.GraphModule, carries: Sequence[Tensor], captures: Sequence[Any]):
        self._body, self._captures, self.carries = body, captures, list(carries)
        self.stacks: list[list[Tensor]] = []

    def trip(self, number: Any) -> None:
        outputs = list(Trip(self._body).run(number, *self.carries, *self._captures))
        self.carries = outputs[: len(self.carries)]
        self.stacks.append([y.unsqueeze(0) for y in outputs[len(self.carries) :]])

    def results(self, dim: int) -> list[Tensor]:
        columns = [list(parts) for parts in zip(*self.stacks)]
        return self.carries + [x[0] if len(x) == 1 else _along(x, dim) for x in columns]


def _along(parts: list[Tensor], dim: int) -> Tensor:
    dim %= parts[0].dim()
    return torch.cat([part.movedim(0, dim) for part in parts], dim).movedim(dim, 0)


def joined(stack: Tensor, dim: int, flatten: bool, may_alias: bool = False) -> Tensor:
    """`torch.stack`, or with `flatten` `torch.cat`, of the rows of a loop's stack."""
    dim %= stack.dim() - flatten
    moved = stack.movedim(0, dim)
    whole = moved.contiguous() if may_alias else moved.clone(memory_format=torch.contiguous_format)
    return whole.flatten(dim, dim + 1) if flatten else whole
