"""A 3×3 convolution in Winograd's form F(2×2, 3×3), with 16 multiplications in place of 36.

Along one dim, four pixels `d` and three taps `g` give two results, from products at four places:

    m = (d0 - d2, d1 + d2, d2 - d1, d3 - d1) * (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
    y = (m0 + m1 + m2, m1 - m2 + m3)

Each result depends on its own window alone, which larger tiles do not ensure.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from ...compat.operators import outside_tracing
from ...index import Expr, as_expr, ceil_div, estimate, product, simplify
from ...ir import FoldingTracer, Value, View, contiguous_strides
from ..site import Formula, Position, Site
from .products import contract

_FEWEST_CHANNELS = 32  # With fewer, the transforms take as long as the products save.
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
    # For a pair of channels: the plain sum's time, and that of reading the larger weight.
    machine = site.program.options.machine_for("cpp")
    summing = batch * rows * columns * 2 * 36 / machine.flops
    reading = int(_PLACES) * torch.float32.itemsize / machine.bytes_per_second
    return is_full and is_wide and summing >= reading


def tiles_of(pixels: Sequence[Expr]) -> list[Expr]:
    return [simplify(ceil_div(size, 2)) for size in pixels]


def convolve(site: Site, image: View, weight: View) -> Formula:
    """`image` is [batch, *pixels, channel], with its border. Gives the elements of the result."""
    (batch, *sides, inputs), outputs, dtype = image.sizes, weight.sizes[0], image.dtype
    tiles, taps = (batch, *tiles_of([side - 2 for side in sides])), _transformed(site, weight)
    cache = site.program.options.machine_for("cpp").own_cache_bytes
    temporary = _by_tile if 2 * taps.numel * dtype.itemsize <= cache else _by_place
    spread = temporary(site, tiles, inputs, dtype, "transformed")
    products = temporary(site, tiles, outputs, dtype, "product")
    sums = site.temporary([batch, *(2 * n for n in tiles[1:]), outputs], dtype, "sums")

    def transform_image(ops: FoldingTracer, at: Position) -> None:
        """A place along a dim is `2 * half + odd`, so that every index is linear."""
        *tile, half, odd, other_half, other_odd, channel = at
        pixel = lambda row, column: site.read(ops, image, _in_tile(tile, row, column, channel))
        across = lambda row: _pair(ops, other_half, other_odd, lambda column: pixel(row, column))
        place = 4 * (2 * half + odd) + 2 * other_half + other_odd
        site.write(ops, spread, (*tile, place, channel), _pair(ops, half, odd, across))

    def transform_back(ops: FoldingTracer, at: Position) -> None:
        *tile, channel = at
        terms = [site.read(ops, products, (*tile, as_expr(n), channel)) for n in range(16)]
        for column, four in enumerate(zip(*[_results(*terms[n : n + 4]) for n in (0, 4, 8, 12)])):
            for row, value in enumerate(_results(*four)):
                site.write(ops, sums, _in_tile(tile, row, column, channel), value)

    site.loop([*tiles, *[as_expr(2)] * 4, inputs], transform_image)
    # A position is (*tile, place, output channel, input channel).
    left = lambda ops, at: site.read(ops, spread, (*at[:4], at[5]))
    right = lambda ops, at: site.read(ops, taps, (at[3], at[5], at[4]))
    contract(site, products, (inputs,), left, right)
    site.loop([*tiles, outputs], transform_back)
    return lambda ops, at: site.read(ops, sums, (at[0], *at[2:], at[1]))


def _transformed(site: Site, weight: View) -> View:
    """[place, input channel, output channel]."""
    pairs = itertools.product(_OF_TAPS, _OF_TAPS)
    shares = [[[a * b for b in across] for a in down] for down, across in pairs]
    with outside_tracing():
        constant = torch.tensor(shares, dtype=weight.dtype, device="cpu")
    table = site.program.constant(f"{site.node.name}_shares", constant)
    taps = site.temporary([_PLACES, *weight.sizes[1::-1]], weight.dtype, "transformed_weight")
    share = lambda ops, at: site.read(ops, table, (at[0], *at[3:]))
    tap = lambda ops, at: site.read(ops, weight, (at[2], at[1], *at[3:]))
    contract(site, taps, weight.sizes[2:], share, tap)
    site.program.kept_if_frozen.add(taps.buffer)
    return taps


def _by_tile(site: Site, tiles: Position, channels: Expr, dtype: torch.dtype, name: str) -> View:
    """The weights stay in the cache, so a few tiles at a time can go through all of the steps."""
    return site.temporary([*tiles, _PLACES, channels], dtype, name)


def _by_place(site: Site, tiles: Position, channels: Expr, dtype: torch.dtype, name: str) -> View:
    """One plain product for each place. A gap keeps their planes from evicting each other."""
    planes = site.temporary([_PLACES, product([*tiles, channels]) + _GAP], dtype, name)
    *outer, inner = contiguous_strides([*tiles, channels])
    return View(planes.buffer, (*tiles, _PLACES, channels), (*outer, planes.strides[0], inner))


def _in_tile(tile: Sequence[Expr], row: Expr | int, column: Expr | int, channel: Expr) -> Position:
    return tile[0], 2 * tile[1] + row, 2 * tile[2] + column, channel


def _pair(ops: FoldingTracer, half: Expr, odd: Expr, pixel: Callable[[Expr], Value]) -> Value:
    own, other = pixel(2 * half + odd), pixel(2 - half)
    one = ops.constant(1, own.dtype)
    return ops.apply("fma", ops.where(ops.nonnegative(odd - half - 1), one, -one), other, own)


def _results(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    return a + b + c, b - c + d
