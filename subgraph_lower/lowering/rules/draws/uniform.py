"""Draws in which each element is a function of one uniform number."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ....index import as_expr, is_nonnegative
from ....ir import Fault, FoldingTracer, Value, View
from ....ir.dtypes import HALVES, convert, value_dtype
from ...generator import Generator, tempered
from ...nodes import Unsupported, aten, example, size_hint
from ...site import Position, Site
from ..validity import require, require_floats
from .words import Words, draw, fill, fraction, require_numbers, width_of


def _unsigned(ops: FoldingTracer, word: Value) -> Value:
    return ops.cast(word, torch.int64) & 0xFFFFFFFF


@draw(aten.uniform.default, words=1)
def uniform(site: Site, generator: Generator, _: Any, low: float, high: float) -> Generator:
    dtype = site.result.dtype
    require_numbers(low, high)
    require_floats(site.result)
    require(0 <= high - low <= torch.finfo(dtype).max, "its bounds")
    start, end = (convert(each, value_dtype(dtype)) for each in (low, high))

    def formula(ops: FoldingTracer, words: Words, at: Position) -> Value:
        value = fraction(ops, words, dtype)
        if (start, end) == (0, 1) and dtype not in HALVES:
            return value
        value = ops.cast(value * (end - start) + start, dtype)
        return ops.where(ops.eq(value, convert(high, dtype)), convert(low, dtype), value)

    return fill(site, generator, width_of(dtype), formula)


@draw(aten.rand.default, aten.rand.generator, aten.rand_like.default, words=1)
def rand(site: Site, generator: Generator, *_: Any, **__: Any) -> Generator:
    return uniform(site, generator, None, 0.0, 1.0)


def _integers(site: Site, generator: Generator, first: int, *bounds: Any) -> Generator:
    """The `bounds` are the node's arguments from the `first` on: the end, or both ends."""
    dtype, (low, high) = site.result.dtype, (0, *bounds)[-2:]
    if dtype.is_floating_point:
        least = -(most := int(2 / torch.finfo(dtype).eps))
    else:
        least, most = (0, 1) if dtype == torch.bool else _limits(dtype)
    if not all(isinstance(each, (int, sympy.Expr)) for each in (low, high)):
        raise Unsupported("its bounds are not whole numbers")
    count = as_expr(high - low)
    is_valid = all(map(is_nonnegative, (count - 1, as_expr(low - least))))
    require(is_valid and (dtype == torch.int64 or is_nonnegative(most + 1 - count - low)), "bounds")
    start, end = (0, *example(site.node.args[first:][: len(bounds)]))[-2:]
    if not (size_hint(end - start, 2**31) < 2**31 and end - start < 2**31):  # may add guards
        raise Unsupported("its range is not known to be below 2**31")
    is_wide = bool(end - start >= 2**28)

    def formula(ops: FoldingTracer, words: Words, at: Position) -> Value:
        span = ops.index_value(count)
        modulo = lambda value: value - ops.truncdiv(value, span) * span
        value = modulo(_unsigned(ops, tempered(ops, words(0))))
        if is_wide:
            value = modulo(ops.shl(value, 32) | _unsigned(ops, tempered(ops, words(1))))
        return value + ops.index_value(low)

    return fill(site, generator, 1 + is_wide, formula)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


@draw(aten.randint.default, aten.randint.generator)
def randint(site: Site, generator: Generator, high: Any, size: Any, **_: Any) -> Generator:
    return _integers(site, generator, 0, high)


@draw(aten.randint.low, aten.randint.low_generator)
def randint_from(site: Site, generator: Generator, *args: Any, **_: Any) -> Generator:
    return _integers(site, generator, 0, *args[:2])


@draw(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(site: Site, generator: Generator, like: View, *bounds: Any, **_: Any) -> Generator:
    return _integers(site, generator, 1, *bounds)


def _is_below(ops: FoldingTracer, words: Words, p: float) -> Value:
    """Whether a uniform float64 is, decided in 32-bit lanes."""
    high, low = divmod(math.ceil(p * 2**53), 2**32)
    first, second = tempered(ops, words(0)) & 0x1FFFFF, tempered(ops, words(1)) ^ 0x80000000
    return (first < high) | (ops.eq(first, high) & (second < low - 2**31))


@draw(aten.bernoulli.p)
def bernoulli(
    site: Site, generator: Generator, _: Any, p: float, target: View | None = None
) -> Generator:
    require_numbers(p)
    require(0 <= p <= 1, "its probability")
    return fill(site, generator, 2, lambda ops, words, at: _is_below(ops, words, p), target)


@draw(aten.bernoulli.default, aten.bernoulli.Tensor, words=1)
def bernoulli_of_tensor(site: Site, generator: Generator, *tensors: View) -> Generator:
    require_floats(p := tensors[-1])

    def formula(ops: FoldingTracer, words: Words, at: Position) -> Value:
        chance = site.read(ops, p, at)
        ops.check((chance >= 0) & (chance <= 1), Fault.BAD_DISTRIBUTION)
        return fraction(ops, words, p.dtype) < chance

    return fill(site, generator, width_of(p.dtype), formula)


@draw(aten.native_dropout.default)
def dropout(site: Site, generator: Generator, x: View, p: float, train: bool | None) -> Generator:
    result, mask = site.results
    require_numbers(p)
    require_floats(x)
    if train is False:
        site.copy(result, x)
        site.define(mask, lambda ops, _: ops.constant(True, torch.bool))
        return generator
    if p == 1:  # `F.dropout` then draws nothing
        site.define(mask, lambda ops, _: ops.constant(False, torch.bool))
    else:
        generator = bernoulli(site, generator, None, 1 - p, mask)

    def kept(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, x, at)
        return value * site.read(ops, mask, at, value.dtype) * (0.0 if p == 1 else 1 / (1 - p))

    site.define(result, kept)
    return generator


def _transformed(
    site: Site,
    generator: Generator,
    transform: Callable[[FoldingTracer, Value], Value],
    target: View | None = None,
) -> Generator:
    formula = lambda ops, words, _: transform(ops, fraction(ops, words))
    return fill(site, generator, 2, formula, target)


@draw(aten.exponential.default)
def exponential(
    site: Site, generator: Generator, _: Any, rate: float, target: View | None = None
) -> Generator:
    require_numbers(rate)
    require_floats(target or site.result)
    require(rate > 0, "its rate")
    return _transformed(site, generator, lambda ops, u: ops.log1p(-u) * (-1 / rate), target)


@draw(aten.cauchy.default)
def cauchy(site: Site, generator: Generator, _: Any, median: float, sigma: float) -> Generator:
    require_numbers(median, sigma)
    require_floats(site.result)
    require(sigma > 0, "its scale")
    transform = lambda ops, u: ops.tan((u - 0.5) * math.pi) * sigma + median
    return _transformed(site, generator, transform)


@draw(aten.geometric.default)
def geometric(site: Site, generator: Generator, _: Any, p: float) -> Generator:
    require_numbers(p)
    require(0 < p < 1 and site.result.dtype != torch.bool, "its probability")
    return _transformed(site, generator, lambda ops, u: ops.ceil(ops.log(u) / math.log1p(-p)))
