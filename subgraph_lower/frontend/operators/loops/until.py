"""The public `while_loop`. Dynamo traces this file, all but what runs a region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.multiprocessing.reductions import StorageWeakRef

from ....compat.functorch import is_transforming
from ....compat.tracing import is_fake
from .. import exported
from ..lifting import is_traced_for_us, lift, runner
from . import checks
from .generators import keep_if_random
from .lost import warn_if_lost
from .region import StepRegion, all_steps, first_step
from .scan import filled, tensors_of, versions_of
from .step import MutatingStep, Step, TracedLoop
from .while_loop import differentiable_while_loop, repeat

__all__ = ["while_loop"]


def while_loop(cond: Callable[..., Tensor], step: Callable[..., Any], init: Any) -> Any:
    """Runs `carry = step(carry)` for as long as `cond(carry)` holds, starting from `init`.

    The condition may hold one value for each row. A row then keeps the carry at which its own
    value was first false, and under `torch.compile` it does not wait for rows far from it.

    Args:
        cond: Gives a bool tensor. If that has several elements, each carry begins with its shape,
            or has no axes and advances while any row runs.
        step: A function without side effects. It may read other tensors, and they get gradients.
            The carry that it returns has the structure, shapes and dtypes of `init`.
        init: A tensor or a pytree of tensors. A plain tuple or list is spread over the functions'
            arguments, as in `torch.while_loop`.

    Returns:
        The last carry, as new, contiguous tensors.
    """
    checks.check_while_arguments(cond, step, init)

    def call(function: Callable[..., Any], leaves: Sequence[Tensor]) -> Any:
        carry = filled(init, leaves)
        return function(*carry) if type(init) in (tuple, list) else function(carry)

    firsts = tensors_of(init)
    running = checks.check_condition(call(cond, firsts), init)
    by_rows = [n for n, x in enumerate(firsts) if x.dim() and running.dim()]

    def flat_step(args: Sequence[Tensor]) -> list[Tensor]:
        """A row that has finished repeats its last trip, in which indices and slopes were valid."""
        runs, inputs, lasts = args[0], args[1 : 1 + len(firsts)], args[1 + len(firsts) :]
        nexts = checks.check_carry(init, call(step, inputs), "while_loop")
        lasts = [_by_rows(runs, nexts[n], last) for n, last in zip(by_rows, lasts)]
        holds = checks.check_condition(call(cond, nexts), init, like=runs)
        holds = runs & holds if runs.dim() else holds
        for n in by_rows:
            nexts[n] = _by_rows(holds, nexts[n], inputs[n])
        return [holds, *nexts, *lasts]

    def region(untraced: bool = False) -> Any:
        carries = [running, *firsts, *[firsts[n] for n in by_rows]]
        if not untraced:
            carries = all_steps(flat_step(first_step(carries, [])), len(carries), 0, 0)
        elif exported.is_exporting():
            body = lambda *args: tuple(_copies(flat_step(args)))
            carries = list(torch.while_loop(_any_runs, body, tuple(_copies(carries))))
        else:
            carries = _python_loop(flat_step, carries)
        lasts = dict(zip(by_rows, carries[1 + len(firsts) :]))
        return filled(init, [lasts.get(n, carries[1 + n]) for n in range(len(firsts))])

    is_plain = not (exported.is_exporting() or is_transforming())
    if is_plain and torch.compiler.is_dynamo_compiling():
        return lift(_as_loop, region)
    return region(untraced=True)


def _by_rows(runs: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(runs[(..., *[None] * (new.dim() - runs.dim()))], new, old)


def _any_runs(running: Tensor, *_: Any) -> Tensor:
    return running.any()


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _python_loop(step: Callable[..., list[Tensor]], carries: list[Tensor]) -> list[Tensor]:
    while _any_runs(*carries):
        inputs, versions = carries, versions_of(carries)
        carries = step(inputs)
        if versions != versions_of(inputs):
            raise MutatingStep()
    return _copies(carries)


def _as_loop(traced: Any) -> Callable[..., Any]:
    warn_if_lost(traced, "while_loop")
    return runner(traced, _run_region)


def _run_region(module: fx.GraphModule, *operands: Any) -> Any:
    region = StepRegion(module, operands)
    carries = region.arguments[0]
    if not any(map(is_fake, carries)):
        return region.finish(_python_loop(lambda xs: region.step(*xs, *region.captures), carries))
    body, captures = _with_plain_captures(region.step, len(carries), region.captures)
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in operands)
    if trains and is_traced_for_us(carries):
        return region.finish(differentiable_while_loop(_as_test, body, carries, captures))
    if trains:
        return region.finish(repeat(_any_runs, body, carries, captures))
    graph = TracedLoop(body, carries, (), captures).graph
    lasts = repeat(_any_runs, lambda *args: graph.run(args), carries, captures)
    keep_if_random(lasts, graph.nodes)
    return region.finish(lasts)


def _as_test(*args: Any) -> list[Tensor]:
    return [_any_runs(*args)]


def _with_plain_captures(step: Step, count: int, captures: Sequence[Any]) -> tuple[Step, list[Any]]:
    """torch's operator takes only sizes, and tensors that share no memory."""
    passed: list[Any] = []
    constants, seen = {}, set()
    for position, each in enumerate(captures):
        if isinstance(each, Tensor):
            memory = StorageWeakRef(each.untyped_storage())
            passed.append(each.clone() if memory in seen else each)
            seen.add(memory)
        elif isinstance(each, torch.SymInt):
            passed.append(each)
        else:
            is_symbolic = isinstance(each, (torch.SymFloat, torch.SymBool))
            constants[position] = guard_scalar(each) if is_symbolic else each

    def with_constants(*args: Any) -> Sequence[Tensor]:
        rest = list(args[count:])
        for position, value in constants.items():
            rest.insert(position, value)
        return step(*args[:count], *rest)

    return with_constants, passed
