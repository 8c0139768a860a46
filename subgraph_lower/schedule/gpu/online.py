"""Finds a row's maximum and the sum of its exponentials in one pass, where it would take two."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ...ir import Combiner, Loop, Replay, TracingOpsHandler, Value, combiners


@functools.cache
def _running_softmax(dtype: torch.dtype) -> Combiner:
    """Over (maximum, sum of exp(x - maximum))."""

    def combine(ops: TracingOpsHandler, a: Value, s: Value, b: Value, t: Value) -> list[Value]:
        gap = ops.where(ops.eq(a, b), 0, -ops.abs(a - b))  # equal infinities would give NaN
        smaller = ops.where(a < b, s, t) * ops.exp_nonpositive(gap)
        smaller = ops.where(ops.eq(gap, -math.inf), 0, smaller)
        return [ops.maximum(a, b), ops.where(a < b, t, s) + smaller]

    return combiners.trace_combiner("softmax", [dtype, dtype], combine, (-math.inf, 0))


def with_online_softmax(stages: Sequence[Loop]) -> list[Loop]:
    result: list[Loop] = []
    for stage in stages:
        joined = _joined(result[-1], stage) if result else None
        result[len(result) - bool(joined) :] = [joined or stage]
    return result


def _joined(first: Loop, second: Loop) -> Loop | None:
    effects = [loop.body.having("store", "reduce", "scan", "check") for loop in (first, second)]
    if first.axes != second.axes or [[each.op for each in x] for x in effects] != [["reduce"]] * 2:
        return None
    (peak,), (total,) = effects
    dtype, code = peak.attrs[0].dtypes[0], second.body.instructions
    is_pair = (peak.attrs[0], total.attrs[0]) == (
        combiners.extremum(dtype, True),
        combiners.total(dtype),
    )
    power = code[total.args[0]]
    if not is_pair or power.op not in ("exp", "exp_nonpositive"):
        return None
    shifted, is_same_row = code[power.args[0]], first.reduced_by(peak) == second.reduced_by(total)
    if shifted.op != "sub" or code[shifted.args[1]].elements != peak.elements or not is_same_row:
        return None
    ops = TracingOpsHandler()
    value = Replay(first.body, ops).compute(peak.args[0])
    if value is not Replay(second.body, ops).compute(shifted.args[0]):
        return None
    one = value - value + 1  # NaN for an infinity, which counts only if that is the maximum
    ops.reduce(_running_softmax(dtype), [value, one], [*peak.elements, *total.elements])
    return Loop(first.axes, ops.finish())
