"""Removes divisions and remainders from an index, using the ranges of its variables."""

from __future__ import annotations

import math
from collections.abc import Iterator

import sympy

from .bounds import Ranges, always_nonnegative, always_within, bounds, is_nonnegative
from .expr import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    as_expr,
    cached,
    divide,
    exact_quotient,
    expand,
    from_linear,
    linear,
    operations,
    variables,
)


def simplify(expr: Expr | int, ranges: Ranges = frozenset()) -> Expr:
    expr = as_expr(expr)
    if not operations(expr):
        return expand(expr)
    used = variables(expr)
    return _simplify(expr, frozenset(r for r in ranges if r.variable in used))


@cached
def _simplify(expr: Expr, ranges: Ranges) -> Expr:
    if not operations(expr):
        return expand(expr)
    args = [_simplify(arg, ranges) for arg in expr.args]
    if isinstance(expr, (FloorDiv, Mod)):
        dividend, divisor = args
        if variables(divisor) or divisor == 0 or not is_nonnegative(divisor):
            return expr.func(dividend, divisor)
        return (_quotient if isinstance(expr, FloorDiv) else _remainder)(dividend, divisor, ranges)
    if isinstance(expr, (Min, Max)):
        for larger, smaller in (args, args[::-1]):
            if always_nonnegative(larger - smaller, ranges):
                return larger if isinstance(expr, Max) else smaller
        return expr.func(*args)
    return _rejoin(expand(expr.func(*args)), ranges)


def _split(expr: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """(q, r) with expr == q * divisor + r. A variable's term goes whole into one or the other."""
    whole, rest = {}, {}
    for atom, coefficient in linear(expr).items():
        quotient, remainder = divide(coefficient, divisor)
        if atom is ONE or remainder == 0:
            whole[atom], rest[atom] = quotient, remainder
        else:
            rest[atom] = coefficient
    return from_linear(whole), from_linear(rest)


def _divmod(expr: Expr, divisor: Expr, ranges: Ranges) -> tuple[Expr, Expr, bool]:
    """`_split`, and whether the rest is the true remainder."""
    whole, rest = _split(expr, divisor)
    low = bounds(rest, ranges)[0]
    static = low is not None and low.is_Integer and divisor.is_Integer
    for period in (FloorDiv(low, divisor),) if static else (ZERO, -ONE):
        remainder = expand(rest - period * divisor)
        if always_within(remainder, divisor, ranges):
            return whole + period, remainder, True
    return whole, rest, False


def _common_factors(expr: Expr, divisor: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Ways to write `divisor` as a factor of some coefficient times another."""
    for atom, coefficient in linear(expr).items():
        factor = coefficient if is_nonnegative(coefficient) else -coefficient
        if factor.is_Integer and divisor.is_Integer:
            factor = sympy.Integer(math.gcd(int(factor), int(divisor)))
        other = exact_quotient(divisor, factor)
        if atom is not ONE and other is not None and ONE not in (factor, other):
            yield factor, other


def _quotient(dividend: Expr, divisor: Expr, ranges: Ranges) -> Expr:
    whole, rest, done = _divmod(dividend, divisor, ranges)
    if done:
        return whole
    for factor, other in _common_factors(rest, divisor):
        high, _, done = _divmod(rest, factor, ranges)
        if done:
            return whole + _quotient(high, other, ranges)
    if isinstance(rest, (FloorDiv, Mod)) and is_nonnegative(rest.args[1]):
        inner, by = rest.args
        if isinstance(rest, FloorDiv):
            return whole + _quotient(inner, expand(by * divisor), ranges)
        if (count := exact_quotient(by, divisor)) is not None:
            return whole + _remainder(_quotient(inner, divisor, ranges), count, ranges)
    return whole + FloorDiv(rest, divisor)


def _remainder(dividend: Expr, divisor: Expr, ranges: Ranges) -> Expr:
    _, rest, done = _divmod(dividend, divisor, ranges)
    if done:
        return rest
    for atom, coefficient in linear(rest).items():
        if isinstance(atom, Mod) and exact_quotient(atom.args[1], divisor) is not None:
            return _remainder(expand(rest + coefficient * (atom.args[0] - atom)), divisor, ranges)
    for factor, other in _common_factors(rest, divisor):
        high, low, done = _divmod(rest, factor, ranges)
        if done:
            return expand(factor * _remainder(high, other, ranges) + low)
    return Mod(rest, divisor)


def _rejoin(expr: Expr, ranges: Ranges) -> Expr:
    """Turns `d * (x // d) + x % d` back into `x`."""
    terms = linear(expr)
    for atom, coefficient in terms.items():
        if not isinstance(atom, Mod) or len(terms) == 1:
            continue
        dividend, divisor = atom.args
        spelled_out = dividend - divisor * _simplify(FloorDiv(dividend, divisor), ranges)
        joined = expand(expr + coefficient * (spelled_out - atom))
        if len(operations(joined)) <= len(operations(expr)) - 2:
            return _rejoin(joined, ranges)
        for upper, weight in terms.items():
            # d * (x // d % m) + x % d is x % (d * m).
            if (
                isinstance(upper, Mod)
                and upper.args[0] == FloorDiv(dividend, divisor)
                and weight == expand(coefficient * divisor)
                and is_nonnegative(divisor)
                and is_nonnegative(upper.args[1])
            ):
                both = _remainder(dividend, expand(divisor * upper.args[1]), ranges)
                return _rejoin(expand(expr + coefficient * (both - atom) - weight * upper), ranges)
    return expr
