"""Decides whether two accesses to one place are ordered on every GPU, or only happened to be here.

An access is ordered before a later one of the same thread, of the same warp once that warp has
synchronised, and of the same program once it has passed a barrier. Programs are never ordered.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

WARP = 32
_MOST_PENDING = 256


class Clock:
    """When each warp last synchronised by itself, and when with the rest of its program."""

    def __init__(self, programs: int, threads_each: int) -> None:
        self.now, self.threads_each = 0, threads_each
        self._alone, self._together = np.zeros((2, programs * threads_each // WARP), np.int64)

    def synchronise_warps(self, threads: Array) -> None:
        self.now += 1
        self._alone[threads[::WARP] // WARP] = self.now

    def pass_barrier(self, threads: Array) -> None:
        self.now += 1
        self._together[threads[::WARP] // WARP] = self.now

    def orders(self, lowest: Array, highest: Array, time: Array, threads: Array) -> Array:
        """Whether what the threads from `lowest` to `highest` did at `time` precedes `threads`."""
        # Warps and programs are powers of two in size, so their members differ only in low bits.
        apart, warps = (lowest ^ threads) | (highest ^ threads), threads // WARP
        in_warp = (apart < WARP) & (self._alone[warps] > time)
        in_program = (apart < self.threads_each) & (self._together[warps] > time)
        return (apart == 0) | in_warp | in_program


class Conflict(NamedTuple):
    position: int  # among the cells that were asked about
    thread: int  # that made the earlier access
    line: int


class History:
    """The accesses of one kind to each cell of some memory, less those that a later one follows.

    Most cells are never asked about, so an access only marks its cells and waits in a list.
    """

    def __init__(self, cells: int, clock: Clock) -> None:
        self._clock, self._cells = clock, cells
        self._touched: Array | None = None
        self._pending: list[tuple[Array, Array, int, int]] = []
        self._summary: Array | None = None  # lowest and highest thread, latest time and line

    def add(self, cells: Array, threads: Array, line: int) -> None:
        if self._touched is None:
            self._touched = np.zeros(self._cells, bool)
        self._touched[cells] = True
        self._pending.append((cells, threads, self._clock.now, line))
        if len(self._pending) > _MOST_PENDING:
            self._summarised()

    def forget(self) -> None:
        """For when all that has happened precedes all that will."""
        self._touched = None
        self._pending.clear()

    def conflict(self, cells: Array, threads: Array) -> Conflict | None:
        """An access here that does not precede the access of `threads` to `cells`."""
        if self._touched is None or not np.count_nonzero(touched := self._touched[cells]):
            return None
        lowest, highest, time, line = self._summarised().take(cells, 1)
        unordered = touched & ~self._clock.orders(lowest, highest, time, threads)
        if not np.count_nonzero(unordered):
            return None
        at = int(unordered.argmax())
        other = max(lowest[at], highest[at], key=lambda thread: thread ^ threads[at])
        return Conflict(at, int(other), int(line[at]))

    def _summarised(self) -> Array:
        if self._summary is None:
            self._summary = np.full((4, self._cells), -1, np.int64)
        lowest, highest, time, line = self._summary
        for cells, threads, now, source_line in self._pending:
            low, high, then = self._summary[:3].take(cells, 1)
            replaced = (low < 0) | self._clock.orders(low, high, then, threads)
            lowest[cells[replaced]] = highest[cells[replaced]] = threads[replaced]
            np.minimum.at(lowest, cells, threads)
            np.maximum.at(highest, cells, threads)
            time[cells], line[cells] = now, source_line
        self._pending.clear()
        return self._summary
