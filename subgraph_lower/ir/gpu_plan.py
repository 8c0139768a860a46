"""How the Triton target runs a nest: as one or more grids of programs, each over a tile."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..index import ONE, Expr, FloorDiv, Variable, as_expr, product, spell
from ..launches import Constant
from .body import Instruction
from .buffer import Buffer
from .loops import Loop, unique

_MOST_MEMBERS, _LONGEST_CHAIN = 64, 6
_MOST_POINTERS = 400  # a launch's arguments must fit in 4 KiB


def power_of_two(count: int) -> int:
    """The shortest side of a tile that holds `count` lanes."""
    return 1 << max(count - 1, 0).bit_length()


def blocks_in(size: Expr, block: Expr | int) -> Expr:
    return size if block == 1 else FloorDiv(size + block - 1, block)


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
        """A number, unless the configurations differ."""
        if len(set(self.blocks)) == 1:
            return as_expr(self.blocks[0])
        return Constant(f"{self.variable.name.upper()}_BLOCK")

    @property
    def part(self) -> Variable:
        """Numbers the programs along the axis. Stages may use it in indices."""
        return Variable(f"{self.variable}_part")

    @property
    def parts(self) -> Expr:
        if self.walk is Walk.SPREAD:
            return blocks_in(self.size, self.block)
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


class LaunchGroup(NamedTuple):
    """Grids in one launch: side by side, or else `in_turn` in a single program."""

    grids: list[Grid]
    in_turn: bool = False


def launch_groups(grids: Sequence[Grid]) -> list[LaunchGroup]:
    """Few launches, to be made in order."""
    groups: list[LaunchGroup] = []
    for wave in _waves(grids):
        alike: list[list[Grid]] = []
        for grid in wave:
            # The greediest member of a launch sets everyone's registers.
            kin = (each for each in alike if any(each[0].folds()) == any(grid.folds()))
            home = next((each for each in kin if _fit_one_launch([*each, grid])), None)
            if home is None:
                alike.append(home := [])
            home.append(grid)
        for members in alike:
            chain = [*groups[-1].grids, *members] if groups else []
            is_short = 0 < len(chain) <= _LONGEST_CHAIN and all(g.programs == 1 for g in chain)
            if is_short and _fit_one_launch(chain):
                groups[-1] = LaunchGroup(chain, in_turn=True)
            else:
                groups.append(LaunchGroup(members))
    return groups


def _waves(grids: Sequence[Grid]) -> list[list[Grid]]:
    """Each grid goes just after the last wave that it depends on."""
    written: dict[Buffer, int] = defaultdict(int)
    touched: dict[Buffer, int] = defaultdict(int)
    waves: dict[int, list[Grid]] = defaultdict(list)
    for grid in grids:
        wave = 1 + max([0, *(written[b] for b in grid.reads), *(touched[b] for b in grid.writes)])
        written.update(dict.fromkeys(grid.writes, wave))
        touched.update({b: max(wave, touched[b]) for b in grid.reads | grid.writes})
        waves[wave].append(grid)
    return [waves[number] for number in sorted(waves)]


def _fit_one_launch(grids: Sequence[Grid]) -> bool:
    pointers = sum(len(grid.reads | grid.writes) for grid in grids)
    is_alike = all(grid.warps == grids[0].warps[:1] for grid in grids)
    return is_alike and len(grids) <= _MOST_MEMBERS and pointers <= _MOST_POINTERS
