"""A scan made of ordinary differentiable operators, for any combiner."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["Step", "generic_scan"]

# step(left, right, *captures) combines two lists of slices into a third.
Step = Callable[..., list[Tensor]]

_log = logging.getLogger("subgraph_lower.scan")


def generic_scan(
    step: Step, leaves: Sequence[Tensor], captures: Sequence[Any], reverse: bool
) -> list[Tensor]:
    """Scans along axis 0, in O(T) work and O(log T) calls. A traced length becomes a constant."""

    def combine(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
        return step(left, right, *captures)

    xs = [leaf.flip(0) if reverse else leaf for leaf in leaves]
    try:
        ys = _by_halves(torch.vmap(combine), xs, int(xs[0].size(0)))
    except RuntimeError as error:
        # vmap refuses branches on values and most autograd.Functions. A real error comes again.
        _log.info("associative_scan goes step by step, since vmap fails on combine_fn: %s", error)
        ys = _step_by_step(combine, xs)
    return [y.flip(0) if reverse else y for y in ys]


def _by_halves(combine: Step, xs: list[Tensor], length: int) -> list[Tensor]:
    """Scanning the combined pairs gives every odd result; one more step gives the even ones."""
    if length < 2:
        return xs
    pairs, later_evens = length // 2, (length - 1) // 2
    combined = combine([x[: 2 * pairs : 2] for x in xs], [x[1::2] for x in xs])
    odds = _by_halves(combine, combined, pairs)
    evens = [x[:1] for x in xs]
    if later_evens:
        rest = combine([odd[:later_evens] for odd in odds], [x[2::2] for x in xs])
        evens = [torch.cat(parts) for parts in zip(evens, rest)]
    ys = [torch.stack([even[:pairs], odd], 1).flatten(0, 1) for even, odd in zip(evens, odds)]
    return [torch.cat([y, even[pairs:]]) for y, even in zip(ys, evens)] if length % 2 else ys


def _step_by_step(combine: Step, xs: list[Tensor]) -> list[Tensor]:
    first, *rest = (list(slices) for slices in zip(*[x.unbind() for x in xs]))
    states = [first]
    for slices in rest:
        states.append(combine(states[-1], slices))
    return [torch.stack(column) for column in zip(*states)]
