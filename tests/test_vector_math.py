"""vmath.h against the bounds in docs/math-functions.md, and special.h against eager."""

import itertools
import re
from pathlib import Path

import mpmath
import pytest
import torch
from header_support import BASELINE, NATIVE, STORAGE_TYPES, Library, assert_identical, random_bits

MANUAL = (Path(__file__).parents[1] / "docs/math-functions.md").read_text()
BOUNDS = {
    name: {torch.float32: float(single), torch.float64: float(double)}
    for name, single, double in re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|", MANUAL, re.M)
}
ELEMENTARY = {
    **dict.fromkeys(["exp", "exp2", "expm1", "exp_nonpositive", "exp2_nonpositive"], "a"),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "erf", "erfc"], "a"),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan"], "a"),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], "a"),
    **dict.fromkeys(["atan2", "pow", "fmod", "hypot", "nextafter"], "a, b"),
}
UNARY_SPECIAL = [
    *("erfinv", "erfcx", "ndtri", "log_ndtr", "lgamma", "digamma", "i0", "i0e", "i1", "i1e"),
    *("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "airy_ai"),
    *(f"{prefix}modified_bessel_k{order}" for prefix in ("", "scaled_") for order in "01"),
]
POLYNOMIALS = [
    *(f"{prefix}chebyshev_polynomial_{kind}" for prefix in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he"),
    *("laguerre_polynomial_l", "legendre_polynomial_p"),
]
SPECIAL = {
    **dict.fromkeys(UNARY_SPECIAL, "a"),
    **dict.fromkeys([*POLYNOMIALS, "polygamma", "zeta", "igamma", "igammac"], "a, b"),
}
EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, torch.inf, -torch.inf, torch.nan]
each_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])

# The error of got, in units of its last place, by libm's long double functions.
ULPS = """
#define ULPS(name, T, ...) \\
  extern "C" void name(const T* x, const T* got, f64* out, i64 n) { \\
    for (i64 i = 0; i < n; i += 2) { \\
      long double a = x[i], b = x[i + 1], want = __VA_ARGS__; \\
      T size = abs(T(want)); \\
      out[i] = T(want) == got[i] && size == size * 2 || (want != want && got[i] != got[i]) \\
                   ? 0 : __builtin_fabsl(got[i] - want) / (nextafter(size, size * 2 + 1) - size); \\
    } \\
  }
"""


class Functions(Library):
    def evaluate(self, name, *arguments):
        """The Vec form's result, after checking that the scalar form gives the same."""
        name = f"{name}_{STORAGE_TYPES[arguments[0].dtype]}"
        got = self(name, *arguments)
        assert_identical(self(name, *(a[::7] for a in arguments), scalar=True), got[::7])
        return got

    def ulps(self, name, x, y, got):
        name = f"{name}_{STORAGE_TYPES[x.dtype]}_ulps"
        pairs = torch.stack([x, y], 1).flatten()
        return self(name, pairs, got.repeat_interleave(2), dtype=torch.float64)[::2]


@pytest.fixture(scope="module", params=[NATIVE, BASELINE])
def functions(request, tmp_path_factory):
    lines = ['#include "special.h"', ULPS]
    for (name, arguments), t in itertools.product((ELEMENTARY | SPECIAL).items(), ["f32", "f64"]):
        lines.append(f"MAP({name}_{t}, {t}, {t}, {name}({arguments}))")
        if name in ELEMENTARY:
            exact = f"__builtin_{name.removesuffix('_nonpositive')}l({arguments})"
            if name == "nextafter":
                exact = f"__builtin_nextafter{'f' * (t == 'f32')}(a, b)"
            lines.append(f"ULPS({name}_{t}_ulps, {t}, {exact})")
    lines += [f"MAP(gcd_{t}, {t}, {t}, gcd(a, b))" for t in ("i32", "i64")]
    return Functions(tmp_path_factory.mktemp("math"), lines, request.param)


