"""Random operators in the step of a loop. Each uses the generator's words as ATen does on a CPU.

There a tensor's elements draw one after another, in the order of its memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from ...index import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    as_expr,
    expand,
    is_nonnegative,
    simplify,
)
from ...ir import Fault, FoldingTracer, Value, View, combiners, leaves
from ...ir.dtypes import HALVES, convert, value_dtype
from ...twister import draws_as_known
from ..generator import Generator, extended, settled, shortened, tempered
from ..nodes import Unsupported, aten, example
from ..registry import DRAWS, Draw
from ..site import Position, Site
from ..sizes import Sizes
from .validity import require, require_floats

_GROUP = 16  # ATen makes normal numbers in groups of this many, if there are that many
_KINDS = "Tensor", "float"
_MOST_RANKED = 512  # categories, of which several are drawn without replacement

Rule = Callable[..., Generator]
Words = Callable[[int], Value]  # the raw words of one number
Formula = Callable[..., Value]  # of the handler, how many elements draw before, and a mask


def _draws(*operators: Any, words: int = 2, extra: int = 0) -> Callable[[Rule], Rule]:
    """Registers `rule(site, generator, ...)`, which gives the generator after its draw.

    It uses at most two words for each element, and `extra`. Contiguous float32 uses `words`.
    """

    def register(rule: Rule) -> Rule:
        def most_words(node: fx.Node, sizes: Sizes) -> Expr:
            tensors = [x for x in leaves(example((node, node.args))) if isinstance(x, torch.Tensor)]
            count = functools.reduce(Max, (sizes(each.numel()) for each in tensors))
            is_narrow = all(x.dtype.itemsize <= 4 and x.is_contiguous() for x in tensors)
            return simplify(count * (words if is_narrow else 2) + extra)

        def lower(site: Site, *args: Any, generator: Any = None, **kwargs: Any) -> None:
            if generator is not None:
                raise Unsupported("it draws from a generator of its own")
            if not draws_as_known(site.result.dtype):
                raise Unsupported("this build of torch draws it in a way of its own")
            own = site.program.generator
            assert own is not None
            if own.is_ample:
                site.program.generator = rule(site, own, *args, **kwargs)
            else:
                ample = extended(site, own, most_words(site.node, site.program.sizes))
                site.program.generator = shortened(site, rule(site, ample, *args, **kwargs))

        DRAWS.update(dict.fromkeys(operators, Draw(lower, most_words)))
        return rule

    return register


def _numbers(*values: Any) -> None:
    if not all(isinstance(each, (int, float)) for each in values):
        raise Unsupported("a parameter of its distribution is not a constant")


def _words(ops: FoldingTracer, generator: Generator, first: Expr) -> Words:
    return lambda number: generator.raw(ops, first + number)


def _width(dtype: torch.dtype) -> int:
    """The words of one uniform number."""
    return 2 if dtype == torch.float64 else 1


def _unsigned(ops: FoldingTracer, word: Value) -> Value:
    return ops.cast(word, torch.int64) & 0xFFFFFFFF


def _uniform(ops: FoldingTracer, words: Words, dtype: torch.dtype = torch.float64) -> Value:
    """In [0, 1), from the low 24 bits of a word or the low 53 of two."""
    high = tempered(ops, words(0))
    if dtype != torch.float64:
        return ops.cast(high & 0xFFFFFF, torch.float32) * 2.0**-24
    low = ops.cast(tempered(ops, words(1)) ^ 0x80000000, dtype) + 2.0**31
    return ops.cast(high & 0x1FFFFF, dtype) * 2.0**-21 + low * 2.0**-53


def _place(view: View, at: Position) -> Expr:
    """How many elements draw before this one."""
    if expand(view.buffer.span - view.numel) != 0:
        raise Unsupported("its result has gaps in memory")
    return view.at(at).offset


def _each(
    site: Site,
    generator: Generator,
    width: int,
    formula: Callable[[FoldingTracer, Words, Position], Value],
    target: View | None = None,
) -> Generator:
    """Fills the result with a formula of `width` words for each element."""
    view = target or site.result
    words = lambda ops, at: _words(ops, generator, width * _place(view, at))
    site.define(view, lambda ops, at: formula(ops, words(ops, at), at))
    return generator.after(width * view.numel)


@_draws(aten.uniform.default, words=1)
def uniform(site: Site, generator: Generator, _: Any, low: float, high: float) -> Generator:
    dtype = site.result.dtype
    _numbers(low, high)
    require_floats(site.result)
    require(0 <= high - low <= torch.finfo(dtype).max, "its bounds")
    start, end = (convert(each, value_dtype(dtype)) for each in (low, high))

    def formula(ops: FoldingTracer, words: Words, at: Position) -> Value:
        value = _uniform(ops, words, dtype)
        if (start, end) == (0, 1) and dtype not in HALVES:
            return value
        value = ops.cast(value * (end - start) + start, dtype)
        return ops.where(ops.eq(value, convert(high, dtype)), convert(low, dtype), value)

    return _each(site, generator, _width(dtype), formula)


@_draws(aten.rand.default, aten.rand.generator, aten.rand_like.default, words=1)
def rand(site: Site, generator: Generator, *_: Any, **__: Any) -> Generator:
    return uniform(site, generator, None, 0.0, 1.0)


def _integers(site: Site, generator: Generator, low: Any, high: Any) -> Generator:
    dtype = site.result.dtype
    if dtype.is_floating_point:
        least = -(most := int(2 / torch.finfo(dtype).eps))
    else:
        least, most = (0, 1) if dtype == torch.bool else _limits(dtype)
    if not all(isinstance(each, (int, sympy.Expr)) for each in (low, high)):
        raise Unsupported("its bounds are not whole numbers")
    count = as_expr(high - low)
    is_valid = all(map(is_nonnegative, (count - 1, as_expr(low - least))))
    require(is_valid and (dtype == torch.int64 or is_nonnegative(most + 1 - count - low)), "bounds")
    if not count.is_Integer or count >= 2**31:
        raise Unsupported("its range is not a constant below 2**31")

    def formula(ops: FoldingTracer, words: Words, at: Position) -> Value:
        modulo = lambda value: value - ops.truncdiv(value, int(count)) * int(count)
        value = modulo(_unsigned(ops, tempered(ops, words(0))))
        if count >= 2**28:
            value = modulo(ops.shl(value, 32) | _unsigned(ops, tempered(ops, words(1))))
        return value + ops.index_value(low)

    return _each(site, generator, 1 + bool(count >= 2**28), formula)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


@_draws(aten.randint.default, aten.randint.generator)
def randint(site: Site, generator: Generator, high: Any, size: Any, **_: Any) -> Generator:
    return _integers(site, generator, 0, high)


@_draws(aten.randint.low, aten.randint.low_generator)
def randint_from(site: Site, generator: Generator, *args: Any, **_: Any) -> Generator:
    return _integers(site, generator, *args[:2])


@_draws(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(site: Site, generator: Generator, like: View, *bounds: Any, **_: Any) -> Generator:
    return _integers(site, generator, *(0, *bounds)[-2:])


def _is_below(ops: FoldingTracer, words: Words, p: float) -> Value:
    """Whether a uniform float64 is, decided in 32-bit lanes."""
    high, low = divmod(math.ceil(p * 2**53), 2**32)
    first, second = tempered(ops, words(0)) & 0x1FFFFF, tempered(ops, words(1)) ^ 0x80000000
    return (first < high) | (ops.eq(first, high) & (second < low - 2**31))


@_draws(aten.bernoulli.p)
def bernoulli(
    site: Site, generator: Generator, _: Any, p: float, target: View | None = None
) -> Generator:
    _numbers(p)
    require(0 <= p <= 1, "its probability")
    return _each(site, generator, 2, lambda ops, words, at: _is_below(ops, words, p), target)


@_draws(aten.bernoulli.default, aten.bernoulli.Tensor, words=1)
def bernoulli_of_tensor(site: Site, generator: Generator, *tensors: View) -> Generator:
    require_floats(p := tensors[-1])

    def formula(ops: FoldingTracer, words: Words, at: Position) -> Value:
        chance = site.read(ops, p, at)
        ops.check((chance >= 0) & (chance <= 1), Fault.BAD_DISTRIBUTION)
        return _uniform(ops, words, p.dtype) < chance

    return _each(site, generator, _width(p.dtype), formula)


@_draws(aten.native_dropout.default)
def dropout(site: Site, generator: Generator, x: View, p: float, train: bool | None) -> Generator:
    result, mask = site.results
    _numbers(p)
    require_floats(x)
    if train is False:
        site.copy(result, x)
        site.define(mask, lambda ops, _: ops.constant(True, torch.bool))
        return generator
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
    formula = lambda ops, words, _: transform(ops, _uniform(ops, words))
    return _each(site, generator, 2, formula, target)


@_draws(aten.exponential.default)
def exponential(
    site: Site, generator: Generator, _: Any, rate: float, target: View | None = None
) -> Generator:
    _numbers(rate)
    require_floats(target or site.result)
    require(rate > 0, "its rate")
    return _transformed(site, generator, lambda ops, u: ops.log1p(-u) * (-1 / rate), target)


@_draws(aten.cauchy.default)
def cauchy(site: Site, generator: Generator, _: Any, median: float, sigma: float) -> Generator:
    _numbers(median, sigma)
    require_floats(site.result)
    require(sigma > 0, "its scale")
    transform = lambda ops, u: ops.tan((u - 0.5) * math.pi) * sigma + median
    return _transformed(site, generator, transform)


@_draws(aten.geometric.default)
def geometric(site: Site, generator: Generator, _: Any, p: float) -> Generator:
    _numbers(p)
    require(0 < p < 1 and site.result.dtype != torch.bool, "its probability")
    return _transformed(site, generator, lambda ops, u: ops.ceil(ops.log(u) / math.log1p(-p)))


def _in_groups(generator: Generator, count: Expr, dtype: torch.dtype) -> tuple[Formula, Expr]:
    """Box and Muller's transform, and the words that it uses.

    Of each group, uniforms `j` and `j + 8` give a cosine at `j` and a sine at `j + 8`. If there is
    a remainder, the last 16 elements are drawn again as a group.
    """
    again = simplify(_GROUP * Min(Mod(count, _GROUP), 1))
    width, half = _width(dtype), _GROUP // 2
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
        length = _uniform(ops, lambda k: ops.where(is_sine, below(k), own(k)), dtype)
        turn = _uniform(ops, lambda k: ops.where(is_sine, own(k), above(k)), dtype)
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
        words = _words(ops, generator, 4 * ops.as_index(ops.shr(ops.maximum(n, 0), 1), room + 1))
        turn, length = _uniform(ops, words), _uniform(ops, lambda k: words(k + 2))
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
    count, is_contiguous = result.numel, site.node.meta["val"].is_contiguous()
    require_floats(result)
    grouped, used = _in_groups(generator, count, result.dtype)
    if is_contiguous and is_nonnegative(count - _GROUP):
        site.define(result, lambda ops, at: finish(ops, grouped(ops, _place(result, at)), at))
        return generator.after(used)
    if count.is_Integer or not is_contiguous:
        values, generator = _in_pairs(site, generator, count, count)
        paired = lambda ops, at: site.read(ops, values, [_place(result, at)])
        site.define(result, lambda ops, at: finish(ops, paired(ops, at), at))
        return generator

    is_many = Min(FloorDiv(count, _GROUP), 1)  # known only when the kernel runs
    values, generator = _in_pairs(site, generator, count * (1 - is_many), as_expr(_GROUP - 1))

    def either(ops: FoldingTracer, at: Position) -> Value:
        many, n = ops.nonnegative(count - _GROUP), _place(result, at)
        few = site.read(ops, values, [n], value_dtype(result.dtype), ~many)
        return finish(ops, ops.where(many, grouped(ops, n, many), few), at)

    site.define(result, either)
    return generator.after(used * is_many)


_draws_normals = functools.partial(_draws, words=1, extra=3 * _GROUP)


@_draws_normals(aten.randn.default, aten.randn.generator, aten.randn_like.default)
def randn(site: Site, generator: Generator, *_: Any, **__: Any) -> Generator:
    return _normal(site, generator, lambda ops, value, at: value)


@_draws_normals(*[getattr(aten.normal, f"{a}_{b}") for a in _KINDS for b in _KINDS])
def normal(site: Site, generator: Generator, mean: Any, std: Any, *_: Any, **__: Any) -> Generator:
    _numbers(*(each for each in (mean, std) if not isinstance(each, View)))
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


@_draws(aten.log_normal.default, extra=4)
def log_normal(site: Site, generator: Generator, _: Any, mean: float, std: float) -> Generator:
    result = site.result
    _numbers(mean, std)
    require_floats(result)
    require(std > 0, "its deviation")
    values, generator = _in_pairs(site, generator, result.numel, result.numel)
    value = lambda ops, at: site.read(ops, values, [_place(result, at)])
    site.define(result, lambda ops, at: ops.exp(value(ops, at) * std + mean))
    return generator


@_draws(aten.multinomial.default)
def multinomial(
    site: Site, generator: Generator, weights: View, samples: Any, replacement: bool
) -> Generator:
    *rows, size = weights.sizes
    require_floats(weights)
    require(weights.rank in (1, 2) and is_nonnegative(as_expr(samples) - 1), "its sizes")
    require(is_nonnegative(size - (1 if replacement else samples)), "its sizes")

    def weight(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, weights, at)
        ops.check((value >= 0) & (value < math.inf), Fault.BAD_DISTRIBUTION)
        return value

    if replacement and samples != 1:
        return _by_search(site, generator, weights, weight)
    # The categories race, each for an exponential time at the rate of its weight.
    times = site.temporary_like(weights, weights.dtype, "times")
    speeds = site.temporary(weights.sizes, value_dtype(weights.dtype), "speeds")
    generator = exponential(site, generator, None, 1.0, times)
    time = lambda ops, at: ops.cast(site.read(ops, times, at), weights.dtype)
    site.define(speeds, lambda ops, at: ops.cast(weight(ops, at) / time(ops, at), weights.dtype))
    fastest, winners = site.reduce(
        combiners.arg_extremum(speeds.dtype, torch.int32, largest=True),
        weights.sizes,
        [len(rows)],
        lambda ops, at: (site.read(ops, speeds, at), ops.index_value(at[-1], torch.int32)),
    )
    if samples != 1:
        winners = _ranked(site, speeds)

    def winner(ops: FoldingTracer, at: Position) -> Value:
        ops.check(site.read(ops, fastest, at) > 0, Fault.BAD_DISTRIBUTION)
        return site.read(ops, winners, at)

    site.define(site.result, winner)
    return generator


def _ranked(site: Site, speeds: View) -> View:
    """The positions of each row's greatest, in order."""
    *rows, size = speeds.sizes
    if not size.is_Integer or size > _MOST_RANKED:
        raise Unsupported("it draws several of many categories without replacement")
    total, last = combiners.total(torch.int32), [len(rows) + 1]
    position = lambda ops, index: ops.index_value(index, torch.int32)

    def is_ahead(ops: FoldingTracer, at: Position) -> Value:
        *row, own, other = at
        ours, theirs = (site.read(ops, speeds, [*row, n]) for n in (own, other))
        return (theirs > ours) | (ops.eq(theirs, ours) & ops.nonnegative(own - other - 1))

    (ranks,) = site.reduce(total, [*rows, size, size], last, is_ahead)

    def if_ranked(ops: FoldingTracer, at: Position) -> Value:
        *row, rank, own = at
        is_it = ops.eq(site.read(ops, ranks, [*row, own, ZERO]), position(ops, rank))
        return ops.where(is_it, position(ops, own), 0)

    (found,) = site.reduce(total, [*site.result.sizes, size], last, if_ranked)
    return View(found.buffer, found.sizes[:-1], found.strides[:-1])


