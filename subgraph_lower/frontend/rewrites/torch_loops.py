"""Sends torch's own loop operators through ours, ahead of AOTAutograd.

Its backward for `associative_scan` takes memory that is quadratic in the length, and in some
versions silently drops the gradient that flows from one leaf to another. That for `scan` keeps all
of every step. That for `while_loop` is wrong with no trips, or with a carry that starts constant.
That for `cond` draws new random numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx

from ...compat.functorch import is_transforming
from ..dynamo_nodes import value_of
from ..operators.associative_scan.dispatch import scan
from ..operators.loops.branches import cond_keeping_draws
from ..operators.loops.scan import run_loop
from ..operators.loops.step import MutatingStep, is_in_a_step
from ..operators.loops.while_loop import differentiable_while_loop
from .context import Context

__all__ = ["reroute_loops"]


def reroute_loops(graph_module: fx.GraphModule, context: Context) -> None:
    """Reroutes the loops in a Dynamo graph and its subgraphs, in place."""
    for module in list(graph_module.modules()):
        if isinstance(module, fx.GraphModule):
            # Keywords name the operands that the loop writes to, which only torch's can do.
            nodes = [x for x in module.graph.nodes if x.target in _REROUTED]
            for node in (node for node in nodes if not any(node.kwargs.values())):
                with module.graph.inserting_before(node):
                    rerouted = module.graph.call_function(_REROUTED[node.target], node.args)
                node.replace_all_uses_with(rerouted, propagate_meta=True)
                module.graph.erase_node(node)
            if nodes:
                module.recompile()


def _interpreted(module: fx.GraphModule) -> Callable[..., list[Any]]:
    return lambda *args: pytree.tree_leaves(fx.Interpreter(module).run(*args))


def _associative_scan(
    combine_fn: fx.GraphModule, xs: Sequence[Tensor], captures: Sequence[Any]
) -> tuple[Tensor, ...]:
    def step(left: Sequence[Tensor], right: Sequence[Tensor], *captured: Any) -> list[Tensor]:
        return _interpreted(combine_fn)(*left, *right, *captured)

    return tuple(scan(step, xs, captures, dim=0, reverse=False))


def _scan(
    step: fx.GraphModule, init: Sequence[Tensor], xs: Sequence[Tensor], captures: Sequence[Any]
) -> Sequence[Tensor]:
    return run_loop(_interpreted(step), init, xs, captures, xs[0].size(0))


def _map(body: fx.GraphModule, xs: Sequence[Tensor], captures: Sequence[Any]) -> Sequence[Tensor]:
    try:
        return _scan(body, (), xs, captures)
    except MutatingStep:
        return torch.ops.higher_order.map_impl(body, xs, captures)  # type: ignore[no-any-return]


def _while_loop(
    test: fx.GraphModule, body: fx.GraphModule, carries: Sequence[Any], captures: Sequence[Any]
) -> Sequence[Any]:
    operands = [*carries, *captures]
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in operands)
    if trains and all(isinstance(carry, Tensor) for carry in carries):  # Dynamo allows no others.
        return differentiable_while_loop(_interpreted(test), _interpreted(body), carries, captures)
    return torch.ops.higher_order.while_loop(test, body, carries, captures)  # type: ignore


def _cond(predicate: Any, *rest: Any) -> Sequence[Any]:
    *branches, operands = rest
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in operands)
    if trains and is_in_a_step() and not is_transforming() and all(map(_gives_tensors, branches)):
        results = cond_keeping_draws(predicate, list(map(_interpreted, branches)), operands)
        if results is not None:
            return results
    return torch.ops.higher_order.cond(predicate, *rest)  # type: ignore[no-any-return]


def _gives_tensors(module: fx.GraphModule) -> bool:
    results = pytree.tree_leaves(module.graph.output_node().args)
    return all(isinstance(value_of(each), Tensor) for each in results)


_REROUTED: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.associative_scan: _associative_scan,
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.scan: _scan,
    torch.ops.higher_order.map_impl: _map,
    torch.ops.higher_order.while_loop: _while_loop,
}
