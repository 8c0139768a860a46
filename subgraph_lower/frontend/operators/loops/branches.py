"""Trains through a `cond` in a step whose branches draw random numbers.

torch's backward runs the branch again, and would get other numbers. Here the forward keeps them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ....lowering.nodes import example
from ..associative_scan.autograd import outside_checkpoints, snapshot
from .graph import StepGraph, is_random, split_by
from .step import MustUnroll, Step, TracedLoop

__all__ = ["cond_keeping_draws"]


def cond_keeping_draws(
    predicate: Any, branches: Sequence[Step], operands: Sequence[Any]
) -> Sequence[Tensor] | None:
    """None if neither branch draws."""
    traced = [TracedLoop(branch, (), (), operands) for branch in branches]
    if not any(is_random(node) for each in traced for node in each.graph.nodes):
        return None
    for graph in (each.graph for each in traced):
        if not all(map(graph.has_fixed_shape, _drawn(graph))):
            raise MustUnroll()
    results: Sequence[Tensor] = _Cond.apply(traced, predicate, *operands)
    return results


def _drawn(graph: StepGraph) -> list[fx.Node]:
    """The tensors that its random operators give."""
    source = lambda node: node.args[0] if node.target is operator.getitem else node
    return [x for x in graph.nodes if is_random(source(x)) and isinstance(example(x), Tensor)]


def _choose(predicate: Any, run: Callable[..., list[Tensor]], operands: Sequence[Any]) -> Any:
    """Of `run(0, operands)` and `run(1, operands)`. torch refuses aliases, and unequal strides."""
    copy = lambda x: x.clone(memory_format=torch.contiguous_format)
    branches = (lambda *args, n=n: tuple(map(copy, run(n, args))) for n in range(2))
    with outside_checkpoints():
        return torch.ops.higher_order.cond(predicate, *branches, tuple(operands))


class _Cond(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, branches: Sequence[TracedLoop], predicate: Any, *operands: Any
    ) -> tuple[Tensor, ...]:
        graphs = [each.graph for each in branches]

        def run(taken: int, args: Sequence[Any]) -> list[Tensor]:
            """The results, and then both branches' draws, with zeros for those not made."""
            own, other = graphs[taken], graphs[1 - taken]
            wanted = own.outputs + _drawn(own)
            values = own.evaluate(dict(zip(own.inputs, args)), wanted + own.effects)
            results, drawn, _ = split_by(values, [len(own.outputs), len(_drawn(own))])
            known = dict(zip(other.inputs, args))
            zeros = [
                torch.zeros(other.shape_of(x, known), dtype=y.dtype, device=y.device)
                for x, y in zip(_drawn(other), example(_drawn(other)))
            ]
            return results + (zeros + drawn if taken else drawn + zeros)

        results, drawn = split_by(_choose(predicate, run, operands), [len(graphs[0].outputs)])
        kept = [predicate, *operands, *drawn]
        ctx.branches, ctx.numbers = branches, [None if isinstance(x, Tensor) else x for x in kept]
        ctx.save_for_backward(*[snapshot(x) if isinstance(x, Tensor) else None for x in kept])
        is_trained = map(operator.or_, *[each.is_trained for each in branches])
        ctx.mark_non_differentiable(*[y for y, flag in zip(results, is_trained) if not flag])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        predicate, *kept = (n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers))
        needed = ctx.needs_input_grad[2:]
        wanted = [i for i, flag in enumerate(needed) if flag]
        given = {i: x.clone() for i, x in enumerate(grads) if x is not None}
        joints = [each.traced(list(given), wanted) for each in ctx.branches] if given else []
        counts = [len(needed), *(len(_drawn(each.graph)) for each in ctx.branches)]

        def run(taken: int, args: Sequence[Any]) -> list[Tensor]:
            graph, joint = ctx.branches[taken].graph, joints[taken]
            operands, *drawn, cotangents = split_by(args, counts)
            twins, known = graph.twins_in(joint), dict(zip(joint.inputs, operands + cotangents))
            known |= zip(map(twins.__getitem__, _drawn(graph)), drawn[taken])
            gradients: list[Tensor] = joint.evaluate(known, joint.outputs[len(graph.outputs) :])
            return gradients

        found = dict(
            zip(wanted, _choose(predicate, run, [*kept, *given.values()]) if given else ())
        )
        return None, None, *map(found.get, range(len(needed)))
