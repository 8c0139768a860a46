"""Decodes the instructions in which the 32 threads of a warp exchange values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .ptx import Instruction, literal
from .races import WARP, Array
from .threads import DTYPES, Reader, Step, Threads, reader

_LANES = np.arange(WARP)
_FOLDS = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}


def _by_warp(threads: Threads, read: Reader) -> Array:
    return threads.each(read(threads)).reshape(-1, WARP)


def _require_whole_warp(members: str) -> None:
    if literal(members) % 2**32 != 2**32 - 1:
        raise NotImplementedError


def _shuffle(instruction: Instruction) -> Step:
    instruction.accept("sync up down bfly idx")
    targets, value, lane, limits, _ = instruction.operands
    (target,), read, read_lane = targets.split("|"), reader(value, "b32"), reader(lane, "u32")
    sources = functools.partial(_source_lanes, instruction.modifiers[1], literal(limits))
    if lane[0].isdecimal():
        fixed = sources(literal(lane))
        return lambda threads: threads.write(target, _by_warp(threads, read).take(fixed, 1).ravel())

    def run(threads: Threads) -> None:
        chosen = sources(_by_warp(threads, read_lane).astype(np.int64))
        threads.write(target, np.take_along_axis(_by_warp(threads, read), chosen, 1).ravel())

    return run


def _source_lanes(mode: str, limits: int, given: Array | int) -> Array:
    """A lane whose source would lie outside its segment of the warp reads its own value."""
    given, segment = given & 31, limits >> 8 & 31
    first = _LANES & segment
    bound = first | limits & 31 & ~segment
    wanted = {"up": _LANES - given, "down": _LANES + given, "bfly": _LANES ^ given}
    source = first | given & ~segment if mode == "idx" else wanted[mode]
    return np.where(source >= bound if mode == "up" else source <= bound, source, _LANES)


def _reduce(instruction: Instruction) -> Step:
    """Each lane names the lanes that it reduces over, and is one of them."""
    (target, value, members), (_, name) = instruction.operands, instruction.modifiers
    read, read_members = reader(value, instruction.types[0]), reader(members, "u32")
    fold, limits = _FOLDS[name], np.iinfo(DTYPES[instruction.types[0]])
    neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)

    def run(threads: Threads) -> None:
        values = _by_warp(threads, read)
        takes_part = _by_warp(threads, read_members)[:, :, None] >> _LANES & 1 == 1
        terms = np.where(takes_part, values[:, None], values.dtype.type(neutral))
        threads.write(target, fold.reduce(terms, 2, values.dtype).ravel())

    return run


def _vote(instruction: Instruction) -> Step:
    (target, value, members), (_, name) = instruction.operands, instruction.modifiers
    _require_whole_warp(members)
    ballot = lambda votes, axis: np.packbits(votes, axis, "little").view(np.uint32)
    counts: dict[str, Callable[..., Array]] = {"any": np.any, "all": np.all, "ballot": ballot}
    count, read = counts[name], reader(value, "pred")
    return lambda threads: threads.write(target, count(_by_warp(threads, read), 1).repeat(WARP))


def transposed(tiles: Array) -> Array:
    """Of 8 x 8 tiles of 16-bit each held as 32 consecutive words."""
    return tiles.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).ravel().view(np.uint32)


def _transpose(instruction: Instruction) -> Step:
    instruction.accept("sync aligned m8n8 trans")
    target, read = instruction.operands[0], reader(instruction.operands[1], "b32")
    return lambda threads: threads.write(target, transposed(_by_warp(threads, read)))


def synchronise_warp(instruction: Instruction) -> Step:
    _require_whole_warp(instruction.operands[0])
    return lambda threads: threads.memory.clock.synchronise_warps(threads.of_active(threads.ids))


DECODERS = {"shfl": _shuffle, "redux": _reduce, "vote": _vote, "movmatrix": _transpose}
