"""The memory that a launch can reach. Every access is checked before it is made."""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .races import WARP, Array, Clock, History

# What fresh memory is filled with. It is NaN as any float, and far out of range as an index.
UNWRITTEN = 0x7FF7_7FFB
WIDEST = 16  # bytes in one access
_UNITS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}
_RACES_WITH = {
    "load": ("store", "atomic update"),
    "store": ("load", "atomic update"),  # and with a store of another value
    "atomic update": ("load", "store"),
}


class Violation(Exception):
    """Something that a GPU need not survive. It may involve an earlier line of the kernel."""

    def __init__(self, message: str, earlier_line: int = 0) -> None:
        super().__init__(message)
        self.earlier_line = earlier_line


class Tensor(NamedTuple):
    """The addresses that one argument spans."""

    name: str
    start: int
    end: int
    element_size: int
    is_written: bool
    may_race: bool = False


class Access(NamedTuple):
    """Each of `threads` touches `width` bytes, at its own place."""

    threads: Array
    places: Array
    width: int
    line: int

    def only(self, chosen: Array) -> Access:
        return self._replace(threads=self.threads[chosen], places=self.places[chosen])


class Region:
    """Consecutive bytes, watched in cells. Data comes and goes as a row of bytes per thread."""

    def __init__(self, name: str, data: Array, cell_size: int, clock: Clock | None) -> None:
        self.name, self.data, self._cell_size, self._clock = name, data, cell_size, clock
        self._units = {width: data.view(unit) for width, unit in _UNITS.items()}
        cells = len(data) // cell_size
        self.histories = {kind: History(cells, clock) for kind in _RACES_WITH} if clock else {}
        self._unwritten: Array | None = None
        if (words := self._units[4] == UNWRITTEN).any():
            self._unwritten = words.repeat(4)[::cell_size].copy()

    def load(self, access: Access) -> Array:
        self._watch("load", access)
        return self.peek(access)

    def store(self, access: Access, data: Array) -> None:
        if not self._clock:
            self.poke(access, data)
            return self._watch("store", access)
        cells, threads = self._cells_of(access)
        before = self._units[self._cell_size][cells]
        self.poke(access, data)
        changed = _differing(before, self._units[self._cell_size][cells])
        self._refuse_race("store", "store", cells[changed], threads[changed])
        if (kept := self.peek(access)).tobytes() != data.tobytes():
            loser = int((kept != data).any(1).argmax())
            rivals = (access.places == access.places[loser]) & (data == kept[loser]).all(1)
            who, rival = map(self._who, access.threads[[loser, rivals.argmax()]])
            raise Violation(
                f"a race on {self.name}: {who} and {rival} store different values to one place"
            )
        self._record("store", cells, threads, access.line)

    def update(self, access: Access, change: Callable[[Array, Array], Array]) -> Array:
        """Gives the old data. `change` takes some threads' positions and their old data."""
        self._watch("atomic update", access)
        order = np.argsort(access.places, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(access.places[order], access.places[order])
        old = np.empty((len(order), access.width), np.uint8)
        for turn in range(turns.max() + 1):  # Threads that share a place take turns.
            part = access.only(chosen := order[turns == turn])
            old[chosen] = self.peek(part)
            self.poke(part, change(chosen, old[chosen]))
        return old

    def spoil(self, access: Access) -> None:
        """A store has begun, and until it ends the place may hold anything."""
        cells, threads = self._cells_of(access)
        self._refuse_race("store", "load", cells, threads)
        if self._unwritten is not None:
            self._unwritten[cells] = True
        self.poke(access, np.full((len(access.places), access.width // 4), UNWRITTEN, np.uint32))

    def peek(self, access: Access) -> Array:
        return self._units[access.width].take(access.places // access.width)[:, None].view(np.uint8)

    def poke(self, access: Access, data: Array) -> None:
        units = self._units[access.width]
        units[access.places // access.width] = data.view(units.dtype).ravel()

    def _cells_of(self, access: Access) -> tuple[Array, Array]:
        """All that it touches, and the thread that touches each."""
        first, count = access.places // self._cell_size, access.width // self._cell_size
        if count <= 1:
            return first, access.threads
        return (first + np.arange(count)[:, None]).ravel(), np.tile(access.threads, count)

    def _watch(self, kind: str, access: Access) -> None:
        if self._clock or self._unwritten is not None:
            self._record(kind, *self._cells_of(access), access.line)

    def _record(self, kind: str, cells: Array, threads: Array, line: int) -> None:
        if self._clock:
            for other in _RACES_WITH[kind]:
                self._refuse_race(kind, other, cells, threads)
            self.histories[kind].add(cells, threads, line)
        if self._unwritten is not None:
            if kind == "store":
                self._unwritten[cells] = False
            elif np.count_nonzero(fresh := self._unwritten[cells]):
                byte = cells[fresh][0] * self._cell_size
                raise Violation(f"a read of unwritten memory, at byte {byte} of {self.name}")

    def _refuse_race(self, kind: str, other: str, cells: Array, threads: Array) -> None:
        if found := self.histories[other].conflict(cells, threads):
            who, rival = self._who(threads[found.position]), self._who(found.thread)
            cause = f"nothing orders the {kind} by {who} after the {other} by {rival}"
            raise Violation(f"a race on {self.name}: {cause}", found.line)

    def _who(self, thread: int) -> str:
        assert self._clock
        program, local = divmod(int(thread), self._clock.threads_each)
        return f"thread {local} (warp {local // WARP}) of program {program}"


def _differing(a: Array, b: Array) -> Array:
    """By bits. Only cells of 16 bytes are not held as integers."""
    return a != b if a.itemsize <= 8 else (a.view("u8") != b.view("u8")).reshape(-1, 2).any(1)


def bytes_at(start: int, end: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * (end - start)).from_address(start)), np.uint8)


def rounded_up(size: int) -> int:
    return -(-size // WIDEST) * WIDEST


def _merged(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Arguments that overlap are one region, or a race between them would go unseen."""
    merged: list[Tensor] = []
    for each in sorted((x for x in tensors if x.end > x.start), key=lambda x: x.start):
        if merged and each.start < merged[-1].end:
            last = merged.pop()
            name, size = f"{last.name} and {each.name}", min(last.element_size, each.element_size)
            end, is_written = max(last.end, each.end), last.is_written or each.is_written
            each = Tensor(name, last.start, end, size, is_written)
        merged.append(each)
    return merged


class Memory:
    """Global memory is the tensors' own. Shared and local memory last for a wave of programs."""

    def __init__(self, tensors: Iterable[Tensor], clock: Clock) -> None:
        self.clock, self._tensors = clock, _merged(tensors)
        self._starts, self._regions = [each.start for each in self._tensors], []
        for each in self._tensors:
            # The few more bytes on either side are in the same pages, and are never changed.
            data = bytes_at(each.start - each.start % WIDEST, rounded_up(each.end))
            watcher = clock if each.is_written and not each.may_race else None
            self._regions.append(Region(each.name, data, each.element_size, watcher))
        self._private: dict[str, tuple[Region, int, int, int]] = {}

    def allocate(self, space: str, size: int, cell_size: int, threads: range) -> None:
        """`size` bytes: of "shared" memory for each program, or "local" for each thread."""
        sharers = self.clock.threads_each if space == "shared" else 1
        data = np.full(len(threads) // sharers * rounded_up(size) // 4, UNWRITTEN, np.uint32)
        clock = self.clock if space == "shared" else None
        region = Region(f"{space} memory", data.view(np.uint8), cell_size, clock)
        self._private[space] = region, size, sharers, threads.start

    def pass_barrier(self, threads: Array, is_whole_wave: bool) -> None:
        self.clock.pass_barrier(threads)
        if is_whole_wave:
            for history in self._private["shared"][0].histories.values():
                history.forget()

    def locate(
        self, space: str, access: Access, writes: bool
    ) -> Iterator[tuple[Region, Access, Array | None]]:
        """Turns addresses into places. If those are in several regions, it says whose are where."""
        addresses, width = access.places, access.width
        if np.bitwise_or.reduce(addresses) % width:
            raise Violation(f"a misaligned access of {width} bytes to {space} memory")
        low, high = int(np.minimum.reduce(addresses)), int(np.maximum.reduce(addresses))
        if space != "global":
            region, size, sharers, first = self._private[space]
            if low < 0 or high + width > size:
                raise Violation(f"an access outside the {size} bytes of {region.name}")
            places = addresses + (access.threads - first) // sharers * rounded_up(size)
            yield region, Access(access.threads, places, width, access.line), None
            return
        remaining = None
        while True:
            number = self._tensor_at(low, width, writes)
            tensor, region = self._tensors[number], self._regions[number]
            placed = access._replace(places=addresses - tensor.start // WIDEST * WIDEST)
            if high + width <= tensor.end:
                yield region, placed if remaining is None else placed.only(remaining), remaining
                return
            remaining = addresses + width > tensor.end
            inside = (addresses >= low) & ~remaining
            yield region, placed.only(inside), inside
            low = int(addresses[remaining].min())

    def _tensor_at(self, address: int, width: int, writes: bool) -> int:
        number = bisect.bisect_right(self._starts, address) - 1
        if number < 0 or address + width > self._tensors[number].end:
            raise Violation(f"an address outside every tensor{self._nearest(address)}")
        if writes and not self._tensors[number].is_written:
            raise Violation(f"a write to {self._tensors[number].name}, which it should only read")
        return number

    def _nearest(self, address: int) -> str:
        distance = lambda tensor: max(tensor.start - address, address - tensor.end)
        if (near := min(self._tensors, key=distance, default=None)) is None:
            return ""
        return f", at byte {address - near.start} of the {near.end - near.start} of {near.name}"
