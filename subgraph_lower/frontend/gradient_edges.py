"""Gives a compiled function the edges in autograd's graph that eager's operators would have.

AOTAutograd's node has an edge to an input that gets no gradient, unless tracing saw that it is not
a leaf. And the node that refuses a second derivative has edges only to some saved tensors, so the
engine skips it for any other tensor, and that term of the gradient is lost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..lowering.nodes import is_ordinary

Function = Callable[..., Any]


class Edges(NamedTuple):
    """By position, the inputs that need a gradient, and those of them that never get one."""

    trained: tuple[int, ...] = ()
    cut: tuple[int, ...] = ()

    @classmethod
    def of(cls, inputs: Sequence[Any], facts: Any, backward: fx.GraphModule) -> Edges:
        """`facts` is AOTAutograd's metadata."""
        trained = tuple(n for n, x in enumerate(inputs) if getattr(x, "requires_grad", False))
        gradients: Any = backward.graph.output_node().args[0]
        is_one_to_one = len(gradients) == len(facts.input_info) == len(inputs) and all(
            is_ordinary(inputs[number]) for number in trained
        )
        if not is_one_to_one or not any(gradients):
            return cls(trained)
        # Gradients reach what is changed, or returned as a view, outside the node.
        outside = {each.base_idx for each in facts.output_info if "input" in each.output_type.name}
        outside.update(
            n for n, use in enumerate(facts.input_info) if use.mutates_data or use.mutates_metadata
        )
        return cls(trained, tuple(n for n in trained if not gradients[n] and n not in outside))

    def around(self, function: Function) -> Function:
        trained, cut = self
        if not trained:
            return function
        refuses = False

        def call(*args: Any) -> Any:
            nonlocal refuses
            if cut:
                args = _detached(args, cut)
            # A node can name its leaves at any time, and other inputs must be noted now.
            if refuses and not (noted := [args[n] for n in trained if not args[n].is_leaf]):
                return function(*args)
            with torch.enable_grad():
                anchor = _Anchor.apply(*(noted if refuses else [args[n] for n in trained]))
            results = function(*args)
            if node := anchor.grad_fn and _compiled_node((*results, *args), anchor.grad_fn):
                node.anchor = anchor
                if not refuses:
                    _refuse_second_derivatives(node._forward_cls)
                    refuses = True
            return results

        return call


def _detached(args: Sequence[Any], numbers: Sequence[int]) -> tuple[Any, ...]:
    """Leaves too. No gradient would arrive there, but their hooks would be called, with None."""
    changed = list(args)
    for number in numbers:
        changed[number] = changed[number].detach()
    return tuple(changed)


def _compiled_node(values: Iterable[Any], earlier: Any) -> Any:
    """AOTAutograd's, among those that were made for these values after the node `earlier`."""
    for value in values:
        pending = [getattr(value, "grad_fn", None)]
        while pending:
            if (node := pending.pop()) and node._sequence_nr() > earlier._sequence_nr():
                if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
                    return node
                pending += [each for each, _ in node.next_functions]
    return None


def _refuse_second_derivatives(compiled: Any) -> None:
    """`compiled` is the `autograd.Function` that AOTAutograd made for this graph alone."""
    original = compiled.backward

    def backward(ctx: Any, *given: Any) -> Any:
        gradients = original(ctx, *given)
        if not torch.is_grad_enabled():
            return gradients
        inputs = [getattr(node, "variable", None) for node, _ in ctx.next_functions]
        return _Refusal.apply(len(gradients), *gradients, *inputs, getattr(ctx, "anchor", None))

    compiled.backward = staticmethod(torch.compiler.disable(backward))


class _Anchor(torch.autograd.Function):
    """An empty tensor that depends on its inputs, and keeps none of their memory."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


class _Refusal(torch.autograd.Function):
    """The first `count` values, which now depend on all of them, and cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, count: int, *values: Any) -> Any:
        return tuple(each if each is None else each.detach() for each in values[:count])

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        raise RuntimeError(
            "torch.compile does not support double backward, as a gradient penalty needs. Call "
            "the uncompiled function for the gradient that you take with create_graph=True."
        )
