"""Trains through `while_loop`. The forward counts its trips, so the backward is a `scan`'s."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._guards import detect_fake_mode

from ..associative_scan.autograd import outside_checkpoints, snapshot
from .autograd import Tape
from .step import Step, TracedLoop

__all__ = ["differentiable_while_loop"]


def differentiable_while_loop(
    test: Step, body: Step, carries: Sequence[Tensor], captures: Sequence[Any]
) -> list[Tensor]:
    loop = TracedLoop(body, carries, (), captures)
    return list(_While.apply(loop, test, *loop.operands))


@contextlib.contextmanager
def _reading_numbers() -> Iterator[None]:
    """Allows `item()`, whose result Dynamo has not been told of."""
    mode: Any = detect_fake_mode()
    with mock.patch.object(mode, "allow_scalar_outputs", True):
        yield


class _While(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: TracedLoop, test: Step, *operands: Any) -> tuple[Tensor, ...]:
        def counted(trips: Tensor, *args: Any) -> tuple[Tensor, ...]:
            return trips + 1, *map(_dense_copy, loop.graph.run(args))

        carries, _, captures = loop.split(operands)
        start = torch.zeros((), dtype=torch.int64, device=carries[0].device)
        operands_of_loop = (start, *map(_dense_copy, carries)), tuple(captures)
        with outside_checkpoints():
            trips, *lasts = torch.ops.higher_order.while_loop(
                lambda _, *args: test(*args)[0], counted, *operands_of_loop
            )
        ctx.loop = loop
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in operands]
        ctx.save_for_backward(
            trips, *[snapshot(x) if isinstance(x, Tensor) else None for x in operands]
        )
        ctx.mark_non_differentiable(*[x for i, x in enumerate(lasts) if i not in loop.trained])
        ctx.set_materialize_grads(False)
        return tuple(lasts)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        trips, *saved = ctx.saved_tensors
        operands = [n if tensor is None else tensor for tensor, n in zip(saved, ctx.numbers)]
        with _reading_numbers():
            length = trips.item()
            torch._check(length >= 0)
            tape = Tape(ctx.loop, length, False, [])
            found = tape.rewind(operands, tape.record(operands)[len(grads) :], grads)
        needed = ctx.needs_input_grad[2:]
        return None, None, *[found.get(i) if flag else None for i, flag in enumerate(needed)]


def _dense_copy(x: Tensor) -> Tensor:
    """torch's operator refuses aliases, and carries whose strides change."""
    return x.clone(memory_format=torch.contiguous_format)
