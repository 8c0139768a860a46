"""Calls a function again and again from the same state, and collects all that each call did."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..report.runner import copy_of

Outcome = dict[str, Any]  # results, mutated tensors and gradients, by what a message calls them


class Experiment:
    """The user's arguments, parameters, buffers and random state are left as they were."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], grad: bool | None):
        self.function, self._args, self._grad = function, tuple(args), grad

    def arguments(self, widen: bool = False) -> tuple[Any, ...]:
        """Fresh copies. A tensor that is passed twice is copied once."""
        made: dict[int, Tensor] = {}

        def fresh(tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                new = _widened(copy_of(tensor)) if widen else copy_of(tensor)
                if tensor.requires_grad or (self._grad and _is_inexact(tensor)):
                    new.requires_grad_()
                    new = new if tensor.is_leaf else new.clone()  # only a leaf cannot be mutated
                made[id(tensor)] = new
            return made[id(tensor)]

        copied: tuple[Any, ...] = pytree.tree_map_only(Tensor, fresh, self._args)
        return copied

    def grad_mode(self) -> Any:
        return torch.set_grad_enabled(torch.is_grad_enabled() if self._grad is None else self._grad)

    def outcome(self, call: Callable[..., Any]) -> Outcome:
        """What `call`, which stands for the function, does."""
        return self._observe(call, self.function, self.arguments())

    def precise_outcome(self) -> Outcome:
        """The outcome in float64, or nothing if the function does not run in float64."""
        for mode in (InFloat64, contextlib.nullcontext):
            with contextlib.suppress(Exception):
                function = self.function
                if isinstance(function, torch.nn.Module):
                    function = copy.deepcopy(function).double()
                return self._observe(function, function, self.arguments(widen=True), mode)
        return {}

    def _observe(
        self, call: Any, owner: Any, args: Sequence[Any], mode: Any = contextlib.nullcontext
    ) -> Outcome:
        inputs = {f"args{path}": x for path, x in _named_leaves(args) if isinstance(x, Tensor)}
        state = _state_of(owner)
        inputs.update(state)
        with _restoring(state), torch.random.fork_rng(_gpus(inputs)), self.grad_mode():
            with mode():
                results = {f"result{path}": x for path, x in _named_leaves(call(*args))}
            after = {f"{name} after the call": x for name, x in inputs.items()}
            values = pytree.tree_map_only(Tensor, copy_of, {**results, **after})
            return {**values, **_gradients(results, inputs)}


def _named_leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    return ((pytree.keystr(path), leaf) for path, leaf in pytree.tree_leaves_with_path(tree))


def _state_of(function: Any) -> dict[str, Tensor]:
    """The tensors of a module, or those that a function's closure holds, directly or in modules."""
    holders = {"self": getattr(function, "__self__", function)}
    if code := getattr(function, "__code__", None):
        holders.update({n: function.__globals__.get(n) for n in _global_names(code)})
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it has no value yet
                holders[name] = cell.cell_contents
    state: dict[str, Tensor] = {}
    for name, holder in holders.items():
        if isinstance(holder, torch.nn.Module):
            state.update([*holder.named_parameters(name), *holder.named_buffers(name)])
        elif isinstance(holder, Tensor):
            state[name] = holder
    return state


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Counting those in inner functions, such as a `score_mod`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


@contextlib.contextmanager
def _restoring(state: dict[str, Tensor]) -> Iterator[None]:
    # Not by version: batch norm updates its statistics without counting that as a change.
    before = [(tensor, tensor.detach().clone()) for tensor in state.values()]
    try:
        yield
    finally:
        for tensor, value in before:
            if tensor.layout == torch.strided and not torch.equal(tensor, value):
                tensor.data.copy_(value)


def _gpus(tensors: dict[str, Tensor]) -> list[torch.device]:
    return list({tensor.device for tensor in tensors.values() if tensor.is_cuda})


def _gradients(results: Outcome, inputs: dict[str, Tensor]) -> Outcome:
    outputs = [x for x in results.values() if isinstance(x, Tensor) and x.requires_grad]
    wanted = {name: x for name, x in inputs.items() if x.requires_grad}
    if not torch.is_grad_enabled() or not outputs or not wanted:
        return {}
    seeds = []
    for number, result in enumerate(results.values()):
        if isinstance(result, Tensor) and result.requires_grad:
            # Exact in every dtype, so that the float64 run starts from the same numbers.
            seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(number))
            seeds.append(((seed * 32).round() / 32).to(result.device, result.dtype))
    found = torch.autograd.grad(outputs, list(wanted.values()), seeds, allow_unused=True)
    return {
        f"the gradient of {name}": torch.zeros_like(x) if gradient is None else gradient
        for (name, x), gradient in zip(wanted.items(), found)
    }


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _widened(tensor: Tensor) -> Tensor:
    if not _is_inexact(tensor):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


class InFloat64(TorchFunctionMode):
    """Widens captured and new tensors too. An explicit cast still rounds, as in a kernel."""

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, _widened, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return _widened(result) if isinstance(result, Tensor) else result
