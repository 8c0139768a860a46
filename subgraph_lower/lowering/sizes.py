"""Turns torch's symbolic integers into index expressions, without adding guards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from ..index import (
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    as_expr,
    ceil_div,
    estimate,
    exact_quotient,
    expand,
    is_nonnegative,
    operations,
    simplify,
    size_symbol,
    symbols,
)
from ..ir import Binding, Buffer, HostValue, View


def _quotient(dividend: Expr, divisor: Expr) -> Expr:
    whole = exact_quotient(expand(dividend), expand(divisor))
    return FloorDiv(dividend, divisor) if whole is None else whole


def _remainder(dividend: Expr, divisor: Expr) -> Expr:
    """`-n % d` pads `n` to a multiple of `d`, which only shows once it is written by a quotient."""
    if not (divisor.is_Integer and divisor > 0):
        return Mod(dividend, divisor)
    inner = {
        each: each.args[0]
        for each in operations(dividend)
        if each.func is Mod and each.args[1] == divisor
    }
    terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(expand(dividend))]
    size = -sympy.Add(*(scale * inner.get(part, part) for scale, part in terms if scale % divisor))
    if symbols(size) and is_nonnegative(size):
        return expand(divisor * ceil_div(size, divisor) - size)
    return Mod(dividend, divisor)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": sympy.Add,
    "Mul": sympy.Mul,
    "Identity": lambda x: x,
    "FloorDiv": _quotient,
    "CleanDiv": _quotient,
    "Mod": _remainder,
    "PythonMod": _remainder,
    "ModularIndexing": lambda x, divisor, modulus: Mod(FloorDiv(x, divisor), modulus),
    "Max": lambda *args: functools.reduce(Max, args),
    "Min": lambda *args: functools.reduce(Min, args),
}

# Has the host compute a function of sizes, and gives the result to a new symbol.
Compute = Callable[[Callable[..., int], Sequence[Expr], sympy.Symbol], None]


class Unbound(Exception):
    """A size depends on data that no step has produced yet."""


class Sizes:
    """The symbols that are bound so far, each with a hint of its value."""

    def __init__(self, compute: Compute | None = None, outer: Sizes | None = None) -> None:
        self._compute = compute
        self._known: dict[Expr, Expr] = dict(outer._known) if outer else {}
        self.hints: dict[sympy.Symbol, int] = outer.hints if outer else {}

    def __call__(self, size: int | torch.SymInt) -> Expr:
        if isinstance(size, int):
            return as_expr(size)
        return simplify(self._translate(size.node.expr))

    def of(self, sizes: Sequence[int | torch.SymInt]) -> tuple[Expr, ...]:
        return tuple(map(self, sizes))

    def window(self, base: View, base_example: torch.Tensor, example: torch.Tensor) -> View:
        """The view `example`, which torch derived from the tensor that `base` stands for."""
        start, base_start = (_raw(t.storage_offset()) for t in (example, base_example))
        shift = simplify(self._translate(expand(start - base_start)))
        sizes, strides = self.of(example.shape), self.of(example.stride())
        return View(base.buffer, sizes, strides, base.offset + shift)

    def learn(self, example: Any) -> list[tuple[sympy.Symbol, str, tuple[int, ...]]]:
        """Takes the unbound sizes that can be read off a value: (symbol, method, arguments)."""
        found = []
        # Bare symbols go first, so that a compound size is solved only when it must be.
        for size, method, args in sorted(_sizes_of(example), key=_is_compound):
            expr = _raw(size)
            unbound = expr.free_symbols - self._known.keys()
            if not unbound or expr in self._known:
                continue
            symbol = self._symbol_for(size, bool(method))
            self._known[expr] = symbol
            found.append((symbol, method, args))
            if len(unbound) == 1 and not expr.is_Symbol:
                self._solve(expr, unbound.pop(), symbol)
        return found

    def name(self, size: torch.SymInt, symbol: sympy.Symbol) -> None:
        self._known[size.node.expr] = symbol

    def bindings(self, found: Sequence[Any], holder: Buffer | HostValue) -> list[Binding]:
        return [Binding(symbol, holder, method, args) for symbol, method, args in found]

    def _symbol_for(self, size: torch.SymInt, is_extent: bool) -> sympy.Symbol:
        expr = size.node.expr
        name = expr.name if expr.is_Symbol else f"size{len(self.hints)}"
        # Guards vouch for the range of a size that has a hint. Others are asserted only later.
        low = size.node.shape_env.bound_sympy(expr).lower if size.node.hint is not None else -1
        symbol = size_symbol(name, int(low) if low >= 0 else 0 if is_extent else None)
        self.hints[symbol] = 1024 if size.node.hint is None else int(size.node.hint)
        return symbol

    def _solve(self, expr: Expr, unknown: sympy.Symbol, value: sympy.Symbol) -> None:
        rest = expr.subs(unknown, 0)
        slope = sympy.expand(expr - rest) / unknown
        if slope.is_Integer and slope != 0:
            self._known[unknown] = simplify(FloorDiv(value - self._translate(rest), slope))

    def _translate(self, expr: Expr) -> Expr:
        if expr.is_Integer:
            return expr
        if expr not in self._known:
            self._known[expr] = self._translate_parts(expr)
        return self._known[expr]

    def _translate_parts(self, expr: Expr) -> Expr:
        if expr.is_Symbol:
            raise Unbound(expr.name)
        kind, whole = type(expr).__name__, all(arg.is_integer for arg in expr.args)
        if kind in _FUNCTIONS and whole:
            return _FUNCTIONS[kind](*map(self._translate, expr.args))
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return self._translate(expr.args[0]) ** expr.args[1]
        # It goes through floats or conditions, so Python computes it just as eager did.
        params = sorted(expr.free_symbols, key=str)
        args = [self._translate(param) for param in params]
        if self._compute is None:
            raise Unbound(str(expr))
        source = f"lambda {', '.join(map(str, params))}: int({PythonPrinter().doprint(expr)})"
        symbol = sympy.Symbol(f"size{len(self.hints)}", integer=True)
        function = formula(source)
        try:
            self.hints[symbol] = function(*[estimate(arg, self.hints) for arg in args])
        except (ArithmeticError, ValueError):  # The hint of a size that depends on data is a guess.
            self.hints[symbol] = 1024
        self._compute(function, args, symbol)
        return symbol


def formula(source: str) -> Callable[..., int]:
    """A function of sizes. A saved program holds its `source`."""
    function = eval(source, {"math": math, "torch": torch})
    function.source = source
    return function  # type: ignore[no-any-return]


def is_size(example: Any) -> bool:
    """The ragged size of a jagged tensor is a `SymInt` too, but stands for no number."""
    return isinstance(example, torch.SymInt) and not example.node.is_nested_int()


def _raw(size: int | torch.SymInt) -> Expr:
    return as_expr(size) if isinstance(size, int) else size.node.expr


def _is_compound(entry: tuple[Any, ...]) -> bool:
    return not _raw(entry[0]).is_Symbol


def _sizes_of(example: Any) -> Iterator[tuple[torch.SymInt, str, tuple[int, ...]]]:
    if is_size(example):
        yield example, "", ()
    elif isinstance(example, torch.Tensor) and not example.is_nested:
        strides = example.stride() if example.layout == torch.strided else ()
        for method, sizes in (("size", example.shape), ("stride", strides)):
            for dim, size in enumerate(sizes):
                if isinstance(size, torch.SymInt):
                    yield size, method, (dim,)
