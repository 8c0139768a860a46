"""The levels of `torch.func`, which an operator has to unwrap if it has a rule of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import pyfunctorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._functorch.vmap import restore_vmap as vmap_where_batched
from torch.autograd.forward_ad import _set_fwd_grad_enabled

__all__ = [
    "LEVEL_ARGUMENTS",
    "Transform",
    "alive",
    "depth",
    "has_dual_level",
    "innermost",
    "is_batched",
    "is_transforming",
    "is_wrapped",
    "requiring_grad_in_place",
    "suspended",
    "unwrapped",
    "vmap_where_batched",
]

# Dynamo records these with the level as a constant, at this position.
LEVEL_ARGUMENTS = {
    "_add_batch_dim": 2,
    "_remove_batch_dim": 1,
    "_unwrap_for_grad": 1,
    "_wrap_for_grad": 1,
}

is_transforming = torch._C._are_functorch_transforms_active
suspended = pyfunctorch.temporarily_clear_interpreter_stack


def has_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_batched(tensor: Tensor) -> bool:
    return _functorch.is_legacy_batchedtensor(tensor) or _functorch.is_batchedtensor(tensor)


def is_wrapped(tensor: Tensor) -> bool:
    return _functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def depth() -> int:
    return len(_functorch.get_interpreter_stack() or ())


def alive(value: Any) -> Any:
    """Without the wrappers of transforms that have ended."""
    while isinstance(value, Tensor) and (inner := _functorch.unwrap_if_dead(value)) is not value:
        value = inner
    return value


def unwrapped(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


@contextlib.contextmanager
def requiring_grad_in_place() -> Iterator[None]:
    before = _functorch.get_inplace_requires_grad_allowed()
    _functorch.set_inplace_requires_grad_allowed(True)
    try:
        yield
    finally:
        _functorch.set_inplace_requires_grad_allowed(before)


def innermost() -> Transform | None:
    return Transform(pyfunctorch.retrieve_current_functorch_interpreter()) if depth() else None


class Transform:
    def __init__(self, interpreter: Any) -> None:
        self._interpreter, self._level = interpreter, interpreter.level()
        self.kind: str = interpreter.key().name  # "Vmap", "Grad", "Jvp" or "Functionalize"
        self.outside = interpreter.lower  # for a block that runs as its caller would

    def batch(self) -> tuple[Any, str]:
        """Its size, and how it draws numbers."""
        return self._interpreter.batch_size(), self._interpreter.randomness()

    def unbatched(self, value: Any) -> tuple[Any, int | None]:
        is_tensor = isinstance(value, Tensor)
        return _functorch._unwrap_batched(value, self._level) if is_tensor else (value, None)

    def batched(self, tensor: Tensor, axis: int | None) -> Tensor:
        return tensor if axis is None else _functorch._add_batch_dim(tensor, axis, self._level)

    def lifted(self, values: Sequence[Any]) -> list[Any]:
        """As this derivative sees them: a tensor from outside it is a constant."""
        return list(self._interpreter.lift(tuple(values), {})[0])

    def plain(self, value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return _functorch._unwrap_for_grad(value, self._level) if is_tensor else value

    def primal_and_tangent(self, value: Any) -> tuple[Any, Tensor | None]:
        parts = torch._unpack_dual(value, 0) if isinstance(value, Tensor) else (value, None)
        return self.plain(parts[0]), self.plain(parts[1])

    def dual(self, primal: Tensor, tangent: Tensor | None = None) -> Tensor:
        wrap = lambda x: _functorch._wrap_for_grad(x, self._level)
        return wrap(primal) if tangent is None else torch._make_dual(wrap(primal), wrap(tangent), 0)

    def differentiate(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        operands: Sequence[Any],
        kept: int,
    ) -> Sequence[Tensor]:
        """`forward(*operands)` runs outside, so the outer transforms see all that it does.

        `backward(operands, results, grads)` gets the last `kept` results. It gives a gradient or
        None for each operand.
        """

        class Rule(torch.autograd.function._SingleLevelFunction):
            @staticmethod
            def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
                plain = list(map(self.plain, inputs))
                with torch.enable_grad(), _set_fwd_grad_enabled(True), self.outside():
                    results = forward(*plain)
                results = tuple(map(self.dual, results))
                ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
                tensors = [x if isinstance(x, Tensor) else None for x in inputs]
                ctx.save_for_backward(*tensors, *results[len(results) - kept :])
                ctx.set_materialize_grads(False)
                return results

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
                saved = ctx.saved_tensors
                inputs = [n if x is None else x for x, n in zip(saved, ctx.numbers)]
                return tuple(backward(inputs, saved[len(inputs) :], grads))

        with enable_single_level_autograd_function():
            results: Sequence[Tensor] = Rule.apply(*operands)  # type: ignore[attr-defined]
        return results
