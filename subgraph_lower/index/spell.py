"""Prints an index. The default is Python's syntax; a target overrides what differs."""

from __future__ import annotations

from collections.abc import Mapping

import sympy

from .expr import Expr, FloorDiv, Max, Min, Mod, Operation, variables


class Speller:
    names: Mapping[Expr, str] = {}  # operations that have been computed already

    def __call__(self, expr: Expr) -> str:
        if not expr.is_Add:
            return self._term(expr)
        # Added terms first, variables before sizes, constants last: the order people write.
        texts = sorted(
            (text.startswith("-"), not variables(term), term.is_Integer, text.split("*")[-1], text)
            for term in expr.args
            for text in [self._term(term)]
        )
        first, *rest = (entry[-1] for entry in texts)
        return first + "".join(f" - {t[1:]}" if t.startswith("-") else f" + {t}" for t in rest)

    def integer(self, value: int) -> str:
        return str(value)

    def symbol(self, symbol: sympy.Symbol) -> str:
        return str(symbol.name)

    def operation(self, expr: Operation) -> str:
        """The text must bind as tightly as a name does."""
        a, b = expr.args
        if isinstance(expr, (Min, Max)):
            return f"{type(expr).__name__.lower()}({self(a)}, {self(b)})"
        sign = {FloorDiv: "//", Mod: "%"}[type(expr)]
        return f"({self.tight(a)} {sign} {self.tight(b)})"

    def tight(self, expr: Expr) -> str:
        """`expr` in parentheses, unless it needs none as an operand."""
        text = self(expr)
        is_loose = expr.is_Add or expr.is_Mul or expr.is_Pow or text.startswith("-")
        return f"({text})" if is_loose else text

    def _term(self, expr: Expr) -> str:
        if expr.is_Integer:
            return self.integer(int(expr))
        if expr.is_Symbol:
            return self.symbol(expr)
        if isinstance(expr, Operation):
            return self.names.get(expr) or self.operation(expr)
        if expr.is_Pow:
            return "*".join([self.tight(expr.base)] * int(expr.exp))
        coefficient, factors = expr.as_coeff_mul()
        texts = sorted(
            (bool(variables(f)), self(f) if f.is_Pow else self.tight(f)) for f in factors
        )
        number = [] if abs(coefficient) == 1 else [self.integer(abs(int(coefficient)))]
        return "-" * bool(coefficient < 0) + "*".join(number + [text for _, text in texts])


spell = Speller()