def _by_search(
    site: Site,
    generator: Generator,
    weights: View,
    weight: Callable[[FoldingTracer, Position], Value],
) -> Generator:
    """Each sample is the first category whose share of the running total reaches a uniform."""
    *rows, size = weights.sizes
    if weights.dtype in HALVES or not size.is_Integer:
        raise Unsupported("it draws several from half-precision weights, or a dynamic number")
    totals = site.temporary([size + 1, *rows], weights.dtype, "totals")
    site.loop(
        rows, lambda ops, at: site.write(ops, totals, [ZERO, *at], ops.constant(0, totals.dtype))
    )
    level = site.sequential(size)  # Any other order would round otherwise, and pick otherwise.

    def add(ops: FoldingTracer, at: Position) -> None:
        total = site.read(ops, totals, [level.variable, *at]) + weight(ops, (*at, level.variable))
        site.write(ops, totals, [level.variable + 1, *at], total)

    with site.under(level):
        site.loop(rows, add)

    def search(ops: FoldingTracer, words: Words, at: Position) -> Value:
        whole, wanted = site.read(ops, totals, [size, *at[:-1]]), _uniform(ops, words)
        ops.check(whole > 0, Fault.BAD_DISTRIBUTION)
        passed = ops.constant(0, torch.int64)
        for bit in reversed(range(int(size - ONE).bit_length())):
            further = ops.minimum(passed + (1 << bit), int(size) - 1)
            share = site.read(ops, totals, [ops.as_index(further, size), *at[:-1]]) / whole
            passed = ops.where(ops.cast(share, torch.float64) < wanted, further, passed)
        return passed

    return _each(site, settled(site, generator), 2, search)
