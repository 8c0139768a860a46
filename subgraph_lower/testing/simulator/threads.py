"""Threads that advance together, and how an instruction's operands are read from them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .memory import Memory
from .ptx import literal
from .races import WARP, Array

# numpy has no bfloat16, so 16-bit floats are held as their bits.
DTYPES: dict[str, np.dtype[Any]] = {
    **{
        f"{k}{8 * n}": np.dtype(f"{'i' if k == 's' else 'u'}{n}")
        for k in "bsu"
        for n in (1, 2, 4, 8)
    },
    **{name: np.dtype("u2") for name in ("f16", "bf16")},
    **{name: np.dtype("u4") for name in ("f16x2", "bf16x2", "tf32")},
    **{"f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)},
}
_UNDEFINED = np.array([0xFFF7_DEAD_FFF7_DEAD], np.uint64)  # NaN, or an address of nothing


class Threads:
    """Some whole warps, the same ones of each of some programs.

    A register has an element for each thread, or just one if they all agree. Its array is never
    changed in place, so a move need not copy.
    """

    def __init__(self, ids: Array, programs: int, memory: Memory, given: dict[str, Array]) -> None:
        self.ids, self.programs, self.memory = ids, programs, memory  # ids count through the grid
        self.given, self.registers = given, dict(given)
        self.parameters: dict[str, Array] = {}  # of the current function and its calls, as bytes
        self.active: Array | None = None  # who takes part in the instruction. None: everyone
        self.copies: list[Any] = []  # asynchronous ones that have yet to land
        self.commits = np.zeros(len(ids), np.int32)

    def write(self, name: str, value: Array) -> None:
        if self.active is not None and (old := self.registers.get(name)) is not None:
            if old.itemsize > value.itemsize:
                value = reinterpret(value, old.dtype)
            value = np.where(self.active, value, reinterpret(old, value.dtype))
        self.registers[name] = value

    def each(self, value: Array) -> Array:
        """With an element for every thread."""
        return value if len(value) > 1 else value.repeat(len(self.ids), 0)

    def of_active(self, value: Array) -> Array:
        return self.each(value) if self.active is None else self.each(value)[self.active]

    def write_active(self, name: str, value: Array) -> None:
        """`value` has an element for each active thread."""
        if self.active is not None:
            spread = np.zeros(len(self.ids), value.dtype)
            spread[self.active] = value
            value = spread
        self.write(name, value)


Step = Callable[[Threads], None]  # a decoded instruction
Reader = Callable[[Threads], Array]


def reinterpret(value: Array, dtype: np.dtype[Any]) -> Array:
    """The same bits. A register may be wider than what is put in it, or than what is read."""
    if value.itemsize != dtype.itemsize:
        bits = value.view(f"u{value.itemsize}") if value.dtype.kind == "f" else value
        value = bits.astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}")
    return value.view(dtype)


def reader(operand: str, kind: str) -> Reader:
    """Reads a register, a negated predicate, a literal or a sum of them as the PTX type `kind`."""
    dtype = DTYPES[kind]
    if operand[0] == "!":
        predicate = reader(operand[1:], kind)
        return lambda threads: ~predicate(threads)
    if "+" in operand:
        base, offset = (reader(each, kind) for each in operand.split("+"))
        return base if operand.endswith("+0") else lambda threads: base(threads) + offset(threads)
    if operand[0] in "-0123456789":
        constant = reinterpret(np.array([literal(operand) % 2**64], np.uint64), dtype)
        return lambda threads: constant
    if re.fullmatch(r"%[a-z_]+(\.[xyz])?", operand) and operand not in _NAMED_REGISTERS:
        raise NotImplementedError

    def read(threads: Threads) -> Array:
        value = threads.registers.get(operand, _UNDEFINED)
        return value if value.dtype is dtype else reinterpret(value, dtype)

    return read


def special_registers(ids: Array, threads_each: int, programs: int) -> dict[str, Array]:
    along_x = {"tid": ids % threads_each, "ctaid": ids // threads_each}
    along_x |= {"ntid": np.array([threads_each]), "nctaid": np.array([programs])}
    found = {f"%{name}.x": value for name, value in along_x.items()} | {"%laneid": ids % WARP}
    found |= {f"%{name}.{axis}": np.array([name[0] == "n"]) for name in along_x for axis in "yz"}
    return {name: value.astype(np.uint32) for name, value in found.items()}


_NAMED_REGISTERS = {*special_registers(np.arange(1), 1, 1), "%carry"}


def guarded(step: Step, guard: str) -> Step:
    """`step`, for only those of the active threads where the predicate `guard` holds."""
    holds = reader(guard, "pred")

    def run(threads: Threads) -> None:
        outer, chosen = threads.active, holds(threads)
        if outer is not None:
            chosen = chosen & outer
        if count := np.count_nonzero(chosen):
            threads.active = None if count == len(chosen) else chosen
            step(threads)
            threads.active = outer

    return run
