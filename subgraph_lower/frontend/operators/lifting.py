"""Gets a user's function through Dynamo as a graph, with all that it captures as operands.

The function runs inside a region, between two marks: one makes up its arguments, and the other
turns its results into those of the whole loop. Dynamo learns shapes from the marks, and never sees
a loop. When the graph runs, or AOTAutograd traces it, the region is handed to a function of ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.tracing import InstructionTranslator, is_fake, lift

__all__ = ["Region", "is_traced_for_us", "lift", "requiring_grad", "runner"]


class Region:
    """A traced region, and the values that it is called with."""

    def __init__(self, module: fx.GraphModule, operands: Sequence[Any], *marks: Any) -> None:
        self._module, self._nodes = module, list(module.graph.nodes)
        self._opening, self._closing = (
            next(node for node in self._nodes if node.target is mark) for mark in marks
        )
        self._has_grad = torch.is_grad_enabled()
        self._given = dict(zip(module.graph.find_nodes(op="placeholder"), operands))
        returned: Any = self._closing.args[0]
        self._captured = [
            node
            for node in self._given
            if node in returned
            or set(node.users) - {self._opening, self._closing}
            or not isinstance(node.meta.get("example_value"), Tensor)
        ]
        self.captures = [self._given[node] for node in self._captured]
        self.arguments: Any = self._run(self._given, self._opening)  # those of the first mark

    def call(self, made_up: Sequence[Any], captures: Sequence[Any]) -> Any:
        """What the user's function returns, given these in place of the first mark's results."""
        known = {**self._given, **dict(zip(self._captured, captures)), self._opening: made_up}
        # Dynamo records no `enable_grad`, such as that of `torch.func.grad`, if it changes nothing.
        with torch.set_grad_enabled(self._has_grad or torch.is_grad_enabled()):
            return self._run(known, self._closing)[0]

    def finish(self, results: Sequence[Any]) -> Any:
        """What the region returns, given these in place of the second mark's results."""
        start = self._nodes.index(self._closing)
        return self._run({**self._given, self._closing: results}, self._nodes[-1], start)[0]

    def _run(self, known: dict[fx.Node, Any], stop: fx.Node, start: int = 0) -> Any:
        """Interpreting a graph, unlike calling it, passes the user's lines on to what is traced."""
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        interpreter.env = values = dict(known)
        for node in self._nodes[start : self._nodes.index(stop)]:
            if node not in values:
                values[node] = self.evaluate(interpreter, node)
        return interpreter.fetch_args_kwargs_from_env(stop)[0]

    def evaluate(self, interpreter: fx.Interpreter, node: fx.Node) -> Any:
        return interpreter.run_node(node)


def runner(region: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """What to call with a region's operands. If Dynamo could not trace it, it is still Python."""
    if isinstance(region, fx.GraphModule):
        return functools.partial(run, region)
    return functools.partial(region, untraced=True)


def requiring_grad(tensors: list[Tensor]) -> list[Tensor]:
    """Dynamo drops the backward of an `autograd.Function` whose inputs seem to need no gradient."""
    if not torch.is_grad_enabled():
        return tensors
    return [
        x.requires_grad_().clone() if x.is_floating_point() or x.is_complex() else x
        for x in tensors
    ]


def is_traced_for_us(values: Sequence[Any]) -> bool:
    """Whether a graph is being made of these, for a backend that can run our loops.

    Inductor has no code for them, and aot_eager runs them with other strides than were traced.
    """
    try:
        backend = InstructionTranslator.current_tx().output.compiler_fn.__name__
    except AttributeError:  # Something other than Dynamo is tracing.
        backend = ""
    is_traced = any(is_fake(value) for value in values if isinstance(value, Tensor))
    return is_traced and not backend.startswith(("inductor", "aot_eager"))
