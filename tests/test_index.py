import itertools

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from subgraph_lower.index import (
    FloorDiv,
    Max,
    Min,
    Mod,
    Variable,
    as_expr,
    bounds,
    fits_32_bits,
    is_nonnegative,
    narrowed,
    ranges_of,
    simplify,
    size_symbol,
    spell,
    stride_of,
)

i, j, k = map(Variable, "ijk")
m, n = sympy.symbols("m n", integer=True, positive=True)
RANGES = ranges_of([(i, m), (j, n), (k, as_expr(6))])

leaves = st.one_of(st.sampled_from([i, j, k, m, n]), st.integers(-7, 12).map(as_expr))
divisors = st.sampled_from([2, 3, 4, 6, 12, -3, m, n, m * n, 2 * n, n + 1]).map(as_expr)
indices = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(lambda a, b: a + b, inner, inner),
        st.builds(lambda a, b, c: a * b - c, divisors, inner, inner),
        st.builds(FloorDiv, inner, divisors),
        st.builds(Mod, inner, divisors),
        st.builds(lambda x, d: d * FloorDiv(x, d) + Mod(x, d), inner, divisors),
        st.builds(Min, inner, inner),
        st.builds(Max, inner, inner),
    ),
    max_leaves=8,
)


def points():
    for rows, columns in (1, 1), (2, 3), (4, 2), (3, 5):
        for a, b, c in itertools.product(range(rows), range(columns), range(6)):
            yield {"i": a, "j": b, "k": c, "m": rows, "n": columns}


def as_function(index):
    code = compile(spell(index), "<index>", "eval")
    return lambda point: eval(code, {}, point)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(indices)
def test_simplifying_keeps_the_value_and_bounds_hold(index):
    before, after = as_function(index), as_function(simplify(index, RANGES))
    low, high = (None if end is None else as_function(end) for end in bounds(index, RANGES))
    for point in points():
        assert after(point) == before(point)
        assert low is None or low(point) <= before(point)
        assert high is None or high(point) >= before(point)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (FloorDiv(n * i + j, n), i),
        (Mod(n * i + j, n), j),
        (FloorDiv(m * n - 1 - n * i - j, n), m - 1 - i),
        (Mod(6 * j + k, 12), 6 * Mod(j, 2) + k),
        (FloorDiv(FloorDiv(i, 2), 3), FloorDiv(i, 6)),
        (4 * FloorDiv(i, 4) + Mod(i, 4), i),
        (4 * Mod(FloorDiv(i, 4), 3) + Mod(i, 4), Mod(i, 12)),
        (Min(k, 9), k),
    ],
)
def test_divisions_that_reshapes_make_are_removed(index, expected):
    assert simplify(index, RANGES) == expected


def test_a_condition_narrows_a_range():
    assert simplify(Mod(k - 3, 3), RANGES) == Mod(k, 3)
    assert simplify(Mod(k - 3, 3), narrowed(RANGES, [k - 3])) == k - 3


def test_only_what_holds_for_every_size_is_proved():
    assert is_nonnegative(m * n - n) and is_nonnegative(n - Min(n, m))
    assert not is_nonnegative(m - n) and not is_nonnegative(n - 2)
    assert not is_nonnegative(FloorDiv(n - 2, 2)) and is_nonnegative(size_symbol("s", 8) - 8)
    assert not is_nonnegative(sympy.Symbol("argument", integer=True))


wide = size_symbol("wide", 7)
quotients = st.builds(
    lambda size, shift, by: FloorDiv(size + shift, by),
    *(st.sampled_from([m, wide]), st.integers(-3, 3), st.sampled_from([1, 2, 3, 4])),
)
extents = st.builds(
    lambda scale, size, shift: scale * size + shift,
    *(st.integers(1, 4), quotients, st.integers(-4, 2)),
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(extents, extents, extents)
def test_what_is_proved_of_quotients_of_sizes_holds(a, b, c):
    for size in a - b, a * b - c, a * (b - c):
        if is_nonnegative(size):
            value = as_function(size)
            assert min(value({"m": x, "wide": y}) for x in range(1, 14) for y in range(7, 20)) >= 0


def test_the_planes_of_a_strided_or_pooled_image_are_told_apart():
    height, width = FloorDiv(wide, 2) - 2, FloorDiv(size_symbol("other", 9), 2) - 3
    pooled = ranges_of([(i, simplify(FloorDiv(height, 2))), (j, width), (k, as_expr(6))])
    place = height * width * k + width * (2 * i + 1) + j
    assert simplify(FloorDiv(place, height * width), pooled) == k


def test_strides_and_widths():
    assert stride_of(n * i + FloorDiv(j, 2), i) == n
    assert stride_of(n * i + FloorDiv(j, 2), j) is None
    assert fits_32_bits(1000 * k, RANGES)
    assert not fits_32_bits(j, RANGES) and not fits_32_bits(Mod(2**31 * k, 7), RANGES)
