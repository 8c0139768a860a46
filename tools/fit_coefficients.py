"""Fit the polynomials behind the math headers: `python tools/fit_coefficients.py`.

Each table is the minimax polynomial of lowest degree that meets its tolerance, found by the Remez
exchange on a grid, in 50-digit arithmetic.
"""

import itertools
import struct
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 50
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
    comment = textwrap.fill(meaning, 100, initial_indent="// ", subsequent_indent="// ")
    return f"{comment}\nconstexpr Table<{sizes}> {name}{{\n{lists[0]},\n{lists[1]}}};\n"


def fitted(fit: Fit) -> str:
    grid = Grid(fit)
    single, double = (grid.polynomial(t) if t else [] for t in (fit.single, fit.double))
    interval = "" if (fit.low, fit.high) == (-1, 1) else f", on [{fit.low:.4g}, {fit.high:.4g}]"
    return table(fit.name, f"{fit.meaning}{interval}", single, double)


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
            -0.5, 0.5, lambda x: 2**x / x, single=None, double=2.5e-9),
        Fit("kExpm1", "expm1(x) = x + x^2 P(x)", lambda x: (mp.expm1(x) - x) / x**2,
            -half_ln2, half_ln2, lambda x: mp.expm1(x) / x**2),
        Fit("kLog1p", "log1p(x) = x + x^2 P(x)", lambda x: (mp.log1p(x) - x) / x**2,
            root2 / 2 - 1, root2 - 1, lambda x: mp.log1p(x) / x**2, single=4e-8, double=None),
        odd("kAtanh", "atanh", mp.atanh, 0.1716, single=None),
        Fit("kCoarseLog2", "For an f32 result, log2((1 + x) / (1 - x)) = x P(z), z = x^2",
            lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.ln2, 0, 0.1716**2,
            single=None, double=1e-11),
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
        Fit("kLogErfc", "log erfc(x) = -x - x P(x)", lambda x: -mp.log(mp.erfc(x)) / x - 1, 0, 6.1,
            lambda x: min(erf_over_x(x * x) / mp.erfc(x), 1e14), single=None, double=2e-17),
        Fit("kErfcx", "erfcx(x) = P(t) / (x + 1/2), t = (x - 3) / (x + 3)",
            lambda t: erfcx(x := 3 * (1 + t) / (1 - t)) * (x + 0.5), -1, 1, single=4e-8),
    ]  # fmt: skip
    return [*map(fitted, fits), *erf_ratio()]


def centred(
    name: str,
    meaning: str,
    f: Function,
    low: float,
    high: float,
    absolute: bool = False,
    single: float | None = 5e-8,
) -> Fit:
    """A function of v on [low, high], as a polynomial in t on [-1, 1]."""
    middle, radius = (mp.mpf(high) + low) / 2, (mp.mpf(high) - low) / 2
    meaning = f"{meaning}; t = (v - {float(middle):g}) / {float(radius):g}"
    scale = (lambda t: 1) if absolute else None
    return Fit(name, meaning, lambda t: f(middle + radius * t), -1, 1, scale, single, 1e-15)


def erfinv_ratio(w: mp.mpf) -> mp.mpf:
    """erfinv(x) / x, where w = -log(1 - x^2)."""
    x = mp.sqrt(-mp.expm1(-w))
    log_tail = -w - mp.log1p(x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_tail, mp.sqrt(w)) / x


def erfinv_tail(v: mp.mpf) -> mp.mpf:
    return erfinv_ratio(mp.exp(v)) * mp.exp(-v / 2)


def temme(mu: mp.mpf, order: int) -> mp.mpf:
    """A coefficient of the uniform expansion of the incomplete gamma function."""
    eta = mp.sign(mu) * mp.sqrt(2 * (mu - mp.log1p(mu)))
    return 1 / mu - 1 / eta if order == 0 else eta**-3 - mu**-3 - mu**-2 - 1 / (12 * mu)


