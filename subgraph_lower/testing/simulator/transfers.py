"""Decodes the instructions that move values to and from memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arithmetic import Formula, computing, in_format, side_by_side
from .collectives import transposed
from .memory import WIDEST, Access, Region
from .ptx import Instruction, elements, literal
from .races import WARP, Array
from .threads import DTYPES, Step, Threads, reader

ARGUMENTS = "the arguments"  # A parameter's address is its position among these.

_SPACES = "global", "const", "shared", "local", "param"
_CACHE_HINTS = """nc ca cg cs cv lu wb wt L1::evict_first L1::evict_last L1::evict_normal
    L1::no_allocate L2::cache_hint L2::64B L2::128B L2::256B"""
_MOST_PARAMETER_BYTES = 256
_UPDATES: dict[str, Formula] = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum, "exch": lambda old, new: new},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def space_of(instruction: Instruction) -> str:
    """Tables of constants are kept with the tensors."""
    space = next((each for each in instruction.modifiers if each in _SPACES), "generic")
    return "global" if space == "const" else space


def width_of(instruction: Instruction) -> int:
    """How many bytes a thread moves."""
    if instruction.opcode == "cp":
        return literal(instruction.operands[2])
    if instruction.opcode in ("ldmatrix", "stmatrix"):
        return WIDEST
    count = next((int(m[1:]) for m in instruction.modifiers if m in ("v2", "v4", "v8")), 1)
    return count * DTYPES[instruction.types[0]].itemsize


def _accessor(instruction: Instruction, operand: str, space: str) -> Callable[[Threads], Access]:
    """The access that the active threads make through the operand `[address]`."""
    if space == "generic":
        raise NotImplementedError
    read = reader(operand.strip("[]"), "s64" if space == "global" else "s32")
    width, line = width_of(instruction), instruction.line

    def access(threads: Threads) -> Access:
        addresses = threads.of_active(read(threads)).astype(np.int64, copy=False)
        return Access(threads.of_active(threads.ids), addresses, width, line)

    return access


def fetch(threads: Threads, space: str, access: Access) -> Array:
    data = np.empty((len(access.places), access.width), np.uint8)
    for region, part, whose in threads.memory.locate(space, access, writes=False):
        if whose is None:
            return region.load(part)
        data[whose] = region.load(part)
    return data


def _put(threads: Threads, space: str, access: Access, data: Array) -> None:
    for region, part, whose in threads.memory.locate(space, access, writes=True):
        region.store(part, data if whose is None else data[whose])


def parameter(threads: Threads, name: str) -> Array:
    if name not in threads.parameters:
        threads.parameters[name] = np.zeros((len(threads.ids), _MOST_PARAMETER_BYTES), np.uint8)
    return threads.parameters[name]


def _parameter_bytes(instruction: Instruction, operand: str) -> Callable[[Threads], Array]:
    name, _, offset = operand.strip("[]").partition("+")
    if name.startswith("%"):
        raise NotImplementedError
    start = int(offset or 0)
    end = start + width_of(instruction)
    return lambda threads: parameter(threads, name)[:, start:end]


def _load(instruction: Instruction) -> Step:
    instruction.accept(f"{' '.join(_SPACES)} v2 v4 v8 volatile {_CACHE_HINTS}")
    targets, source = elements(instruction.operands[0]), instruction.operands[1]
    space, dtype = space_of(instruction), DTYPES[instruction.types[0]]
    if space == "param" and source.startswith("[%"):  # one of the kernel's, chosen at run time
        number, (target,) = reader(source.strip("[]"), "u32"), targets
        return lambda threads: threads.write(target, threads.given[ARGUMENTS][number(threads)])
    if space == "param":
        place = _parameter_bytes(instruction, source)

        def load_parameter(threads: Threads) -> None:
            for target, value in zip(targets, place(threads).copy().view(dtype).T):
                threads.write(target, value.copy())

        return load_parameter
    access = _accessor(instruction, source, space)

    def load(threads: Threads) -> None:
        columns = fetch(threads, space, access(threads)).view(dtype).T
        for target, value in zip(targets, np.ascontiguousarray(columns)):
            threads.write_active(target, value)

    return load


def _store(instruction: Instruction) -> Step:
    instruction.accept(f"{' '.join(_SPACES)} v2 v4 v8 volatile {_CACHE_HINTS}")
    target, space = instruction.operands[0], space_of(instruction)
    readers = [reader(each, instruction.types[0]) for each in elements(instruction.operands[1])]

    def data(threads: Threads) -> Array:
        return threads.of_active(side_by_side([read(threads) for read in readers])).view(np.uint8)

    if space == "param":
        place = _parameter_bytes(instruction, target)

        def store_parameter(threads: Threads) -> None:
            rows = slice(None) if threads.active is None else threads.active
            place(threads)[rows] = data(threads)

        return store_parameter
    access = _accessor(instruction, target, space)
    return lambda threads: _put(threads, space, access(threads), data(threads))


def _atomic(instruction: Instruction) -> Step:
    """Each update is indivisible. None orders other accesses, whatever it acquires or releases."""
    orderings = "relaxed acquire release acq_rel cta gpu sys"
    instruction.accept(f"global shared v2 v4 v8 noftz {orderings} {' '.join(_UPDATES)}")
    has_result, space = instruction.opcode == "atom", space_of(instruction)
    (kind,) = instruction.types
    targets = elements(instruction.operands[0]) if has_result else []
    address, *operands = instruction.operands[has_result:]
    access, dtype = _accessor(instruction, address, space), DTYPES[kind]
    readers = [[reader(each, kind) for each in elements(operand)] for operand in operands]
    (formula,) = (in_format(_UPDATES[m], kind) for m in instruction.modifiers if m in _UPDATES)

    def run(threads: Threads) -> None:
        given = [threads.of_active(side_by_side([read(threads) for read in x])) for x in readers]
        ((region, part, _),) = threads.memory.locate(space, access(threads), writes=True)

        def change(chosen: Array, old: Array) -> Array:
            return formula(old.view(dtype).ravel(), *(each[chosen].ravel() for each in given))

        for target, value in zip(targets, region.update(part, change).view(dtype).T):
            threads.write_active(target, value.copy())

    return run


def _move_matrices(instruction: Instruction) -> Step:
    """Tiles of 8 x 8, one to a register. Eight lanes give the addresses of each tile's rows."""
    instruction.accept("sync aligned m8n8 x1 x2 x4 trans shared")
    loads = instruction.opcode == "ldmatrix"
    count = len(registers := elements(instruction.operands[not loads]))
    every_lane = _accessor(instruction, instruction.operands[loads], "shared")
    turn = transposed if "trans" in instruction.modifiers else lambda tiles: tiles
    readers = [reader(each, "b32") for each in registers]

    def rows(threads: Threads) -> Access:
        access = every_lane(threads)
        return access if count == 4 else access.only(access.threads % WARP < 8 * count)

    def load(threads: Threads) -> None:
        tiles = turn(fetch(threads, "shared", rows(threads)).view(np.uint32))
        for number, target in enumerate(registers):
            threads.write_active(target, tiles.reshape(-1, count, WARP)[:, number].ravel())

    def store(threads: Threads) -> None:
        tiles = np.stack(
            [threads.of_active(read(threads)).reshape(-1, WARP) for read in readers], 1
        )
        _put(threads, "shared", rows(threads), turn(tiles).view(np.uint8).reshape(-1, WIDEST))

    return load if loads else store


