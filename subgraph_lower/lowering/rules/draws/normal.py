"""Normal numbers, which ATen makes in pairs or in groups."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ....index import ZERO, Expr, FloorDiv, Min, Mod, as_expr, is_nonnegative, simplify
from ....ir import Fault, FoldingTracer, Value, View
from ....ir.dtypes import HALVES, value_dtype
from ...generator import Generator
from ...nodes import aten, example
from ...site import Position, Site
from ..validity import require, require_floats
from .words import Words, draw, fraction, place_of, require_numbers, width_of, words_from

_GROUP = 16  # ATen makes normal numbers in groups of this many, if there are that many
_KINDS = "Tensor", "float"

Formula = Callable[..., Value]  # of the handler, how many elements draw before, and a mask


def _in_groups(generator: Generator, count: Expr, dtype: torch.dtype) -> tuple[Formula, Expr]:
    """Box and Muller's transform, and the words that it uses.

    Of each group, uniforms `j` and `j + 8` give a cosine at `j` and a sine at `j + 8`. If there is
    a remainder, the last 16 elements are drawn again as a group.
    """
    again = simplify(_GROUP * Min(Mod(count, _GROUP), 1))
    width, half = width_of(dtype), _GROUP // 2
    skipped = simplify(Mod(count, _GROUP)) if dtype in HALVES else ZERO  # not drawn at first

    def formula(ops: FoldingTracer, n: Expr, mask: Value | None = None) -> Value:
        mask = ops.constant(True, torch.bool) if mask is None else mask
        is_last = ops.nonnegative(n - (count - again))
        within = [ops.index_value(each, torch.int32) for each in (n - count, n)]
        is_sine = ops.ne(ops.where(is_last, *within) & half, 0)

        def words(ahead: int, wanted: Value) -> Words:
            def word(number: int) -> Value:
                load = lambda k, where: generator.raw(ops, width * k + number, wanted & where)
                last, other = load(n + ahead + _GROUP - skipped, is_last), load(n + ahead, ~is_last)
                return ops.where(is_last, last, other)

            return word

        own, below, above = words(0, mask), words(-half, mask & is_sine), words(half, mask)
        length = fraction(ops, lambda k: ops.where(is_sine, below(k), own(k)), dtype)
        turn = fraction(ops, lambda k: ops.where(is_sine, own(k), above(k)), dtype)
        angle = ops.where(is_sine, 0.5 - turn, 0.25 - turn) * math.tau
        return ops.sqrt(ops.log(1 - length) * -2) * ops.sin(angle)

    return formula, width * (count + again - skipped)


def _in_pairs(site: Site, generator: Generator, count: Expr, room: Expr) -> tuple[View, Generator]:
    """`count` normal float64s, of at most `room`. Half of a pair may be left for the next draw."""
    values = site.temporary([room + 1], torch.float64, "normal")
    start, spare = (site.temporary((), dtype, "twister") for dtype in (torch.int64, torch.float64))

    def spares(ops: FoldingTracer) -> Value:
        value = site.read(ops, generator.spare)
        return ops.cast(ops.eq(value, value), torch.int64)

    def formula(ops: FoldingTracer, at: Position) -> Value:
        n = ops.index_value(at[0]) - spares(ops)
        words = words_from(
            ops, generator, 4 * ops.as_index(ops.shr(ops.maximum(n, 0), 1), room + 1)
        )
        turn, length = fraction(ops, words), fraction(ops, lambda k: words(k + 2))
        angle = ops.where(ops.ne(n & 1, 0), 0.5 - turn, 0.25 - turn) * math.tau
        fresh = ops.sqrt(ops.log1p(-length) * -2) * ops.sin(angle)
        return ops.where(n < 0, site.read(ops, generator.spare), fresh)

    drawn = lambda ops: ops.index_value(count) - spares(ops)
    following = lambda ops: site.read(ops, values, [count])
    used = lambda ops: ops.shr(drawn(ops) + 1, 1) * 4 + ops.index_value(generator.used)
    site.define(values, formula)
    site.define(
        spare, lambda ops, _: ops.where(ops.eq(drawn(ops) & 1, 0), math.nan, following(ops))
    )
    site.define(start, lambda ops, _: site.read(ops, generator.start) + used(ops))
    return values, generator._replace(start=start, spare=spare, used=ZERO)


def _normal(
    site: Site, generator: Generator, finish: Callable[[FoldingTracer, Value, Position], Value]
) -> Generator:
    result = site.result
    # This one stands for `normal_`, which sees the gaps that a copy has lost.
    filled = site.node.args[0] if site.node.target is aten.normal_functional.default else site.node
    count, is_contiguous = result.numel, example(filled).is_contiguous()
    require_floats(result)
    grouped, used = _in_groups(generator, count, result.dtype)
    if is_contiguous and is_nonnegative(count - _GROUP):
        site.define(
            result, lambda ops, at: finish(ops, grouped(ops, place_of(site, result, at)), at)
        )
        return generator.after(used)
    if count.is_Integer or not is_contiguous:
        values, generator = _in_pairs(site, generator, count, count)
        paired = lambda ops, at: site.read(ops, values, [place_of(site, result, at)])
        site.define(result, lambda ops, at: finish(ops, paired(ops, at), at))
        return generator

    is_many = Min(FloorDiv(count, _GROUP), 1)  # known only when the kernel runs
    values, generator = _in_pairs(site, generator, count * (1 - is_many), as_expr(_GROUP - 1))

    def either(ops: FoldingTracer, at: Position) -> Value:
        many, n = ops.nonnegative(count - _GROUP), place_of(site, result, at)
        few = site.read(ops, values, [n], value_dtype(result.dtype), ~many)
        return finish(ops, ops.where(many, grouped(ops, n, many), few), at)

    site.define(result, either)
    return generator.after(used * is_many)


_draws_normals = functools.partial(draw, words=1, extra=3 * _GROUP)


@_draws_normals(aten.randn.default, aten.randn.generator, aten.randn_like.default)
def randn(site: Site, generator: Generator, *_: Any, **__: Any) -> Generator:
    return _normal(site, generator, lambda ops, value, at: value)


@_draws_normals(*[getattr(aten.normal, f"{a}_{b}") for a in _KINDS for b in _KINDS])
def normal(site: Site, generator: Generator, mean: Any, std: Any, *_: Any, **__: Any) -> Generator:
    require_numbers(*(each for each in (mean, std) if not isinstance(each, View)))
    require(isinstance(std, View) or std >= 0, "its deviation")

    def finish(ops: FoldingTracer, value: Value, at: Position) -> Value:
        scale = site.read(ops, std, at, value.dtype)
        if isinstance(std, View):
            ops.check(scale >= 0, Fault.BAD_DISTRIBUTION)
        return value * scale + site.read(ops, mean, at, value.dtype)

    return _normal(site, generator, finish)


@_draws_normals(aten.normal_functional.default)
def normal_like(site: Site, generator: Generator, _: Any, mean: float, std: float) -> Generator:
    return normal(site, generator, mean, std)


@draw(aten.log_normal.default, extra=4)
def log_normal(site: Site, generator: Generator, _: Any, mean: float, std: float) -> Generator:
    result = site.result
    require_numbers(mean, std)
    require_floats(result)
    require(std > 0, "its deviation")
    values, generator = _in_pairs(site, generator, result.numel, result.numel)
    value = lambda ops, at: site.read(ops, values, [place_of(site, result, at)])
    site.define(result, lambda ops, at: ops.exp(value(ops, at) * std + mean))
    return generator
