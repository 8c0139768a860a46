"""A differentiable loop. Its backward is one more loop, over the derivative of the step.

The forward offers every small value of the step as a further output. The backward, which alone
knows which gradients arrive, takes those that it needs, and the rest are dropped as dead code.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ....ir.dtypes import HALVES
from ....lowering.nodes import aten, example, size_hint
from ..associative_scan.autograd import snapshot
from .batching import rearranges
from .graph import Layout, StepGraph, elements, split_by, trace
from .operators import steps, steps_back
from .saving import choose_saved, chunk_for, may_be_saved, stacking_limit
from .step import TracedLoop
from .unreached import Unreached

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
        carried, sliced, summed = loop.reached(given)
        stacked = [i for i in given if i >= loop.carried]
        if not (wanted := carried + summed + sliced):
            return {}

        joint = loop.traced(carried + stacked, wanted)
        gradients = joint.outputs[len(loop.graph.outputs) :]
        cotangents = joint.inputs[len(operands) :]
        twins = loop.graph.twins_in(joint)
        twin = lambda nodes: [twins[node] for node in nodes]
        saved, states = self._plan(joint, gradients, twins)
        rows = dict(zip(twin(saved), [self._stack_of(x, operands, recorded) for x in saved]))
        rows |= {x: grads[i] for x, i in zip(cotangents[len(carried) :], stacked)}
        captures = dict(zip(joint.inputs[loop.sliced :], operands[loop.sliced :]))
        shared = [*rows, *captures]
        unreached = Unreached(loop.reads, loop.carried, given, self.length)
        varying = set(twin(x for x in self.varying if x in twins))
        arriving = dict(zip(carried + stacked, cotangents))
        unreached.plan(joint, arriving, gradients, joint.descendants(varying))
        flags = unreached.flags(self.reverse, operands[wanted[0]].device)
        terms = gradients[len(carried) : len(carried) + len(summed)]
        unrounded = dict.fromkeys(_last_roundings(terms), _without_rounding)

        def back(*args: Any) -> list[Tensor]:
            counts = len(carried), len(summed), len(states), len(flags)
            now, totals, replayed, exist, others = split_by(args, counts)
            inputs = [*cotangents[: len(carried)], *twin(states), *shared]
            known = dict(zip(inputs, [*now, *replayed, *others], strict=True))
            results = joint.evaluate(known, gradients, unrounded | unreached.wrappers(exist))
            for n, total in enumerate(totals, len(carried)):
                results[n] = total + results[n].to(total.dtype)
            return results

        def advance(*args: Any) -> list[Tensor]:
            nexts = twin(self.nexts[loop.graph.inputs.index(state)] for state in states)
            values = args[: len(states)] + args[len(states) + len(flags) :]
            return joint.evaluate(dict(zip([*twin(states), *shared], values, strict=True)), nexts)

        starts = loop.first_cotangents(operands, grads, carried, summed)
        rest = [*flags, *rows.values()], list(captures.values())
        dims = [_place_in_memory(operands[i]) for i in sliced]
        module = trace(back, Layout.of(starts + example(states), *rest))
        if states:
            kept = [recorded[loop.graph.inputs.index(state) - loop.carried] for state in states]
            modules = trace(advance, Layout.of(example(states), *rest)), module
            order = self.length, self.reverse, self.chunk
            results = steps_back(*modules, kept, starts, *rest, *order, dims)
        else:
            results = steps(module, starts, *rest, self.length, not self.reverse, 0, dims)
        found = {i: x.to(operands[i].dtype) for i, x in zip(wanted, results)}
        if statically_known_true(self.length > 0):  # A first carry that is not read gets no zeros.
            return {i: x for i, x in found.items() if any(i in reads for reads in loop.reads)}
        return found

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


def _last_roundings(terms: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """The casts to half precision of what is only added to a gradient's total in float32."""
    for node in (each for each in terms if len(each.users) == 1):
        if node.target is aten.add.Tensor or rearranges(node):
            yield from _last_roundings(node.all_input_nodes)
        elif node.target is aten._to_copy.default and example(node).dtype in HALVES:
            source, result = example([node.args[0], node])
            if source.dtype == torch.float32 and source.device == result.device:
                yield node


def _without_rounding(cast: Any, x: Tensor, **kwargs: Any) -> Tensor:
    return x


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
