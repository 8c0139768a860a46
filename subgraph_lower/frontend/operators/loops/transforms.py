"""A loop under `vmap`, `grad` or `jvp` is another loop, over the transformed step.

Each rule takes off the innermost transform and runs the new loop outside it, where the next rule or
ordinary autograd finds it. So they nest, and a derivative can be trained on.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....compat import functorch
from ....compat.functorch import Transform
from ....compat.tracing import detect_fake_mode
from .graph import Layout, apart, is_random, split_by
from .step import MustUnroll, Step, TracedLoop, is_inexact
from .unreached import Unreached

__all__ = ["Order", "transformed"]


@dataclasses.dataclass(frozen=True)
class Order:
    """Runs any step along the steps of one loop."""

    run_loop: Callable[..., list[Tensor]]
    length: Any
    reverse: bool

    def __call__(self, step: Step, *operands: Sequence[Any], dim: int = 0) -> list[Tensor]:
        return self.run_loop(step, *operands, self.length, self.reverse, dim)


def transformed(
    transform: Transform, run: Order, step: Step, operands: Sequence[Sequence[Any]], dim: int
) -> list[Tensor]:
    """`operands` are the carries, the rows and the captures."""
    if transform.kind == "Vmap":
        return _batched(transform, run, step, operands, dim)
    if transform.kind not in ("Grad", "Jvp"):
        raise MustUnroll()
    rule = _with_gradient if transform.kind == "Grad" else _with_tangents
    results = rule(transform, run, step, [transform.lifted(each) for each in operands])
    lasts, ys = split_by(results, [len(operands[0])])
    return lasts + [y.movedim(0, dim).contiguous() if dim else y for y in ys]


def _batched(
    transform: Transform, run: Order, step: Step, operands: Sequence[Sequence[Any]], dim: int
) -> list[Tensor]:
    (size, randomness), count = transform.batch(), len(operands[0])
    groups = [list(map(transform.unbatched, each)) for each in operands]
    axes = [None if axis is None else 0 for group in groups for _, axis in group]
    placed = lambda x, axis, at: x if axis in (None, at) else x.movedim(axis, at)
    widened = lambda x, axis: x.expand(size, *x.shape) if axis is None else placed(x, axis, 0)

    def call(*args: Any) -> Any:
        in_list = lambda *inputs: list(step(*inputs))
        return functorch.vmap_where_batched(in_list, tuple(axes), size, randomness)(*args)

    def batched_step(*args: Any) -> list[Tensor]:
        outputs = zip(*call(*args), found)
        return [y if wanted is None else widened(y, axis) for y, axis, wanted in outputs]

    with transform.outside():
        carries, rows, captures = (
            [placed(*pair, at) for pair in group] for group, at in zip(groups, (0, 1, 0))
        )
        while True:  # A carry that starts the same for the whole batch need not stay so.
            found = _tried(call, Layout.of(carries, rows, captures))[1]
            grown = [i for i in range(count) if axes[i] is None and found[i] is not None]
            for i in grown:
                carries[i], axes[i] = widened(carries[i], None), 0
            if not grown:
                break
        found = [*axes[:count], *[axis if axis is None else 0 for axis in found[count:]]]
        # The batch comes first in memory, as it does when eager stacks.
        is_uniform = None not in found[count:]
        at = dim + (dim >= 0) if is_uniform else 0
        results = run(batched_step, carries, rows, captures, dim=at)
        for i in () if is_uniform else range(count, len(results)):
            at = dim + (dim >= 0 and found[i] is not None)
            results[i] = results[i].movedim(0, at).contiguous()
    return list(map(transform.batched, results, found))


def _tried(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """What it returns for made-up tensors. No trace records that."""
    mode: Any = detect_fake_mode()
    with apart(), torch.enable_grad(), mode, mode.shape_env.ignore_fresh_unbacked_symbols():
        return function(*[x.empty() if isinstance(x, Layout) else x for x in inputs])


def _with_gradient(
    transform: Transform, run: Order, step: Step, operands: Sequence[Sequence[Any]]
) -> list[Tensor]:
    """The forward also stacks its carries, from which the backward computes each step again."""
    loop = TracedLoop(step, *operands)
    if any(loop.is_trained) and any(map(is_random, loop.graph.nodes)):
        raise MustUnroll()
    count, outputs = loop.carried, len(loop.reads)

    def forward(*values: Any) -> list[Tensor]:
        return run(lambda *args: [*step(*args), *args[:count]], *loop.split(values))

    def backward(values: Sequence[Any], states: Sequence[Tensor], grads: Sequence[Any]) -> Any:
        found = _gradients(loop, run, values, states, grads)
        return [found.get(i) for i in range(len(values))]

    return list(transform.differentiate(forward, backward, loop.operands, count)[:outputs])


def _gradients(
    loop: TracedLoop,
    run: Order,
    operands: Sequence[Any],
    states: Sequence[Tensor],
    grads: Sequence[Any],
) -> dict[int, Tensor]:
    count = loop.carried
    reads = [*loop.reads, *[{i} for i in range(count)]]  # The stacked carries are outputs too.
    given = [i for i, grad in enumerate(grads) if grad is not None]
    carried, sliced, summed = loop.reached(given, reads)
    if not (wanted := carried + summed + sliced):
        return {}
    stacked = [i for i in given if i >= count]
    unreached = Unreached(reads, count, given, run.length)
    groups = unreached.groups(carried + stacked, loop.graph)
    flags = unreached.flags(run.reverse, operands[wanted[0]].device)

    def back(*args: Any) -> list[Tensor]:
        now, totals, exist, arriving, inputs = split_by(
            args, [len(carried), len(summed), len(flags), len(stacked)]
        )
        cotangents, exists = dict(zip(carried + stacked, now + arriving)), unreached.named(exist)

        def pull_back(inputs: list[Any]) -> list[Tensor]:
            outputs, sources = [*loop.step(*inputs), *inputs[:count]], [inputs[i] for i in wanted]
            sums: list[Any] = [None] * len(wanted)
            for pattern, members in groups.items():
                parts = _pull_back([(outputs[i], cotangents[i]) for i in members], sources)
                for n, part in enumerate(parts):
                    if part is not None:
                        part = torch.where(exists[pattern], part, 0) if pattern in exists else part
                        sums[n] = part if sums[n] is None else sums[n] + part
            return [torch.zeros_like(x) if y is None else y for x, y in zip(sources, sums)]

        results = _tracking(pull_back, inputs, wanted)
        for n, total in enumerate(totals, len(carried)):
            results[n] = total + results[n].to(total.dtype)
        return results

    _, rows, captures = loop.split(operands)
    starts = loop.first_cotangents(operands, grads, carried, summed)
    rows = [*flags, *[grads[i] for i in stacked], *states, *rows]
    results = dataclasses.replace(run, reverse=not run.reverse)(back, starts, rows, captures)
    return {i: x.to(operands[i].dtype) for i, x in zip(wanted, results)}


def _with_tangents(
    transform: Transform, run: Order, step: Step, operands: Sequence[Sequence[Any]]
) -> list[Tensor]:
    """Each tangent is one more carry, row or capture, beside its primal."""
    _tried(functools.partial(_refuse_no_grad, step), Layout.of(*operands))
    groups = [list(map(transform.primal_and_tangent, each)) for each in operands]
    with transform.outside():
        groups[0] = [
            (x, torch.zeros_like(x) if tangent is None and is_inexact(x) else tangent)
            for x, tangent in groups[0]
        ]
        primals = [[x for x, _ in group] for group in groups]
        tangents = [[tangent for _, tangent in group if tangent is not None] for group in groups]
        pairs = [pair for group in groups for pair in group]
        moving = [i for i, (_, tangent) in enumerate(pairs) if tangent is not None]
        count = len(primals[0])

        def pushed_step(*args: Any) -> list[Tensor]:
            parts = split_by(args, [len(x) for pair in zip(primals, tangents) for x in pair])
            inputs, directions = ([x for part in parts[n::2] for x in part] for n in (0, 1))
            outputs, changes = _push_forward(step, inputs, moving, directions)
            carried = len(tangents[0])
            return [*outputs[:count], *changes[:carried], *outputs[count:], *changes[carried:]]

        results = run(pushed_step, *[x + y for x, y in zip(primals, tangents)])
    lasts, changes, rest = split_by(results, [count, len(tangents[0])])
    ys = next(
        rest[:n] for n in range(len(rest) + 1) if n + sum(map(is_inexact, rest[:n])) == len(rest)
    )
    following = iter(changes + rest[len(ys) :])
    return [transform.dual(y, next(following) if is_inexact(y) else None) for y in lasts + ys]


def _refuse_no_grad(step: Step, *inputs: Any) -> None:
    """`no_grad` stops no tangent, and an `autograd.Function` has a rule of its own for them."""

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if functorch.depth() and isinstance(result, Tensor) and not torch.is_grad_enabled():
                raise MustUnroll()
            return result

    with Watch():  # An inner loop traces its step outside all transforms.
        torch.func.vjp(lambda x: (step(*inputs), x)[1], torch.zeros(()))


def _push_forward(
    step: Step, inputs: list[Any], moving: list[int], directions: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the tangents of those that can have one.

    A pullback is linear, and its own pullback is the wanted map. Forward mode would need torch's
    one dual level, which has ended by the time that the loop's backward is traced.
    """

    def twice(inputs: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = list(step(*inputs))
        floats = list(filter(is_inexact, outputs))
        with functorch.requiring_grad_in_place():
            seeds = [torch.zeros_like(y).requires_grad_() for y in floats]
        pulled = _pull_back(list(zip(floats, seeds)), [inputs[i] for i in moving])
        found = _pull_back([pair for pair in zip(pulled, directions) if pair[0] is not None], seeds)
        return outputs, [torch.zeros_like(y) if x is None else x for x, y in zip(found, floats)]

    return _tracking(twice, inputs, moving) if moving else (list(step(*inputs)), [])  # type: ignore


def _tracking(function: Callable[[list[Any]], Any], inputs: list[Any], tracked: list[int]) -> Any:
    """Calls it under a transform of its own, where it may ask for the gradients of some inputs."""

    def with_aux(*values: Tensor) -> tuple[Tensor, Any]:
        replaced = dict(zip(tracked, values))
        return values[0], function([replaced.get(i, x) for i, x in enumerate(inputs)])

    return torch.func.vjp(with_aux, *[inputs[i] for i in tracked], has_aux=True)[2]  # type: ignore


def _pull_back(pairs: Sequence[tuple[Any, Tensor]], inputs: Sequence[Tensor]) -> Sequence[Any]:
    if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
        return [None] * len(inputs)
    outputs, cotangents = zip(*pairs)
    return torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, allow_unused=True)
