"""Tiles the products in a step for tensor cores, and finds what can be loaded before the loop."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

from ...index import Variable, as_expr, power_of_two, symbols
from ...ir import Body, Level, Loop, Mark, Nest
from ...ir.products import Product, products_in
from ...machine import Machine

_LEAST_SIDE, LEAST_ROWS = 16, 8  # of one instruction
_MOST_HELD = 20480  # elements of factors that eight warps can keep, in three parts each
_STAGED_BYTES = 6  # of shared memory, through which an element's parts reach their threads
_LARGEST_RESULT = 8192
_BLOCKS = 32, 32, 128  # for the sum, the narrow side and the wide side of a product in blocks
_OPEN_SIZE = 1 << 20  # stands for a symbolic one


class Invariants:
    """The values that are the same on every trip of a loop with state."""

    def __init__(self, nest: Nest) -> None:
        self._changing = {*nest.all_locals, *nest.writes}
        self._trips = {x.variable for x in nest.all_levels if x.mark is Mark.SEQUENTIAL}

    def has(self, loop: Loop, number: int) -> bool:
        needed = [loop.body.instructions[n] for n in loop.body.needed_by([number])]
        reads = {element.buffer for each in needed for element in each.elements}
        used = {symbol for each in needed for index in each.indices for symbol in symbols(index)}
        return reads.isdisjoint(self._changing) and used.isdisjoint(self._trips)


class DotTiler:
    """A float32 factor is split in three for each product, which pays only if it is used again:
    by many rows, or on every trip.
    """

    def __init__(self, machine: Machine, invariants: Invariants) -> None:
        self._invariants, self._has_cores = invariants, machine.has_bf16_dot
        self._room = min(_MOST_HELD, machine.l1_bytes // _STAGED_BYTES)
        self.held = 0  # elements of the factors of products that are not in blocks

    def levels(self, loop: Loop) -> list[Level] | None:
        """For a loop of nothing but matrix products over the same axes, if tensor cores pay."""
        products = products_in(loop.body, [variable for variable, _ in loop.axes])
        if not (self._has_cores and products and _are_alike(loop, products)):
            return None
        padded = {v: power_of_two(int(n)) if n.is_Integer else _OPEN_SIZE for v, n in loop.axes}
        extent = lambda axes: math.prod(padded[variable] for variable in axes)
        summed, (narrow, wide) = products[0].summed, sorted(_sides(products[0]), key=extent)
        depth, rows, columns = map(extent, (summed, narrow, wide))
        if min(depth, columns) < _LEAST_SIDE:
            return None
        factors = [each for product in products for each in (product.left, product.right)]
        weights = [each for each in factors if each.axes == summed | wide]
        is_reused = all(self._invariants.has(loop, each.value) for each in weights)
        elements = sum(extent(each.axes) for each in set(factors))
        is_whole = self.held + elements <= self._room and rows * columns <= _LARGEST_RESULT
        if rows < LEAST_ROWS and not (is_whole and is_reused):
            return None
        self.held += elements * is_whole
        levels = []
        for axes, budget in zip((summed, narrow, wide), _BLOCKS):
            levels += _covering(loop, axes, padded, extent(axes) if is_whole else budget)
        has_lanes = lambda level: level.variable in summed and level.mark is Mark.LANES
        return [level.but(is_dot=has_lanes(level)) for level in levels]


def _sides(product: Product) -> tuple[frozenset[Variable], ...]:
    return product.rows, product.columns


def _are_alike(loop: Loop, products: Collection[Product]) -> bool:
    body, every = loop.body, {variable for variable, _ in loop.axes}
    shapes = {(each.summed, frozenset(_sides(each))) for each in products}
    is_alone = len(body.having("store", "reduce", "scan")) == len(products) and len(shapes) == 1
    return is_alone and all(_is_plain(body, each, every) for each in products)


def _is_plain(body: Body, product: Product, every: set[Variable]) -> bool:
    """Both factors follow the summed axes, and just one follows each of the others."""
    (term,) = body.instructions[product.reduce].args
    return (
        body.instructions[term].dtype == torch.float32
        and sum(term in each.args for each in body.instructions) == 1
        and product.summed == product.left.axes & product.right.axes
        and every == product.left.axes | product.right.axes
    )


def _covering(
    loop: Loop, axes: Collection[Variable], padded: dict[Variable, int], budget: int
) -> list[Level]:
    levels: list[Level] = []
    for axis in (axis for axis in reversed(loop.axes) if axis.variable in axes):
        level, lanes = Level.over(axis, Mark.SERIAL), min(padded[axis.variable], budget)
        levels.insert(0, level.but(mark=Mark.LANES, lanes=as_expr(lanes)) if lanes > 1 else level)
        budget //= lanes
    return levels
