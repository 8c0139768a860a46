"""The functions of `torch.special` that libdevice lacks, for generated Triton kernels.

All but the polynomials work in float64. A literal keeps its precision only in arithmetic with a
float64 tile, so no inexact one is assigned, compared or selected here.
"""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .device import anywhere

EULER = tl.constexpr(0.5772156649015329)
ROOT_HALF = tl.constexpr(math.sqrt(0.5))


@triton.jit
def _like(x: tl.tensor, value: tl.constexpr) -> tl.tensor:
    return tl.full(x.shape, value, x.dtype)


@triton.jit
def _is_whole(x: tl.tensor) -> tl.tensor:
    return x == libdevice.floor(x)


@triton.jit
def _bernoulli_sum(x: tl.tensor, inverse: tl.tensor, term: tl.tensor) -> tl.tensor:
    """The sum over k of B(2k) / (2k)! * term * (x + 1) ... (x + 2k - 2) * inverse^(2k - 2)."""
    total = term / 12
    for k in tl.static_range(7):
        term = term * ((x + (2 * k + 1)) * inverse) * ((x + (2 * k + 2)) * inverse)
        total += term / _BERNOULLI_DIVISORS[k]
    return total


_BERNOULLI_DIVISORS = tl.constexpr(
    (
        -720.0,
        30240.0,
        -1209600.0,
        47900160.0,
        -1307674368000 / 691,
        74724249600.0,
        -10670622842880000 / 3617,
    )
)


@triton.jit
def digamma(value: tl.tensor) -> tl.tensor:
    x = value.to(tl.float64)
    a, steps = tl.where(x < 0, 1 - x, x), _like(x, 0)
    for _ in range(12):
        steps += 1 / a
        a += 1
    series = _bernoulli_sum(_like(x, 1), 1 / a, 1 / (a * a))
    result = libdevice.log(a) - 0.5 / a - series - steps
    reflected = result - math.pi / libdevice.tan(math.pi * (x - libdevice.rint(x)))
    result = tl.where(x < 0, tl.where(_is_whole(x), math.nan, reflected), result)
    return tl.where(x == 0, -1 / x, result).to(value.dtype)


@triton.jit
def _zeta_positive(x: tl.tensor, q: tl.tensor) -> tl.tensor:
    """Twelve terms, then the Euler-Maclaurin formula."""
    total = _like(q, 0)
    for _ in range(12):
        total += libdevice.pow(q, -x)
        q += 1
    last = libdevice.pow(q, -x)
    tail = last * (q / (x - 1) + 0.5) + _bernoulli_sum(x, 1 / q, last * x / q)
    return tl.where((last == 0) & (total > 0), total, total + tail)


@triton.jit
def zeta(power: tl.tensor, shift: tl.tensor) -> tl.tensor:
    x, q = tl.broadcast(power.to(tl.float64), shift.to(tl.float64))
    result = _zeta_positive(x, tl.where(q < 0, q - libdevice.floor(q), q))
    if anywhere(q < 0):  # the terms below zero are a difference of two more series
        below = _zeta_positive(x, libdevice.ceil(q) - q) - _zeta_positive(x, 1 - q)
        both = tl.where(_is_whole(0.5 * x), result + below, result - below)
        result = tl.where(q < 0, tl.where(_is_whole(x), both, math.nan), result)
    result = tl.where((x == 1) | ((q <= 0) & _is_whole(q)), math.inf, result)
    return tl.where(x < 1, math.nan, result).to(power.dtype)


@triton.jit
def polygamma(order: tl.tensor, value: tl.tensor) -> tl.tensor:
    """For orders above 0."""
    n, x = tl.broadcast(order.to(tl.float64), value.to(tl.float64))
    reflects = (n == 1) & (x < 0.5)
    size = libdevice.exp(libdevice.lgamma(n + 1)) * zeta(n + 1, tl.where(reflects, 1 - x, x))
    sine = libdevice.sin(value * math.pi).to(tl.float64)  # rounding keeps poles finite, as in eager
    size = tl.where(reflects, math.pi * math.pi / (sine * sine) - size, size)
    return tl.where(_is_whole(0.5 * n), size * -1.0, size).to(value.dtype)


