"""A 3×3 convolution in Winograd's form F(2×2, 3×3), with 16 multiplications in place of 36.

Along one dim, four pixels `d` and three taps `g` give two results, from four products:

    m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
    y = (m0 + m1 + m2, m1 - m2 - m3)

Each result depends on its own window alone, which larger tiles do not ensure.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from ...compat.operators import outside_tracing
from ...index import ZERO, Expr, as_expr, ceil_div, estimate, product, simplify
from ...ir import FoldingTracer, Value, View, contiguous_strides
from ..site import Formula, Position, Site
from .products import contract

Transform = Callable[..., Sequence[Value]]

_FEWEST_CHANNELS = 32  # With fewer, the transforms take as long as the products save.
_FEWEST_TILES = 40  # Each weight is read from memory, and is 16/9 as large.
_GAP = 64  # elements
_OF_TAPS = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
_PLACES = as_expr(16)


def pays(site: Site, weight: View, result: View) -> bool:
    """For frozen weights, whose transform is made once."""
    guess = lambda size: estimate(size, site.program.sizes.hints)
    batch, _, *pixels = map(guess, result.sizes)
    rows, columns = ((n + 1) // 2 for n in pixels)
    is_full = 4 * rows * columns <= 1.35 * pixels[0] * pixels[1]
    is_wide = min(map(guess, weight.sizes[:2])) >= _FEWEST_CHANNELS
    return is_full and is_wide and batch * rows * columns >= _FEWEST_TILES


def tiles_of(pixels: Sequence[Expr]) -> list[Expr]:
    return [simplify(ceil_div(size, 2)) for size in pixels]


def convolve(site: Site, image: View, weight: View) -> Formula:
    """`image` is [batch, *pixels, channel], with its border. Gives the elements of the result."""
    (batch, *sides, inputs), outputs, dtype = image.sizes, weight.sizes[0], image.dtype
    tiles = batch, *tiles_of([side - 2 for side in sides])
    taps = site.temporary([_PLACES, inputs, outputs], dtype, "transformed_weight")
    spread = _by_place(site, [*tiles, inputs], dtype, "transformed")
    products = _by_place(site, [*tiles, outputs], dtype, "product")
    sums = site.temporary([batch, *(2 * n for n in tiles[1:]), outputs], dtype, "sums")
    site.program.kept_if_frozen.add(taps.buffer)

    def transform_image(ops: FoldingTracer, at: Position) -> None:
        pixel = lambda row, column: site.read(ops, image, _in_tile(at, row, column))
        for n, value in enumerate(_in_both_dims(_of_pixels, pixel, 4)):
            site.write(ops, spread, (as_expr(n), *at), value)

    def transform_back(ops: FoldingTracer, at: Position) -> None:
        term = lambda row, column: site.read(ops, products, (4 * row + column, *at))
        for n, value in enumerate(_in_both_dims(_of_products, term, 4)):
            site.write(ops, sums, _in_tile(at, *map(as_expr, divmod(n, 2))), value)

    table = site.program.constant(f"{site.node.name}_shares", _shares(dtype))
    share = lambda ops, at: site.read(ops, table, (at[0], *at[3:]))
    tap = lambda ops, at: site.read(ops, weight, (at[2], at[1], *at[3:]))
    contract(site, taps, weight.sizes[2:], share, tap)
    site.loop([*tiles, inputs], transform_image)
    # A position is (place, *tile, output channel, input channel).
    left = lambda ops, at: site.read(ops, spread, (*at[:4], at[5]))
    right = lambda ops, at: site.read(ops, taps, (at[0], at[5], at[4]))
    contract(site, products, (inputs,), left, right)
    site.loop([*tiles, outputs], transform_back)
    return lambda ops, at: site.read(ops, sums, (at[0], *at[2:], at[1]))


def _by_place(site: Site, sizes: Sequence[Expr], dtype: torch.dtype, name: str) -> View:
    """16 planes, with a gap that keeps them from evicting each other from the cache."""
    planes = site.temporary([_PLACES, product(sizes) + _GAP], dtype, name)
    return View(planes.buffer, (_PLACES, *sizes), (planes.strides[0], *contiguous_strides(sizes)))


def _in_tile(at: Position, row: Expr, column: Expr) -> Position:
    return at[0], 2 * at[1] + row, 2 * at[2] + column, at[3]


def _in_both_dims(
    transform: Transform, read: Callable[[Expr, Expr], Value], side: int
) -> list[Value]:
    """Row by row."""
    steps = [ZERO + n for n in range(side)]
    columns = [transform(*(read(row, column) for row in steps)) for column in steps]
    return list(itertools.chain.from_iterable(transform(*row) for row in zip(*columns)))


def _shares(dtype: torch.dtype) -> torch.Tensor:
    """Of each of the 3×3 taps, in each of the 16 products."""
    pairs = itertools.product(_OF_TAPS, _OF_TAPS)
    shares = [[[a * b for b in across] for a in down] for down, across in pairs]
    with outside_tracing():
        return torch.tensor(shares, dtype=dtype, device="cpu")


def _of_pixels(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a - c, b + c, c - b, b - d


def _of_products(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + b + c, b - c - d
