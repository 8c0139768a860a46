"""The two operators that every counted loop becomes. Neither is differentiable itself.

    steps(step, carries, xs, captures, length, reverse, chunk, dims)
        -> (*last_carries, *ys, *kept)

runs `step(*carries, *x_t, *captures) -> (*next_carries, *y_t)` for the `length` rows of each of
`xs`, from the last row if `reverse`. Row t of each of `ys` belongs to row t of `xs` either way. If
`chunk` is not 0, `kept` has a tensor for each carry, whose row c is that carry before trip
`c * chunk`. Trips count from 0 in the order in which they run.

    steps_back(advance, back, kept, carries, xs, captures, length, reverse, chunk, dims)
        -> (*last_carries, *ys)

retraces such a loop, given its `length`, `reverse` and `chunk`. For each chunk from the last to
the first, `advance(*states, *x_t, *captures) -> next_states` computes the states before each of its
trips, starting from that row of `kept`. Then `back(*carries, *states, *x_t, *captures) ->
(*next_carries, *y_t)` runs over those trips from the last to the first.

- `length` may be symbolic, and may be 0. Any of the lists may be empty. Captures are tensors and
  SymInts. Operands have any strides, and may alias each other. Results alias nothing.
- The subgraphs are functional. Their outputs are tensors with any strides, and may be their inputs
  or each other. Their carries and states are contiguous, and their other inputs are laid out as
  the rows of `xs` and the captures are.
- The last carries and `kept` are contiguous, and so is `ys[i].movedim(0, dims[i])`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, track_tensor_tree
from torch.utils.checkpoint import (
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
)

from .... import drivers
from ....compat.operators import (
    DispatchKey,
    HigherOrderOperator,
    autograd_not_implemented,
    redirect_to_mode,
)
from ....compat.tracing import FakeTensorMode
from ....lowering.nodes import example
from .graph import StepGraph

__all__ = ["steps", "steps_back"]


class _LoopOperator(HigherOrderOperator):
    def __init__(self, name: str, driver: Callable[..., Any], fake: Callable[..., Any]) -> None:
        super().__init__(name, cacheable=True)
        self._driver, self._fake = driver, fake
        self.py_impl(DispatchKey.CompositeExplicitAutograd)(self._run)
        self.py_impl(DispatchKey.Autograd)(autograd_not_implemented(self, deferred_error=True))
        self.py_impl(FakeTensorMode)(self._run_fake)
        self.py_impl(ProxyTorchDispatchMode)(self._record)
        self.py_functionalize_impl(self._functionalize)
        for checkpointing in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
            redirect_to_mode(self, checkpointing)

    def __call__(self, *args: Any) -> Any:
        is_lazy = lambda x: isinstance(x, Tensor) and (x.is_conj() or x.is_neg())
        resolved = lambda x: x.resolve_conj().resolve_neg() if is_lazy(x) else x
        lists = (list(map(resolved, x)) if isinstance(x, (list, tuple)) else x for x in args)
        return super().__call__(*lists)

    def _run(self, *args: Any) -> Any:
        runnable = [StepGraph(x).run if isinstance(x, fx.GraphModule) else x for x in args[:-1]]
        carries, _, captures, length = args[-7:-3]
        first = len(carries)  # The outputs follow the carries.
        step = [StepGraph(x) for x in args[:2] if isinstance(x, fx.GraphModule)][-1]
        known = dict(zip(step.inputs, carries)) | dict(zip(step.inputs[::-1], captures[::-1]))
        ys = [] if length else step.outputs[first:]
        rows = [(step.shape_of(y, known), example(y).dtype, example(y).device) for y in ys]
        results = self._driver(*runnable, rows)
        for n, dim in enumerate(args[-1], first):
            results[n] = results[n].movedim(0, dim).contiguous().movedim(dim, 0)
        return tuple(results)

    def _run_fake(self, mode: FakeTensorMode, *args: Any) -> Any:
        with mode:
            return self._fake(*args)

    def _record(self, mode: Any, *args: Any) -> Any:
        tracer = mode.tracer
        for module in (arg for arg in args if isinstance(arg, fx.GraphModule)):
            tracer.root.register_module(tracer.get_fresh_qualname("step"), module)
        proxies = pytree.tree_map(tracer.unwrap_proxy, args)
        proxy = tracer.create_proxy("call_function", self, proxies, {}, name="steps")
        return track_tensor_tree(self(*args), proxy, constant=None, tracer=tracer)

    def _functionalize(self, context: Any, *args: Any) -> Any:
        unwrapped = context.unwrap_tensors(args)
        with context.redispatch_to_next():
            return context.wrap_tensors(self(*unwrapped))


def _empty_stack(row: Tensor, length: Any, dim: int = 0) -> Tensor:
    """Room for `length` such rows, which is contiguous once axis 0 has moved to `dim`."""
    shape = [*row.shape[:dim], length, *row.shape[dim:]]
    return torch.empty(shape, dtype=row.dtype, device=row.device).movedim(dim, 0)


def _fake_steps(
    step: fx.GraphModule,
    carries: Sequence[Tensor],
    xs: Sequence[Tensor],
    captures: Sequence[Any],
    length: Any,
    reverse: bool,
    chunk: int,
    dims: Sequence[int],
) -> tuple[Tensor, ...]:
    rows = example(step.graph.output_node().args[0])[len(carries) :]
    stacks = [_empty_stack(row, length, dim) for row, dim in zip(rows, dims, strict=True)]
    ys = [y.new_empty_strided(y.shape, y.stride()) for y in stacks]  # which are not views
    kept = [_empty_stack(carry, (length + chunk - 1) // chunk) for carry in carries if chunk]
    # `new_empty` of a tensor whose value torch knows is a constant too, of whatever was in memory.
    lasts = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in carries]
    return *lasts, *ys, *map(torch.empty_like, kept)


def _fake_steps_back(
    advance: fx.GraphModule, back: fx.GraphModule, kept: Sequence[Tensor], *rest: Any
) -> tuple[Tensor, ...]:
    carries, xs, captures, length, reverse, _, dims = rest
    return _fake_steps(back, carries, xs, captures, length, reverse, 0, dims)


steps = _LoopOperator("subgraph_lower_steps", drivers.steps, _fake_steps)
steps_back = _LoopOperator("subgraph_lower_steps_back", drivers.steps_back, _fake_steps_back)
