"""Products with weights of 8 or 4 bits, as torchao gives them. The sum itself unpacks a weight."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...compat.operators import outside_tracing
from ...index import ONE, FloorDiv, as_expr, exact_quotient
from ...ir import FoldingTracer, Value, View
from ...ir.dtypes import value_dtype
from ..nodes import Unsupported, aten
from ..site import Position, Site
from .movement import cat
from .products import contract, sum_of_products
from .validity import require, require_dtype, require_floats, require_sizes


@sum_of_products(aten._weight_int8pack_mm.default)
def int8_weight_matmul(site: Site, x: View, weight: View, scales: View) -> None:
    result = site.result
    require_floats(x)
    require_dtype([scales], x.dtype)
    require_dtype([weight], torch.int8)
    require_sizes(weight, (result.sizes[1], x.sizes[1]))
    require_sizes(scales, result.sizes[1:])
    total = site.temporary_like(result, value_dtype(result.dtype), "product")
    left = lambda ops, at: site.read(ops, x, (at[0], at[2]))
    contract(site, total, x.sizes[1:], left, lambda ops, at: site.read(ops, weight, at))
    site.define(result, lambda ops, at: site.read(ops, total, at) * site.read(ops, scales, at))


def _panels(columns: int, block: int, is_halved: bool) -> list[tuple[int, int, int, int]]:
    """How ATen packs 4 bits: in blocks of columns, each of them a row of bytes for each term.

    A byte holds two columns: neighbours, or in a whole block that `is_halved`, one of each half.
    For the whole blocks and then the last, this gives the first column, the number of blocks,
    their width, and the distance between the columns of a byte.
    """
    blocks, rest = divmod(columns, block)
    panels = (0, blocks, block, block // 2 if is_halved else 1), (blocks * block, 1, rest, 1)
    return [panel for panel in panels if all(panel[1:])]


@functools.cache
def _packing() -> tuple[int, bool] | None:
    """It depends on the vectors that ATen uses on this processor, so ask ATen to pack a sample."""
    with outside_tracing():
        generator = torch.Generator().manual_seed(0)
        sample = torch.randint(16, (208, 32), generator=generator, dtype=torch.int32, device="cpu")
        packed = aten._convert_weight_to_int4pack_for_cpu(sample, 1).flatten()

        def pack(first: int, blocks: int, width: int, distance: int) -> torch.Tensor:
            part = sample[first : first + blocks * width]
            low, high = part.view(blocks, -1, 2, distance, sample.size(1)).unbind(2)
            return (low + 16 * high).flatten(1, 2).mT.flatten().to(torch.uint8)

        for layout in ((block, halved) for block in (16, 32, 64) for halved in (True, False)):
            if torch.cat([pack(*each) for each in _panels(len(sample), *layout)]).equal(packed):
                return layout
    return None


@sum_of_products(aten._weight_int4pack_mm_for_cpu.default)
def int4_weight_matmul(site: Site, x: View, packed: View, group: Any, affine: View) -> None:
    """A weight is `(its 4 bits - 8) * scale + zero`, with both of those for each group of terms."""
    (rows, columns), depth, dtype = site.result.sizes, x.sizes[1], value_dtype(x.dtype)
    if not (layout := _packing()) or not columns.is_Integer:
        raise Unsupported("only ATen knows how its weights are packed", expected=True)
    require_floats(x)
    require_dtype([affine], x.dtype)
    require_dtype([packed], torch.uint8)
    groups = exact_quotient(depth, as_expr(group)) if group in (32, 64, 128, 256) else None
    require(groups is not None and columns % 16 == 0, "the sizes of its operands")
    require_sizes(affine, (groups, columns, as_expr(2)))
    require_sizes(packed, (columns, FloorDiv(depth, 2)))
    require(packed.strides == (packed.sizes[1], 1), "the strides of its operands")

    def panel(first: int, blocks: int, width: int, distance: int) -> View:
        def weight(ops: FoldingTracer, at: Position) -> Value:
            _, block, pair, half, lane, number, term = at
            start = first + block * width
            row = first // 2 * depth + (block * depth + number * group + term) * (width // 2)
            byte = ops.load(packed.buffer, packed.offset + row + pair * distance + lane)
            shift = ops.index_value(4 * half, torch.int32)
            bits = ops.apply("shr", ops.cast(byte, torch.int32), shift) & 15
            column = start + (2 * pair + half) * distance + lane
            scale, zero = (site.read(ops, affine, (number, column, as_expr(k))) for k in (0, 1))
            return (ops.cast(bits, dtype) - 8) * scale + zero

        places = map(as_expr, (blocks, width // (2 * distance), 2, distance))
        sums = site.temporary([rows, *places], dtype, "product")
        left = lambda ops, at: site.read(ops, x, (at[0], at[-2] * group + at[-1]))
        contract(site, sums, (groups, as_expr(group)), left, weight)
        return View(sums.buffer, (rows, as_expr(blocks * width)), (sums.strides[0], ONE))

    cat(site, [panel(*each) for each in _panels(int(columns), *layout)], 1)
