"""The values that one program of a grid holds, in registers or on their way through memory."""

from __future__ import annotations

from collections.abc import Iterable

from ...index import Expr, Variable, linear, ranges_of
from ...ir import Buffer, Element, Mark, Nest
from .body import BodyPrinter, Lanes, Operand
from .function import Function


class TilePrinter(BodyPrinter):
    """A grid's locals are in registers. So is what it last loaded or stored, for `reuse`."""

    def __init__(self, function: Function, grid: Nest) -> None:
        levels = sorted(
            (x for x in grid.all_levels if x.mark is Mark.LANES), key=lambda x: x.dimension
        )
        lanes = {
            x.variable: Lanes(str(x.lanes), f"{x.variable}_mask" if x.is_ragged else None)
            for x in levels
        }
        super().__init__(function, lanes, ranges_of(level.axis for level in grid.all_levels))
        self._dimensions = {level.variable: level.dimension for level in levels}
        self._outer = frozenset(level.variable for level in grid.levels).intersection(lanes)
        self.rank = max(self._dimensions.values(), default=-1) + 1
        self._latest: dict[Element, Operand] = {}
        self._locals = frozenset(grid.all_locals)
        self._registers: dict[Buffer, tuple[Expr, Operand]] = {}  # with the index of their layout
        self._carried = {
            buffer
            for leaf in grid.leaves
            for buffer in self._locals.intersection(leaf.loop.writes)
            if any(level.mark is Mark.SEQUENTIAL for level in leaf.path[leaf.depths[buffer] :])
        }

    def dimension(self, axis: Variable) -> int:
        return self._dimensions[axis]

    def shape(self, axes: Iterable[Variable]) -> str:
        extents = {self._dimensions[v]: self.lanes[v].block for v in axes if v in self.lanes}
        return f"[{', '.join(extents.get(dimension, '1') for dimension in range(self.rank))}]"

    def load(self, buffer: Buffer, index: Expr, mask: Operand | None = None) -> Operand:
        if buffer in self._locals:
            layout, value = self._registers[buffer]
            value = self._moved(value, layout, index)
            return self.define(*value) if buffer in self._carried else value
        value = self._latest[Element(buffer, index)] = super().load(buffer, index, mask)
        return value

    def reuse(self, element: Element) -> Operand:
        return self.cast(self._latest[element], element.buffer.dtype)

    def store(
        self, buffer: Buffer, index: Expr, value: Operand, mask: Operand | None = None
    ) -> None:
        if buffer in self._locals:
            return self._hold(buffer, index, self.cast(value, buffer.dtype))
        super().store(buffer, index, value, mask)
        self._latest[Element(buffer, index)] = value

    def declare(self, element: Element) -> None:
        """Triton forgets a variable that is first set inside a loop, as a branch's result is."""
        buffer, index = element
        if buffer in self._carried and buffer not in self._registers:
            self._hold(buffer, index, self.constant(0, buffer.dtype))

    def _hold(self, buffer: Buffer, index: Expr, value: Operand) -> None:
        if buffer not in self._carried:
            self._registers[buffer] = index, value
            return
        # A variable that a loop carries must keep its shape.
        if buffer not in self._registers:
            name = self.out.fresh(self.function.stem_for(buffer) + "_state")
            self._registers[buffer] = (
                index,
                Operand(name, value.dtype, self.axes_of(index) | self._outer),
            )
        layout, state = self._registers[buffer]
        text = self._moved(value, index, layout).text
        whole = f"tl.broadcast_to({text}, {self.shape(state.axes)})" if self.rank else text
        self.out.line(f"{state.text} = {whole}")

    def _moved(self, value: Operand, source: Expr, target: Expr) -> Operand:
        """A whole local as one loop's axes have it, in the dimensions of another's."""
        if source == target or not value.axes:
            return value
        by_stride = {stride: variable for variable, stride in linear(target).items()}
        pairs = {v: by_stride[stride] for v, stride in linear(source).items() if v in value.axes}
        pairs |= {v: v for v in value.axes & self._outer - pairs.keys()}
        origins = {self.dimension(new): self.dimension(old) for old, new in pairs.items()}
        rest = iter(sorted(set(range(self.rank)) - set(origins.values())))
        order = [origins[d] if d in origins else next(rest) for d in range(self.rank)]
        if order == sorted(order):
            return value._replace(axes=frozenset(pairs.values()))
        return self.define(f"tl.permute({value.text}, {order})", value.dtype, pairs.values())
