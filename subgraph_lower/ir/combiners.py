"""The combiners behind ATen's reductions and cumulative operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from .body import Combiner
from .dtypes import Number, highest, lowest
from .trace import TracingOpsHandler, Value


def trace_combiner(
    name: str,
    dtypes: Sequence[torch.dtype],
    combine: Callable[..., Sequence[Value]],
    identity: tuple[Number, ...] | None = None,
    commutes: bool = True,
) -> Combiner:
    """Traces `combine(ops, *left, *right)`."""
    ops = TracingOpsHandler()
    results = combine(ops, *[ops.param(dtype) for dtype in (*dtypes, *dtypes)])
    return Combiner(name, ops.finish(*results), identity, commutes)


def _by_primitive(name: str, op: str, dtype: torch.dtype, identity: Number) -> Combiner:
    return trace_combiner(name, [dtype], lambda ops, a, b: [ops.apply(op, a, b)], (identity,))


@functools.cache
def total(dtype: torch.dtype) -> Combiner:
    return _by_primitive("sum", "or_" if dtype == torch.bool else "add", dtype, 0)


@functools.cache
def product(dtype: torch.dtype) -> Combiner:
    return _by_primitive("prod", "and_" if dtype == torch.bool else "mul", dtype, 1)


@functools.cache
def extremum(dtype: torch.dtype, largest: bool) -> Combiner:
    if largest:
        return _by_primitive("max", "maximum", dtype, lowest(dtype))
    return _by_primitive("min", "minimum", dtype, highest(dtype))


@functools.cache
def arg_extremum(
    dtype: torch.dtype, position: torch.dtype, largest: bool, last_tie: bool = False
) -> Combiner:
    """Over (value, position). NaN beats every number. Positions break ties, so it commutes."""

    def combine(ops: TracingOpsHandler, a: Value, i: Value, b: Value, j: Value) -> list[Value]:
        better, tied = a > b if largest else a < b, ops.eq(a, b)
        if dtype.is_floating_point:
            a_nan, b_nan = ops.ne(a, a), ops.ne(b, b)
            better, tied = better | (a_nan & ~b_nan), tied | (a_nan & b_nan)
        keep = better | (tied & (i > j if last_tie else i < j))
        return [ops.where(keep, a, b), ops.where(keep, i, j)]

    worst = lowest(dtype) if largest else highest(dtype)
    identity = (worst, -1 if last_tie else highest(position))
    return trace_combiner("argmax" if largest else "argmin", [dtype, position], combine, identity)


def log_add_exp(ops: TracingOpsHandler, a: Value, b: Value) -> Value:
    larger = ops.maximum(a, b)
    gap = ops.where(ops.eq(a, b), 0, -ops.abs(a - b))  # equal infinities would give NaN
    return larger + ops.log1p(ops.exp_nonpositive(gap))


@functools.cache
def log_sum_exp(dtype: torch.dtype) -> Combiner:
    combine = lambda ops, a, b: [log_add_exp(ops, a, b)]
    return trace_combiner("logsumexp", [dtype], combine, (-math.inf,))
