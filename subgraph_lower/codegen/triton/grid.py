"""Prints what one program of a `Grid` does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ...index import ZERO, Expr, Variable, ranges_of, substitute
from ...ir import Buffer, Element, Loop, Replay
from ...ir.gpu_plan import Grid, Tile, Walk, folded_axes
from .atomics import add_atomically
from .body import BodyPrinter, Lanes, Operand
from .folds import Reduction, Scan
from .function import Function, Module


def print_grid(module: Module, function: Function, grid: Grid) -> None:
    """The surrounding code defines `program`, in the type `INDEX`."""
    _GridPrinter(module, function, grid).run()


class _StagePrinter(BodyPrinter):
    """Hands what a stage has loaded or stored to later stages, while it is in scope."""

    def __init__(self, function: Function, grid: Grid) -> None:
        lanes = {
            t.variable: Lanes(str(t.block), f"{t.variable}_mask" if t.is_ragged else None)
            for t in grid.tiles
            if t.block != 1
        }
        sizes = [pair for t in grid.tiles for pair in ((t.variable, t.size), (t.part, t.parts))]
        super().__init__(function, lanes, ranges_of(sizes))
        self.grid = grid
        self.at_hand: dict[Element, Operand] = {}
        self._loaded: set[Buffer] = set()
        self._stored: set[Element] = set()

    def load(self, buffer: Buffer, index: Expr, mask: Operand | None = None) -> Operand:
        if known := self.at_hand.get(Element(buffer, index)):
            return known
        self._loaded.add(buffer)
        value = super().load(buffer, index, mask)
        if mask is None:
            self.at_hand[Element(buffer, index)] = value
        return value

    def store(
        self, buffer: Buffer, index: Expr, value: Operand, mask: Operand | None = None
    ) -> None:
        if buffer in self._loaded:
            # Several threads may hold one lane, and all must load before any of them stores.
            self.barrier()
        for element in [e for e in self.at_hand if e.buffer == buffer and e not in self._stored]:
            del self.at_hand[element]
        if buffer not in self.grid.registers:
            super().store(buffer, index, value, mask)
        is_read = any(buffer in stage.reads for stage in self.grid.stages[1:])
        if mask is None and is_read:
            self.at_hand[Element(buffer, index)] = self.cast(value, buffer.dtype)
            self._stored.add(Element(buffer, index))

    def barrier(self) -> None:
        self.out.line("tl.debug_barrier()")
        self._loaded.clear()


class _GridPrinter:
    def __init__(self, module: Module, function: Function, grid: Grid) -> None:
        self.grid, self.out = grid, function.out
        self.ops = ops = _StagePrinter(function, grid)
        self.tiles = {tile.variable: tile for tile in grid.tiles}
        # A descending variable counts from the other end, so that addresses rise with the lanes.
        self.indices = {t.variable: t.size - 1 - t.variable for t in grid.tiles if t.descends}
        self.folds: dict[tuple[int, int], Reduction | Scan] = {}
        self.outermost: dict[tuple[int, int], Tile | None] = {}
        for position, stage in enumerate(grid.stages):
            axes = frozenset(axis.variable for axis in stage.axes).intersection(ops.lanes)
            loops = grid.outer_loops + grid.inner_loops(stage)
            for number, fold in stage.body.numbered():
                if fold.op in ("reduce", "scan"):
                    kind = Reduction if fold.op == "reduce" else Scan
                    key, folded = (position, number), folded_axes(stage, fold)
                    self.folds[key] = kind(module, ops, fold.attrs[0], axes, folded)
                    self.outermost[key] = next((t for t in loops if t.variable in folded), None)
        for tile in grid.tiles:
            function.note_reach(tile.size + max(tile.blocks) * tile.splits)

    def run(self) -> None:
        self._locate_program()
        for tile in self.grid.tiles:
            if tile.variable in self.ops.lanes:
                dims = [":" if v == tile.variable else "None" for v in self.ops.lanes]
                lanes = f"tl.arange(0, {tile.block})" + f"[{', '.join(dims)}]" * (dims != [":"])
                self.out.line(f"{tile.variable}_lane = {lanes}.to(INDEX)")
            if not tile.is_loop:
                self._define_axis(tile, tile.part * tile.block if tile.is_shared_out else ZERO)
        with self._loops(self.grid.outer_loops, range(len(self.grid.stages))):
            for position, stage in enumerate(self.grid.stages):
                if position in self.grid.barriers:
                    self.ops.barrier()
                with self._loops(self.grid.inner_loops(stage), [position]):
                    self._stage(position, stage)

    def _locate_program(self) -> None:
        shared_out = [tile for tile in reversed(self.grid.tiles) if tile.is_shared_out]
        rest = "program"
        for tile in shared_out:
            parts = self.ops.spell.tight(tile.parts)
            self.out.line(f"{tile.part} = {rest}" + f" % {parts}" * (tile != shared_out[-1]))
            rest += f" // {parts}"

    def _define_axis(self, tile: Tile, start: Expr) -> None:
        name, spell = tile.variable, self.ops.spell
        first = tile.size - tile.block - start if tile.descends else start
        if name not in self.ops.lanes:
            return self.out.line(f"{name} = tl.cast({spell(first)}, INDEX)")
        self.out.line(f"{name} = {f'{spell(first)} + ' * (first != 0)}{name}_lane")
        if tile.is_ragged:
            bound = ">= 0" if tile.descends else f"< {spell(tile.size)}"
            self.out.line(f"{name}_mask = {name} {bound}")

    @contextlib.contextmanager
    def _loops(self, tiles: Sequence[Tile], positions: Sequence[int]) -> Iterator[None]:
        if not tiles:
            yield
            return
        tile, spell = tiles[0], self.ops.spell
        keys = [key for key in self.folds if key[0] in positions and self.outermost[key] == tile]
        for key in keys:
            self.ops.locate(self.grid.stages[key[0]].body.origin(key[1]))
            self.folds[key].begin()
        start = Variable(f"{tile.variable}_start")
        first = spell(tile.part * tile.block) if tile.walk is Walk.SPLIT else "0"
        # Triton would take a literal of 32 bits as unsigned.
        end = (
            spell.typed(tile.size)
            if tile.size.is_Integer and tile.size >= 2**30
            else spell(tile.size)
        )
        outside = dict(self.ops.at_hand)
        with self.out.block(
            f"for {start} in range({first}, {end}, {spell(tile.block * tile.splits)}):"
        ):
            self._define_axis(tile, start)
            with self._loops(tiles[1:], positions):
                yield
        self.ops.at_hand = {e: v for e, v in outside.items() if self.ops.at_hand.get(e) == v}
        for key in keys:
            self._finish(*key)

    def _stage(self, position: int, stage: Loop) -> None:
        replay = Replay(stage.body, self.ops, indices=self.indices)
        if stage.accumulates:
            return add_atomically(self.ops, stage, replay)
        for number, instruction in stage.body.numbered():
            fold = self.folds.get((position, number))
            if fold is None:
                replay.run(number)
                continue
            self.ops.locate(stage.body.origin(number))
            operands = [replay.values[n] for n in instruction.args]
            if isinstance(fold, Scan):
                replay.values[number] = fold.run(self.tiles[instruction.attrs[1]], operands)
            else:
                fold.add(operands)
                if self.outermost[position, number] is None:
                    self._finish(position, number)

    def _finish(self, position: int, number: int) -> None:
        fold, body = self.folds[position, number], self.grid.stages[position].body
        if isinstance(fold, Reduction):
            self.ops.locate(body.origin(number))
            targets = body.instructions[number].attrs[1:]
            fold.finish(
                [t and Element(t.buffer, substitute(t.offset, self.indices)) for t in targets]
            )
