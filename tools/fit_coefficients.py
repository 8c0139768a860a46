"""Fit the polynomials behind the math headers: `python tools/fit_coefficients.py`.

Each table is the minimax polynomial of lowest degree that meets its tolerance, found by the Remez
exchange on a grid, in 60-digit arithmetic.
"""

import itertools
import struct
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
INCLUDE = Path(__file__).parents[1] / "subgraph_lower/codegen/cpp/include"
Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """A function on an interval. Errors are relative to `scale`, or else to the function."""

    name: str
    meaning: str
    function: Function
    low: float
    high: float
    scale: Function | None = None
    single: float | None = 2e-8  # Tolerances. None leaves that precision out.
    double: float | None = 4e-17


class Grid:
    def __init__(self, fit: Fit, size: int = 300) -> None:
        middle, radius = (mp.mpf(fit.high) + fit.low) / 2, (mp.mpf(fit.high) - fit.low) / 2
        self.xs = [middle - radius * mp.cospi((i + mp.mpf(0.5)) / size) for i in range(size)]
        self.ys = [fit.function(x) for x in self.xs]
        self.scales = [abs(s) for s in (map(fit.scale, self.xs) if fit.scale else self.ys)]

    def minimax(self, above: int, below: int, tolerance: float) -> tuple[list, list] | None:
        """Coefficients of a numerator and a denominator of these degrees, if any are so close."""
        count = above + below + 2
        turns = [round(i * (len(self.xs) - 1) / (count - 1)) for i in range(count)]
        q = [mp.mpf(1)]
        for _ in range(25 if below else 5):
            rows = [
                [self.xs[i] ** k for k in range(above + 1)]
                + [-self.ys[i] * self.xs[i] ** k for k in range(1, below + 1)]
                + [(-1) ** turn * self.scales[i] * evaluate(q, self.xs[i])]
                for turn, i in enumerate(turns)
            ]
            *solution, level = mp.lu_solve(rows, [self.ys[i] for i in turns])
            if abs(level) > tolerance and not below:  # The level is a lower bound.
                return None
            p, q = solution[: above + 1], [mp.mpf(1), *solution[above + 1 :]]
            errors = [
                (evaluate(p, x) / evaluate(q, x) - y) / scale
                for x, y, scale in zip(self.xs, self.ys, self.scales)
            ]
            runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
            turns = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
            while len(turns) > count:
                turns.pop(0 if abs(errors[turns[0]]) < abs(errors[turns[-1]]) else -1)
        return (p, q) if max(map(abs, errors)) <= tolerance else None

    def polynomial(self, tolerance: float) -> list:
        for degree in range(1, 40):
            if found := self.minimax(degree, 0, tolerance):
                return found[0]
        raise ValueError(f"no polynomial comes within {tolerance}")


def evaluate(coefficients: list, x: mp.mpf) -> mp.mpf:
    return mp.fdot(coefficients, (x**k for k in range(len(coefficients))))


def table(name: str, meaning: str, single: list, double: list) -> str:
    rounded = [struct.unpack("f", struct.pack("f", float(c)))[0] for c in single]
    lists = [
        textwrap.fill(
            "{" + ", ".join(values) + "}", 97, initial_indent=" " * 4, subsequent_indent=" " * 5
        )
        for values in ([f"{c:.8e}f" for c in rounded], [repr(float(c)) for c in double])
    ]
    sizes = f"{max(len(single), 1)}, {max(len(double), 1)}"
    return f"// {meaning}\nconstexpr Table<{sizes}> {name}{{\n{lists[0]},\n{lists[1]}}};\n"


def fitted(fit: Fit) -> str:
    grid = Grid(fit)
    single, double = (grid.polynomial(t) if t else [] for t in (fit.single, fit.double))
    return table(fit.name, f"{fit.meaning}, on [{fit.low:.4g}, {fit.high:.4g}]", single, double)


