"""Trains through `while_loop`. The forward counts its trips, so the backward is a `scan`'s."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ....compat.tracing import detect_fake_mode
from ..associative_scan.autograd import outside_checkpoints, snapshot
from .autograd import Tape, run_traced
from .generators import generator_state, keep_if_random, rewind_generator
from .graph import is_random, split_by
from .step import MustUnroll, Step, TracedLoop, is_in_a_step
from .unreached import Unreached

__all__ = ["differentiable_while_loop"]

_WINDOW = 32  # trips, whose states the backward of a loop within a step holds at once


def differentiable_while_loop(
    test: Step, body: Step, carries: Sequence[Tensor], captures: Sequence[Any]
) -> list[Tensor]:
    loop = TracedLoop(body, carries, (), captures)
    tested = TracedLoop(test, (), (), loop.operands).graph
    test = lambda *args: tested.run(args)
    if not any(map(is_random, loop.graph.nodes + tested.nodes)):
        return list(_While.apply(loop, test, *loop.operands))
    if is_in_a_step():
        raise MustUnroll()
    return _counted_and_run_again(loop, test)


def _counted_and_run_again(loop: TracedLoop, test: Step) -> list[Tensor]:
    """A backward cannot draw the forward's numbers again, so the forward has to keep them."""
    carries, _, captures = loop.split(loop.operands)
    with torch.no_grad(), outside_checkpoints():
        state = generator_state(carries[0])
        trips = rewind_generator(_counted(loop, test, loop.operands)[0], state)

    def trip(*args: Any) -> Sequence[Tensor]:
        test(*args)  # which may draw too
        return loop.step(*args)

    with _reading_numbers():
        lasts = run_traced(TracedLoop(trip, carries, (), captures), _length(trips), False)
    keep_if_random(lasts, loop.graph.nodes)
    test(*lasts, *captures)
    return lasts


@contextlib.contextmanager
def _reading_numbers() -> Iterator[None]:
    """Allows `item()`, whose result Dynamo has not been told of."""
    mode: Any = detect_fake_mode()
    with mock.patch.object(mode, "allow_scalar_outputs", True):
        yield


def _length(trips: Tensor) -> Any:
    length = trips.item()
    torch._check(length >= 0)
    return length


def repeat(
    test: Callable[..., Tensor], body: Step, carries: Sequence[Tensor], captures: Sequence[Any]
) -> list[Tensor]:
    """torch's operator refuses aliases, and carries whose strides change."""
    copies = lambda xs: tuple(x.clone(memory_format=torch.contiguous_format) for x in xs)
    with outside_checkpoints():
        operands = copies(carries), tuple(captures)
        return list(
            torch.ops.higher_order.while_loop(test, lambda *xs: copies(body(*xs)), *operands)
        )


def _counted(loop: TracedLoop, test: Step, operands: Sequence[Any]) -> list[Tensor]:
    """The number of trips, and the last carries."""
    carries, _, captures = loop.split(operands)
    start = torch.zeros((), dtype=torch.int64, device=carries[0].device)
    body = lambda trips, *args: [trips + 1, *loop.graph.run(args)]
    return repeat(lambda _, *args: test(*args)[0], body, [start, *carries], captures)


class _While(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: TracedLoop, test: Step, *operands: Any) -> tuple[Tensor, ...]:
        trips, *lasts = _counted(loop, test, operands)
        ctx.loop, ctx.is_in_a_step = loop, is_in_a_step()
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
        if ctx.is_in_a_step:
            found = _rewind_by_windows(ctx.loop, trips, operands, grads)
        else:
            with _reading_numbers():
                tape = Tape(ctx.loop, _length(trips), False, [])
                found = tape.rewind(operands, tape.record(operands)[len(grads) :], grads)
        needed = ctx.needs_input_grad[2:]
        return None, None, *[found.get(i) if flag else None for i, flag in enumerate(needed)]


def _rewind_by_windows(
    loop: TracedLoop, trips: Tensor, operands: Sequence[Any], grads: Sequence[Tensor | None]
) -> dict[int, Tensor]:
    """A kernel cannot allocate for a number of trips that it has just counted.

    So this takes the trips a window at a time, from the last, and runs up to each from the start.
    """
    given = [i for i, grad in enumerate(grads) if grad is not None]
    carried, _, summed = loop.reached(given)
    if not (wanted := carried + summed):
        return {}
    joint, count = loop.traced(carried, wanted), loop.carried
    gradients, cotangents = joint.outputs[count:], joint.inputs[len(operands) :]
    unreached = Unreached(loop.reads, count, given, None)
    unreached.plan(joint, dict(zip(carried, cotangents)), gradients, joint.nodes)
    needed = joint.ancestors(gradients)
    held = [i for i in range(count) if joint.inputs[i] in needed]

    def advance(done: Tensor, *args: Any) -> list[Tensor]:
        windows, states, _, captures = split_by(args, [len(held), count, 1])
        slot = (done % _WINDOW)[None]
        windows = [x.index_put((slot,), states[i][None]) for x, i in zip(windows, held)]
        return [done + 1, *windows, *loop.graph.run(states + captures)]

    def retreat(left: Tensor, *args: Any) -> list[Tensor]:
        now, totals, (_, trips), windows, captures = split_by(
            args, [len(carried), len(summed), 2, len(held)]
        )
        slot = ((left - 1) % _WINDOW)[None]
        known = {joint.inputs[i]: x[slot][0] for i, x in zip(held, windows)}
        known |= zip(joint.inputs[count:], captures + now, strict=True)
        results = joint.evaluate(known, gradients, unreached.wrappers(unreached.at(trips - left)))
        sums = [total + term.to(total.dtype) for total, term in zip(totals, results[len(now) :])]
        return [left - 1, *results[: len(now)], *sums]

    def window(end: Tensor, *args: Any) -> list[Tensor]:
        totals, (trips,), firsts, captures = split_by(args, [len(wanted), 1, count])
        windows = [firsts[i].new_zeros(_WINDOW, *firsts[i].shape) for i in held]
        if held:
            is_due = lambda done, *args: done < args[len(held) + count]
            carries = [torch.zeros_like(end), *windows, *firsts]
            windows = repeat(is_due, advance, carries, [end, *captures])[1 : 1 + len(held)]
        start = (end - 1) // _WINDOW * _WINDOW
        is_due = lambda left, *args: left > args[len(wanted)]
        return repeat(is_due, retreat, [end, *totals], [start, trips, *windows, *captures])

    starts = loop.first_cotangents(operands, grads, carried, summed)
    firsts, _, captures = loop.split(operands)
    copies = [x.clone() for x in (trips, *firsts)]  # which alias no capture
    results = repeat(lambda end, *_: end > 0, window, [trips, *starts], [*copies, *captures])
    return {i: x.to(operands[i].dtype) for i, x in zip(wanted, results[1:])}
