"""A step as Dynamo sees it, between marks that make up its arguments and the loop's results."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ....compat import functorch
from ....compat.tracing import innermost_function_mode, is_fake, when_dynamo_stops
from ..lifting import Region, requiring_grad
from .picks import Picks
from .step import is_inexact

__all__ = ["StepRegion", "all_steps", "first_step"]

_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv, operator.neg}
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge}


@torch.compiler.allow_in_graph
def first_step(carries: list[Tensor], rows: list[Tensor], *order: Any) -> list[Tensor]:
    _start_picking()
    if (transform := functorch.innermost()) is None:
        carries, rows = ([*map(_without_value, each)] for each in (carries, rows))
        slices = [x.new_empty_strided(x.shape[1:], x.stride()[1:]) for x in rows]
        return requiring_grad([carry.new_empty(carry.shape) for carry in carries] + slices)
    # Dynamo takes a derivative for zero if the result does not seem to depend on the operand.
    inputs = [carry.clone() for carry in carries] + [x.sum(0, dtype=x.dtype) for x in rows]
    with functorch.requiring_grad_in_place():
        return requiring_grad(inputs) if transform.kind == "Grad" else inputs


@torch.compiler.allow_in_graph
def all_steps(outputs: list[Tensor], carried: int, length: int, dim: int) -> list[Tensor]:
    _stop_picking()
    if functorch.depth():  # In a later step, each output may depend on any carry.
        total = sum(x.sum().real for x in outputs[:carried] if is_inexact(x))
        outputs = [(y + total).to(y.dtype) if is_inexact(y) else y for y in outputs]
    stacks = [y.unsqueeze(dim) for y in outputs[carried:]]
    stacks = [
        y.expand([length if n == dim % y.dim() else -1 for n in range(y.dim())]) for y in stacks
    ]
    return [x.clone(memory_format=torch.contiguous_format) for x in outputs[:carried] + stacks]


def _without_value(x: Tensor) -> Tensor:
    """Torch knows the value of `torch.tensor(0)`, and would make a constant of its `new_empty`."""
    if getattr(x, "constant", None) is None:
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _start_picking() -> None:
    """Dynamo does not know of the mode. It only runs each operator under it, to learn its shape."""
    Picks().__enter__()  # type: ignore[no-untyped-call]
    when_dynamo_stops(_stop_picking)  # for a graph break


def _stop_picking() -> None:
    if isinstance(mode := innermost_function_mode(), Picks):
        mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]


class StepRegion(Region):
    """A captured float stays a tensor if the step only does arithmetic with it.

    One graph then serves all its values. Any other float is a constant of the step.
    """

    def __init__(self, module: fx.GraphModule, operands: Sequence[Any]) -> None:
        self._floats: set[fx.Node] = set()  # whose values are tensors here
        levels = [x.args[at] for x in module.graph.nodes if (at := _level_argument(x))]
        self._first_level: Any = min(levels, default=0)  # type: ignore[type-var]
        self._shift = 0
        super().__init__(module, operands, first_step, all_steps)

    def step(self, *args: Any) -> Any:
        """Takes the carries, the rows and the captures."""
        count = len(args) - len(self.captures)
        # The transforms within the step may now be under more or fewer others than Dynamo saw.
        self._shift = functorch.depth() + 1 - self._first_level
        with Picks() if any(map(is_fake, args)) else contextlib.nullcontext():
            return self.call(args[:count], args[count:])

    def evaluate(self, interpreter: fx.Interpreter, node: fx.Node) -> Any:
        args, _ = interpreter.fetch_args_kwargs_from_env(node)
        target: Any = node.target
        if at := _level_argument(node):
            return target(*args[:at], args[at] + self._shift, *args[at + 1 :])
        value: Any = node.meta.get("example_value")
        if target == "item" and _is_known_float(value) and is_fake(args[0]):
            if not _is_only_arithmetic(node):
                return guard_scalar(value)
            self._floats.add(node)
            return args[0]
        if self._floats.isdisjoint(node.all_input_nodes):
            return interpreter.run_node(node)
        if not isinstance(value, Tensor):
            self._floats.add(node)
            return interpreter.run_node(node)
        # A Python number never widens the tensor that it meets, and is not rounded to its dtype.
        (other,) = (x for x, source in zip(args, node.args) if source not in self._floats)
        dtype = torch.result_type(other, 1.0)
        wide = dtype if target in _COMPARISONS else torch.promote_types(dtype, torch.float32)
        with interpreter._set_current_node(node):
            return target(*[x.to(wide) for x in args]).to(value.dtype)


def _level_argument(node: fx.Node) -> int | None:
    return functorch.LEVEL_ARGUMENTS.get(getattr(node.target, "__name__", ""))


def _is_known_float(value: Any) -> bool:
    return isinstance(value, torch.SymFloat) and value.node.hint is not None


def _is_only_arithmetic(number: fx.Node) -> bool:
    def is_fine(user: fx.Node) -> bool:
        value = user.meta.get("example_value")
        if isinstance(value, Tensor):
            return user.target in _ARITHMETIC | _COMPARISONS
        is_float = isinstance(value, torch.SymFloat) and user.target in _ARITHMETIC
        return is_float and _is_only_arithmetic(user)

    return all(map(is_fine, number.users))
