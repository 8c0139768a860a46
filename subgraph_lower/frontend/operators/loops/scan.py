"""The public `scan`. Dynamo traces this file, all but the marks and what runs a region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .. import exported
from ..lifting import Region, is_traced_for_us, lift, requiring_grad, runner
from . import checks
from .autograd import run_traced
from .step import MutatingStep, Step, TracedLoop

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
    carries, rows = _tensors(init), [x.movedim(dim, 0) for x in _tensors(xs)]

    def flat_step(args: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        count = len(carries)
        result = step(_filled(init, args[:count]), _filled(xs, args[count:]))
        return checks.check_result(init, result, dim), result[1]

    def region(untraced: bool = False) -> tuple[Any, Any]:
        if untraced:
            run = exported.loop if exported.stays_a_loop(length) else _python_loop
            results, y = run(flat_step, carries, rows, length, reverse, dim)
        else:
            nexts, y = flat_step(_first_step(carries, rows, length, reverse, dim))
            results = _all_steps(nexts + _tensors(y), len(carries), length, dim)
        return _filled(init, results[: len(carries)]), _filled(y, results[len(carries) :])

    if exported.is_exporting():
        return region(untraced=True)
    # Dynamo lifts no closure under a functorch transform.
    if not torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
        return region(untraced=True)
    return lift(_as_loop, region)  # type: ignore[no-any-return]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if leaf is not None]


def _filled(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """`tree` with these in place of its tensors."""
    leaves, spec = pytree.tree_flatten(tree)
    rest = list(tensors)
    return pytree.tree_unflatten([None if x is None else rest.pop(0) for x in leaves], spec)


@torch.compiler.allow_in_graph
def _first_step(carries: list[Tensor], rows: list[Tensor], *order: Any) -> list[Tensor]:
    slices = [x.new_empty_strided(x.shape[1:], x.stride()[1:]) for x in rows]
    return requiring_grad([carry.new_empty(carry.shape) for carry in carries] + slices)


@torch.compiler.allow_in_graph
def _all_steps(outputs: list[Tensor], carried: int, length: int, dim: int) -> list[Tensor]:
    stacks = [y.unsqueeze(dim) for y in outputs[carried:]]
    stacks = [
        y.expand([length if n == dim % y.dim() else -1 for n in range(y.dim())]) for y in stacks
    ]
    return [x.clone(memory_format=torch.contiguous_format) for x in outputs[:carried] + stacks]


def _as_loop(traced: Any) -> Callable[..., Any]:
    return runner(traced, _run_region)


def _run_region(module: fx.GraphModule, *operands: Any) -> Any:
    region = Region(module, operands, _first_step, _all_steps)
    carries, rows, length, reverse, dim = region.arguments
    count = len(carries) + len(rows)
    step = lambda *args: region.call(args[:count], args[count:])
    return region.finish(run_loop(step, carries, rows, region.captures, length, reverse, dim))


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
    operands = [*carries, *rows, *captures]
    if is_traced_for_us(operands) and not any(map(is_traceable_wrapper_subclass, operands)):
        numbers = (torch.SymFloat, torch.SymBool)
        captures = [guard_scalar(x) if isinstance(x, numbers) else x for x in captures]
        return run_traced(TracedLoop(step, carries, rows, captures), length, reverse, dim)

    def flat_step(args: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        outputs = list(step(*args, *captures))
        return outputs[: len(carries)], outputs[len(carries) :]

    return _python_loop(flat_step, carries, rows, length, reverse, dim)[0]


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
        y = step([*carries, *[x.new_zeros(x.shape[1:]) for x in rows]])[1]
        stacks = [each.unsqueeze(dim).narrow(dim, 0, 0) for each in _tensors(y)]
    else:
        outputs = []
        for now in reversed(slices) if reverse else slices:
            inputs = [*carries, *now]
            versions = _versions(inputs)
            carries, y = step(inputs)
            if versions != _versions(inputs):
                raise MutatingStep()
            outputs.append(_tensors(y))
        stacks = [torch.stack(x[::-1] if reverse else x, dim).contiguous() for x in zip(*outputs)]
    return [x.clone(memory_format=torch.contiguous_format) for x in carries] + stacks, y


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    if torch.compiler.is_dynamo_compiling():
        return []
    return [x._version for x in tensors if not x.is_inference()]
