"""Functions that generated Triton kernels call, as `sl.<name>`."""

import triton
import triton.language as tl


@triton.jit
def report(word: tl.tensor, fails: tl.tensor, fault: tl.constexpr) -> None:
    """A device assertion would cost the CUDA context, so the host reads this word instead."""
    tl.store(word + tl.full(fails.shape, 0, tl.int32), fault, fails)


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """Unsigned, so that the lowest integer has one too."""
    if x.dtype.primitive_bitwidth == 64:
        return tl.abs(x).to(tl.uint64)
    else:
        return tl.abs(x.to(tl.int32)).to(tl.uint32)


@triton.jit
def truncdiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divides magnitudes, because Triton miscompiles some negative dividends."""
    quotient = (_magnitude(a) // tl.where(b == 0, 1, _magnitude(b))).to(a.dtype)
    return tl.where((a < 0) != (b < 0), -quotient, quotient)


@triton.jit
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    quotient = truncdiv(a, b)
    return tl.where(((a < 0) != (b < 0)) & (quotient * b != a), quotient - 1, quotient)


@triton.jit
def floormod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - floordiv(a, b) * b


@triton.jit
def shl(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    is_defined = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    return tl.where(is_defined, a << tl.where(is_defined, b, 0), 0)


@triton.jit
def shr(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    is_defined = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    sign = -(a < 0).to(a.dtype)
    return tl.where(is_defined, a >> tl.where(is_defined, b, 0), sign)


@triton.jit
def anywhere(condition: tl.tensor) -> tl.tensor:
    if len(condition.shape) == 0:
        return condition
    else:
        return tl.max(condition.to(tl.int32)) != 0


@triton.jit
def gcd(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(_magnitude(a), _magnitude(b))
    while anywhere(y != 0):
        rest = x % tl.where(y == 0, 1, y)
        x = tl.where(y == 0, x, y)
        y = rest
    return x.to(a.dtype)


@triton.jit
def pick(x: tl.tensor, chosen: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The one lane along `axis` where `chosen` condition. Summing its bits keeps NaN and -0.0."""
    if x.dtype.is_floating():
        bits = x.to(tl.int64 if x.dtype.is_fp64() else tl.int32, bitcast=True)
        return tl.sum(tl.where(chosen, bits, 0), axis, keep_dims=True).to(x.dtype, bitcast=True)
    else:
        bits = x.to(tl.int64 if x.dtype.is_int64() else tl.int32)
        return tl.sum(tl.where(chosen, bits, 0), axis, keep_dims=True).to(x.dtype)
