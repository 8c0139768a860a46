"""The public `scan`. Dynamo traces this file, all but what runs a region."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.multiprocessing.reductions import StorageWeakRef

from ....compat import functorch
from ....compat.tracing import is_traceable_wrapper_subclass, keeping_version
from .. import exported
from ..lifting import is_traced_for_us, lift, runner
from . import checks
from .autograd import run_traced
from .generators import keep_if_random, undoing_draws
from .graph import split_by
from .lost import warn_if_lost
from .region import StepRegion, all_steps, first_step
from .step import ChangedCaptures, MustUnroll, MutatingStep, Step, TracedLoop
from .transforms import Order, transformed

__all__ = ["run_loop", "scan"]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each slice `x` of `xs`, starting from `carry = init`.

    Under `torch.compile` the loop is one kernel, and so is its backward. Elsewhere it is a Python
    loop with the same results.

    Args:
        step: A function without side effects. It may read other tensors, and they get gradients.
            The carry that it returns has the structure, shapes and dtypes of `init`.
        init: A tensor or a pytree of tensors. Here, in `xs` and in `y`, a leaf may be None.
        xs: A tensor or a pytree of tensors, which all have the same size along `dim`.
        dim: The axis of each leaf of `xs` to run along, and of each output to stack along.
        reverse: Start from the last slice. Outputs stay at the positions of their slices.
        length: The number of steps. It is needed only where `xs` holds no tensor.

    Returns:
        The last carry, and every `y` stacked. All are new, contiguous tensors.
    """
    length = checks.check_arguments(step, init, xs, dim, reverse, length)
    carries, rows = tensors_of(init), [x.movedim(dim, 0) for x in tensors_of(xs)]

    def flat_step(args: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        count = len(carries)
        result = step(filled(init, args[:count]), filled(xs, args[count:]))
        return checks.check_result(init, result, dim), result[1]

    def region(untraced: bool = False) -> tuple[Any, Any]:
        if untraced:
            run = exported.loop if exported.stays_a_loop(length) else _python_loop
            results, y = run(flat_step, carries, rows, length, reverse, dim)
        else:
            nexts, y = flat_step(first_step(carries, rows, length, reverse, dim))
            results = all_steps(nexts + tensors_of(y), len(carries), length, dim)
        return filled(init, results[: len(carries)]), filled(y, results[len(carries) :])

    if exported.is_exporting() or not torch.compiler.is_dynamo_compiling():
        return region(untraced=True)
    return lift(_as_loop, region)  # type: ignore[no-any-return]


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if leaf is not None]


def filled(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """`tree` with these in place of its tensors."""
    leaves, spec = pytree.tree_flatten(tree)
    rest = list(tensors)
    return pytree.tree_unflatten([None if x is None else rest.pop(0) for x in leaves], spec)


def _as_loop(traced: Any) -> Callable[..., Any]:
    warn_if_lost(traced, "scan")
    return runner(traced, _run_region)


def _run_region(module: fx.GraphModule, *operands: Any) -> Any:
    region = StepRegion(module, operands)
    carries, rows, length, reverse, dim = region.arguments
    results = run_loop(region.step, carries, rows, region.captures, length, reverse, dim)
    return region.finish(results)


def run_loop(
    step: Step,
    carries: Sequence[Tensor],
    rows: Sequence[Tensor],
    captures: Sequence[Any],
    length: Any,
    reverse: bool = False,
    dim: int = 0,
) -> list[Tensor]:
    """Runs below Dynamo. It makes a loop operator if what is tracing knows one."""
    carries, rows, captures = ([*map(functorch.alive, x)] for x in (carries, rows, captures))
    operands = [*carries, *rows, *captures]
    if is_traced_for_us(operands) and not any(map(is_traceable_wrapper_subclass, operands)):
        numbers = (torch.SymFloat, torch.SymBool)
        captures = [guard_scalar(x) if isinstance(x, numbers) else x for x in captures]
        with contextlib.suppress(MustUnroll):
            return _traced(step, (carries, rows, captures), Order(run_loop, length, reverse), dim)

    def flat_step(args: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        outputs = list(step(*args, *captures))
        return outputs[: len(carries)], outputs[len(carries) :]

    return _python_loop(flat_step, carries, rows, length, reverse, dim)[0]


def _traced(step: Step, operands: Sequence[list[Any]], order: Order, dim: int) -> list[Tensor]:
    if transform := functorch.innermost():
        return transformed(transform, order, step, operands, dim)
    try:
        loop = TracedLoop(step, *operands)
    except ChangedCaptures as change:
        return _carrying(change, step, operands, order, dim)
    results = run_traced(loop, order.length, order.reverse, dim)
    keep_if_random(results, loop.graph.nodes)
    return results


def _carrying(
    change: ChangedCaptures, step: Step, operands: Sequence[list[Any]], order: Order, dim: int
) -> list[Tensor]:
    """Captures that the step changes in place, such as a batch norm's statistics, are carries."""
    (carries, rows, captures), changed = operands, change.positions
    tensors = [x for group in operands for x in group if isinstance(x, Tensor)]
    memory = [StorageWeakRef(x.untyped_storage()) for x in tensors]
    if any(memory.count(StorageWeakRef(captures[i].untyped_storage())) > 1 for i in changed):
        raise MustUnroll()
    others = [i for i in range(len(captures)) if i not in changed]

    def carrying_step(*args: Any) -> list[Tensor]:
        olds, states, now, fixed = split_by(args, map(len, (changed, carries, rows)))
        news = [(x if change.is_trained else x.detach()).clone() for x in olds]
        captured = dict(zip(changed + others, news + fixed))
        return news + list(step(*states, *now, *[captured[i] for i in sorted(captured)]))

    buffers = [captures[i] for i in changed]
    results = order(carrying_step, buffers + carries, rows, [captures[i] for i in others], dim=dim)
    for buffer, last in zip(buffers, results):
        # A batch norm saves its statistics, and its own update does not count as a change either.
        with contextlib.nullcontext() if change.is_trained else keeping_version(buffer):
            buffer.copy_(last if change.is_trained else last.detach())
    return results[len(changed) :]


def _python_loop(
    step: Callable[[Sequence[Tensor]], tuple[list[Tensor], Any]],
    carries: Sequence[Tensor],
    rows: Sequence[Tensor],
    length: int,
    reverse: bool,
    dim: int,
) -> tuple[list[Tensor], Any]:
    """The last carries and the stacked outputs, and one step's outputs for their structure."""
    slices = list(zip(*[x.unbind() for x in rows])) if rows else [()] * length
    if not slices:  # One step on made-up slices tells the shapes of the outputs.
        is_traced = torch.compiler.is_compiling()
        with contextlib.nullcontext() if is_traced else undoing_draws([*carries, *rows]):
            y = step([*carries, *[x.new_zeros(x.shape[1:]) for x in rows]])[1]
        stacks = [each.unsqueeze(dim).narrow(dim, 0, 0) for each in tensors_of(y)]
    else:
        outputs = []
        for now in reversed(slices) if reverse else slices:
            inputs = [*carries, *now]
            versions = versions_of(inputs)
            carries, y = step(inputs)
            if versions != versions_of(inputs):
                raise MutatingStep()
            outputs.append(tensors_of(y))
        stacks = [torch.stack(x[::-1] if reverse else x, dim).contiguous() for x in zip(*outputs)]
    return [x.clone(memory_format=torch.contiguous_format) for x in carries] + stacks, y


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    if torch.compiler.is_dynamo_compiling():
        return []
    return [x._version for x in tensors if not x.is_inference()]