def odd(name: str, label: str, f: Function, limit: float, **tolerances: float | None) -> Fit:
    """P in f(x) = x + x^3 P(x^2)."""
    return Fit(
        name,
        f"{label}(x) = x + x z P(z), z = x^2",
        lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        0,
        limit**2,
        lambda z: f(mp.sqrt(z)) / mp.sqrt(z) / z,
        **tolerances,
    )


def erfcx(x: mp.mpf) -> mp.mpf:
    return mp.erfc(x) * mp.exp(x * x)


def erf_over_x(z: mp.mpf) -> mp.mpf:
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z)


def erf_ratio() -> list[str]:
    found = Grid(Fit("", "", erf_over_x, 0, 15.4)).minimax(5, 5, 5e-8)
    assert found
    return [
        table("kErfAbove", "erf(x) = x P(z) / Q(z), z = x^2, on [0, 15.4]: P", found[0], []),
        table("kErfBelow", "The same: Q", found[1], []),
    ]


def elementary() -> list[str]:
    half_ln2, root2 = 0.3467, 2**0.5
    fits = [
        Fit("kExp", "exp(x) = 1 + x P(x)", lambda x: mp.expm1(x) / x, -half_ln2, half_ln2,
            lambda x: mp.exp(x) / x, single=1e-7),
        Fit("kExp2", "2^x = 1 + x P(x)", lambda x: (2**x - 1) / x, -0.5, 0.5,
            lambda x: 2**x / x, single=1e-7),
        Fit("kCoarseExp2", "2^x = 1 + x P(x), for an f32 result", lambda x: (2**x - 1) / x,
            -0.5, 0.5, lambda x: 2**x / x, single=None, double=1e-10),
        Fit("kExpm1", "expm1(x) = x + x^2 P(x)", lambda x: (mp.expm1(x) - x) / x**2,
            -half_ln2, half_ln2, lambda x: mp.expm1(x) / x**2),
        Fit("kLog1p", "log1p(x) = x + x^2 P(x)", lambda x: (mp.log1p(x) - x) / x**2,
            root2 / 2 - 1, root2 - 1, lambda x: mp.log1p(x) / x**2, single=4e-8, double=None),
        odd("kAtanh", "atanh", mp.atanh, 0.1716, single=None),
        odd("kCoarseAtanh", "For an f32 result, atanh", mp.atanh, 0.1716, single=None, double=1e-11),
        Fit("kAtanhTail", "atanh(x) = x + x^3 / 3 + x^5 P(z), z = x^2",
            lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2, 0, 0.1716**2,
            lambda z: z**-2, single=None, double=1e-20),
        odd("kTanh", "tanh", mp.tanh, half_ln2 / 2, single=7e-8),
        odd("kSinh", "sinh", mp.sinh, 1, single=3e-8),
        odd("kSin", "sin", mp.sin, 0.83),
        Fit("kCos", "cos(x) = 1 + z P(z), z = x^2", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            0, 0.83**2, lambda z: mp.cos(mp.sqrt(z)) / z),
        odd("kAsin", "asin", mp.asin, 0.5),
        odd("kAtan", "atan", mp.atan, 1),
        Fit("kErf", "erf(x) = x P(z), z = x^2", erf_over_x, 0, 1, single=None),
        Fit("kErfcx", "erfcx(x) = P(t) / (x + 1/2), t = (x - 3) / (x + 3)",
            lambda t: erfcx(x := 3 * (1 + t) / (1 - t)) * (x + 0.5), -1, 1, single=4e-8),
    ]  # fmt: skip
    return [*map(fitted, fits), *erf_ratio()]


def write(name: str, tables: list[str]) -> None:
    (INCLUDE / name).write_text(
        "// Written by tools/fit_coefficients.py. Lowest degree first; f32, then f64.\n"
        '#pragma once\n\n#include "polynomial.h"\n\nnamespace sl::native {\n\n'
        + "\n".join(tables)
        + "\n}  // namespace sl::native\n"
    )


if __name__ == "__main__":
    write("vmath_tables.h", elementary())
