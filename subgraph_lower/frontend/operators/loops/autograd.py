"""A differentiable loop. Its backward is one more loop, over the derivative of the step.

The forward offers every small value of the step as a further output. The backward, which alone
knows which gradients arrive, takes those that it needs, and the rest are dropped as dead code.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ....lowering.nodes import example, size_hint
from ..associative_scan.autograd import snapshot
from .graph import Layout, StepGraph, elements, trace
from .operators import steps, steps_back
from .saving import choose_saved, chunk_for, may_be_saved, stacking_limit
from .step import TracedLoop

__all__ = ["Tape", "run_traced"]


def run_traced(loop: TracedLoop, length: Any, reverse: bool, dim: int = 0) -> list[Tensor]:
    """The last carries, and then the outputs, stacked along `dim`."""
    rows = example(loop.graph.outputs[loop.carried :])
    dims = [dim % (row.dim() + 1) for row in rows]
    if any(loop.is_trained):
        results = _Differentiated.apply(Tape(loop, length, reverse, dims), *loop.operands)
    else:
        with torch.no_grad():
            results = steps(loop.graph.module, *loop.split(loop.operands), length, reverse, 0, dims)
    stacks = [y.movedim(0, at) if at else y for y, at in zip(results[loop.carried :], dims)]
    return [*results[: loop.carried], *stacks]


class Tape:
    """Runs a loop so that it can be retraced, and retraces it."""

    def __init__(self, loop: TracedLoop, length: Any, reverse: bool, dims: list[int]) -> None:
        self.loop, self.length, self.reverse, self.dims = loop, length, reverse, dims
        graph = loop.graph
        carries, xs, _ = loop.split(graph.inputs)
        self.nexts, self.ys = graph.outputs[: loop.carried], graph.outputs[loop.carried :]
        limit = stacking_limit(graph, carries, xs + self.ys)
        self.varying = graph.descendants(carries + xs + graph.effects)
        self.offered = [
            x for x in may_be_saved(graph, self.varying, limit) if x not in xs + self.ys
        ]
        # A carry that is also an output is there already, one step later.
        self.shifted = {x: y for x, y in zip(carries, self.nexts) if y in self.ys and x is not y}
        self.offered = [node for node in self.offered if node not in self.shifted]
        self.large = [x for x in carries if x not in [*self.offered, *self.ys, *self.shifted]]
        self.chunk = chunk_for(sum(map(elements, self.large)), limit) if self.large else 0

    def record(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        loop, module = self.loop, self.loop.graph.module
        module.graph.output_node().args = ((*loop.graph.outputs, *self.offered),)
        module.recompile()
        dims = self.dims + [0] * len(self.offered)
        return steps(module, *loop.split(operands), self.length, self.reverse, self.chunk, dims)

    def rewind(
        self, operands: Sequence[Any], recorded: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        """The gradient of each operand that has one, by its position."""
        loop = self.loop
        given = [i for i, each in enumerate(grads) if each is not None]
        reached = {i for i in given if i < loop.carried}.union(*[loop.reads[i] for i in given])
        for _ in range(loop.carried):
            reached = reached.union(*[loop.reads[i] for i in reached if i < loop.carried])
        wanted = sorted(reached & loop.trained)
        carried = [i for i in wanted if i < loop.carried]
        sliced = [i for i in wanted if loop.carried <= i < loop.sliced]
        summed = [i for i in wanted if i >= loop.sliced]
        stacked = [i for i in given if i >= loop.carried]
        if not wanted:
            return {}

        joint = loop.traced(carried + stacked, carried + summed + sliced)
        gradients = joint.outputs[len(loop.graph.outputs) :]
        cotangents = joint.inputs[len(operands) :]
        twins = loop.graph.twins_in(joint)
        twin = lambda nodes: [twins[node] for node in nodes]
        saved, states = self._plan(joint, gradients, twins)
        rows = dict(zip(twin(saved), [self._stack_of(x, operands, recorded) for x in saved]))
        rows |= {x: grads[i] for x, i in zip(cotangents[len(carried) :], stacked)}
        captures = dict(zip(joint.inputs[loop.sliced :], operands[loop.sliced :]))
        shared = [*rows, *captures]

        def back(*args: Any) -> list[Tensor]:
            totals = args[len(carried) : len(carried) + len(summed)]
            inputs = [*cotangents[: len(carried)], *twin(states), *shared]
            values = args[: len(carried)] + args[len(carried) + len(summed) :]
            results = joint.evaluate(dict(zip(inputs, values, strict=True)), gradients)
            for n, total in enumerate(totals, len(carried)):
                results[n] = total + results[n].to(total.dtype)
            return results

        def advance(*args: Any) -> list[Tensor]:
            nexts = twin(self.nexts[loop.graph.inputs.index(state)] for state in states)
            return joint.evaluate(dict(zip([*twin(states), *shared], args, strict=True)), nexts)

        starts = [_zeros(operands[i]) if grads[i] is None else grads[i] for i in carried]
        starts += [_zeros(operands[i], at_least=torch.float32) for i in summed]
        rest = list(rows.values()), list(captures.values())
        dims = [_place_in_memory(operands[i]) for i in sliced]
        module = trace(back, Layout.of(starts + example(states), *rest))
        if states:
            kept = [recorded[loop.graph.inputs.index(state) - loop.carried] for state in states]
            modules = trace(advance, Layout.of(example(states), *rest)), module
            order = self.length, self.reverse, self.chunk
            results = steps_back(*modules, kept, starts, *rest, *order, dims)
        else:
            results = steps(module, starts, *rest, self.length, not self.reverse, 0, dims)
        return {i: x.to(operands[i].dtype) for i, x in zip(carried + summed + sliced, results)}

    def _plan(
        self, joint: StepGraph, gradients: Sequence[fx.Node], twins: dict[fx.Node, fx.Node]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes of the step that the backward reads from memory, and the carries to replay."""
        graph = self.loop.graph
        own = {twin: node for node, twin in twins.items()}
        needed = [own[node] for node in joint.ancestors(gradients, own) if node in own]
        passes = dict.fromkeys([*self.offered, *self.shifted], 2)
        passes |= dict.fromkeys([*self.loop.split(graph.inputs)[1], *self.ys], 1)
        states: list[fx.Node] = []
        while True:
            wanted = needed + [self.nexts[graph.inputs.index(state)] for state in states]
            saved = choose_saved(graph, wanted, passes, self.varying, self.large)
            found = [x for x in graph.ancestors(wanted, saved) if x in self.large]
            if set(found) <= set(states):
                return saved, states
            states = [x for x in self.large if x in found + states]

    def _stack_of(self, node: fx.Node, operands: Sequence[Any], recorded: Sequence[Tensor]) -> Any:
        """What `node` was at every step."""
        stacks = [*self.ys, *self.offered]
        if node in stacks:
            return recorded[stacks.index(node)]
        operand = operands[self.loop.graph.inputs.index(node)]
        if node not in self.shifted:
            return operand
        parts = [operand[None], recorded[stacks.index(self.shifted[node])]]
        # Slicing last means that no size is `length - 1`, which would recompile when it is 1.
        return torch.cat(parts[::-1] if self.reverse else parts).narrow(
            0, int(self.reverse), self.length
        )


