"""Prints reductions and scans: their states, each step, and what happens after the last."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from ...index import FloorDiv, dot, product
from ...ir import Combiner, Leaf, Mark, Replay, Storage, combiners, contiguous_strides
from .body import BodyPrinter, Operand
from .frame import Frame, progress
from .spelling import TripSpeller


class State:
    """The variables of a fold: an entry for each trip of the unfolded levels inside its scope."""

    def __init__(
        self, leaf: Leaf, number: int, parts: Collection[int], printer: BodyPrinter, frame: Frame
    ) -> None:
        self.printer, self.frame, self.out = printer, frame, frame.out
        fold = leaf.loop.body.instructions[number]
        self.combiner: Combiner = fold.attrs[0]
        self.depth, self.levels = leaf.scope(fold), leaf.state_levels(fold)
        self.count = product(level.passes for level in self.levels)
        self.is_vector = printer.lane_axis is not None
        self.folds_lanes = any(leaf.path[depth].mark is Mark.LANES for depth in leaf.folded(fold))
        self._storage = dict(leaf.loop.placement.storage)[number]
        self._is_small = self._storage is Storage.REGISTERS
        stem = "carry" if self.combiner.identity is None else self.combiner.name
        self.names = {part: self.out.fresh(stem) for part in sorted(parts)}

    def allocate(self) -> None:
        for part, name in self.names.items() if not self._is_small else ():
            self.frame.array(name, self._type(part), self.count, self._storage, is_shared=False)

    def start(self) -> None:
        identity, count = self.combiner.identity, self.frame.spell(self.count)
        for part, name in self.names.items():
            value = self.printer.constant(
                identity[part] if identity else 0, self.combiner.dtypes[part]
            )
            if not self.levels:
                self.out.line(f"{self._type(part)} {name} = {value.text};")
                continue
            if self._is_small:
                self.out.line(f"{self._type(part)} {name}[{max(int(self.count), 1)}];")
            loop = "SL_UNROLL " * bool(self._is_small) + f"for (i64 e = 0; e < {count}; ++e)"
            self.out.line(f"{loop} {name}[e] = {value.text};")

    def here(self) -> dict[int, Operand]:
        """The entry for the current trip of the state's levels."""
        passes = [
            progress(x) if x.step * x.lanes == 1 else FloorDiv(progress(x), x.step * x.lanes)
            for x in self.levels
        ]
        entry = dot(passes, contiguous_strides([level.passes for level in self.levels]))
        subscript = f"[{TripSpeller()(entry)}]" if self.levels else ""
        dtypes = self.combiner.dtypes
        return {k: Operand(n + subscript, dtypes[k], self.is_vector) for k, n in self.names.items()}

    def _type(self, part: int) -> str:
        return self.printer.type_of(self.combiner.dtypes[part], self.is_vector)


Parts = dict[int, Operand]


def combine(
    printer: BodyPrinter,
    combiner: Combiner,
    left: Parts,
    right: Parts,
    captures: Sequence[Operand] = (),
) -> Parts:
    """The parts of the combined state that `left` has."""
    body, width = combiner.body, len(combiner.dtypes)
    given = [side.get(part) for side in (left, right) for part in range(width)]
    replay, origin = Replay(body, printer, [*given, *captures]), printer.out.origin
    checks = [number for number, each in body.numbered() if each.op == "check"]
    for number in body.needed_by([*(body.results[part] for part in left), *checks]):
        if number >= len(body.params):
            replay.run(number)
    printer.out.origin = origin
    results = {part: replay.values[body.results[part]] for part in left}
    # An operand that is passed through must not change while the others are being assigned.
    passed = [part for part in left if body.results[part] < 2 * width]
    return results | {part: printer.define(*results[part]) for part in passed}


def assign(printer: BodyPrinter, targets: Parts, values: Parts) -> None:
    for part, target in targets.items():
        printer.out.line(f"{target.text} = {values[part].text};")


def _copies(printer: BodyPrinter, parts: Parts, is_vector: bool) -> Parts:
    return {k: printer.define(x.text, x.dtype, is_vector, const=False) for k, x in parts.items()}


