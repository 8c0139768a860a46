"""Prints what one program of a grid does."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...index import Expr, Variable, substitute, variables
from ...ir import Element, Leaf, Level, Loop, Mark, Nest, Replay, unique
from ...ir.products import products_in
from .dot import DotProduct
from .folds import Reduction, Scan
from .function import Function, Module
from .tiles import TilePrinter


def print_grid(module: Module, function: Function, grid: Nest) -> None:
    """The surrounding code defines `program`, in the type `INDEX`."""
    _GridPrinter(module, function, grid).run()


class _LeafPrinter:
    def __init__(self, module: Module, ops: TilePrinter, leaf: Leaf) -> None:
        self.ops, self.leaf, self.body = ops, leaf, leaf.loop.body
        self.levels = {level.variable: level for level in leaf.path}
        # A descending variable counts from the other end, so that addresses rise with the lanes.
        self.indices = {x.variable: x.size - 1 - x.variable for x in leaf.path if x.descends}
        self.folds: dict[int, Reduction | Scan] = {}
        self.depths: dict[int, int | None] = {}
        axes = frozenset(self.levels).intersection(ops.lanes)
        is_dot = any(level.is_dot for level in leaf.path)
        products = {x.reduce: x for x in products_in(self.body, axes)} if is_dot else {}
        self._terms = {self.body.instructions[number].args[0] for number in products}
        for number, fold in self.body.numbered():
            if fold.op in ("reduce", "scan"):
                kind: Any = Reduction if fold.op == "reduce" else Scan
                if number in products:
                    kind = functools.partial(DotProduct, self.body, products[number])
                folded = frozenset(leaf.path[depth].variable for depth in leaf.folded(fold))
                self.folds[number] = kind(module, ops, fold.attrs[0], axes, folded)
                self.depths[number] = leaf.outermost_loop(fold)

    def enter(self, depth: int) -> None:
        for number, fold in self.folds.items():
            if self.depths[number] == depth:
                self.ops.locate(self.body.origin(number))
                fold.begin()
        if self.leaf.path[depth].mark is Mark.SEQUENTIAL:
            for buffer, offset in self.body.writes:
                if self.leaf.depths.get(buffer, 0) <= depth:
                    self.ops.declare(Element(buffer, substitute(offset, self.indices)))

    def leave(self, depth: int) -> None:
        for number in self.folds:
            if self.depths[number] == depth:
                self._finish(number)

    def print(self) -> None:
        loop, ops = self.leaf.loop, self.ops
        ops.hints, replay = loop.hints, Replay(self.body, ops, indices=self.indices)
        for number, instruction in self.body.numbered():
            fold = self.folds.get(number)
            if number in self._terms:  # `tl.dot` is given the factors
                replay.values[number] = [replay.values[n] for n in instruction.args]
                continue
            if fold is None:
                self._wait(number)
                if number in loop.placement.reused:
                    replay.values[number] = ops.reuse(replay.element(instruction.attrs[0]))
                elif loop.is_atomic and any(e.buffer in loop.writes for e in instruction.elements):
                    self._atomic(number, replay)
                else:
                    replay.run(number)
                continue
            self.ops.locate(self.body.origin(number))
            operands = [replay.values[n] for n in instruction.args]
            if isinstance(fold, Scan):
                replay.values[number] = fold.run(self.levels[instruction.attrs[1]], operands)
            else:
                fold.add(operands[0] if isinstance(fold, DotProduct) else operands)
                if self.depths[number] is None:
                    self._finish(number)

    def _wait(self, number: int) -> None:
        if number in self.leaf.loop.placement.barriers:
            self.ops.function.barrier()

    def _atomic(self, number: int, replay: Replay) -> None:
        """The target's load gives zero, and so its store is given just the term."""
        ops, access = self.ops, self.body.instructions[number]
        buffer, offset = replay.element(access.attrs[0])
        if access.op == "load":
            replay.values[number] = ops.constant(0, buffer.dtype)
            return
        # Every lane takes part, even along an axis that neither the place nor the term follows.
        axes = frozenset(self.levels).intersection(ops.lanes)
        term, *mask = (replay.values[n] for n in access.args)
        ops.function.pointer(buffer, is_written=True)
        arguments = ops.address(buffer, offset, axes), term.text, ops.live(axes, *mask) or "None"
        kind = "max" if self.leaf.loop.keeps_greatest else "add"
        ops.out.line(f'tl.atomic_{kind}({", ".join(arguments)}, sem="relaxed")')

    def _finish(self, number: int) -> None:
        if isinstance(fold := self.folds[number], Reduction):
            self._wait(number)
            self.ops.locate(self.body.origin(number))
            targets = self.body.instructions[number].attrs[1:]
            fold.finish(
                [t and Element(t.buffer, substitute(t.offset, self.indices)) for t in targets]
            )


