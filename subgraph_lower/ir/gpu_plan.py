"""How the Triton target runs a nest: as one or more grids of programs, each over a tile."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy

from ..index import ONE, Expr, FloorDiv, Variable, as_expr, product, spell
from .body import Instruction
from .buffer import Buffer
from .loops import Loop, unique

_MOST_MEMBERS = 64
_MOST_POINTERS = 400  # a launch's arguments must fit in 4 KiB


class Walk(enum.Enum):
    """How the programs cover an axis."""

    SPREAD = "spread"  # one block each
    HELD = "held"  # each has all of it in one block
    LOOPED = "looped"  # each has all of it, block by block
    SPLIT = "split"  # a fixed number of them take its blocks in turn


class Tile(NamedTuple):
    variable: Variable
    size: Expr
    walk: Walk
    blocks: tuple[int, ...]  # one for each configuration
    splits: int = 1
    descends: bool = False  # lanes run against the axis, as memory does

    @property
    def block(self) -> Expr:
        """A number, or a symbol for the constant that each configuration sets."""
        if len(set(self.blocks)) == 1:
            return as_expr(self.blocks[0])
        return sympy.Symbol(f"{self.variable.name.upper()}_BLOCK", integer=True, positive=True)

    @property
    def part(self) -> Variable:
        """Numbers the programs along the axis. Stages may use it in indices."""
        return Variable(f"{self.variable}_part")

    @property
    def parts(self) -> Expr:
        if self.walk is Walk.SPREAD:
            return (
                self.size if self.block == 1 else FloorDiv(self.size + self.block - 1, self.block)
            )
        return as_expr(self.splits)

    @property
    def is_loop(self) -> bool:
        return self.walk in (Walk.LOOPED, Walk.SPLIT)

    @property
    def is_shared_out(self) -> bool:
        return self.walk in (Walk.SPREAD, Walk.SPLIT) and self.parts != ONE

    @property
    def is_ragged(self) -> bool:
        return any(b > 1 and (not self.size.is_Integer or self.size % b) for b in self.blocks)

    def __str__(self) -> str:
        ways = f" {self.splits} ways" if self.walk is Walk.SPLIT else ""
        blocks = " or ".join(map(str, unique(self.blocks))) + " descending" * self.descends
        return f"{self.variable} < {spell(self.size)} {self.walk.value}{ways} by {blocks}"


def folded_axes(stage: Loop, fold: Instruction) -> frozenset[Variable]:
    return stage.reduced_by(fold) if fold.op == "reduce" else frozenset(fold.attrs[1:])


@dataclasses.dataclass(frozen=True)
class Grid:
    """Programs that each run the stages in order. A fold covers only its own program's part.

    Loops over `shared` axes surround all the stages; other loops are inside a stage. Among the
    loops around a fold, those that it folds are innermost.
    """

    stages: tuple[Loop, ...]
    shared: frozenset[Variable]
    tiles: tuple[Tile, ...]  # the most contiguous last
    warps: tuple[int, ...]  # one for each configuration
    registers: frozenset[Buffer] = frozenset()  # never in memory
    barriers: frozenset[int] = frozenset()  # stages that load what other threads have stored

    @property
    def programs(self) -> Expr:
        return product(tile.parts for tile in self.tiles)

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(b for stage in self.stages for b in stage.reads) - self.registers

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(b for stage in self.stages for b in stage.writes) - self.registers

    def folds(self) -> Iterator[tuple[Loop, Instruction]]:
        return ((s, fold) for s in self.stages for fold in s.body.having("reduce", "scan"))

    @functools.cached_property
    def outer_loops(self) -> list[Tile]:
        return self._loops(self.shared, self.stages)

    def inner_loops(self, stage: Loop) -> list[Tile]:
        return self._loops({axis.variable for axis in stage.axes} - self.shared, [stage])

    def _loops(
        self, axes: set[Variable] | frozenset[Variable], stages: Sequence[Loop]
    ) -> list[Tile]:
        folded = [folded_axes(s, fold) for s in stages for fold in s.body.having("reduce", "scan")]
        loops = [tile for tile in self.tiles if tile.is_loop and tile.variable in axes]
        return sorted(loops, key=lambda tile: sum(tile.variable in each for each in folded))

    def __str__(self) -> str:
        warps = " or ".join(map(str, unique(self.warps)))
        writes = ", ".join(sorted(buffer.name for buffer in self.writes))
        lines = [f"{spell(self.programs)} programs of {warps} warps write {writes}"]
        lines += [f"  {tile}" for tile in self.tiles]
        if self.registers:
            lines.append(f"  in registers: {', '.join(sorted(b.name for b in self.registers))}")
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class GpuPlan:
    """The grids run in order. `workspace` is the memory that they alone use."""

    grids: tuple[Grid, ...]
    workspace: tuple[Buffer, ...]

    def __str__(self) -> str:
        sizes = [f"workspace {buffer.name}[{spell(buffer.span)}]" for buffer in self.workspace]
        return "\n".join([*map(str, self.grids), *sizes])


def launch_groups(grids: Sequence[Grid]) -> list[list[Grid]]:
    """Grids that are independent and alike share a launch. The groups run in order."""
    written: dict[Buffer, int] = {}
    touched: dict[Buffer, int] = {}
    waves: dict[int, list[list[Grid]]] = {}
    for grid in grids:
        earlier = [written.get(b, -1) for b in grid.reads] + [
            touched.get(b, -1) for b in grid.writes
        ]
        wave = max(earlier, default=-1) + 1
        written.update(dict.fromkeys(grid.writes, wave))
        touched.update({b: max(wave, touched.get(b, 0)) for b in grid.reads | grid.writes})
        groups = waves.setdefault(wave, [])
        home = next((group for group in groups if _has_room(group, grid)), None)
        if home is None:
            groups.append(home := [])
        home.append(grid)
    return [group for wave in sorted(waves) for group in waves[wave]]


def _has_room(group: Sequence[Grid], grid: Grid) -> bool:
    """A launch has one number of warps, and its greediest member sets everyone's registers."""
    kind = lambda each: (each.warps, any(each.folds()))
    pointers = sum(len(each.reads | each.writes) for each in (*group, grid))
    is_small = len(group) < _MOST_MEMBERS and pointers <= _MOST_POINTERS
    return is_small and len(grid.warps) == 1 and kind(grid) == kind(group[0])
