"""How fast a kernel could be on this machine, going by its memory traffic or by its arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import ir
from ..index import ceil_div, product, substitute
from ..ir.attention import Attention
from ..ir.level import THREAD_COUNT
from ..machine import KB, MB, Machine
from .kernels import axes_around, parts_of

_COPY_BYTES = 256 * KB, 256 * MB  # a smaller copy would time the call, and a larger tell no more


def arithmetic_seconds(operations: float, machine: Machine) -> float:
    """A float32 multiply-add is one operation, and `flops` counts it as two."""
    threads = machine.threads if machine.is_gpu else torch.get_num_threads()
    return operations / (machine.flops / 2 * threads / machine.threads)


def operations(step: Any, program: ir.Program, args: Sequence[Any]) -> int:
    """Roughly the float32 operations of one launch with these arguments."""
    is_wide = any(buffer.dtype == torch.float64 for buffer in step.reads)
    if isinstance(step, Attention):
        count = _attention_operations(step, program, dict(zip(ir.arguments_of(step)[0], args)))
    else:
        count = sum(_nest_operations(leaves, program) for _, leaves in parts_of(step))
    return count * (1 + is_wide)


def _nest_operations(leaves: Sequence[ir.Leaf], program: ir.Program) -> int:
    """A loop's whole tiles and its rest are separate leaves, over the same axes."""
    counts = {}
    for leaf in leaves:
        steps = {x.variable: x.step for x in leaf.path if x.mark is not ir.Mark.THREADS}
        axes = frozenset(axis for axis in axes_around(leaf) if axis.variable in steps)
        trips = product(ceil_div(size, steps[variable]) for variable, size in axes)
        trips = substitute(trips, {THREAD_COUNT: torch.get_num_threads()})
        cost = leaf.loop.body.cost - leaf.whole.is_product  # a multiply-add is one
        reads = frozenset(buffer for buffer in leaf.loop.reads if buffer not in leaf.depths)
        counts[axes, cost, reads, frozenset(leaf.loop.body.origins)] = (
            program.estimate(trips) * cost
        )
    return sum(counts.values())


def _attention_operations(step: Attention, program: ir.Program, tensors: dict[Any, Any]) -> int:
    batches, heads, queries, key_dim = map(program.estimate, step.query.sizes)
    keys, value_dim = map(program.estimate, step.value.sizes[2:])
    if step.blocks:  # Only the listed blocks are computed.
        listed = sum(tensors[each.counts.buffer].float().mean() for each in step.block_lists)
        keys = min(keys, int(listed * program.estimate(step.blocks.key_block)))
    depth = 3 * key_dim + 2 * value_dim if step.gradients else key_dim + value_dim
    return batches * heads * queries * keys * (depth + sum(mod.cost for mod in step.mods))


def copy_rates(now: Callable[[], float]) -> Callable[..., float]:
    """Gives the bytes a second that a plain copy moves, from a device and a kernel's bytes.

    The copy is about as large as the kernel's traffic, so the same cache serves both.
    """

    @functools.cache
    def rate(device: torch.device, nbytes: int) -> float:
        source, target = torch.zeros(2, nbytes // 8, dtype=torch.float32, device=device)
        seconds = []
        for _ in range(5):
            start = now()
            torch.neg(source, out=target)  # `copy_` is a memcpy, on one thread
            seconds.append(now() - start)
        return nbytes / min(seconds)

    least, most = _COPY_BYTES
    return lambda device, nbytes: rate(
        device, min(max(2 ** (nbytes.bit_length() - 1), least), most)
    )
