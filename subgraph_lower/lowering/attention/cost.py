"""Whether our CPU attention or ATen's is faster. `bench/sdpa.py` checks these figures."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...index import round_up
from ...machine import Machine

_LEAST_SAVING = 15e-6  # less in each call would not repay a second of compiling
_CALL_SECONDS = 10e-6  # of a call of ATen, with its tensors and the run of kernels that it ends
_FEWEST_ROWS = 4  # fewer queries take as long, since fetching the keys bounds them


class Work(NamedTuple):
    heads: int  # over all batches
    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    is_causal: bool
    group: int = 1  # heads that share their keys


class Rates(NamedTuple):
    of_peak: float  # the share of the float32 peak that the products reach, softmax included
    seconds_per_head: float


def wins(work: Work, machine: Machine, is_frozen: bool = False) -> bool:
    """The answer does not depend on the threads, which both sides use alike.

    A frozen graph is called often enough to repay any compiling.
    """
    saving = aten_seconds(work, machine) - our_seconds(work, machine)
    return saving >= (-_CALL_SECONDS if is_frozen else _LEAST_SAVING)


def our_seconds(work: Work, machine: Machine) -> float:
    """Of one thread, forward. The backward pass follows the forward's choice."""
    panel = 2 * machine.lanes
    padded = work._replace(
        heads=work.heads // work.group,
        queries=round_up(work.queries * work.group, _FEWEST_ROWS),
        keys=(work.keys + round_up(work.keys, panel)) // 2,  # only the first product pads them
        width=(work.width + round_up(work.width, panel)) // 2,  # and only the second pads this
    )
    pairs = work.dtype == torch.bfloat16 and machine.has_bf16_dot and not machine.has_tuned_library
    return _seconds(padded, panel, Rates(1.1 if pairs else 0.75, 0.5e-6), machine)


def aten_seconds(work: Work, machine: Machine) -> float:
    if work.dtype == torch.float32:
        of_peak = 0.55 if machine.has_tuned_library else 0.45
    elif work.dtype == torch.bfloat16 and machine.has_bf16_dot:
        of_peak = 2.0 if machine.has_amx else 0.7
    else:
        of_peak = 0.3
    padded = work._replace(
        queries=max(work.queries, _FEWEST_ROWS), width=round_up(work.width, machine.lanes), group=1
    )
    return _seconds(padded, 512, Rates(of_peak, 1e-6), machine)


def _seconds(work: Work, keys_at_once: int, rates: Rates, machine: Machine) -> float:
    keys = work.keys
    if work.is_causal:  # the keys of an average query, in whole steps
        keys = min(keys, (min(work.queries // work.group, 2 * keys) + keys_at_once) // 2)
    peak = machine.flops / machine.threads
    products = 4 * work.queries * keys * work.width / (peak * rates.of_peak)
    return work.heads * (products + rates.seconds_per_head)
