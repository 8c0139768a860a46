"""A step function, traced to ATen operators alone or together with its derivative."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ....compat.operators import EffectType, get_decompositions, without_tokens
from ....compat.tracing import (
    FunctionalTensorMode,
    from_fun,
    has_data_mutation,
    setup_stacktrace_preservation_hooks,
    to_fun,
)
from ....lowering.nodes import aten, example, size_hint
from ...decompositions.table import decompositions
from .graph import Layout, StepGraph, trace

__all__ = [
    "ChangedCaptures",
    "MustUnroll",
    "MutatingStep",
    "Step",
    "TracedLoop",
    "is_in_a_step",
    "is_inexact",
]

Step = Callable[..., Sequence[Tensor]]

_in_a_step = contextvars.ContextVar("in_a_step", default=False)


class MutatingStep(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "scan: step must not change its arguments, or a captured tensor that needs a gradient, "
            "in place. Change a clone."
        )


class MustUnroll(Exception):
    """No loop operator can stand for this loop, so a Python loop has to be traced."""


class ChangedCaptures(MutatingStep):
    """Whoever can carry the captures at these positions may catch it."""

    def __init__(self, positions: list[int], is_trained: bool) -> None:
        super().__init__()
        self.positions, self.is_trained = positions, is_trained


def is_in_a_step() -> bool:
    return _in_a_step.get()


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class TracedLoop:
    """`step(*carries, *x_t, *captures) -> (*next_carries, *y_t)`, traced for these operands.

    Positions are those in the step's inputs and outputs, so a carry has the same in both.
    """

    def __init__(
        self, step: Step, carries: Sequence[Tensor], xs: Sequence[Tensor], captures: Sequence[Any]
    ) -> None:
        self.step, self.operands = step, [*carries, *xs, *captures]
        self.carried, self.sliced = len(carries), len(carries) + len(xs)
        self.layouts = Layout.of(carries, xs, captures)
        self._has_grad = torch.is_grad_enabled()  # The step may take a gradient itself.
        wanted = [
            i
            for i, operand in enumerate(self.operands)
            if self._has_grad and getattr(operand, "requires_grad", False)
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

        Those are further inputs, and the gradients that are `wanted` are the outputs.
        """

        def step(*args: Any) -> list[Any]:
            mode = FunctionalTensorMode()
            mode._tokens[EffectType.ORDERED] = torch.empty(0)
            with mode, without_tokens(), torch.set_grad_enabled(self._has_grad):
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
            stack.callback(_in_a_step.reset, _in_a_step.set(True))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            try:
                outputs = list(self.step(*inputs))
            except RuntimeError as error:
                raise MutatingStep() if "a leaf Variable" in str(error) else error from None
        changed = [
            i for i, x in enumerate(inputs) if isinstance(x, Tensor) and has_data_mutation(x)
        ]
        if changed:
            captures = [i - self.sliced for i in changed]
            is_trained = any(inputs[i].requires_grad for i in changed)
            raise MutatingStep() if min(captures) < 0 else ChangedCaptures(captures, is_trained)
        self.reads = [{leaves[id(x)] for x in _leaves_of(y) if id(x) in leaves} for y in outputs]
        return outputs

    def reached(
        self, given: Sequence[int], reads: Sequence[set[int]] | None = None
    ) -> tuple[list[int], list[int], list[int]]:
        """The trained carries, rows and captures that the gradients of these outputs reach."""
        reads = reads or self.reads
        reached = {i for i in given if i < self.carried}.union(*[reads[i] for i in given])
        for _ in range(self.carried):
            reached = reached.union(*[reads[i] for i in reached if i < self.carried])
        groups = self.split(range(len(self.operands)))
        carries, xs, captures = (sorted(reached & self.trained & set(each)) for each in groups)
        return carries, xs, captures

    @staticmethod
    def first_cotangents(
        operands: Sequence[Any], grads: Sequence[Any], carried: list[int], summed: list[int]
    ) -> list[Tensor]:
        """What a backward loop starts with. A capture's gradient adds up in at least float32."""
        starts = [_zeros(operands[i]) if grads[i] is None else grads[i] for i in carried]
        return starts + [_zeros(operands[i], at_least=torch.float32) for i in summed]

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        inputs = list(inputs)
        return inputs[: self.carried], inputs[self.carried : self.sliced], inputs[self.sliced :]


def _zeros(like: Tensor, at_least: torch.dtype = torch.bool) -> Tensor:
    dtype = torch.promote_types(like.dtype, at_least)
    return torch.zeros(like.shape, dtype=dtype, device=like.device)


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

    def new_empty_strided(like: Tensor, sizes: Sequence[Any], strides: Any, **kind: Any) -> Any:
        """The backward of a write to a view starts with one, and then fills it by a `copy`."""
        order = sorted(range(len(sizes)), key=lambda axis: -size_hint(strides[axis]))
        zeros = like.new_zeros([sizes[axis] for axis in order], **kind)
        zeros = zeros.permute([order.index(axis) for axis in range(len(sizes))])
        same = all(statically_known_true(a == b) for a, b in zip(zeros.stride(), strides))
        return zeros.clone() if same else NotImplemented

    # Whole, a norm's backward would hide its sums over the batch, which can wait.
    norms = get_decompositions([aten.native_layer_norm_backward])
    ours = select_backward, bmm, new_empty_strided
    return table | norms | {getattr(aten, each.__name__).default: each for each in ours}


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
