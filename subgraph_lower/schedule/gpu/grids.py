"""How programs cover a nest's axes, and the loop tree that says so."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...index import ONE, Constant, Expr, Variable, as_expr, ceil_div, product, variables
from ...ir import Axis, Buffer, Instruction, Level, Loop, Mark, Nest, Storage
from ...ir.loops import Hints
from ...ir.tree import Unit, Variant
from ..names import with_names
from ..scratch import shrunk
from .place import placed


class Coverage(enum.Enum):
    """How the programs cover an axis."""

    SPREAD = "spread"  # one block each
    HELD = "held"  # each has all of it in one block
    LOOPED = "looped"  # each has all of it, block by block
    SPLIT = "split"  # a fixed number of them take its blocks in turn


class AxisTile(NamedTuple):
    variable: Variable
    size: Expr
    coverage: Coverage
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
        if self.coverage is Coverage.SPREAD:
            return ceil_div(self.size, self.block)
        return as_expr(self.splits)

    @property
    def is_loop(self) -> bool:
        return self.coverage in (Coverage.LOOPED, Coverage.SPLIT)

    @property
    def is_shared_out(self) -> bool:
        return self.coverage in (Coverage.SPREAD, Coverage.SPLIT) and self.parts != ONE

    @property
    def is_ragged(self) -> bool:
        return any(b > 1 and (not self.size.is_Integer or self.size % b) for b in self.blocks)

    def levels(self, dimension: int) -> list[Level]:
        """Those inside a program."""
        axis, block = Axis(self.variable, self.size), self.block
        level, start = Level.over(axis, Mark.SERIAL), self.part * block
        around = []
        if self.coverage is Coverage.SPLIT:
            tiles = Level.over(Axis(Variable(f"{self.variable}_tile"), self.size), Mark.SERIAL)
            around, start = [tiles.but(start=start, step=block * self.splits)], tiles.variable
        if self.is_shared_out:
            level = Level.window(axis, Mark.SERIAL, start, block)
            level = level if self.is_ragged else level.but(end=start + block)
        if block != 1:
            level = level.but(
                mark=Mark.LANES, lanes=block, dimension=dimension, descends=self.descends
            )
        return [*around, level]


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
    tiles: tuple[AxisTile, ...]  # the most contiguous last
    warps: tuple[int, ...]  # one for each configuration
    registers: frozenset[Buffer] = frozenset()  # never in memory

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
    def outer_loops(self) -> list[AxisTile]:
        return self._loops(self.shared, self.stages)

    def inner_loops(self, stage: Loop) -> list[AxisTile]:
        return self._loops({axis.variable for axis in stage.axes} - self.shared, [stage])

    def _loops(
        self, axes: set[Variable] | frozenset[Variable], stages: Sequence[Loop]
    ) -> list[AxisTile]:
        folded = [folded_axes(s, fold) for s in stages for fold in s.body.having("reduce", "scan")]
        loops = [tile for tile in self.tiles if tile.is_loop and tile.variable in axes]
        return sorted(loops, key=lambda tile: sum(tile.variable in each for each in folded))

    def _hints(self, number: int) -> Hints:
        """What a later loop or another program reads too should outlast what is read once."""
        stage, later = self.stages[number], self.stages[number + 1 :]
        spread = {
            t.variable for t in self.tiles if t.coverage is Coverage.SPREAD and t.is_shared_out
        }
        reads = [read for read in stage.body.reads if read.buffer in self.reads - self.writes]
        kept = {buffer for buffer, offset in reads if not spread <= variables(offset)}
        if not self.inner_loops(stage):
            return Hints(kept=frozenset(kept))
        kept.update(b for b, _ in reads if any(b in each.reads for each in later))
        return Hints(streamed=frozenset(b for b, _ in reads) - kept, kept=frozenset(kept))

    def tree(self) -> Nest:
        with_lanes = [tile.variable for tile in self.tiles if tile.block != 1]
        dimension = lambda v: with_lanes.index(v) if v in with_lanes else 0
        inside = lambda tiles: tuple(x for t in tiles for x in t.levels(dimension(t.variable)))
        grid = [Level.over(Axis(t.part, t.parts), Mark.GRID) for t in self.tiles if t.is_shared_out]
        held = [tile for tile in self.tiles if not tile.is_loop]
        outer = inside([*(t for t in held if t.variable in self.shared), *self.outer_loops])
        shared = [Axis(t.variable, t.size) for t in self.tiles if t.variable in self.shared]
        fused = Nest.of(shared, self.stages, sorted(self.registers, key=lambda b: b.name))
        stages, registers = shrunk(fused, {}, lambda _, variable: dimension(variable))
        children = []
        for number, stage in enumerate(stages):
            stage = dataclasses.replace(stage, hints=self._hints(number))
            own = [
                t
                for t in held
                if Axis(t.variable, t.size) in stage.axes and t.variable not in self.shared
            ]
            levels = inside([*own, *self.inner_loops(stage)])
            children.append(
                Nest(levels, (dataclasses.replace(stage, axes=(), is_atomic=stage.accumulates),))
            )
        tuned = [tile for tile in self.tiles if tile.block.is_Symbol]
        variants = tuple(
            Variant(warps, tuple((tile.block, tile.blocks[number]) for tile in tuned))
            for number, warps in enumerate(self.warps)
        )
        work = sum(stage.iterations for stage in self.stages)
        local = tuple(registers.get(buffer, buffer) for buffer in fused.locals)
        unit = Nest((*grid, *outer), tuple(children), local, unit=Unit(work, (), variants))
        return placed(with_names(unit))


def with_workspace(grids: Sequence[Nest], buffers: Iterable[Buffer]) -> Nest:
    """Grids that run in turn, with locals in the GPU's memory."""
    workspace = tuple(buffers)
    return Nest((), tuple(grids), workspace, storage=(Storage.SCRATCH,) * len(workspace))
