"""How types, numbers and indices are written in C++."""

from __future__ import annotations

import math
from collections.abc import Callable

import sympy
import torch

from ...index import (
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    Operation,
    Ranges,
    Speller,
    always_nonnegative,
    variables,
)
from ...ir.dtypes import NAMES, Number, convert, value_dtype
from ..source import Writer

KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t
    char32_t class compl const const_cast constexpr continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast return short signed sizeof static static_assert static_cast struct
    switch template this thread_local throw true try typedef typeid typename union unsigned using
    virtual void volatile wchar_t while xor xor_eq"""
_OUR_NAMES = """sl Vec args threads faults n e task tasks last chunk chunks part distance
    alarm alarm_memory patience heap"""


def cpp_writer() -> Writer:
    return Writer("//", "  ", [*KEYWORDS.split(), *_OUR_NAMES.split(), *NAMES.values()])


def storage_type(dtype: torch.dtype) -> str:
    return NAMES[dtype]


def value_type(dtype: torch.dtype) -> str:
    """Narrow integers are computed in 32 bits, and wrapped after each operation."""
    return "i32" if is_narrow(dtype) else NAMES[value_dtype(dtype)]


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype in (torch.uint8, torch.int8, torch.int16)


def literal(value: Number, dtype: torch.dtype) -> str:
    kind = value_type(dtype)
    if kind == "bool":
        return "true" if value else "false"
    if kind in ("i32", "i64"):
        is_lowest = value == torch.iinfo(torch.int32 if kind == "i32" else torch.int64).min
        return f"{kind}({int(value) + 1} - 1)" if is_lowest else f"{kind}({int(value)})"
    suffix = "f" if kind == "f32" else ""
    if math.isfinite(value):
        shortest = (f"{value:.{digits}g}" for digits in range(1, 9) if suffix)
        same = (text for text in shortest if _as_float32(float(text)) == value)
        return repr(float(next(same, value))) + suffix
    sign = "-" if math.copysign(1, value) < 0 else ""
    return sign + (
        f'__builtin_nan{suffix}("")' if math.isnan(value) else f"__builtin_inf{suffix}()"
    )


def _as_float32(number: float) -> Number:
    return convert(number, torch.float32)


class ScalarSpeller(Speller):
    """An index as an `i64`. No division in it can trap."""

    def __init__(self, ranges: Callable[[], Ranges] = frozenset) -> None:
        self._ranges = ranges

    def rounds_down(self, dividend: Expr, divisor: Expr) -> bool:
        """Whether C++'s own division is right, and safe."""
        ranges = self._ranges()
        return always_nonnegative(dividend, ranges) and always_nonnegative(divisor - 1, ranges)

    def operation(self, expr: Operation) -> str:
        a, b = expr.args
        if isinstance(expr, (Min, Max)):
            return f"sl::{type(expr).__name__.lower()}({self(a)}, {self(b)})"
        if self.rounds_down(a, b):
            return f"({self.tight(a)} {'/' if isinstance(expr, FloorDiv) else '%'} {self.tight(b)})"
        return f"sl::{_LANE_FUNCTIONS[type(expr)]}<i64>({self(a)}, {self(b)})"


class TripSpeller(ScalarSpeller):
    """For the number of steps that a loop has taken, which is never negative."""

    def rounds_down(self, dividend: Expr, divisor: Expr) -> bool:
        return bool(variables(dividend)) or super().rounds_down(dividend, divisor)


class LaneSpeller(Speller):
    """An index that differs from lane to lane, as a `Vec<kind, lanes>`."""

    def __init__(self, kind: str, lanes: int | str, varying: dict[sympy.Symbol, str]) -> None:
        self._vector, self._varying = f"Vec<{kind}, {lanes}>", varying

    def symbol(self, symbol: sympy.Symbol) -> str:
        return self._varying.get(symbol) or str(symbol.name)

    def operation(self, expr: Operation) -> str:
        return f"sl::{_LANE_FUNCTIONS[type(expr)]}({', '.join(map(self._broadcast, expr.args))})"

    def _broadcast(self, expr: Expr) -> str:
        return f"{self._vector}({self(expr)})"


_LANE_FUNCTIONS = {FloorDiv: "floordiv", Mod: "floormod", Min: "minimum", Max: "maximum"}
