"""Cuts a nest's shared axes into blocks that suit the caches, and shares them among threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...index import Expr, Variable, product, round_up
from ...ir import Axis, Nest
from ..context import Context
from .profile import Profile
from .walks import STRIP, Walk

_TASKS_PER_THREAD = 16
_FAIR = 1.04  # what the busiest thread may lose, for the sake of longer tiles
_TILE_UNIT = 64  # a multiple of every number of lanes
_LONGEST_TILE = 4096
_TRANSPOSE_TILE = 64, 128  # across the lanes, along them
_CACHED_TRANSPOSE_TILE = 16, 64  # With no memory to wait for, it should fit the first cache.
_PRODUCT_TILE = 48, 128  # rows and columns of a product that the next stage finds in the cache
_NARROW_TILE = 128, 128  # likewise on AMX
SPLIT_TILE = 224, 384  # and there in float32, where each tile splits its inputs again


class Blocking(NamedTuple):
    """The levels around all the stages. The stages walk a tile of each axis that has one."""

    parallel: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    tiles: dict[Expr, int]
    tasks: int


def transposed_axis(profile: Profile, along: Variable | None) -> Variable | None:
    """The axis along which an operand is contiguous, if one is far apart along the lanes."""
    if profile.iterations * profile.context.repeats >= 1 << 14 and not profile.loop.ordered:
        for access in profile.accesses:
            if abs(access.strides.get(along) or 0) >= 8:
                return next((v for v, stride in access.strides.items() if stride == 1), None)
    return None


def panel_columns(profile: Profile, walk: Walk) -> int | None:
    """How much of the lanes' axis a product can walk before an operand leaves the second cache."""
    if not (walk.has_panels and walk.jams):
        return None
    if walk.dot and walk.dot.is_split:  # It takes a part of the sum at a time.
        return SPLIT_TILE[1]
    column = sum(
        profile.count(access.moving.intersection(walk.inside)) * access.itemsize
        for access in profile.accesses
        if walk.along in access.moving and access.moving.isdisjoint(dict(walk.jams))
    )
    return (
        max(profile.context.machine.l2_bytes // 2 // max(column, 1) // walk.lanes, 1) * walk.lanes
    )


def _product_tile(walk: Walk) -> tuple[int, int]:
    return (SPLIT_TILE if walk.dot.is_split else _NARROW_TILE) if walk.dot else _PRODUCT_TILE


def _even_length(size: int, unit: int, most: int, threads: int) -> int:
    """The longest tile that leaves the busiest thread about as little work as any does."""
    rounds = lambda length: math.ceil(size / length / threads)
    shortest = round_up(max(min(most, size // threads) // 3, 1), unit)
    busiest = {n: min(rounds(n) * n, size) for n in range(shortest, most + 1, unit)}
    fair = max(n for n, work in busiest.items() if work <= _FAIR * min(busiest.values()))
    return round_up(math.ceil(size / max(rounds(fair) * threads, 1)), unit)


def fits_the_caches(profile: Profile) -> bool:
    machine, itemsize = profile.context.machine, max(x.itemsize for x in profile.accesses)
    return profile.iterations * itemsize <= 2 * machine.threads * machine.l2_bytes


class Blocker:
    def __init__(
        self, context: Context, nest: Nest, profiles: Sequence[Profile], walks: Sequence[Walk]
    ) -> None:
        self.nest, self.estimate, self.stages = nest, context.estimate, list(zip(profiles, walks))
        self.threads = max(context.machine.threads, 2)  # the user may raise it after compiling
        self.shared = list(nest.shared)
        self.axes = {axis.variable: axis for axis in nest.shared}
        self.ordered = frozenset().union(*(stage.ordered for stage in nest.stages))
        self.whole = {v for walk in walks if walk.dot for v in walk.inside}
        self.walked = frozenset().union(*(walk.walked for walk in walks))
        self.lanes = {walk.along for walk in walks}
        self.inside = {v for walk in walks if not walk.strip for v in walk.inside}
        self.inside |= {v for p, walk in self.stages if walk.jams for f in p.folds for v in f.along}
        self.slab_rows = {v for walk in walks if walk.slab for v in walk.slab.rows}
        self.inside |= self.slab_rows
        self.iterations = max(profile.iterations for profile in profiles)
        self.is_fused = len(nest.stages) > 1
        self.tiles: dict[Variable, int] = {}

    def blocks(self, has_threads: bool) -> Blocking:
        for profile, walk in self.stages:
            if walk.jams:
                self._tile_product(profile, walk)
        for profile, walk in self.stages if not self.tiles else ():
            self._tile_transpose(profile, walk)
            if walk.strip in self.axes:
                self.tiles[walk.strip] = STRIP
        self._tile_inside_lanes()
        self._keep_register_tiles_whole()
        parallel = self._parallel_axes() if has_threads else []
        for axis in self.shared:
            if axis.variable in self.walked - self.tiles.keys() and self._must_be_tiled(axis):
                self.tiles[axis.variable] = self._longest_tile(axis)
        is_outer = lambda v: v in self.tiles or (self.is_fused and v not in self.walked)
        serial = [a for a in self.shared if a not in parallel and is_outer(a.variable)]
        return Blocking(tuple(parallel), tuple(serial), self.tiles, self._tasks(parallel))

    def _tile_product(self, profile: Profile, walk: Walk) -> None:
        """A large operand is walked once, a block at a time, and the other goes past each block."""
        sizes, (rows, columns) = profile.sizes, _product_tile(walk)
        most, leading = panel_columns(profile, walk), None
        if most is None:
            leading = max(dict(walk.jams), key=sizes.__getitem__)
        elif walk.along in self.axes:
            is_long = sizes[walk.along] > most or profile.shares_columns(walk.along)
            if walk.dot and walk.dot.is_split:  # The threads should share the larger operand.
                others = sizes.keys() - {walk.along, *walk.inside}
                is_long = sizes[walk.along] > profile.count(others)
            leading = walk.along if is_long else None
            if is_long or self.is_fused:
                self._tile(walk.along, min(most, columns), is_long)
        if leading in self.axes:
            reused = {
                v for a in profile.accesses if leading in a.moving for v in sizes.keys() - a.moving
            }
            first = min(n for n, a in enumerate(self.shared) if a.variable in {leading, *reused})
            self.shared.remove(self.axes[leading])
            self.shared.insert(first, self.axes[leading])
        for variable, _ in walk.jams:
            # Slabs keep the sums of all their rows, which must stay few.
            needs_tiles = variable not in profile.static if walk.slab else self.is_fused
            if needs_tiles and variable in self.axes:
                self._tile(variable, rows, variable == self.shared[0].variable)

    def _tile(self, variable: Variable, most: int, is_leading: bool) -> None:
        """Tiles of about equal length, of which the threads get equally many."""
        unit, size = self._granule(variable), self.axes[variable].size
        length = max(most // unit, 1) * unit
        if size.is_Integer:
            length = _even_length(int(size), unit, length, self.threads if is_leading else 1)
        if not size.is_Integer or 0 < length < size:
            self.tiles[variable] = min(length, self.tiles.get(variable, length))

    def _granule(self, variable: Variable) -> int:
        """Stages that do not jam are fitted to the tiles afterwards."""
        jamming = [walk for _, walk in self.stages if walk.jams and variable in walk.walked]
        if jamming:
            return math.lcm(*(walk.granule(variable) for walk in jamming))
        return _TILE_UNIT if variable in self.lanes else STRIP

    def _tile_transpose(self, profile: Profile, walk: Walk) -> None:
        """Where an operand is contiguous across the lanes, its cache lines must last a while."""
        across = walk.across or (None if walk.packed else transposed_axis(profile, walk.along))
        if across in self.axes and walk.along in self.axes and across not in walk.inside:
            is_cached = fits_the_caches(profile)
            tile = _CACHED_TRANSPOSE_TILE if is_cached else _TRANSPOSE_TILE
            for variable, length in zip((across, walk.along), tile):
                size = self.axes[variable].size
                if not size.is_Integer or size > length:
                    self.tiles[variable] = length
            self.walked |= {across}

    def _tile_inside_lanes(self) -> None:
        """One stage's lanes on an outer shared axis must not spoil the others' memory order."""
        shared = self.shared
        first = next((n for n, a in enumerate(shared) if a.variable in self.lanes), len(shared))
        if self.is_fused and len(shared) - first == 2 and not self.tiles:
            for variable, size in shared[first:]:
                self.walked |= {variable}
                if not size.is_Integer or size > _TILE_UNIT:
                    self.tiles[variable] = math.lcm(_TILE_UNIT, self._granule(variable))

    def _keep_register_tiles_whole(self) -> None:
        """Panels and jams do not look for the end of a tile, which another stage may choose."""
        walks = [walk for _, walk in self.stages]
        rigid = [walk for walk in walks if walk.jams] or [walk for walk in walks if walk.has_panels]
        for variable, length in self.tiles.items():
            unit = math.lcm(*(walk.granule(variable) for walk in rigid))
            self.tiles[variable] = round_up(length, unit)

    def _parallel_axes(self) -> list[Axis]:
        """The outermost axes that give enough tasks. Those that need large partials come last."""
        free = [axis for axis in self.shared if axis.variable not in self.ordered | self.whole]
        is_costly = lambda axis: axis.variable in self.inside or self._needs_large_partials(axis)
        chosen: list[Axis] = []
        for axis in sorted(free, key=is_costly):
            tasks, variable = self._tasks(chosen), axis.variable
            wanted = self.threads * (1 if is_costly(axis) else _TASKS_PER_THREAD)
            if self._is_even(chosen) or tasks >= wanted:
                break
            if variable in self.walked and variable not in self.tiles:
                length = self._task_length(axis, tasks)
                if axis.size.is_Integer and axis.size <= length:
                    continue
                self.tiles[variable] = length
            chosen.append(axis)
        return [axis for axis in free if axis in chosen]

    def _is_even(self, axes: Sequence[Axis]) -> bool:
        if not all(axis.size.is_Integer for axis in axes):
            return False
        waste = math.prod(
            self._tasks([a]) * self.tiles.get(a.variable, 1) / max(a.size, 1) for a in axes
        )
        return self._tasks(axes) % self.threads == 0 and waste < 1.15

    def _tasks(self, axes: Sequence[Axis]) -> int:
        """A symbolic size may well be smaller on later calls, so little is counted on."""
        trips = [(math.ceil(self.estimate(n) / self.tiles.get(v, 1)) or 1, n) for v, n in axes]
        return math.prod(count if size.is_Integer else min(count, 8) for count, size in trips)

    def _needs_large_partials(self, axis: Axis) -> bool:
        return any(
            profile.count(profile.sizes.keys() - fold.along) * self.threads * 16 > self.iterations
            for profile, _ in self.stages
            for fold in profile.folds
            if axis.variable in fold.along and not fold.is_scan
        )

    def _task_length(self, axis: Axis, tasks: int) -> int:
        # Inside another loop, a tile is a strip of each row, and wide strips stream better.
        is_strip = any(a != axis for a in self.shared if a.variable in self.ordered)
        is_strip |= self.is_fused or axis != self.shared[-1] or self._is_in_fold(axis)
        per_thread = 1 if is_strip and axis.size.is_Integer else _TASKS_PER_THREAD
        count, unit = math.ceil(self.threads * per_thread / tasks), self._granule(axis.variable)
        length = max(math.ceil(self.estimate(axis.size) / count / unit), 1) * unit
        is_bounded = axis.variable in self.lanes or self.is_fused
        is_bounded &= axis.variable not in self.slab_rows
        return min(length, self._longest_tile(axis)) if is_bounded else length

    def _longest_tile(self, axis: Axis) -> int:
        """What the stages keep per lane should stay in the first cache, unless AMX needs more."""
        for _, walk in self.stages:
            if walk.dot and walk.along == axis.variable:
                return round_up(_product_tile(walk)[1], self._granule(axis.variable))
        inner = self.iterations // max(self.estimate(product(a.size for a in self.shared)), 1)
        unit = self._granule(axis.variable)
        return max(_LONGEST_TILE // max(inner, 1) // unit, 1) * unit

    def _is_in_fold(self, axis: Axis) -> bool:
        """Whether there is an accumulator or a carry in memory for each position of the axis."""
        return any(
            axis.variable not in fold.along and (walk.strip or not fold.along <= {*walk.inside})
            for profile, walk in self.stages
            for fold in profile.folds
        )

    def _must_be_tiled(self, axis: Axis) -> bool:
        if axis.variable not in self.lanes:
            return False
        is_long = not axis.size.is_Integer or axis.size > self._longest_tile(axis)
        return is_long and (self.is_fused or self._is_in_fold(axis))