class _GridPrinter:
    def __init__(self, module: Module, function: Function, grid: Nest) -> None:
        self.grid, self.function, self.out = grid, function, function.out
        self.ops = ops = TilePrinter(function, grid)
        ops.spell.names = self.names = dict[Expr, str]()
        self.printers = [_LeafPrinter(module, ops, leaf) for leaf in grid.leaves]
        self._serial = itertools.count()
        levels = unique(grid.all_levels)
        function.trips = {x.variable: x.size for x in levels if x.mark is Mark.SEQUENTIAL}
        looping = {level.variable for level in levels if level.is_loop}
        # Axes that no loop moves are defined once, since a reduction may end outside its leaf.
        self._fixed = [x for x in levels if not x.is_loop and not variables(x.start) & looping]
        for level, variant in itertools.product(levels, grid.unit.variants if grid.unit else ()):
            function.note_reach(
                substitute(level.size + level.step * level.lanes, dict(variant.constants))
            )

    def run(self) -> None:
        with self._naming(self.grid.names):
            self._locate_program()
            for level in unique(self.grid.all_levels):
                if level.mark is Mark.LANES:
                    dims = [":" if d == level.dimension else "None" for d in range(self.ops.rank)]
                    lanes = f"tl.arange(0, {level.lanes})" + f"[{', '.join(dims)}]" * (
                        dims != [":"]
                    )
                    self.out.line(f"{level.variable}_lane = {lanes}.to(INDEX)")
                if level in self._fixed and level.mark is not Mark.GRID:
                    self._define_axis(level, level.start)
            self._nest(self.grid, self.grid.levels, self.printers, 0)

    def _locate_program(self) -> None:
        parts = [level for level in reversed(self.grid.levels) if level.mark is Mark.GRID]
        rest = "program"
        for level in parts:
            count = self.ops.spell.tight(level.size)
            self.out.line(f"{level.variable} = {rest}" + f" % {count}" * (level != parts[-1]))
            rest += f" // {count}"

    def _define_axis(self, level: Level, start: Expr) -> None:
        name, spell = level.variable, self.ops.spell
        first = level.size - level.lanes - start if level.descends else start
        if level.mark is not Mark.LANES:
            return self.out.line(f"{name} = tl.cast({spell(first)}, INDEX)")
        self.out.line(f"{name} = {f'{spell(first)} + ' * (first != 0)}{name}_lane")
        if level.is_ragged:
            bound = ">= 0" if level.descends else f"< {spell(level.size)}"
            self.out.line(f"{name}_mask = {name} {bound}")

    @contextlib.contextmanager
    def _naming(self, formulas: Iterable[Expr]) -> Iterator[None]:
        fresh = [each for each in formulas if each not in self.names]
        for formula in fresh:
            name = self.out.fresh(f"x{next(self._serial)}")
            self.out.line(f"{name} = {self.ops.spell(formula)}")
            self.names[formula] = name
        yield
        for formula in fresh:
            del self.names[formula]

    def _nest(
        self, nest: Nest, levels: Sequence[Level], printers: Sequence[_LeafPrinter], depth: int
    ) -> None:
        """`levels` are those of the nest's that are not open yet, and `printers` its leaves'."""
        if levels:
            with self._opened(levels[0], printers, depth), self._naming(levels[0].names):
                self._nest(nest, levels[1:], printers, depth + 1)
            return
        remaining = iter(printers)
        for child in nest.children:
            if isinstance(child, Loop):
                next(remaining).print()
                continue
            if child.waits:
                self.function.barrier()
            own = list(itertools.islice(remaining, len(child.leaves)))
            self._nest(child, child.levels, own, depth)

    @contextlib.contextmanager
    def _opened(self, level: Level, printers: Sequence[_LeafPrinter], depth: int) -> Iterator[None]:
        if not level.is_loop:
            if level not in self._fixed:
                self._define_axis(level, level.start)
            yield
            return
        for printer in printers:
            printer.enter(depth)
        with self._loop(level):
            yield
        for printer in printers:
            printer.leave(depth)

    @contextlib.contextmanager
    def _loop(self, level: Level) -> Iterator[None]:
        out, spell, start = self.out, self.ops.spell, Variable(f"{level.variable}_start")
        # Triton would take a literal of 32 bits as unsigned.
        is_large = level.end.is_Integer and level.end >= 2**30
        end = spell.typed(level.end) if is_large else spell(level.end)
        if level.condition:
            out.line(f"{start} = tl.full([], 0, INDEX)")
            again = lambda: (
                f"sl.anywhere({self.ops.load(*level.condition).text}) & ({start} < {end})"
            )
            out.line(f"{level.variable}_goes = {again()}")
        bounds = f"{spell(level.start)}, {end}, {spell(level.step * level.lanes)}"
        with out.block(
            f"while {level.variable}_goes:"
            if level.condition
            else f"for {start} in range({bounds}):"
        ):
            self._define_axis(level, start)
            yield
            if level.condition:
                out.line(f"{start} += 1")
                out.line(f"{level.variable}_goes = {again()}")
