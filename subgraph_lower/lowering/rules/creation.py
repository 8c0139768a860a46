"""Operators that make a tensor from numbers and positions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...index import as_expr
from ...ir import FoldingTracer, Value
from ...ir import TracingOpsHandler as Ops
from ..nodes import aten
from ..registry import loops, pointwise
from ..site import Position, Site


@pointwise(aten.full.default, aten.full_like.default, stores=("fill_value",))
@pointwise(aten.fill.Scalar, aten.fill.Tensor, stores=("value",))
def full(ops: Ops, shape: Any, value: Value, **placement: Any) -> Value:
    return value


@pointwise(aten.zeros.default, aten.zeros_like.default, aten.zero.default)
def zeros(ops: Ops, shape: Any, **placement: Any) -> int:
    return 0


@pointwise(aten.ones.default, aten.ones_like.default)
def ones(ops: Ops, shape: Any, **placement: Any) -> int:
    return 1


@pointwise(aten.scalar_tensor.default, promote="none", wants_dtype=True)
def scalar_tensor(ops: Ops, stored: torch.dtype, value: Value, **placement: Any) -> Value:
    return ops.cast(value, stored)


@loops(aten.arange.start_step, aten.arange.start)
def arange(site: Site, start: Any, end: Any, step: Any = 1, **placement: Any) -> None:
    wide = torch.float64 if site.result.dtype.is_floating_point else torch.int64
    whole = all(isinstance(n, int) or getattr(n, "is_integer", None) is True for n in (start, step))
    dtype = torch.int64 if whole else wide

    def ramp(ops: FoldingTracer, at: Position) -> Value:
        first, gap = site.read(ops, start, (), dtype), site.read(ops, step, (), dtype)
        return first + ops.index_value(at[0], dtype) * gap

    site.define(site.result, ramp)


@loops(aten.arange.default)
def arange_from_zero(site: Site, end: Any, **placement: Any) -> None:
    arange(site, 0, end)


@loops(torch.ops.prims.iota.default)
def iota(site: Site, length: Any, *, start: Any, step: Any, **placement: Any) -> None:
    arange(site, start, None, step)


@loops(aten.eye.default, aten.eye.m)
def eye(site: Site, rows: Any, columns: Any = None, **placement: Any) -> None:
    site.define(site.result, lambda ops, at: ops.within(at[0], at[1], at[1] + 1))


def _evenly_spaced(site: Site, ops: FoldingTracer, at: Position, start: Any, end: Any) -> Value:
    """Each half counts from its own end, so that both ends are exact."""
    steps, dtype = site.result.sizes[0], torch.float64
    first, last = (site.read(ops, each, (), dtype) for each in (start, end))
    if steps == 1:
        return first
    gap = (last - first) / ops.index_value(steps - 1, dtype)
    forwards = first + gap * ops.index_value(at[0], dtype)
    backwards = last - gap * ops.index_value(steps - 1 - at[0], dtype)
    first_half = ops.nonnegative(steps - 2 - 2 * at[0]) | ops.nonnegative(as_expr(1) - steps)
    return ops.where(first_half, forwards, backwards)


@loops(aten.linspace.default)
def linspace(site: Site, start: Any, end: Any, steps: Any, **placement: Any) -> None:
    if not site.result.dtype.is_floating_point:
        start, end = (int(n) if isinstance(n, float) else n for n in (start, end))
    site.define(site.result, lambda ops, at: _evenly_spaced(site, ops, at, start, end))


@loops(aten.logspace.default)
def logspace(site: Site, start: Any, end: Any, steps: Any, base: float, **placement: Any) -> None:
    if not site.result.dtype.is_floating_point:
        start, end = (int(n) if isinstance(n, float) else n for n in (start, end))
    power = lambda ops, at: ops.pow(base, _evenly_spaced(site, ops, at, start, end))
    site.define(site.result, power)


def _window(site: Site, periodic: bool, shape: Callable[[FoldingTracer, Value], Value]) -> None:
    """`shape` gets the position as a fraction of the period."""
    length, dtype = site.result.sizes[0], torch.float64

    def formula(ops: FoldingTracer, at: Position) -> Value:
        period = ops.index_value(length if periodic else length - 1, dtype)
        value = shape(ops, ops.index_value(at[0], dtype) / period)
        return ops.where(ops.nonnegative(length - 2), value, 1)

    site.define(site.result, formula)


@loops(aten.hamming_window)
def hamming(
    site: Site, n: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **_: Any
) -> None:
    _window(site, periodic, lambda ops, t: alpha - beta * ops.cos(math.tau * t))


@loops(aten.hann_window)
def hann(site: Site, n: Any, periodic: bool = True, **placement: Any) -> None:
    hamming(site, n, periodic, 0.5, 0.5)


@loops(aten.blackman_window)
def blackman(site: Site, n: Any, periodic: bool = True, **placement: Any) -> None:
    waves = lambda ops, angle: 0.42 - 0.5 * ops.cos(angle) + 0.08 * ops.cos(2 * angle)
    _window(site, periodic, lambda ops, t: waves(ops, math.tau * t))


@loops(aten.bartlett_window)
def bartlett(site: Site, n: Any, periodic: bool = True, **placement: Any) -> None:
    _window(site, periodic, lambda ops, t: 1 - ops.abs(2 * t - 1))


@loops(aten.kaiser_window)
def kaiser(site: Site, n: Any, periodic: bool = True, beta: float = 12.0, **placement: Any) -> None:
    def shape(ops: FoldingTracer, t: Value) -> Value:
        return ops.i0(2 * beta * ops.sqrt(t * (1 - t))) / ops.i0(ops.constant(beta, t.dtype))

    _window(site, periodic, shape)
