"""Chooses how programs cover each axis, and the size of their blocks.

The figures suit a large data-centre GPU. They affect speed only.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from ...index import ZERO, Expr, Variable, power_of_two, stride_of, variables
from ...ir import Element, Loop
from ..context import Context
from .grids import AxisTile, Coverage, Grid, folded_axes

SERIAL_ITERATIONS = 16384  # a program runs this many in about the time that a launch takes
_FULL_PROGRAMS = 512
_PLAIN_TILE, _LOOP_TILE, _SMALLEST_TILE = 1024, 2048, 512
_LONGEST_HELD, _LONGEST_HELD_FOR_REUSE = 4096, 16384
_TILE_WORDS = 512 * 64  # registers that a program of 16 warps can spare for whole tiles
_LINE, _SECTOR = 32, 8  # lanes of float32 that fill a cache line, and the least that memory moves
_ALTERNATIVES = (1, 2), (1, 0.5), (2, 1), (2, 2), (4, 2), (0.5, 1)  # factors for block and warps


class Tiler:
    def __init__(
        self, context: Context, stages: Sequence[Loop], shared: Iterable[Variable]
    ) -> None:
        self.estimate, self.processors = context.estimate, context.machine.threads
        self.stages, self.shared = tuple(stages), frozenset(shared)
        self.sizes = {variable: size for stage in stages for variable, size in stage.axes}
        self.iterations = max(self.estimate(stage.iterations) for stage in stages)
        folds = [folded_axes(s, f) for s in stages for f in s.body.having("reduce", "scan")]
        self.scanned = frozenset().union(*(stage.scanned for stage in stages))
        self.parallel = self.shared.difference(*folds)
        self.traffic = {variable: self._traffic(variable, (1, -1)) for variable in self.sizes}
        self.order = sorted(reversed(self.sizes), key=self._rank)
        most = max(self.traffic.values(), default=0)
        self.contiguous = [v for v in self.order if self.traffic[v] * 8 > most][:2]
        self.blocks = dict.fromkeys(self.order, 1)
        self.walks = {
            v: Coverage.SPREAD if v in self.parallel else Coverage.LOOPED for v in self.order
        }
        self.splits = dict.fromkeys(self.order, 1)

    def grid(self) -> Grid:
        self._cover_cache_lines()
        self._cover_serial_axes()
        self._fill()
        self._share_out()
        descends = lambda v: v in self.scanned and self._traffic(v, (-1,)) > self._traffic(v, (1,))
        tiles = tuple(
            AxisTile(
                v, self.sizes[v], self.walks[v], (self.blocks[v],), self.splits[v], descends(v)
            )
            for v in reversed(self.order)
        )
        return Grid(self.stages, self.shared, tiles, (self._warps(),))

    @property
    def programs(self) -> int:
        spread = (self._trips(v) for v in self.order if self.walks[v] is Coverage.SPREAD)
        return math.prod(spread) * math.prod(self.splits.values())

    @property
    def is_starved(self) -> bool:
        """Whether a few programs would each have a long way to go."""
        programs = max(self.programs, 1)
        enough = self.processors * (0.5 if self.scanned else 0.75)  # a split scan runs twice
        return programs < enough and self.iterations > programs * SERIAL_ITERATIONS

    @property
    def occupancy(self) -> float:
        """The share of lanes that have work."""
        lanes = math.prod(self._trips(v) * self.blocks[v] for v in self.order)
        return self.iterations / lanes if lanes else 1

    def _weight(self, stage: Loop, element: Element) -> int:
        """The bytes that an access moves."""
        moving = variables(element.offset)
        sizes = [size for variable, size in stage.axes if variable in moving]
        return math.prod(map(self.estimate, sizes)) * element.buffer.dtype.itemsize

    def _accesses(self) -> Iterable[tuple[int, Expr]]:
        for stage in self.stages:
            for element in stage.body.reads + stage.body.writes:
                yield self._weight(stage, element), element.offset

    def _traffic(self, variable: Variable, strides: tuple[int, ...]) -> int:
        return sum(w for w, offset in self._accesses() if stride_of(offset, variable) in strides)

    def _rank(self, variable: Variable) -> tuple[int, int]:
        """Axes that more memory is contiguous along come first, and then those of short stride."""
        strides = [
            (weight, -abs(self.estimate(stride)))
            for weight, offset in self._accesses()
            if (stride := stride_of(offset, variable) or ZERO) != 0
        ]
        return -self.traffic[variable], -max(strides, default=(0, -(2**62)))[1]

    def _trips(self, variable: Variable) -> int:
        return -(-self.estimate(self.sizes[variable]) // self.blocks[variable])

    def _padded(self, variable: Variable) -> int:
        """A symbolic size may well be larger on later calls."""
        size = self.sizes[variable]
        is_open = not size.is_Integer and variable in self.contiguous
        return power_of_two(max(self.estimate(size), _LINE * is_open))

    def _tile(self, around: Variable | None = None) -> int:
        """The lanes of the largest stage, among those that have the axis `around`."""
        axes = [[axis.variable for axis in stage.axes] for stage in self.stages]
        return max(math.prod(self.blocks[v] for v in a) for a in axes if not around or around in a)

    def _grow(self, variable: Variable, budget: int) -> None:
        """Takes the largest block that keeps the tile within `budget` and wastes few lanes."""
        old, size = self.blocks[variable], self.sizes[variable]
        block = min(self._padded(variable), max(old * budget // self._tile(variable), old))
        while size.is_Integer and block > max(old, _LINE) and -size % block * 8 > size:
            block //= 2
        self.blocks[variable] = block

    def _words(self) -> int:
        """Roughly the registers that are live for each lane, at the worst point of any stage."""
        return max(map(_peak_words, self.stages)) + (len(self.stages) > 1)

    def _affordable(self, lanes: int, words: int) -> int:
        return max(min(lanes, power_of_two(words // self._words() + 1) // 2), 128)

    def _cover_cache_lines(self) -> None:
        for variable in self.parallel.intersection(self.contiguous):
            self.blocks[variable] = min(self._padded(variable), _LINE)
        if len(self.parallel) == len(self.order):
            return
        # Narrower strips make more programs, which is cheaper than a second launch.
        lines = dict(self.blocks)
        for variable in self.contiguous:
            while self.blocks[variable] > _SECTOR and self.programs < 0.95 * self.processors:
                self.blocks[variable] //= 2
        if self.is_starved and len(self.stages) == 1:
            self.blocks = lines

    def _cover_serial_axes(self) -> None:
        serial = [variable for variable in self.order if variable not in self.parallel]
        # A fold inside a loop over a shared axis needs all of its stage's own axes at once.
        serial.sort(key=lambda variable: variable in self.shared)
        is_reused = len(self.stages) > 1
        longest = _LONGEST_HELD_FOR_REUSE if is_reused else _LONGEST_HELD
        for variable in serial:
            size, is_shared = self.sizes[variable], variable in self.shared
            limit = _LOOP_TILE if is_reused and is_shared else longest
            limit = self._affordable(min(limit, _LOOP_TILE) if self.scanned else limit, _TILE_WORDS)
            if (
                size.is_Integer
                and size > 0
                and self._padded(variable) * self._tile(variable) <= limit
            ):
                self.blocks[variable], self.walks[variable] = self._padded(variable), Coverage.HELD
            else:
                self._grow(variable, self._affordable(_LOOP_TILE, _TILE_WORDS // 2))

    def _fill(self) -> None:
        """Gives the rest of the tile to the parallel axes."""
        lanes = _PLAIN_TILE if self.iterations >= _PLAIN_TILE * _FULL_PROGRAMS else _SMALLEST_TILE
        stored = [b.dtype.itemsize for stage in self.stages for b in stage.reads + stage.writes]
        lanes = _PLAIN_TILE if min(stored) < 4 else lanes  # so that a thread moves 16 bytes
        budget = self._affordable(lanes, _TILE_WORDS // 2)
        parallel = [variable for variable in self.order if variable in self.parallel]
        for variable in parallel:
            self._grow(variable, budget)
        for variable in parallel:
            if not self.sizes[variable].is_Integer:
                self.blocks[variable] *= max(budget // self._tile(), 1)

    def _share_out(self) -> None:
        """Lets programs share a folded axis when there would be too few of them."""
        loops = [
            v for v in reversed(self.order) if self.walks[v] is Coverage.LOOPED and v in self.shared
        ]
        if self.scanned.intersection(loops) and self.is_starved and len(self.stages) == 1:
            self.walks.update(dict.fromkeys(self.scanned, Coverage.SPREAD))
        for variable in loops:
            programs = max(self.programs, 1)
            wanted = min(_FULL_PROGRAMS, self.iterations // (4 * _LOOP_TILE)) // programs
            is_long = (
                self.iterations > programs * SERIAL_ITERATIONS and programs < 0.95 * self.processors
            )
            if variable not in self.scanned and is_long and min(wanted, self._trips(variable)) > 1:
                turns = max(round(self._trips(variable) / wanted), 1)  # the same for all programs
                if turns == 1 and self.sizes[variable].is_Integer:
                    self.walks[variable] = Coverage.SPREAD
                else:
                    self.walks[variable] = Coverage.SPLIT
                    self.splits[variable] = -(-self._trips(variable) // turns)

    def _warps(self) -> int:
        lanes = self._tile()
        if lanes <= _PLAIN_TILE:
            return 4
        return 8 if lanes * self._words() <= _TILE_WORDS // 2 and lanes <= _LONGEST_HELD else 16


def _peak_words(stage: Loop) -> int:
    body, every = stage.body, {axis.variable for axis in stage.axes}
    along: dict[int, set[Variable]] = {}
    last_use: dict[int, int] = {}
    for number, instruction in body.numbered():
        own = (variables(index) for index in instruction.indices)
        along[number] = set().union(*own, *(along[n] for n in instruction.inputs)) & every
        last_use.update(dict.fromkeys(instruction.inputs, number))
    words = lambda dtype: 2 if dtype is not None and dtype.itemsize == 8 else 1
    spans = [
        (number, last_use[number], words(instruction.dtype))
        for number, instruction in body.numbered()
        if number in last_use and along[number] == every
    ]
    peak = max((sum(w for a, b, w in spans if a <= n < b) for n, _, _ in spans), default=1)
    # A reduction keeps an accumulator, and a scan needs room to work in.
    states = [(f.op, words(t)) for f in body.having("reduce", "scan") for t in f.attrs[0].dtypes]
    return peak + sum(count * (2 if op == "scan" else 1) for op, count in states) // 2


def with_alternatives(grid: Grid, fixed: Iterable[Variable]) -> Grid:
    """Adds configurations to time, with other warps and another block along one axis."""
    free = [
        t for t in grid.tiles if t.coverage is not Coverage.HELD and t.variable not in set(fixed)
    ]
    tuned = max(free, key=lambda tile: (tile.is_loop, tile.blocks[0]), default=None)
    block, warps = tuned.blocks[0] if tuned else 1, grid.warps[0]
    choices = {(block, warps): None}
    for block_factor, warp_factor in _ALTERNATIVES:
        scaled = max(int(block * block_factor), 1) if tuned else block
        choices[scaled, min(max(int(warps * warp_factor), 1), 16)] = None
    blocks, all_warps = zip(*choices)
    tiles = [
        t._replace(blocks=blocks if t is tuned else t.blocks * len(blocks)) for t in grid.tiles
    ]
    return dataclasses.replace(grid, tiles=tuple(tiles), warps=all_warps)