class _Copy(NamedTuple):
    """From global to shared memory. It lands as late as it may: when its thread waits for it."""

    region: Region
    access: Access
    data: Array
    owners: Array  # positions among the `Threads`
    groups: Array  # how many groups each had committed before


def _copy_asynchronously(instruction: Instruction) -> Step:
    instruction.accept(f"async shared global commit_group wait_group wait_all {_CACHE_HINTS}")
    if "commit_group" in instruction.modifiers:
        return _commit
    if "wait_all" in instruction.modifiers:
        return lambda threads: _wait(threads, -1)
    if "wait_group" in instruction.modifiers:
        allowed = literal(instruction.operands[0])
        return lambda threads: _wait(threads, allowed)
    target, source, size, *rest = instruction.operands
    rest = rest[:-1] if "L2::cache_hint" in instruction.modifiers else rest
    writing = _accessor(instruction, target, "shared")
    reading = _accessor(instruction, source, "global")
    read_size = reader(rest[0] if rest else size, "u32")

    def start(threads: Threads) -> None:
        access, sizes = reading(threads), threads.of_active(read_size(threads))
        data = np.zeros((len(sizes), access.width), np.uint8)  # What is not read becomes zeros.
        if (wanted := sizes > 0).any():
            data[wanted] = fetch(threads, "global", access.only(wanted))
            data[np.arange(access.width) >= sizes[:, None]] = 0
        ((region, access, _),) = threads.memory.locate("shared", writing(threads), writes=True)
        region.spoil(access)
        owners = threads.of_active(np.arange(len(threads.ids)))
        threads.copies.append(_Copy(region, access, data, owners, threads.commits[owners]))

    return start


def _commit(threads: Threads) -> None:
    threads.commits += 1 if threads.active is None else threads.active


def _wait(threads: Threads, allowed: int) -> None:
    """Lands all of the active threads' copies but those of the last `allowed` groups."""
    copies, threads.copies = threads.copies, []
    for region, access, data, owners, groups in copies:
        due = groups < threads.commits[owners] - allowed
        if threads.active is not None:
            due &= threads.active[owners]
        if due.any():
            region.store(access.only(due), data[due])
        if (late := ~due).any():
            rest = access.only(late), data[late], owners[late], groups[late]
            threads.copies.append(_Copy(region, *rest))


def _convert_address(instruction: Instruction) -> Step:
    """Every access names its space, so an address can be the same number in all of them."""
    instruction.accept(f"to {' '.join(_SPACES)}")
    return computing(instruction, lambda address: address)


def _cache_policy(instruction: Instruction) -> Step:
    target, policy = instruction.operands[0], np.zeros(1, np.uint64)
    return lambda threads: threads.write(target, policy)


DECODERS = {
    **{"ld": _load, "st": _store, "atom": _atomic, "red": _atomic, "cp": _copy_asynchronously},
    **{"ldmatrix": _move_matrices, "stmatrix": _move_matrices},
    **{"cvta": _convert_address, "createpolicy": _cache_policy},
}
