"""Integer expressions over loop variables and sizes, and their linear form."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import sympy

Expr: TypeAlias = sympy.Expr
ZERO, ONE = sympy.S.Zero, sympy.S.One

# sympy recomputes on every call what is asked here thousands of times per graph.
cached = functools.lru_cache(maxsize=1 << 14)


class Variable(sympy.Symbol):
    """A loop axis or an `IndirectIndex`. Every other symbol is a size.

    There is one for each name, so that comparing and hashing them runs no Python.
    """

    __slots__ = ()
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __new__(cls, name: str, **_: object) -> Variable:
        return _VARIABLES.get(name) or _VARIABLES.setdefault(name, super().__new__(cls, name))


_VARIABLES: dict[str, Variable] = {}


class IndirectIndex(Variable):
    """An index that is read from a tensor, by the `as_index` instruction that `number` names."""

    __slots__ = ()

    @classmethod
    def of(cls, number: int) -> Variable:
        return cls(f"j{number}")

    @property
    def number(self) -> int:
        return int(self.name[1:])


class Constant(sympy.Symbol):
    """A number that is fixed when a kernel is built, and that autotuning may vary."""

    __slots__ = ()

    def __new__(cls, name: str, **_: object) -> Constant:
        constant: Constant = super().__new__(cls, name, integer=True, positive=True)
        return constant


@functools.cache
def _size_class(least: int) -> type[sympy.Symbol]:
    # sympy shares symbols by class, name and assumptions, so the bound must be in the class.
    return (
        type(f"AtLeast{least}", (sympy.Symbol,), {"__slots__": (), "least": least})
        if least > 1
        else sympy.Symbol
    )


def size_symbol(name: str, least: int | None) -> sympy.Symbol:
    """An integer that is known to be at least `least`, where that is not negative."""
    if least is None or least < 0:
        return sympy.Symbol(name, integer=True)
    sign = "positive" if least else "nonnegative"
    return _size_class(least)(name, integer=True, **{sign: True})


class Operation(sympy.Expr):
    """A binary integer operation that sympy leaves alone; `simplify` knows its rules."""

    __slots__ = ()
    is_commutative = True

    @staticmethod
    def compute(a: int, b: int) -> int:
        raise NotImplementedError

    def __new__(cls, a: Expr | int, b: Expr | int) -> Expr:
        left, right = as_expr(a), as_expr(b)
        if left.is_Integer and right.is_Integer:
            return sympy.Integer(cls.compute(int(left), int(right)))
        return sympy.Expr.__new__(cls, left, right)


class FloorDiv(Operation):
    """Python's `//`."""

    @staticmethod
    def compute(a: int, b: int) -> int:
        return a // b if b else 0  # only loops that run no iterations divide by zero


class Mod(Operation):
    """Python's `%`."""

    @staticmethod
    def compute(a: int, b: int) -> int:
        return a % b if b else 0


class Min(Operation):
    compute = staticmethod(min)  # type: ignore[assignment]


class Max(Operation):
    compute = staticmethod(max)  # type: ignore[assignment]


def as_expr(value: Expr | int) -> Expr:
    return sympy.Integer(int(value)) if isinstance(value, int) else value


