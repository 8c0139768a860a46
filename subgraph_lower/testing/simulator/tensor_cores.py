"""Decodes the matrix products of tensor cores: D = A @ B + C.

A matrix in registers is a row of tiles, or two. Each register holds one tile of eight rows, or of
B's columns. Four neighbouring lanes share a row, and each has as many consecutive elements as fit.
In C and D a lane has two elements, which take a register each.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from . import floats
from .memory import WIDEST, Access
from .ptx import Instruction, elements, literal
from .races import WARP, Array
from .threads import DTYPES, Reader, Step, Threads, reader
from .transfers import fetch

_SHAPES = "m16n8k4 m16n8k8 m16n8k16 m16n8k32 m8n8k4 m8n8k16"
_SWIZZLE_BYTES = np.array([16, 128, 64, 32])  # the length of a row, for each mode of a descriptor


def _warp_product(instruction: Instruction) -> Step:
    instruction.accept(f"sync aligned row col {_SHAPES} satfinite")
    total, a_kind, b_kind, _ = instruction.types
    d, a, b, c = map(elements, instruction.operands)
    if total == "f16" or (a_kind == "f16" and "m8n8k4" in instruction.modifiers):
        raise NotImplementedError  # These have other layouts.
    left, right = _from_registers(a, a_kind, len(c) // 2), _from_registers(b, b_kind, 1)
    return _accumulating(d, left, right, _values(c, total), total)


def _warpgroup_product(instruction: Instruction) -> Step:
    """Hopper's. Four warps take 16 rows each, and read B, and perhaps A, from shared memory.

    Here it ends at once, so there is nothing to wait for.
    """
    if instruction.modifiers[0] in ("fence", "commit_group", "wait_group"):
        return lambda threads: None
    d, a, b, keeps, *flags = instruction.operands
    (total, a_kind, b_kind), columns = instruction.types, 2 * len(elements(d))
    shape = f"m64n{columns}k{32 // DTYPES[a_kind].itemsize}"
    instruction.accept(f"mma_async sync aligned {shape} satfinite")
    if total == "f16" or any(literal(scale) != 1 for scale in flags[:2]):
        raise NotImplementedError
    turns_a, turns_b = [False, False, *map(literal, flags[2:])][-2:]
    if a.startswith("{"):
        left = _from_registers(elements(a), a_kind, 2)
    else:
        left = _from_shared(a, a_kind, None, bool(turns_a), instruction.line)
    right = _from_shared(b, b_kind, columns, bool(turns_b), instruction.line)
    old, is_kept = _values(elements(d), total), reader(keeps, "pred")
    start = lambda threads: np.where(threads.of_active(is_kept(threads)), old(threads), 0)
    return _accumulating(elements(d), left, right, start, total)


def _accumulating(targets: Sequence[str], a: Reader, b: Reader, c: Reader, kind: str) -> Step:
    """`a` and `b` give a matrix for each active warp, B's transposed. The sum rounds just once."""

    def run(threads: Threads) -> None:
        product = a(threads) @ b(threads).swapaxes(1, 2)
        warps, rows, columns = product.shape
        tiles = product.reshape(warps, rows // 8, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
        sums = (tiles.reshape(len(targets), -1) + c(threads)).astype(DTYPES[kind])
        for target, value in zip(targets, sums):
            threads.write_active(target, value)

    return run


def _values(registers: Sequence[str], kind: str) -> Reader:
    readers = [reader(each, kind) for each in registers]
    return lambda threads: np.array([threads.of_active(read(threads)) for read in readers])


def _numbers(bits: Array, kind: str) -> Array:
    return floats.widen(bits.view(DTYPES[kind]), kind).astype(np.float64)


def _from_registers(registers: Sequence[str], kind: str, tiles_high: int) -> Reader:
    values = _values(registers, "b64" if kind == "f64" else "b32")

    def read(threads: Threads) -> Array:
        bits = values(threads)
        warps = bits.shape[1] // WARP
        tiles = _numbers(bits, kind).reshape(len(bits) // tiles_high, tiles_high, warps, 8, -1)
        return tiles.transpose(2, 1, 3, 0, 4).reshape(warps, 8 * tiles_high, -1)

    return read


def _from_shared(
    operand: str, kind: str, columns: int | None, is_turned: bool, line: int
) -> Reader:
    """All of B's `columns`, or else the warp's 16 rows of A, as a descriptor lays them out.

    It is read in pieces of 16 bytes, which run along the summed axis unless it `is_turned`. Within
    eight rows of memory, the pieces are swizzled so that they fall into different banks.
    """
    read_descriptor, count = reader(operand, "s64"), columns or 16

    def read(threads: Threads) -> Array:
        lanes = threads.of_active(threads.ids)[::WARP, None, None]
        descriptor = threads.of_active(read_descriptor(threads))[::WARP, None, None]
        start, leading, stride = ((descriptor >> at & 0x3FFF) * WIDEST for at in (0, 16, 32))
        row_bytes = _SWIZZLE_BYTES[descriptor >> 62 & 3]
        is_plain, pieces = row_bytes == WIDEST, row_bytes // WIDEST
        outer = np.arange(count)[:, None] + (0 if columns else lanes // WARP % 4 * 16)
        if is_turned:
            piece, row = outer[..., ::8, :] // 8, np.arange(16)
            across, down = np.where(is_plain, stride, leading), np.where(is_plain, leading, stride)
        else:
            piece, row, across, down = np.arange(2), outer, leading, stride
        at = start + row // 8 * down + row % 8 * row_bytes
        at = at + piece // pieces * across + piece % pieces * WIDEST
        at ^= (at >> 7) % pieces * WIDEST
        access = Access(np.broadcast_to(lanes, at.shape).ravel(), at.ravel(), WIDEST, line)
        numbers = _numbers(fetch(threads, "shared", access), kind).reshape(*at.shape, -1)
        return (numbers.swapaxes(2, 3) if is_turned else numbers).reshape(len(at), count, -1)

    return read


def _proxy_fence(instruction: Instruction) -> Step:
    """It orders a thread's stores before its own products' reads, as they always are here."""
    if "proxy" not in instruction.modifiers:
        raise NotImplementedError
    return lambda threads: None


DECODERS = {"mma": _warp_product, "wgmma": _warpgroup_product, "fence": _proxy_fence}
