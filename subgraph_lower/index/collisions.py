"""Proofs that different positions give different offsets."""

from __future__ import annotations

from .bounds import Ranges, bounds, is_nonnegative
from .expr import ONE, ZERO, Expr, Variable, cached, estimate, exact_quotient, expand, linear


def magnitude(stride: Expr) -> Expr:
    return -stride if is_nonnegative(-stride) else stride


@cached
def separates(offset: Expr, variable: Variable, ranges: Ranges) -> bool:
    """Whether `offset` certainly differs wherever `variable` does, whatever else changes too.

    It does if the variable is a digit of the offset: its stride exceeds all that smaller terms
    can add up to, and the larger terms form digits of their own.
    """
    terms = [(atom, magnitude(c)) for atom, c in linear(offset).items() if atom is not ONE]
    terms.sort(key=lambda term: abs(estimate(term[1], {})))
    below: Expr | None = ZERO
    unit = None  # the stride of the last digit above the variable
    is_found = False
    for atom, stride in terms:
        is_digit = below is not None and is_nonnegative(stride - below - 1)
        if atom == variable:
            if not is_digit:
                return False
            is_found = True
        elif is_found and is_digit:
            unit = stride
        elif is_found and (unit is None or exact_quotient(stride, unit) is None):
            return False
        low, high = bounds(atom, ranges)
        if below is None or low is None or high is None or not is_nonnegative(stride):
            below = None
        else:
            below = expand(below + stride * (high - low))
    return is_found
