"""Prints one leaf of a scheduled nest, each instruction at the depth that it was given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...index import Expr, product, stride_of, substitute
from ...ir import Buffer, Element, Leaf, Replay
from ...ir.dtypes import value_dtype
from ...ir.products import multiplied
from .body import BodyPrinter, Operand
from .folds import Reduction, Scan
from .frame import Frame

_MOVES = "load", "store"


class LeafPrinter(BodyPrinter):
    """A local that is declared under the lanes has a copy for each, and is an array of vectors."""

    def __init__(self, leaf: Leaf, frame: Frame, names: Mapping[Buffer, str]) -> None:
        level, body = leaf.lanes, leaf.loop.body
        lanes = (level.variable, int(level.lanes), "n" * level.is_ragged) if level else ()
        address = lambda element: (names[element.buffer], element.offset)
        super().__init__(frame.out, address, leaf.ranges, *lanes)
        self.leaf, self.streamed, self.spell.names = leaf, leaf.loop.hints.streamed, frame.names
        self._body, self._replay = body, Replay(body, self)
        self._per_lane = set(filter(leaf.lanes_around, leaf.depths))
        kinds = {"reduce": Reduction, "scan": Scan}
        self.folds: dict[int, Any] = {
            n: kinds[x.op](leaf, n, self, frame) for n, x in body.numbered() if x.op in kinds
        }

    def prefetch(self, depth: int) -> None:
        loop = self.leaf.loop
        for element, at in zip(loop.hints.prefetches, loop.placement.prefetch_depths):
            if at == depth:
                count = self.lanes if self._varies(element.offset) else 1
                function = "prefetch_weights" if self.leaf.whole.is_product else "prefetch"
                self.out.line(f"sl::{function}<{count}>({self._at(*self.address(element))});")

    def run(self, depth: int) -> None:
        for number, at in enumerate(self.leaf.loop.placement.depths):
            if at == depth:
                self._instruction(number)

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
        for step in self.prefetch, self.enter, self.run, self.leave:
            step(len(self.leaf.path))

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
        call = f"sl::copy_transposed({', '.join(args)}"
        (load,), (store,) = ([n for n, x in self._body.numbered() if x.op == op] for op in _MOVES)
        if (result := self._body.instructions[store].args[0]) == load:
            return self.out.line(f"{call});")
        self.lanes, dtype = "sl::kLanes", value_dtype(self._body.reads[0].buffer.dtype)
        given = self._replay.values[load] = Operand(self.out.value_name(), dtype, True)
        with self.out.block(f"{call}, [=]({self.type_of(dtype, True)} {given.text}) {{", "});"):
            for number, depth in enumerate(self.leaf.loop.placement.depths):
                if depth == len(self.leaf.path) and number not in (load, store):
                    self._instruction(number)
            self.out.line(f"return {self.vector(self._replay.values[result])};")

    def multiply_tiles(self) -> None:
        rows, columns, *summed = levels = [level for level in self.leaf.path if level.is_dot]
        corner = {level.variable: level.start for level in levels}
        inputs, weights, *_ = self._body.reads  # and the lesser parts of float32 weights
        args = []
        for element, strided in (self._body.writes[0], levels[:2]), (inputs, [rows]), (weights, []):
            pointer, offset = self.address(element)
            args.append(self._at(pointer, substitute(offset, corner)))
            args += [self.spell(stride_of(offset, level.variable)) for level in strided]
        sizes = rows.end - rows.start, columns.end - columns.start, product(x.size for x in summed)
        args += map(self.spell, sizes)
        for ahead in self.leaf.loop.hints.prefetches:
            args += [
                self._at(*self.address(ahead)),
                self.spell(stride_of(ahead.offset, rows.start)),
            ]
        self.locate(self._body.origin(len(self._body.instructions) - 1))
        self.out.line(f"sl::multiply_tiles({', '.join(args)});")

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

    def _entry(self, buffer: Buffer, index: Expr) -> str:
        return f"{self.address(Element(buffer, index))[0]}[{self.spell(index)}]"

    def _instruction(self, number: int) -> None:
        instruction, fold = self._body.instructions[number], self.folds.get(number)
        values = self._replay.values
        args = [values[arg] for arg in instruction.args]
        self.locate(self._body.origin(number))
        if isinstance(fold, Scan):
            width = len(fold.combiner.dtypes)
            values[number] = fold.step(args[:width], args[width:])
        elif fold is None:
            self._replay.run(number)
            if number in dict(self.leaf.loop.placement.storage):
                text = f"sl::held_in_registers({values[number].text})"
                values[number] = self.define(text, values[number].dtype, True)
        elif (factors := multiplied(self._body, instruction)) and args[0].dtype.is_floating_point:
            fold.add_product(*(values[each] for each in factors))
        else:
            fold.step(args)