@triton.jit
def _lower_gamma_series(a: tl.tensor, x: tl.tensor, live: tl.tensor) -> tl.tensor:
    """P(a, x) over x^a e^-x / gamma(a)."""
    term = 1 / a
    total = term
    while anywhere(live):
        a += 1
        term *= x / a
        total = tl.where(live, total + term, total)
        live &= term > total * 1e-17
    return total


@triton.jit
def _upper_gamma_fraction(a: tl.tensor, x: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Q(a, x) over the same, by Legendre's continued fraction in Lentz's form."""
    b, c, k = x + 1 - a, _like(x, math.inf), _like(x, 0)
    d = 1 / b
    value = d
    while anywhere(live):
        k += 1
        b += 2
        d = 1 / (b + k * (a - k) * d)
        c = b + k * (a - k) / c
        value = tl.where(live, value * c * d, value)
        live &= (tl.abs(c * d - 1) * 1e15 > 1) & (k < 2000)
    return value


@triton.jit
def _gamma_tail_large(a: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The smaller of P and Q, by two terms of Temme's uniform expansion."""
    mu = (x - a) / a
    ratio = _like(mu, 0)  # (mu - log1p(mu)) / mu^2
    for k in range(40):
        ratio = 1 / (_like(mu, 41) - k) - mu * ratio
    eta = mu * tl.sqrt(2 * ratio)
    near = -1 / 3 + eta * (1 / 12 + eta * (-2 / 135 + eta / 864))
    first = tl.where(tl.abs(eta) * 200 < 1, near, 1 / mu - 1 / eta)
    second = -1 / 540 + eta * (-1 / 288 + eta / 378)
    correction = (first + second / a) / tl.sqrt(2 * math.pi * a)
    exponent = 0.5 * a * eta * eta
    scaled = 0.5 * libdevice.erfcx(tl.sqrt(exponent)) + tl.where(x < a, -correction, correction)
    return tl.where(tl.abs(mu) * 2.5 > 1, 0, libdevice.exp(-exponent) * scaled)


@triton.jit
def _incomplete_gamma(shape: tl.tensor, value: tl.tensor, upper: tl.constexpr) -> tl.tensor:
    a, x = tl.broadcast(shape.to(tl.float64), value.to(tl.float64))
    is_large = a > 10000
    is_usual, is_lower = (a > 0) & (x > 0) & ~is_large, tl.where(is_large, x < a, x < a + 1)
    series = _lower_gamma_series(a, x, is_usual & is_lower)
    fraction = _upper_gamma_fraction(a, x, is_usual & ~is_lower)
    scale = libdevice.exp(a * libdevice.log(x) - x - libdevice.lgamma(a))
    tail = scale * tl.where(is_lower, series, fraction)
    if anywhere(is_large):
        tail = tl.where(is_large, _gamma_tail_large(a, x), tail)
    result = tl.where(is_lower == upper, 1 - tail, tail)
    none, whole = _like(x, 1 if upper else 0), _like(x, 0 if upper else 1)
    result = tl.where(x == math.inf, whole, result)
    result = tl.where(a == math.inf, tl.where(x == math.inf, math.nan, none), result)
    result = tl.where(a == 0, tl.where(x > 0, whole, math.nan), tl.where(x == 0, none, result))
    return tl.where((a < 0) | (x < 0), math.nan, result).to(value.dtype)


@triton.jit
def igamma(a: tl.tensor, x: tl.tensor) -> tl.tensor:
    return _incomplete_gamma(a, x, False)


@triton.jit
def igammac(a: tl.tensor, x: tl.tensor) -> tl.tensor:
    return _incomplete_gamma(a, x, True)


@triton.jit
def log_ndtr(value: tl.tensor) -> tl.tensor:
    x = value.to(tl.float64)
    tail, exponent = 0.5 * libdevice.erfcx(tl.abs(x) * ROOT_HALF), -0.5 * x * x
    upper = libdevice.log1p(tail * libdevice.exp(exponent) * -1.0)
    return tl.where(x < 0, libdevice.log(tail) + exponent, upper).to(value.dtype)


@triton.jit
def ndtri(value: tl.tensor) -> tl.tensor:
    """In the tails, Newton's method on `log_ndtr`, which is concave."""
    p = value.to(tl.float64)
    target = libdevice.log(tl.where(p < 0.5, p, 1 - p))
    depth = tl.sqrt(-2 * target)
    for _ in range(5):
        scaled = libdevice.erfcx(depth * ROOT_HALF)
        excess = libdevice.log(0.5 * scaled) - 0.5 * depth * depth - target
        depth += excess * scaled * 1.2533141373155003  # sqrt(pi / 2)
    tail = tl.where(target == -math.inf, math.inf, depth)
    middle = libdevice.erfinv(2 * p - 1) / ROOT_HALF
    return tl.where(target < -4, tl.where(p < 0.5, -tail, tail), middle).to(value.dtype)


@triton.jit
def _scaled_bessel_i(value: tl.tensor, order: tl.constexpr) -> tl.tensor:
    x = value.to(tl.float64)
    a = tl.abs(x)
    near = libdevice.cyl_bessel_i1(a) if order else libdevice.cyl_bessel_i0(a)
    term, far = _like(a, 1), _like(a, 1)
    for k in range(1, 12):
        term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * a)
        far += term
    result = tl.where(a > 64, far / tl.sqrt(2 * math.pi * a), near * libdevice.exp(-a))
    return (libdevice.copysign(result, x) if order else result).to(value.dtype)