def power_of_two(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def round_up(number: int, unit: int) -> int:
    return number + -number % unit


def ceil_div(size: Expr, block: Expr | int) -> Expr:
    return size if block == 1 else FloorDiv(size + block - 1, block)


@cached
def symbols(expr: Expr) -> frozenset[sympy.Symbol]:
    if expr.is_Symbol:
        return frozenset((expr,))
    return frozenset().union(*map(symbols, expr.args))


@cached
def variables(expr: Expr) -> frozenset[Variable]:
    return frozenset(s for s in symbols(expr) if isinstance(s, Variable))


@cached
def operations(expr: Expr) -> frozenset[Operation]:
    inner: frozenset[Operation] = frozenset().union(*map(operations, expr.args))
    return inner | {expr} if isinstance(expr, Operation) else inner


@cached
def operation_count(expr: Expr) -> int:
    """How many operations on variables `expr` has when it is written out, repeats included."""
    if not variables(expr):
        return 0
    return isinstance(expr, Operation) + sum(map(operation_count, expr.args))


@cached
def expand(expr: Expr) -> Expr:
    """`expr` as a sum of products. Operations count as indivisible factors."""
    if expr.is_Add:
        parts = tuple(map(expand, expr.args))
        return expr if parts == expr.args else sympy.Add(*parts)
    if expr.is_Mul or expr.is_Pow:
        listed = expr.args if expr.is_Mul else [expr.base] * int(expr.exp)
        factors = [expand(factor) for factor in listed]
        if not any(factor.is_Add for factor in factors):
            return expr
        products = [ONE]
        for factor in factors:
            products = [p * term for p in products for term in sympy.Add.make_args(factor)]
        return sympy.Add(*products)
    return expr


@cached
def linear(expr: Expr) -> Mapping[Expr, Expr]:
    """Each part of `expr` that varies in a loop, with its coefficient. The rest is under ONE."""
    terms: dict[Expr, Expr] = {}
    for term in sympy.Add.make_args(expand(expr)):
        factors = sympy.Mul.make_args(term)
        atom = sympy.Mul(*[f for f in factors if variables(f)])
        coefficient = sympy.Mul(*[f for f in factors if not variables(f)])
        terms[atom] = terms[atom] + coefficient if atom in terms else coefficient
    return terms


def from_linear(terms: Mapping[Expr, Expr]) -> Expr:
    return dot(terms.keys(), terms.values())


def dot(left: Iterable[Expr | int], right: Iterable[Expr | int]) -> Expr:
    return _dot(tuple(left), tuple(right))


@cached
def _dot(left: tuple[Expr, ...], right: tuple[Expr, ...]) -> Expr:
    return expand(sympy.Add(*[as_expr(a) * b for a, b in zip(left, right, strict=True)]))


def product(factors: Iterable[Expr | int]) -> Expr:
    return expand(sympy.Mul(*factors))


@cached
def stride_of(expr: Expr, variable: Variable) -> Expr | None:
    """How far `expr` moves when `variable` moves by one, or None if that is not constant."""
    terms = linear(expr)
    if any(atom != variable and variable in variables(atom) for atom in terms):
        return None
    return terms.get(variable, ZERO)


def substitute(expr: Expr, mapping: Mapping[sympy.Symbol, Expr]) -> Expr:
    used = frozenset((s, mapping[s]) for s in symbols(expr) if mapping.get(s, s) != s)
    return _substitute(expr, used) if used else expr


@cached
def _substitute(expr: Expr, pairs: frozenset[tuple[sympy.Symbol, Expr]]) -> Expr:
    return expand(expr.xreplace({old: as_expr(new) for old, new in pairs}))


@cached
def divide(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """(q, r) with dividend == q * divisor + r, moving as much as is easy into q."""
    if dividend.is_Integer and divisor.is_Integer:
        return FloorDiv(dividend, divisor), dividend - FloorDiv(dividend, divisor) * divisor
    if dividend == divisor:
        return ONE, ZERO
    # Long division by the divisor's term of highest degree.
    leading = max(sympy.Add.make_args(divisor), key=lambda term: (_degree(term), str(term)))
    quotient, rest = ZERO, expand(dividend)
    for _ in range(4):
        ratios = [term / leading for term in sympy.Add.make_args(rest) if term != 0]
        whole = sympy.Add(*[ratio for ratio in ratios if _is_whole(ratio)])
        if whole == 0:
            break
        quotient, rest = quotient + whole, expand(rest - whole * divisor)
    return quotient, rest


def exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    if divisor == 0:
        return None
    quotient, rest = divide(dividend, divisor)
    return quotient if rest == 0 else None


def _degree(term: Expr) -> int:
    return sum(int(f.exp) if f.is_Pow else not f.is_Number for f in sympy.Mul.make_args(term))


def _is_whole(term: Expr) -> bool:
    return not any(
        (f.is_Number and not f.is_Integer) or (f.is_Pow and f.exp < 0)
        for f in sympy.Mul.make_args(term)
    )


def estimate(expr: Expr | int, hints: Mapping[sympy.Symbol, int]) -> int:
    """The value of `expr` at the given sizes. A size with no hint counts as fairly large."""
    if isinstance(expr, int) or expr.is_Integer:
        return int(expr)
    return int(substitute(expr, {s: hints.get(s, 1024) for s in symbols(expr)}))
