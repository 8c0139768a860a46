"""A loop under `vmap`, `grad` or `jvp` is another loop, over the transformed step.

Each rule takes off the innermost transform and runs the new loop outside it, where the next rule or
ordinary autograd finds it. So they nest, and a derivative can be trained on.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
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
                _add_to(sums, parts, exists.get(pattern))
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
    """Each tangent is one more carry, row or capture, beside its primal.

    Zeros cannot stand for a missing tangent, since a slope may be infinite, as that of `sqrt` is
    at a start of 0. So a carry gets one only if it comes to need it, which counts only from then.
    """
    groups = [list(map(transform.primal_and_tangent, each)) for each in operands]
    pairs, count = [pair for group in groups for pair in group], len(operands[0])
    since = {i: 0 for i, (_, tangent) in enumerate(pairs) if tangent is not None}  # which trip
    for trip in itertools.count(1):
        moved = _tried(functools.partial(_moved_outputs, step, since), Layout.of(*operands))
        if not (grown := [i for i in moved if i < count and i not in since]):
            break
        since |= dict.fromkeys(grown, trip)
    moving, is_counted = sorted(since), any(since.values())
    carried, stacked = [i for i in moving if i < count], [i for i in moved if i >= count]
    with transform.outside():
        for i in carried:
            groups[0][i] = pairs[i][0], torch.zeros_like(pairs[i][0]) if since[i] else pairs[i][1]
        primals = [[x for x, _ in group] for group in groups]
        tangents = [[tangent for _, tangent in group if tangent is not None] for group in groups]

        def pushed_step(*args: Any) -> list[Tensor]:
            sizes = [len(x) for pair in zip(primals, tangents) for x in pair]
            counter, *parts = split_by(args, [is_counted, *sizes])
            inputs, directions = ([x for part in parts[n::2] for x in part] for n in (0, 1))
            exists = {trip: counter[0] >= trip for trip in since.values() if trip}
            given = {i: (x, since[i]) for i, x in zip(moving, directions)}
            outputs, changes = _push_forward(step, inputs, given, exists, carried + stacked)
            nexts = [*(n + 1 for n in counter), *outputs[:count], *changes[: len(carried)]]
            return [*nexts, *outputs[count:], *changes[len(carried) :]]

        first, rows, captures = (x + y for x, y in zip(primals, tangents))
        counter = [torch.zeros((), dtype=torch.int64, device=x.device) for x in first[:is_counted]]
        results = run(pushed_step, counter + first, rows, captures)
    _, lasts, changes, rest = split_by(results, [is_counted, count, len(carried)])
    ys, more = split_by(rest, [len(rest) - len(stacked)])
    found = dict(zip(carried + stacked, changes + more))
    with transform.outside():  # Dynamo has taken it that every result has a tangent.
        missing = ((i, y) for i, y in enumerate(lasts + ys) if is_inexact(y) and i not in found)
        found |= {i: torch.zeros_like(y) for i, y in missing}
    return [transform.dual(y, found.get(i)) for i, y in enumerate(lasts + ys)]


def _moved_outputs(step: Step, moving: Collection[int], *inputs: Any) -> list[int]:
    """The positions of the outputs that have a tangent, if these inputs do.

    `no_grad` stops no tangent, and an `autograd.Function` has a rule of its own for them.
    """
    found: list[int] = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if functorch.depth() and isinstance(result, Tensor) and not torch.is_grad_enabled():
                raise MustUnroll()
            return result

    def note(inputs: list[Any]) -> list[Tensor]:
        found.extend(i for i, y in enumerate(step(*inputs)) if y.requires_grad)
        return []

    if moving:
        with Watch():  # An inner loop traces its step outside all transforms.
            _tracking(note, list(inputs), list(moving))
    return found


def _push_forward(
    step: Step,
    inputs: list[Any],
    directions: Mapping[int, tuple[Tensor, int]],
    exists: Mapping[int, Tensor],
    wanted: Sequence[int],
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the tangents of those `wanted`. A direction counts once its trip `exists`.

    A pullback is linear, and its own pullback is the wanted map. Forward mode would need torch's
    one dual level, which has ended by the time that the loop's backward is traced.
    """

    def twice(inputs: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = list(step(*inputs))
        with functorch.requiring_grad_in_place():
            seeds = [torch.zeros_like(outputs[i]).requires_grad_() for i in wanted]
        pairs = [(outputs[i], seed) for i, seed in zip(wanted, seeds)]
        pulled = list(zip(_pull_back(pairs, [inputs[i] for i in directions]), directions.values()))
        totals: list[Any] = [None] * len(seeds)
        for trip in sorted({trip for _, trip in directions.values()}):
            pairs = [(x, way) for x, (way, since) in pulled if x is not None and since == trip]
            _add_to(totals, _pull_back(pairs, seeds), exists.get(trip))
        return outputs, [torch.zeros_like(y) if x is None else x for x, y in zip(totals, seeds)]

    return _tracking(twice, inputs, list(directions)) if directions else (list(step(*inputs)), [])


def _add_to(totals: list[Any], parts: Sequence[Any], counts: Tensor | None) -> None:
    """None is a total or a part that is missing, or a condition that always holds."""
    for n, part in enumerate(parts):
        if part is not None:
            part = part if counts is None else torch.where(counts, part, 0)
            totals[n] = part if totals[n] is None else totals[n] + part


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