@triton.jit
def i0e(x: tl.tensor) -> tl.tensor:
    return _scaled_bessel_i(x, 0)


@triton.jit
def i1e(x: tl.tensor) -> tl.tensor:
    return _scaled_bessel_i(x, 1)


@triton.jit
def _scaled_bessel_k_far(x: tl.tensor, order: tl.constexpr) -> tl.tensor:
    """e^x K(x) for x >= 2: the trapezoid rule on its integral over u^2 = x (cosh t - 1)."""
    total, u = 1 / tl.sqrt(2 * x), _like(x, 0)
    for _ in range(25):
        u += 0.25
        weight = libdevice.cosh(2 * order * libdevice.asinh(u / tl.sqrt(2 * x)))
        total += 2 * weight * libdevice.exp(-u * u) / tl.sqrt(2 * x + u * u)
    return 0.25 * total


@triton.jit
def _bessel_k(value: tl.tensor, order: tl.constexpr, scaled: tl.constexpr) -> tl.tensor:
    x = value.to(tl.float64)
    logarithm = libdevice.log(0.5 * x) + EULER
    term, harmonic, near, k = _like(x, 1), _like(x, 0), _like(x, 0), _like(x, 0)
    for _ in range(14):
        k += 1
        near += term * (harmonic + 0.5 * order / k - logarithm)
        term *= 0.25 * x * x / (k * (k + order))
        harmonic += 1 / k
    if order:
        near = 1 / x - 0.5 * x * near
    far = _scaled_bessel_k_far(x, order)
    if scaled:
        result = tl.where(x > 2, far, near * libdevice.exp(x))
    else:
        result = tl.where(x > 2, far * libdevice.exp(-x), near)
    return tl.where(x == 0, math.inf, result).to(value.dtype)


@triton.jit
def modified_bessel_k0(x: tl.tensor) -> tl.tensor:
    return _bessel_k(x, 0, False)


@triton.jit
def modified_bessel_k1(x: tl.tensor) -> tl.tensor:
    return _bessel_k(x, 1, False)


@triton.jit
def scaled_modified_bessel_k0(x: tl.tensor) -> tl.tensor:
    return _bessel_k(x, 0, True)


@triton.jit
def scaled_modified_bessel_k1(x: tl.tensor) -> tl.tensor:
    return _bessel_k(x, 1, True)