class Reduction:
    def __init__(self, leaf: Leaf, number: int, printer: BodyPrinter, frame: Frame) -> None:
        self.combiner, *self.targets = leaf.loop.body.instructions[number].attrs
        self.state = State(leaf, number, range(len(self.targets)), printer, frame)
        self.printer, self.frame = printer, frame
        self._has_dead_lanes = self.state.folds_lanes and printer.live != str(printer.lanes)

    def step(self, values: Sequence[Operand]) -> None:
        printer, combiner, current = self.printer, self.combiner, self.state.here()
        if self._has_dead_lanes:
            fills = map(printer.constant, combiner.identity, combiner.dtypes)
            values = [self._where_live(*pair) for pair in zip(values, fills)]
        assign(printer, current, combine(printer, combiner, current, dict(enumerate(values))))

    def add_product(self, a: Operand, b: Operand) -> None:
        """A step of a sum, with one rounding where the processor has the instruction."""
        current = self.state.here()
        total = self.printer.apply("fma", a, b, current[0])
        total = self._where_live(total, current[0]) if self._has_dead_lanes else total
        assign(self.printer, current, {0: total})

    def drain(self) -> None:
        printer = self.printer
        with self.frame.loops(self.state.levels):
            values = self.state.here()
            if self.state.folds_lanes:
                values = self._across_lanes(self.combiner, values)
            for part, target in enumerate(self.targets):
                if target:
                    value = values[part]
                    narrows = value.dtype == torch.float64 != target.buffer.dtype
                    value = printer.cast(value, torch.float32) if narrows else value
                    printer.store(target.buffer, target.offset, value)

    def _where_live(self, value: Operand, other: Operand) -> Operand:
        printer = self.printer
        text = f"sl::first_or({printer.vector(value)}, n, {printer.vector(other)})"
        return printer.define(text, value.dtype, True)

    def _across_lanes(self, combiner: Combiner, values: Parts) -> Parts:
        printer, dtype = self.printer, values[0].dtype
        shortcuts = {combiners.total(dtype): "add", combiners.extremum(dtype, True): "max"}
        if combiner in shortcuts and dtype.is_floating_point:
            return {
                0: printer.define(
                    f"sl::reduce_{shortcuts[combiner]}({values[0].text})", dtype, False
                )
            }
        values = _copies(printer, values, True)
        with printer.out.block(f"sl::doubling<{printer.lanes}>(SL_STEP(distance) {{", "});"):
            swap = lambda x: printer.define(
                f"sl::swap_lanes<distance.value>({x.text})", x.dtype, True
            )
            others = {part: swap(value) for part, value in values.items()}
            assign(printer, values, combine(printer, combiner, values, others))
        return {part: printer.define(f"{x.text}[0]", x.dtype, False) for part, x in values.items()}


class Scan:
    """No identity is needed: the first step skips the carry, and operands stay in order."""

    def __init__(self, leaf: Leaf, number: int, printer: BodyPrinter, frame: Frame) -> None:
        fold = leaf.loop.body.instructions[number]
        used = [each.attrs[0] for each in leaf.loop.body.having("part") if number in each.args]
        self.printer, self.frame, (self.combiner, self.axis) = printer, frame, fold.attrs
        self.along_lanes = self.axis == printer.lane_axis
        self.first = leaf.path[leaf.folded(fold)[0]].start
        parts = _parts_needed(self.combiner, used, self.along_lanes)
        self.state = State(leaf, number, parts, printer, frame)

    def step(self, values: Sequence[Operand], captures: Sequence[Operand]) -> Parts:
        printer, carry = self.printer, self.state.here()
        current = _copies(printer, {k: values[k] for k in carry}, self.state.is_vector)
        if self.along_lanes:
            self._scan_lanes(current, captures)
        with printer.out.block(f"if ({self.axis} != {self.frame.spell(self.first)}) {{", "}"):
            right = dict(enumerate(values)) | current
            assign(printer, current, combine(printer, self.combiner, carry, right, captures))
        last = "sl::broadcast_last({})" if self.along_lanes else "{}"
        assign(
            printer, carry, {k: x._replace(text=last.format(x.text)) for k, x in current.items()}
        )
        return current

    def _scan_lanes(self, current: Parts, captures: Sequence[Operand]) -> None:
        printer, identity = self.printer, self.combiner.identity
        with printer.out.block(f"sl::doubling<{printer.lanes}>(SL_STEP(distance) {{", "});"):
            earlier = {}
            for part, value in current.items():
                fill = printer.constant(identity[part], value.dtype) if identity else value
                text = f"sl::shift_up<distance.value>({value.text}, {printer.vector(fill)})"
                earlier[part] = printer.define(text, value.dtype, True)
            printer.guard = f"!sl::first_lanes<{printer.lanes}>(distance.value)"
            results = combine(printer, self.combiner, earlier, current, captures)
            for part, value in current.items() if not identity else ():
                text = f"sl::where({printer.guard}, {printer.vector(results[part])}, {value.text})"
                results[part] = value._replace(text=text)
            printer.guard = None
            assign(printer, current, results)


def _parts_needed(combiner: Combiner, used: Collection[int], right_is_state: bool) -> set[int]:
    """A recurrence whose product of gates is unused does not carry it, unless it joins runs."""
    body, width = combiner.body, len(combiner.dtypes)
    if body.having("check"):
        return set(range(width))
    parts, limit = set(used), 2 * width if right_is_state else width
    while True:
        params = body.needed_by(body.results[part] for part in parts)
        grown = parts | {number % width for number in params if number < limit}
        if grown == parts:
            return parts
        parts = grown