def statistical() -> list[str]:
    def of_root(f: Function) -> Function:
        return lambda z: f(1 / mp.sqrt(z))

    fits = [
        centred("kErfinv", "erfinv(x) = x P(t), v = -log(1 - x^2)", erfinv_ratio, 0, 6),
        centred("kErfinvTail", "erfinv(x) = x sqrt(w) P(t), w = -log(1 - x^2), v = log(w)",
                erfinv_tail, 1.75, 3.75),
        centred("kErfinvFarTail", "The same", erfinv_tail, 3.75, 6.75),
        Fit("kLgamma", "lgamma(2 + x) = x P(x)", lambda x: mp.loggamma(2 + x) / x, -0.5, 0.5),
        Fit("kStirling", "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(z) / x, z = x^-2",
            of_root(lambda x: x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x
                                   - mp.log(2 * mp.pi) / 2)), 0, 1 / 36, lambda z: z**-0.5),
        Fit("kDigamma", "digamma(x) = log(x) - 1 / (2 x) - z P(z), z = x^-2",
            of_root(lambda x: x * x * (mp.log(x) - 0.5 / x - mp.psi(0, x))), 0, 1 / 36,
            lambda z: 1 / z),
        Fit("kTrigamma", "trigamma(x) = P(z) / x + z / 2, z = x^-2",
            of_root(lambda x: x * mp.psi(1, x) - 0.5 / x), 0, 1 / 36),
        Fit("kTemmeExponent", "x - log1p(x) = x^2 P(x)", lambda x: (x - mp.log1p(x)) / x**2,
            -0.4, 0.4, single=None, double=1e-15),
        Fit("kTemme0", "Temme's c0, of x / a - 1", lambda mu: temme(mu, 0), -0.4, 0.4,
            single=None, double=1e-13),
        Fit("kTemme1", "Temme's c1, of x / a - 1", lambda mu: temme(mu, 1), -0.4, 0.4,
            single=None, double=1e-7),
    ]  # fmt: skip
    bernoulli = [mp.bernoulli(2 * k) / mp.factorial(2 * k) for k in range(1, 11)]
    return [*map(fitted, fits), table("kBernoulli", "B(2k) / (2k)!, from k = 1", [], bernoulli)]


# Eager computes J, Y and Ai with ratios from Cephes, but leaves out the leading term of these
# monic denominators. That moves its results by up to 1e-5. Eager defines the answer, so the fits
# follow it.
CEPHES_DENOMINATORS = {
    "J0": [1.710863e+18, 3.18122e+16, 3.105182e+14, 2.112775e+12, 1.118555e+10, 4.844097e+07,
           173785.4, 499.5631],
    "J1": [5.322786e+18, 8.952223e+16, 7.843696e+14, 4.749141e+12, 2.215116e+10, 8.351468e+07,
           256987.3, 620.8365],
    "Y0": [2.505963e+17, 3.171578e+15, 2.029796e+13, 8.640025e+10, 2.689196e+08, 626107.3,
           1041.284],
    "Y1": [3.972706e+18, 6.871411e+16, 6.205577e+14, 3.882313e+12, 1.876013e+10, 7.348119e+07,
           235564.1, 594.3016],
    "Q0": [242.0057, 2062.093, 5930.727, 7240.468, 3882.402, 856.43, 64.31783],
    "Q1": [336.0936, 2826.193, 7997.042, 9562.319, 4986.411, 1056.449, 74.23733],
    "AiryCos": [4.918346e-09, 1.171667e-06, 0.0001012591, 0.004126565, 0.08645808, 0.9542936,
                5.476861, 15.56466, 19.83529, 9.308929],
    "AirySin": [4.518501e-07, 7.547203e-05, 0.004402916, 0.1156872, 1.475291, 9.187074, 26.7367,
                32.6825, 13.35604],
}  # fmt: skip


def eager_factor(name: str, z: mp.mpf) -> mp.mpf:
    denominator = CEPHES_DENOMINATORS[name]
    return 1 + z ** len(denominator) / evaluate(denominator, z)


def hankel(order: int, z: mp.mpf) -> mp.mpc:
    """P + i x Q, at z = 25 / x^2."""
    x = 5 / mp.sqrt(z)
    phase = mp.expj(-x + (2 * order + 1) * mp.pi / 4)
    value = mp.hankel1(order, x) * phase * mp.sqrt(mp.pi * x / 2)
    return mp.mpc(value.real, x * value.imag * eager_factor(f"Q{order}", z))


