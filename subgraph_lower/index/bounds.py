"""What can be proved about the range of an expression, without adding guards."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import sympy

from .expr import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    Variable,
    cached,
    exact_quotient,
    expand,
    linear,
    operations,
    size_symbol,
    symbols,
    variables,
)


class Range(NamedTuple):
    """`low <= variable <= high`."""

    variable: Variable
    low: Expr
    high: Expr


Ranges = frozenset[Range]
Bounds = tuple[Expr | None, Expr | None]


def ranges_of(sizes: Iterable[tuple[Variable, Expr]]) -> Ranges:
    return frozenset(Range(variable, ZERO, size - 1) for variable, size in sizes)


def narrowed(ranges: Ranges, facts: Iterable[Expr]) -> Ranges:
    """`ranges` where each fact is known to be nonnegative. Only facts on one variable help."""
    known = {each.variable: each for each in ranges}
    for fact in facts:
        terms = dict(linear(fact))
        constant = terms.pop(ONE, ZERO)
        if len(terms) != 1 or (variable := next(iter(terms))) not in known:
            continue
        old, factor = known[variable], terms[variable]
        if not factor.is_Integer or not (abs(factor) == 1 or constant.is_Integer):
            continue
        limit = constant if abs(factor) == 1 else constant // abs(factor)
        if factor > 0 and not is_nonnegative(old.low + limit):
            known[variable] = old._replace(low=-limit)
        elif factor < 0 and not is_nonnegative(limit - old.high):
            known[variable] = old._replace(high=limit)
    return frozenset(known.values())


@cached
def is_nonnegative(size: Expr) -> bool:
    """Whether an expression of sizes alone is certainly at least zero."""
    if size.is_Integer:
        return int(size) >= 0
    size = expand(size)
    for term in sympy.Add.make_args(size):
        scale, extreme = term.as_coeff_Mul()
        if isinstance(extreme, (Min, Max)):
            cases = (is_nonnegative(size - term + scale * arg) for arg in extreme.args)
            return any(cases) if isinstance(extreme, Max) == (scale > 0) else all(cases)
    constant, rest = size.as_coeff_Add()
    scale, quotient = rest.as_coeff_Mul()
    if constant < 0 < scale and isinstance(quotient, FloorDiv) and quotient.args[1].is_Integer:
        dividend, divisor = quotient.args
        return bool(divisor > 0) and is_nonnegative(dividend + divisor * (constant // scale))
    if _has_no_negative_term(_in_excesses(size)):
        return True
    divided = _in_quotient_and_remainder(size)
    return divided is not None and is_nonnegative(divided)


def _in_quotient_and_remainder(size: Expr) -> Expr | None:
    """With `s + k` written as `c * ((s + k) // c) + r`, which shows how the two are related."""
    quotients = [
        (int(each.args[1]), str(symbol), int(offset), symbol, each)
        for each in operations(size)
        for offset, symbol in [each.args[0].as_coeff_Add()]
        if isinstance(each, FloorDiv) and each.args[1].is_Integer and each.args[1] > 1
        if symbol.is_Symbol and symbol.is_nonnegative
    ]
    if not quotients:
        return None
    divisor, name, start, symbol, _ = max(quotients, key=lambda each: each[:3])
    least = (getattr(symbol, "least", int(bool(symbol.is_positive))) + start) // divisor
    whole, rest = size_symbol(f"{name}/{divisor}", least), size_symbol(f"{name}%{divisor}", 0)
    known = {symbol: divisor * whole + rest - start}
    for by, _, offset, other, each in quotients:
        if other == symbol and divisor % by == 0:
            is_coarsest = (by, offset) == (divisor, start)
            beyond = ZERO if is_coarsest else FloorDiv(rest + offset - start, by)
            known[each] = divisor // by * whole + beyond
    return expand(size.xreplace(known))


@cached
def _in_excesses(size: Expr) -> Expr:
    """In terms of how far each size, and each quotient of sizes, is above its least value."""
    least = {s: getattr(s, "least", 1) for s in symbols(size) if s.is_positive}
    for each in operations(size):
        if isinstance(each, FloorDiv) and each.args[1].is_Integer and each.args[1] > 0:
            constant, rest = _in_excesses(expand(each.args[0])).as_coeff_Add()
            if _has_no_negative_term(rest):
                least[each] = constant // each.args[1]
    return expand(size.xreplace({x: size_symbol(f"{x}+", 0) + low for x, low in least.items()}))


def _has_no_negative_term(size: Expr) -> bool:
    terms = sympy.Add.make_args(size)
    return all(_factor_is_nonnegative(x) for term in terms for x in sympy.Mul.make_args(term))


def _factor_is_nonnegative(factor: Expr) -> bool:
    if isinstance(factor, (FloorDiv, Min)):
        return all(map(is_nonnegative, factor.args))
    if isinstance(factor, Mod):
        return is_nonnegative(factor.args[1])
    if isinstance(factor, Max):
        return any(map(is_nonnegative, factor.args))
    if factor.is_Pow:
        return _factor_is_nonnegative(factor.base)
    return bool(factor.is_nonnegative)


@cached
def bounds(expr: Expr, ranges: Ranges) -> Bounds:
    """The least and greatest value of `expr`, in terms of sizes. None stands for unknown."""
    low: Expr | None = ZERO
    high: Expr | None = ZERO
    for atom, coefficient in linear(expr).items():
        least, most = (ONE, ONE) if atom is ONE else _atom_bounds(atom, ranges)
        if atom is not ONE and not is_nonnegative(coefficient):
            if not is_nonnegative(-coefficient):
                return None, None
            least, most = most, least
        low = None if low is None or least is None else expand(low + coefficient * least)
        high = None if high is None or most is None else expand(high + coefficient * most)
    return low, high


def _atom_bounds(atom: Expr, ranges: Ranges) -> Bounds:
    if isinstance(atom, Variable):
        return next(((r.low, r.high) for r in ranges if r.variable == atom), (None, None))
    if isinstance(atom, (Min, Max)):
        (a, b), (c, d) = (bounds(arg, ranges) for arg in atom.args)
        if isinstance(atom, Min):
            return _extreme(Min, a, c), _extreme(Min, b, d, either=True)
        return _extreme(Max, a, c, either=True), _extreme(Max, b, d)
    if not isinstance(atom, (FloorDiv, Mod)):
        return None, None
    dividend, divisor = atom.args
    if variables(divisor) or not is_nonnegative(divisor):
        return None, None
    if isinstance(atom, Mod):
        return ZERO, divisor - 1
    low, high = (None if b is None else _floor(b, divisor) for b in bounds(dividend, ranges))
    return low, high


def _floor(size: Expr, divisor: Expr) -> Expr:
    if (whole := exact_quotient(size, divisor)) is not None:
        return whole
    if (whole := exact_quotient(size + 1, divisor)) is not None:
        return whole - 1
    return FloorDiv(size, divisor)


def _extreme(kind: type, a: Expr | None, b: Expr | None, either: bool = False) -> Expr | None:
    if a is None or b is None:
        return (b if a is None else a) if either else None
    if is_nonnegative(a - b):
        return a if kind is Max else b
    if is_nonnegative(b - a):
        return b if kind is Max else a
    return b if either else kind(a, b)


def always_nonnegative(expr: Expr, ranges: Ranges) -> bool:
    low = bounds(expr, ranges)[0]
    return low is not None and is_nonnegative(low)


def always_within(expr: Expr, size: Expr, ranges: Ranges) -> bool:
    """Whether `0 <= expr < size` everywhere."""
    return always_nonnegative(expr, ranges) and always_nonnegative(size - 1 - expr, ranges)


@cached
def largest_magnitude(size: Expr, largest_symbol: int) -> int:
    """A bound on `abs(size)`. Its value at the largest sizes is none: `m - n` is zero there."""
    if not size.args:
        return abs(int(size)) if size.is_Integer else largest_symbol
    parts = [largest_magnitude(arg, largest_symbol) for arg in size.args]
    if isinstance(size, Mod):
        return parts[1]
    if size.is_Pow:
        return int(parts[0] ** parts[1])
    return sum(parts) if size.is_Add else math.prod(parts) if size.is_Mul else max(parts)


def fits_32_bits(expr: Expr, ranges: Ranges) -> bool:
    """Whether `expr` and every part of it stay well inside a 32-bit integer."""
    ends = bounds(expr, ranges)
    if not all(end is not None and end.is_Integer and abs(end) < 2**30 for end in ends):
        return False
    return all(fits_32_bits(part, ranges) for part in expr.args)