def _zeros(like: Tensor, at_least: torch.dtype = torch.bool) -> Tensor:
    dtype = torch.promote_types(like.dtype, at_least)
    return torch.zeros(like.shape, dtype=dtype, device=like.device)


def _place_in_memory(xs: Tensor) -> int:
    """How many axes come before that of the steps, so that a gradient is laid out like `xs`."""
    strides = list(map(size_hint, xs.stride()))
    outer = [axis for axis, stride in enumerate(strides) if stride > strides[0] > 0]
    return max(outer, default=0)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, *operands: Any) -> tuple[Tensor, ...]:
        loop, results = tape.loop, tape.record(operands)
        outputs = results[: len(loop.reads)]
        ctx.tape = tape
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in operands]
        tensors: Iterable[Any] = [x if isinstance(x, Tensor) else None for x in operands]
        ctx.save_for_backward(*map(snapshot, [*tensors, *results[loop.carried :]]))
        ctx.mark_non_differentiable(*[y for y, flag in zip(outputs, loop.is_trained) if not flag])
        ctx.set_materialize_grads(False)  # An unused result must not add 0 * inf.
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = len(ctx.numbers), ctx.saved_tensors
        operands = [n if tensor is None else tensor for tensor, n in zip(saved, ctx.numbers)]
        found = ctx.tape.rewind(operands, saved[count:], grads)
        needed = ctx.needs_input_grad[1:]
        return None, *[found.get(i) if needed[i] else None for i in range(count)]