def bessel_fits(n: int) -> list[Fit]:
    def near(f: Function) -> Function:
        return lambda v: f(mp.sqrt(v)) / mp.sqrt(v) ** n

    def j(x: mp.mpf) -> mp.mpf:
        return mp.besselj(n, x) * eager_factor(f"J{n}", x * x)

    def regular_part_of_y(x: mp.mpf) -> mp.mpf:
        singular = 2 * (mp.log(x) * mp.besselj(n, x) - n / x) / mp.pi
        return (mp.bessely(n, x) - singular) * eager_factor(f"Y{n}", x * x)

    power = "x " * n
    return [
        Fit(f"kI{n}", f"I{n}(x) = {power}P(z), z = x^2", near(lambda x: mp.besseli(n, x)), 0, 64),
        centred(f"kI{n}Far", f"I{n}(x) = exp(x) P(t) / sqrt(x), v = 8 / x",
                lambda v: mp.besseli(n, 8 / v) * mp.exp(-8 / v) * mp.sqrt(8 / v), 0, 1),
        Fit(f"kK{n}", f"K{n}(x) = {'1 / x +' if n else '-'} log(x) I{n}(x) + {power}P(z), z = x^2",
            near(lambda x: mp.besselk(n, x) + (-1) ** n * mp.log(x) * mp.besseli(n, x) - n / x),
            0, 4, lambda z: 0.2),
        centred(f"kK{n}Far", f"K{n}(x) = exp(-x) P(t) / sqrt(x), v = 2 / x",
                lambda v: mp.besselk(n, 2 / v) * mp.exp(2 / v) * mp.sqrt(2 / v), 0, 1),
        centred(f"kJ{n}", f"J{n}(x) = {power}P(t), v = x^2", near(j), 0, 25, absolute=True),
        centred(f"kY{n}",
                f"Y{n}(x) = 2 (log(x) J{n}(x){' - 1 / x' * n}) / pi + {power}P(t), v = x^2",
                near(regular_part_of_y), 0, 25, absolute=True),
        centred(f"kHankelP{n}", f"Hankel's P of order {n}, v = 25 / x^2",
                lambda v: hankel(n, v).real, 0, 1),
        centred(f"kHankelQ{n}", f"x times Hankel's Q of order {n}, v = 25 / x^2",
                lambda v: hankel(n, v).imag, 0, 1, absolute=True),
    ]  # fmt: skip


def airy_wave(v: mp.mpf) -> mp.mpc:
    """P + i Q in Ai(-x) = (P cos(z + pi / 4) - Q sin(z + pi / 4)) / x^(1/4)."""
    z = 2 / v
    x = mp.cbrt(1.5 * z) ** 2
    wave = mp.mpc(mp.airyai(-x), -mp.airybi(-x)) * mp.expj(-z - mp.pi / 4) * mp.root(x, 4)
    limit = -1 / mp.sqrt(mp.pi)
    return mp.mpc(
        wave.real * eager_factor("AiryCos", z**-2),
        limit + (wave.imag - limit) * eager_factor("AirySin", z**-2),
    )


def bessel() -> list[str]:
    def airy_decay(v: mp.mpf) -> mp.mpf:
        x = mp.cbrt(3 / v) ** 2
        return mp.airyai(x) * mp.exp(2 / v) * mp.root(x, 4)

    airy = [
        centred("kAiry", "Ai(v)", mp.airyai, -2.09, 2.09, absolute=True, single=None),
        centred("kAiryDecay", "Ai(x) = exp(-z) P(t) / x^(1/4), z = 2 x^1.5 / 3, v = 2 / z",
                airy_decay, 0, 1, single=None),
        centred("kAiryCos", "Ai(-x) x^(1/4) = P(t) cos(z + pi / 4) - Q(t) sin(z + pi / 4): P",
                lambda v: airy_wave(v).real, 0, 1, absolute=True, single=None),
        centred("kAirySin", "The same: Q", lambda v: airy_wave(v).imag, 0, 1, absolute=True,
                single=None),
    ]  # fmt: skip
    return [*map(fitted, [*bessel_fits(0), *bessel_fits(1), *airy])]


def write(name: str, tables: list[str]) -> None:
    (INCLUDE / name).write_text(
        "// Written by tools/fit_coefficients.py. Lowest degree first; f32, then f64.\n"
        '#pragma once\n\n#include "polynomial.h"\n\nnamespace sl::native {\n\n'
        + "\n".join(tables)
        + "\n}  // namespace sl::native\n"
    )


if __name__ == "__main__":
    write("vmath_tables.h", elementary())
    write("special_tables.h", statistical())
    write("bessel_tables.h", bessel())