@triton.jit
def airy_ai(value: tl.tensor) -> tl.tensor:
    """Maclaurin's series, then K of order 1/3 to the right and an expansion to the left."""
    x = value.to(tl.float64)
    even, odd, near = _like(x, 0.3550280538878172), x * -0.2588194037928068, _like(x, 0)
    for k in range(1, 36):
        near += even + odd
        even *= x * x * x / (3 * k * (3 * k - 1))
        odd *= x * x * x / (3 * k * (3 * k + 1))
    root = tl.sqrt(tl.abs(x))
    z = 2 * tl.abs(x) * root / 3
    right = (
        _scaled_bessel_k_far(z, 1 / 3) * libdevice.exp(-z) * root / (math.pi * 1.7320508075688772)
    )
    term, left = _like(x, 1), _like(x, 0)
    sine, cosine = libdevice.sin(z + math.pi / 4), libdevice.cos(z + math.pi / 4)
    for k in range(1, 25):
        left += term * sine
        term *= (6 * k - 5) * (6 * k - 1) / (72 * k * z)
        sine, cosine = -cosine, sine
    result = tl.where(x > 2.125, right, tl.where(x < -7, left / tl.sqrt(math.pi * root), near))
    return tl.where(tl.abs(x) == math.inf, math.nan, result).to(value.dtype)


@triton.jit
def _degree(n: tl.tensor) -> tl.tensor:
    """As in eager, it is truncated, and one that is no integer's gives zero like a negative one."""
    return tl.where(tl.abs(n) < 2.0**63, libdevice.trunc(n), -1)


@triton.jit
def _recur(x: tl.tensor, n: tl.tensor, first: tl.tensor, family: tl.constexpr) -> tl.tensor:
    previous, current, k = _like(x, 1), first, _like(x, 1).to(tl.float64)
    while anywhere((n > k) & (current == current)):
        at = k.to(x.dtype)
        if family == "chebyshev":
            following = (x + x) * current - previous
        elif family == "h":
            following = (x + x) * current - (at + at) * previous
        elif family == "he":
            following = x * current - at * previous
        elif family == "laguerre":
            following = ((at + at + (1 - x)) * current - at * previous) / (at + 1)
        else:
            following = ((at + at + 1) * x * current - at * previous) / (at + 1)
        previous, current = current, tl.where(n > k, following, current)
        k += 1
    return tl.where(n > 0, current, (n == 0).to(x.dtype))


@triton.jit
def chebyshev_polynomial(value: tl.tensor, degree: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    x, n = tl.broadcast(value, _degree(degree))
    inside, edge = (tl.abs(x) < 1) & (n > 8), (tl.abs(x) == 1) & (n > 0)
    angle, one = libdevice.acos(x), _like(x, 1)
    if kind == "t":
        first, left, right, wave = x, one, one, libdevice.cos(n * angle)
    elif kind == "u":
        wave = libdevice.sin((n + 1) * angle) / libdevice.sin(angle)
        first, left, right = x + x, n + 1, n + 1
    elif kind == "v":
        wave = libdevice.cos((n + 0.5) * angle) / libdevice.cos(0.5 * angle)
        first, left, right = x + x - 1, n + n + 1, one
    else:
        wave = libdevice.sin((n + 0.5) * angle) / libdevice.sin(0.5 * angle)
        first, left, right = x + x + 1, one, n + n + 1
    result = tl.where(inside, wave, _recur(x, tl.where(inside | edge, 0, n), first, "chebyshev"))
    return tl.where(edge, tl.where(x > 0, right, tl.where(_is_whole(0.5 * n), left, -left)), result)


@triton.jit
def hermite_polynomial(value: tl.tensor, degree: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Eager gives up on degrees that must overflow."""
    x, n = tl.broadcast(value, _degree(degree))
    first = tl.where(n > (512 if x.dtype.is_fp64() else 128), math.nan, x + x if kind == "h" else x)
    return _recur(x, n, first, kind)


@triton.jit
def laguerre_polynomial_l(value: tl.tensor, degree: tl.tensor) -> tl.tensor:
    x, n = tl.broadcast(value, _degree(degree))
    return _recur(x, tl.where((x == 0) & (n > 0), 0, n), 1 - x, "laguerre")


@triton.jit
def legendre_polynomial_p(value: tl.tensor, degree: tl.tensor) -> tl.tensor:
    x, n = tl.broadcast(value, _degree(degree))
    edge = (tl.abs(x) == 1) & (n > 0)
    result = _recur(x, tl.where(edge, 0, n), x, "legendre")
    return tl.where(edge & (x < 0) & ~_is_whole(0.5 * n), -result, result)
