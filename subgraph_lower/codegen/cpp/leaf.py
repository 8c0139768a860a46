"""Prints one leaf of a scheduled nest, each instruction at the outermost level that it can be."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ...index import Expr, stride_of, substitute, symbols
from ...ir import Buffer, Element, Leaf, Level, Mark, Replay
from ...ir.dtypes import value_dtype
from ...ir.products import multiplied
from .body import BodyPrinter, Operand
from .folds import Reduction, Scan
from .frame import Frame


def lane_depth(leaf: Leaf) -> int | None:
    return next((d for d, level in enumerate(leaf.path) if level.mark is Mark.LANES), None)


class LeafPrinter(BodyPrinter):
    """A local that is declared under the lanes has a copy for each, and is an array of vectors."""

    def __init__(self, leaf: Leaf, frame: Frame, names: Mapping[Buffer, str]) -> None:
        depth, body = lane_depth(leaf), leaf.loop.body
        level = None if depth is None else leaf.path[depth]
        lanes = (level.variable, int(level.lanes), "n" * level.is_ragged) if level else ()
        address = lambda element: (names[element.buffer], element.offset)
        super().__init__(frame.out, address, leaf.ranges, *lanes)
        self.leaf, self.streamed, self.spell.names = leaf, leaf.loop.hints.streamed, frame.names
        self._body, self._replay = body, Replay(body, self)
        self._per_lane = {b for b, at in leaf.depths.items() if depth is not None and at > depth}
        self._prefetches = list(leaf.loop.hints.prefetches)
        self._pending = dict(body.numbered())
        self.folds: dict[int, Reduction | Scan] = {}
        for number, fold in body.numbered():
            if fold.op == "reduce":
                self.folds[number] = Reduction(leaf, fold, self, frame)
            elif fold.op == "scan":
                used = [each.attrs[0] for each in body.having("part") if number in each.args]
                self.folds[number] = Scan(leaf, fold, used, self, frame)

    def hoist(self, depth: int, written: Collection[Buffer]) -> None:
        """Prints what the levels from `depth` on, under which `written` changes, do not affect."""
        inner = {level.variable for level in self.leaf.path[depth:]}
        self._prefetch(inner)
        for number, instruction in list(self._pending.items()):
            if not (
                instruction.op in ("store", "reduce", "scan")
                or any(n in self._pending for n in instruction.inputs)
                or any(element.buffer in written for element in instruction.elements)
                or any(symbols(index) & inner for index in instruction.indices)
            ):
                self._instruction(number)
                self._hold_if_shared(number, self.leaf.path[depth])

    def enter(self, depth: int) -> None:
        for fold in self.folds.values():
            if fold.state.depth == depth:
                fold.state.start()

    def leave(self, depth: int) -> None:
        for number, fold in self.folds.items():
            if isinstance(fold, Reduction) and fold.state.depth == depth:
                self.locate(self._body.origin(number))
                fold.drain()

    def finish(self) -> None:
        self._prefetch(set())
        self.enter(len(self.leaf.path))
        for number in list(self._pending):
            self._instruction(number)
            if self.leaf.path:
                self._hold_if_shared(number, self.leaf.path[-1])
        self.leave(len(self.leaf.path))

    def transpose(self) -> None:
        columns, rows = self.leaf.path[-2:]
        corner = {level.variable: level.start for level in (columns, rows)}
        args = []
        for element, level in (self._body.writes[0], columns), (self._body.reads[0], rows):
            pointer, offset = self.address(element)
            stride = stride_of(offset, level.variable)
            args += [self._at(pointer, substitute(offset, corner)), self.spell(stride)]
        args += [self.spell(level.end - level.start) for level in (rows, columns)]
        self.locate(self._body.origin(0))
        self.out.line(f"sl::copy_transposed({', '.join(args)});")

    def load(self, buffer: Buffer, index: Expr, mask: Operand | None = None) -> Operand:
        if buffer not in self._per_lane:
            return super().load(buffer, index, mask)
        text, dtype = self._entry(buffer, index), value_dtype(buffer.dtype)
        if mask:
            text = f"{self._any_lane(mask)} ? {text} : {self.vector(self.constant(0, dtype))}"
        return self.define(text, dtype, True)

    def store(
        self, buffer: Buffer, index: Expr, value: Operand, mask: Operand | None = None
    ) -> None:
        if buffer not in self._per_lane:
            return super().store(buffer, index, value, mask)
        entry, text = self._entry(buffer, index), self.vector(self.cast(value, buffer.dtype))
        if not mask:
            return self.out.line(f"{entry} = {text};")
        text = f"sl::where({self.vector(mask)}, {text}, {entry})"
        self.out.line(f"if ({self._any_lane(mask)}) {entry} = {text};")

    def _hold_if_shared(self, number: int, beside: Level) -> None:
        """Keeps a vector in registers that several unrolled trips of a reduction load."""
        load = self._body.instructions[number]
        if load.op != "load" or beside.mark is not Mark.UNROLLED or not self._body.having("reduce"):
            return
        unrolled = {level.variable for level in self.leaf.path if level.mark is Mark.UNROLLED}
        is_shared = unrolled.difference(*map(symbols, load.indices))
        value = self._replay.values[number]
        if is_shared and value.is_vector and value.dtype.is_floating_point:
            text = f"sl::held_in_registers({value.text})"
            self._replay.values[number] = self.define(text, value.dtype, True)

    def _prefetch(self, unknown: set[Any]) -> None:
        for element in [each for each in self._prefetches if not symbols(each.offset) & unknown]:
            self._prefetches.remove(element)
            count = self.lanes if self._varies(element.offset) else 1
            self.out.line(f"sl::prefetch<{count}>({self._at(*self.address(element))});")

    def _entry(self, buffer: Buffer, index: Expr) -> str:
        return f"{self.address(Element(buffer, index))[0]}[{self.spell(index)}]"

    def _instruction(self, number: int) -> None:
        instruction, fold = self._pending.pop(number), self.folds.get(number)
        values = self._replay.values
        args = [values[arg] for arg in instruction.args]
        self.locate(self._body.origin(number))
        if isinstance(fold, Scan):
            width = len(fold.combiner.dtypes)
            values[number] = fold.step(args[:width], args[width:])
        elif fold is None:
            self._replay.run(number)
        elif (factors := multiplied(self._body, instruction)) and args[0].dtype.is_floating_point:
            fold.add_product(*(values[each] for each in factors))
        else:
            fold.step(args)
