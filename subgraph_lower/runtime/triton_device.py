"""Functions that generated Triton kernels call, as `sl.<name>`."""

from typing import Any

import triton
import triton.language as tl

Tile = Any


@triton.jit
def report(word: Tile, fails: Tile, fault: tl.constexpr) -> None:
    """A device assertion would cost the CUDA context, so the host reads this word instead."""
    tl.store(word + tl.full(fails.shape, 0, tl.int32), fault, fails)


@triton.jit
def _magnitude(x: Tile) -> Tile:
    """Unsigned, so that the lowest integer has one too."""
    if x.dtype.primitive_bitwidth == 64:
        return tl.abs(x).to(tl.uint64)
    else:
        return tl.abs(x.to(tl.int32)).to(tl.uint32)


@triton.jit
def truncdiv(a: Tile, b: Tile) -> Tile:
    """Divides magnitudes, because Triton miscompiles some negative dividends."""
    quotient = (_magnitude(a) // tl.where(b == 0, 1, _magnitude(b))).to(a.dtype)
    return tl.where((a < 0) != (b < 0), -quotient, quotient)


@triton.jit
def floordiv(a: Tile, b: Tile) -> Tile:
    quotient = truncdiv(a, b)
    return tl.where(((a < 0) != (b < 0)) & (quotient * b != a), quotient - 1, quotient)


@triton.jit
def floormod(a: Tile, b: Tile) -> Tile:
    return a - floordiv(a, b) * b


@triton.jit
def shl(a: Tile, b: Tile) -> Tile:
    is_defined = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    return tl.where(is_defined, a << tl.where(is_defined, b, 0), 0)


@triton.jit
def shr(a: Tile, b: Tile) -> Tile:
    is_defined = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    sign = -(a < 0).to(a.dtype)
    return tl.where(is_defined, a >> tl.where(is_defined, b, 0), sign)


@triton.jit
def anywhere(holds: Tile) -> Tile:
    if len(holds.shape) == 0:
        return holds
    else:
        return tl.max(holds.to(tl.int32)) != 0


@triton.jit
def gcd(a: Tile, b: Tile) -> Tile:
    x, y = tl.broadcast(_magnitude(a), _magnitude(b))
    while anywhere(y != 0):
        rest = x % tl.where(y == 0, 1, y)
        x = tl.where(y == 0, x, y)
        y = rest
    return x.to(a.dtype)


@triton.jit
def pick(x: Tile, chosen: Tile, axis: tl.constexpr) -> Tile:
    """The one lane along `axis` where `chosen` holds. Summing its bits keeps NaN and -0.0."""
    if x.dtype.is_floating():
        bits = x.to(tl.int64 if x.dtype.is_fp64() else tl.int32, bitcast=True)
        return tl.sum(tl.where(chosen, bits, 0), axis, keep_dims=True).to(x.dtype, bitcast=True)
    else:
        bits = x.to(tl.int64 if x.dtype.is_int64() else tl.int32)
        return tl.sum(tl.where(chosen, bits, 0), axis, keep_dims=True).to(x.dtype)