def uniform(low, high, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return low + (high - low) * torch.rand(count, dtype=torch.float64, generator=generator)


def everywhere(dtype, seed):
    ranges = [uniform(-size, size, 2000, seed) for size in (0.3, 1, 4, 20, 110, 750, 1.1e6)]
    ranges += [uniform(0.7, 1.4, 2000, seed), torch.arange(1000).double() * torch.pi / 2]
    bits = random_bits(dtype, 3000, torch.Generator().manual_seed(seed))
    return torch.cat([torch.cat(ranges).to(dtype), bits])


def pairs(first, second, dtype):
    return torch.cartesian_prod(*(torch.as_tensor(v, dtype=dtype) for v in (first, second))).T


@each_float
@pytest.mark.parametrize("name", ELEMENTARY)
def test_error_is_within_the_documented_bound(functions, name, dtype):
    x, y = everywhere(dtype, 0), everywhere(dtype, 1)
    y = y[torch.randperm(len(y), generator=torch.Generator().manual_seed(0))]
    info = torch.finfo(dtype)
    extremes = [*EDGES, info.tiny, info.tiny * info.eps, info.max, info.min]
    x, y = torch.cat([torch.stack([x, y]), pairs(extremes, extremes, dtype)], 1)
    if name.endswith("_nonpositive"):
        x = -x.abs()
    got = functions.evaluate(name, x, y)
    errors = functions.ulps(name, x, y, got)
    if name.endswith("_nonpositive"):
        exact = getattr(torch, name.removesuffix("_nonpositive"))(x)
        errors[(exact < info.tiny) & (got == 0)] = 0
    worst = errors.nan_to_num(torch.inf).argmax()
    assert errors[worst] <= BOUNDS[name][dtype], f"at {x[worst].item()!r}, {y[worst].item()!r}"


@each_float
@pytest.mark.parametrize("name", [name for name in ELEMENTARY if hasattr(torch, name)])
def test_zeros_ones_infinities_and_nans_match_eager(functions, name, dtype):
    arguments = pairs(EDGES, EDGES, dtype)[: ELEMENTARY[name].count(",") + 1]
    got, want = functions.evaluate(name, *arguments), getattr(torch, name)(*arguments)
    exact = (want == 0) | (want.abs() == 1) | ~want.isfinite()
    assert_identical(got[exact], want[exact])
    torch.testing.assert_close(got, want, equal_nan=True)


@each_float
def test_a_power_is_within_its_bound_up_to_overflow_and_beside_unusual_lanes(functions, dtype):
    doublings, x = (1080 if dtype == torch.float64 else 155), uniform(0.6, 1.5, 20_000)
    x, y = x.to(dtype), (uniform(-doublings, doublings, len(x), 1) / x.log2()).to(dtype)
    y[10_000:] /= 200
    x[10_000::5] = 0
    got = functions.evaluate("pow", x, y)
    assert functions.ulps("pow", x, y, got).max() <= BOUNDS["pow"][dtype]
    x[::2] = -1
    assert_identical(functions.evaluate("pow", x, y)[1::2], got[1::2])


@each_float
def test_whole_results_are_exact(functions, dtype):
    cases = [(b, e, b**e) for b in range(-12, 13) for e in range(24) if abs(b**e) < 2**24]
    base, exponent, power = torch.tensor(cases, dtype=dtype).T
    assert_identical(functions.evaluate("pow", base, exponent), power)
    n = torch.arange(-100, 100, dtype=dtype)
    powers = torch.tensor([2.0**k for k in range(-100, 100)], dtype=dtype)
    assert_identical(functions.evaluate("exp2", n), powers)
    assert_identical(functions.evaluate("log2", powers), n)
    tens = torch.tensor([10**k for k in range(11)], dtype=dtype)
    assert_identical(functions.evaluate("log10", tens), torch.arange(11, dtype=dtype))


@each_float
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(functions, name, dtype):
    x = torch.linspace(-30, 30, 200_001, dtype=dtype)
    assert functions.evaluate(name, x).abs().max() <= 1


def assert_near(got, want, floor):
    """Errors are relative to the result, or to `floor` for a function that crosses zero."""
    tolerance = 1e-9 if got.dtype == torch.float64 else 3e-5
    atol = max(floor * tolerance, torch.finfo(got.dtype).tiny)
    torch.testing.assert_close(got, want.to(got.dtype), rtol=tolerance, atol=atol, equal_nan=True)


@each_float
@pytest.mark.parametrize("name", UNARY_SPECIAL)
def test_special_function_matches_eager(functions, name, dtype):
    small = 10 ** uniform(-30 if dtype == torch.float32 else -300, 0, 500)
    ranges = [uniform(-size, size, 2000) for size in (1, 3, 10, 80)]
    x = torch.cat([*ranges, small, -small, 1 - small, torch.tensor(EDGES)]).to(dtype)
    eager = getattr(torch, name, None) or getattr(torch.special, name)
    oscillates = name.startswith(("bessel", "airy")) or name.endswith("gamma")
    assert_near(functions.evaluate(name, x), eager(x.double()), floor=0.1 * oscillates)


@each_float
@pytest.mark.parametrize("name", POLYNOMIALS)
def test_orthogonal_polynomial_matches_eager(functions, name, dtype):
    degrees = [-2, -0.5, 0, 1, 2, 2.7, 3, 6, 9, 12]
    x, n = pairs([*uniform(-1, 1, 50), *uniform(-9, 9, 50), *EDGES], degrees, dtype)
    eager = getattr(torch.special, name)
    got, want = functions.evaluate(name, x, n), eager(x, n)
    assert_identical(got[~want.isfinite()], want[~want.isfinite()])
    # Next to a root, a few places in the argument outweigh any relative tolerance.
    slack = (eager(x * (1 + 4 * torch.finfo(dtype).eps), n) - want).abs().nan_to_num()
    slack += (1e-9 if dtype == torch.float64 else 1e-4) * (1 + want.abs())
    assert ((got - want).abs() <= slack)[want.isfinite()].all()


@pytest.mark.parametrize("name", [name for name in POLYNOMIALS if "laguerre" not in name])
def test_huge_degrees_end_at_once(functions, name):
    x, n = pairs([1, 50, torch.nan], [1e15], torch.float64)
    assert_identical(functions.evaluate(name, x, n), getattr(torch.special, name)(x, n))


@each_float
@pytest.mark.parametrize("n", range(6))
def test_polygamma_matches_eager(functions, n, dtype):
    x = torch.cat([uniform(-9, 9, 500), uniform(0, 1000, 100), torch.tensor([0, 1, torch.nan])])
    x = x.to(dtype)
    got = functions.evaluate("polygamma", torch.full_like(x, n), x)
    assert_near(got, torch.polygamma(n, x), floor=1)


@each_float
def test_zeta_matches_eager(functions, dtype):
    powers = [*uniform(1, 9, 20), 4, 5, 30, 200, *EDGES]
    x, q = pairs(powers, [*uniform(-9, 30, 60), 1e4, *EDGES], dtype)
    finite = x.isfinite() & q.isfinite() & ((q % 1 != 0.5) | (q > 0))
    x, q = x[finite], q[finite]
    assert_near(functions.evaluate("zeta", x, q), torch.special.zeta(x, q), floor=0)


@each_float
@pytest.mark.parametrize("name", ["igamma", "igammac"])
def test_incomplete_gamma_matches_eager(functions, name, dtype):
    values = [*uniform(0, 3, 20), *uniform(0, 19, 30), 1e-3, 90, *EDGES]
    large = 10 ** uniform(3, 4.5, 300)
    near = torch.stack([large, large + large.sqrt() * uniform(-6, 6, 300, seed=1)])
    a, x = torch.cat([pairs(values, values, dtype), near.to(dtype)], 1)
    assert_near(functions.evaluate(name, a, x), getattr(torch, name)(a.double(), x.double()), 0)


@pytest.mark.parametrize(("a", "x"), [(1e6, 0.995e6), (1e8, 0.9995e8)])
def test_incomplete_gamma_is_right_where_eager_is_not(functions, a, x):
    with mpmath.workdps(30):
        first_term = mpmath.exp(a * mpmath.log(x) - x - mpmath.loggamma(a + 1))
        want = float(first_term * mpmath.hyp1f1(1, a + 1, x, maxterms=10**6))
    got = functions.evaluate("igamma", *pairs([a], [x], torch.float64))
    assert got.item() == pytest.approx(want, rel=1e-12, abs=0)


def test_upper_incomplete_gamma_of_a_tiny_shape_does_not_cancel(functions):
    got = functions.evaluate("igammac", *pairs([1e-9], [0.5], torch.float64))
    want = float(mpmath.gammainc(1e-9, 0.5, regularized=True))
    assert got.item() == pytest.approx(want, rel=1e-12, abs=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gcd_matches_eager(functions, dtype):
    values = [*range(-12, 13), 2**30, 3**19, torch.iinfo(dtype).max, -torch.iinfo(dtype).max]
    a, b = pairs(values, values, dtype)
    assert_identical(functions.evaluate("gcd", a, b), torch.gcd(a, b))
