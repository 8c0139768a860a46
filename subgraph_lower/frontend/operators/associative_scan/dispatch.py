"""Sends a scan to torch's node if it is pointwise, to a loop if it is small, or the generic way.

This runs below Dynamo: on real tensors, or while AOTAutograd traces.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ....compat.tracing import is_fake, is_traceable_wrapper_subclass
from ..lifting import is_traced_for_us
from ..loops.combiners import scan_by_steps
from .autograd import pointwise_scan
from .combiner import NotFusible, PointwiseCombiner
from .generic import Step, generic_scan
from .leaves import common_shape

__all__ = ["FALLBACK_MARK", "scan"]

# Nodes of a scan that fell back carry the reason as `node.meta["custom"][FALLBACK_MARK]`.
FALLBACK_MARK = "subgraph_lower_fallback"

_log = logging.getLogger("subgraph_lower.scan")


def scan(
    step: Step,
    leaves: Sequence[Tensor],
    captures: Sequence[Any],
    dim: int,
    reverse: bool,
    expect_pointwise: bool = True,
) -> list[Tensor]:
    """The scan of `leaves` by `step`. Each result is laid out as `empty_like` of its leaf."""
    xs = [leaf.movedim(dim, 0) for leaf in leaves]
    mark: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    ys = None
    if not is_fake(xs[0]):
        _try_on_copies(step, xs, captures)
    elif is_traced_for_us(xs):
        try:
            ys = _fused(step, xs, captures, dim, reverse)
        except NotFusible as refusal:
            ys = scan_by_steps(step, xs, captures, dim, reverse, only_products=expect_pointwise)
            reason = f"associative_scan runs through the generic algorithm: {refusal}"
            if ys is None:
                _log_once(logging.WARNING if expect_pointwise else logging.DEBUG, reason)
            if expect_pointwise:
                mark = torch.fx.traceback.annotate({FALLBACK_MARK: reason})
    if ys is None:
        with mark:
            ys = generic_scan(step, xs, captures, reverse)
    return [_laid_out_like(leaf, y.movedim(0, dim)) for leaf, y in zip(leaves, ys)]


@functools.lru_cache
def _log_once(level: int, reason: str) -> None:
    """AOTAutograd traces each graph more than once."""
    _log.log(level, "%s", reason)


def _try_on_copies(step: Step, xs: list[Tensor], captures: Sequence[Any]) -> None:
    """Finds a combiner that writes to its operands before it can spoil the input."""
    with torch.inference_mode(False), torch.no_grad():
        operands = [x[0].clone() for x in xs * 2]
        versions = [operand._version for operand in operands]
        step(operands[: len(xs)], operands[len(xs) :], *captures)
    if versions != [operand._version for operand in operands]:
        raise ValueError("associative_scan: combine_fn must not change its arguments in place.")


def _fused(
    step: Step, xs: list[Tensor], captures: Sequence[Any], dim: int, reverse: bool
) -> list[Tensor]:
    if any(is_traceable_wrapper_subclass(value) for value in (*xs, *captures)):
        raise NotFusible("it is given a tensor subclass")
    combiner = PointwiseCombiner(step, xs, captures)
    slice_shape = common_shape([x.shape[1:] for x in xs])
    if slice_shape is None:
        raise NotFusible("its leaves do not broadcast to one shape")
    hoisted = combiner.hoist(xs, captures)
    differentiable = combiner.differentiable_results(xs, hoisted)
    full = [_broadcast(x, slice_shape) for x in xs]
    return list(
        map(_narrow, pointwise_scan(combiner, full, hoisted, differentiable, dim, reverse), xs)
    )


def _broadcast(x: Tensor, slice_shape: list[int]) -> Tensor:
    while x.dim() <= len(slice_shape):
        x = x.unsqueeze(1)
    return x if list(x.shape[1:]) == slice_shape else x.expand(-1, *slice_shape)


def _narrow(y: Tensor, leaf: Tensor) -> Tensor:
    """Undoes `_broadcast`. The combiner keeps this leaf small, so all the copies are equal."""
    if y.shape == leaf.shape:
        return y
    while y.dim() > leaf.dim():
        y = y.select(1, 0)
    return y[tuple(slice(size) for size in leaf.shape)].clone()


def _laid_out_like(leaf: Tensor, y: Tensor) -> Tensor:
    """Dynamo has traced the rest of the program with these strides."""
    wanted = torch.empty_like(leaf)
    if all(
        statically_known_true((ours == theirs) | (size == 1))
        for ours, theirs, size in zip(y.stride(), wanted.stride(), y.shape)
    ):
        return y
    order = wanted.dim_order()
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(y.dim())])
