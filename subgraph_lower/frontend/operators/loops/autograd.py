"""A differentiable loop. Its backward is one more loop, over the derivative of the step.

The forward offers every small value of the step as a further output. The backward, which alone
knows which gradients arrive, takes those that it needs, and the rest are dropped as dead code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._functorch._aot_autograd.functional_utils import from_fun, has_data_mutation, to_fun
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch._higher_order_ops.effects import _EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ....lowering.nodes import aten, example
from ...decompositions import decompositions
from ..scan_autograd import snapshot
from .graph import Layout, StepGraph, elements, trace
from .operators import steps, steps_back
from .saving import choose_saved, chunk_for, may_be_saved, stacking_limit

__all__ = ["Loop", "MutatingStep", "is_inexact"]

Step = Callable[..., Sequence[Tensor]]


class MutatingStep(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "scan: step must not change its arguments, or the tensors that it captures, in place. "
            "Change a clone."
        )


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class Loop:
    """`step(*carries, *x_t, *captures) -> (*next_carries, *y_t)`, traced for these operands.

    Positions are those in the step's inputs and outputs, so a carry has the same in both.
    """

    def __init__(
        self, step: Step, carries: Sequence[Tensor], xs: Sequence[Tensor], captures: Sequence[Any]
    ) -> None:
        self.step, self.operands = step, [*carries, *xs, *captures]
        self.carried, self.sliced = len(carries), len(carries) + len(xs)
        self.layouts = Layout.of(carries, xs, captures)
        wanted = [
            i
            for i, operand in enumerate(self.operands)
            if torch.is_grad_enabled() and getattr(operand, "requires_grad", False)
        ]
        # A carry that starts as a constant may come to depend on something that is trained.
        self._tracked = wanted and {*wanted, *[i for i, x in enumerate(carries) if is_inexact(x)]}
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {x.device.type for x in self.operands if isinstance(x, Tensor)}
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }
        self.reads: list[set[int]] = []  # for each output, the inputs that its gradient reaches
        self.graph = self.traced()
        self.trained = set(wanted)  # the inputs that depend on one that requires a gradient
        for _ in carries:
            self.trained |= {i for i in range(self.carried) if self.reads[i] & self.trained}
        # With no steps a last carry is the first, whatever the step would have done to it.
        self.is_trained = [
            i in self.trained if i < self.carried else bool(reads & self.trained)
            for i, reads in enumerate(self.reads)
        ]

    def traced(self, arriving: Sequence[int] = (), wanted: Sequence[int] = ()) -> StepGraph:
        """The step, followed by its derivative if cotangents are `arriving` for some outputs.

        Those are further inputs, and the gradients that are `wanted` are the outputs. The nodes
        of the step have the same names in every such graph.
        """

        def step(*args: Any) -> list[Tensor | None]:
            mode = FunctionalTensorMode()
            mode._tokens[_EffectType.ORDERED] = torch.empty(0)
            with mode, torch.set_grad_enabled(bool(self._tracked)):
                inputs = list(map(to_fun, args))
                outputs = self._run(inputs[: len(self.operands)])
                results = list(map(from_fun, outputs))
                if not arriving:
                    return results
                cotangents = inputs[len(self.operands) :]
                pairs = [(outputs[i], each) for i, each in zip(arriving, cotangents)]
                return [*results, *map(from_fun, _pull_back(pairs, [inputs[i] for i in wanted]))]

        cotangents = self._cotangent_layouts(arriving)
        return StepGraph(trace(step, self.layouts + cotangents, _step_decompositions()))

    def _cotangent_layouts(self, arriving: Sequence[int]) -> list[Layout]:
        rows = [example(self.graph.outputs[i]) for i in arriving]
        return [Layout(row, row.shape, None) for row in rows]

    def _run(self, inputs: list[Any]) -> list[Tensor]:
        leaves = {id(inputs[i].requires_grad_()): i for i in sorted(self._tracked)}
        with contextlib.ExitStack() as stack:
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            try:
                outputs = list(self.step(*inputs))
            except RuntimeError as error:
                raise MutatingStep() if "a leaf Variable" in str(error) else error from None
        if any(isinstance(each, Tensor) and has_data_mutation(each) for each in inputs):
            raise MutatingStep()
        self.reads = [{leaves[id(x)] for x in _leaves_of(y) if id(x) in leaves} for y in outputs]
        return outputs

    def __call__(self, length: Any, reverse: bool, dim: int = 0) -> list[Tensor]:
        """The last carries, and then the outputs, stacked along `dim`."""
        rows = example(self.graph.outputs[self.carried :])
        dims = [dim % (row.dim() + 1) for row in rows]
        if any(self.is_trained):
            results = _Differentiated.apply(Tape(self, length, reverse, dims), *self.operands)
        else:
            with torch.no_grad():
                results = steps(
                    self.graph.module, *self.split(self.operands), length, reverse, 0, dims
                )
        stacks = [y.movedim(0, at) if at else y for y, at in zip(results[self.carried :], dims)]
        return [*results[: self.carried], *stacks]

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        inputs = list(inputs)
        return inputs[: self.carried], inputs[self.carried : self.sliced], inputs[self.sliced :]


def _step_decompositions() -> dict[Any, Callable[..., Any]]:
    table = decompositions()
    scatter, batched = table[aten.select_backward.default], table.get(aten.bmm.default)

    def select_backward(grad: Tensor, sizes: Sequence[Any], dim: int, index: Any) -> Any:
        is_all = statically_known_true(sizes[dim] == 1)
        return grad.unsqueeze(dim).contiguous() if is_all else scatter(grad, sizes, dim, index)

    def bmm(a: Tensor, b: Tensor) -> Any:
        """An outer product is pointwise, and must not be mistaken for something to hoist."""
        if statically_known_true(a.size(2) == 1):
            return (a * b).contiguous()
        return batched(a, b) if batched else NotImplemented

    # Whole, a norm's backward would hide its sums over the batch, which can wait.
    norms = get_decompositions([aten.native_layer_norm_backward])
    return table | norms | {aten.select_backward.default: select_backward, aten.bmm.default: bmm}


def _leaves_of(output: Tensor) -> list[Tensor]:
    if output.grad_fn is None:
        return [output]
    nodes: list[Any] = [output.grad_fn]
    for node in nodes:  # The list grows.
        nodes += [x for x, _ in dict.fromkeys(node.next_functions) if x and x not in nodes]
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _pull_back(pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
        return list(map(torch.zeros_like, inputs))
    outputs, cotangents = zip(*pairs)
    setup_stacktrace_preservation_hooks([y.grad_fn for y in outputs if y.grad_fn is not None])
    return list(torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True))


class Tape:
    """Runs a loop so that it can be retraced, and retraces it."""

    def __init__(self, loop: Loop, length: Any, reverse: bool, dims: list[int]) -> None:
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
        twins = {node.name: node for node in joint.nodes}
        twin = lambda nodes: [twins[node.name] for node in nodes]
        saved, states = self._plan(joint, gradients)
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
        self, joint: StepGraph, gradients: Sequence[fx.Node]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes of the step that the backward reads from memory, and the carries to replay."""
        graph = self.loop.graph
        own = {node.name: node for node in graph.nodes}
        forward = {node for node in joint.nodes if node.name in own}
        needed = [own[x.name] for x in joint.ancestors(gradients, forward) if x in forward]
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
    typical = [size if isinstance(size, int) else size.node.hint or 1 for size in xs.stride()]
    outer = [axis for axis, stride in enumerate(typical) if stride > typical[0] > 0]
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
