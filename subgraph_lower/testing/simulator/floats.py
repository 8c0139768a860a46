"""Floating-point formats that numpy lacks, fused multiply-add, and the directed roundings."""

from __future__ import annotations

import numpy as np

from .races import Array


def widen(bits: Array, kind: str) -> Array:
    """What a register of that type holds, as numbers that numpy can compute with."""
    match kind:
        case "f16":
            return bits.view(np.float16).astype(np.float32)
        case "bf16":
            return (bits.astype(np.uint32) << 16).view(np.float32)
        case "tf32":  # Tensor cores ignore the last 13 bits.
            return (bits & 0xFFFFE000).view(np.float32)
    return bits


def narrow(value: Array, kind: str) -> Array:
    """Undoes `widen`, rounding to the nearest and ties to even."""
    if kind == "f16":
        return value.astype(np.float16).view(np.uint16)
    if kind != "bf16":
        return value.astype(np.float64 if kind == "f64" else np.float32, copy=False)
    single = value.astype(np.float32)
    bits = single.view(np.uint32)
    if value.dtype != single.dtype:  # Rounding to odd first makes rounding twice harmless.
        bits = (bits - (abs(single) > abs(value.astype(np.float64)))) | (single != value)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FFF, rounded).astype(np.uint16)


def flushed(x: Array) -> Array:
    """With zeros for subnormal numbers."""
    return x * ~(abs(x) < np.finfo(x.dtype).tiny)


def saturated(x: Array) -> Array:
    return np.fmin(np.fmax(x, 0), 1)


def fma(a: Array, b: Array, c: Array, rounding: str = "rn") -> Array:
    if a.dtype == np.float64:
        product, lost = _two_product(a, b)
        total, error = _two_sum(product, c)
        rest = error + lost
        result, error = _two_sum(total, rest)
        plain = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, total)
        return directed(np.where(np.isfinite(rest) & (rest != 0), result, plain), error, rounding)
    product = np.multiply(a, b, dtype=np.float64)  # exact
    if rounding == "rn":  # Rounding twice differs from rounding once in one sum of 2^29.
        return (product + c).astype(np.float32)
    total, error = _two_sum(product, c)
    result = total.astype(np.float32)
    return directed(result, total - result + error, rounding)


def directed(nearest: Array, error: Array, rounding: str) -> Array:
    """The exact value `nearest + error`, rounded to zero (rz), down (rm) or up (rp)."""
    if rounding == "rn":
        return nearest
    goal = nearest.dtype.type({"rz": 0, "rm": -np.inf, "rp": np.inf}[rounding])
    has_passed = np.sign(error) == np.sign(goal - nearest)
    return np.where(has_passed & (error != 0), np.nextafter(nearest, goal), nearest)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's: the rounded sum, and exactly what rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's, likewise. It works on the fractions, whose halves cannot overflow."""
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    lost = x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low
    return a * b, np.ldexp(lost, x_exponent + y_exponent)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
