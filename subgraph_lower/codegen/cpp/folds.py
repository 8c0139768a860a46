"""Prints reductions and scans: their states, each step, and what happens after the last."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from ...index import Variable, dot
from ...ir import Combiner, Element, Replay, combiners, contiguous_strides
from ...ir.cpu_plan import PER_CHUNK, State
from .body import BodyPrinter, Operand
from .frame import Frame
from .spelling import TripSpeller


class StateVariables:
    """The C++ variables behind some parts of a planned `State`."""

    def __init__(
        self, state: State, parts: Collection[int], printer: BodyPrinter, frame: Frame
    ) -> None:
        self.state, self.printer, self.frame, self.out = state, printer, frame, frame.out
        stem = "carry" if state.combiner.identity is None else state.combiner.name
        self.names = {part: self.out.fresh(stem) for part in sorted(parts)}
        self.is_array = bool(state.levels)
        is_shared = state.depth == PER_CHUNK
        self._all_chunks = {
            k: self.out.fresh(f"{n}_chunks") for k, n in self.names.items() if is_shared
        }

    def allocate_for_all_chunks(self) -> None:
        for part, name in self._all_chunks.items():
            self.frame.on_heap(name, self._type(part), f"chunks * {self._chunk_size(part)}")

    def allocate(self) -> None:
        """At the start of a chunk, so that nothing is allocated in a loop."""
        for part, name in self.names.items():
            if part in self._all_chunks and self.is_array:
                self.out.line(
                    f"{self._type(part)}* const {name} = {self._of_chunk(part, 'chunk')};"
                )
            elif self.is_array:
                size = 8 * (int(self.printer.lanes) if self.state.is_vector else 1)
                self.frame.array(name, self._type(part), self.state.count, size)

    def start(self, to_identity: bool) -> None:
        identity = self.state.combiner.identity
        for part, name in self.names.items():
            dtype = self.state.combiner.dtypes[part]
            value = self.printer.constant(identity[part] if identity else 0, dtype).text
            if not self.is_array:
                if part in self._all_chunks and not to_identity:
                    value = (
                        f"pass ? *({self._of_chunk(part, 'chunk')}) : {self._type(part)}({value})"
                    )
                self.out.line(f"{self._type(part)} {name} = {value};")
            elif to_identity:
                count = self.frame.spell(self.state.count)
                self.out.line(f"for (i64 n = 0; n < {count}; ++n) {name}[n] = {value};")

    def publish(self) -> None:
        """At the end of a chunk, for a state that was kept in registers."""
        for part in self._all_chunks if not self.is_array else ():
            self.out.line(f"*({self._of_chunk(part, 'chunk')}) = {self.names[part]};")

    def here(self, chunk: str | None = None) -> dict[int, Operand]:
        """The entry for the current trip of the state's levels."""
        levels, dtypes = self.state.levels, self.state.combiner.dtypes
        trips = dot([each.trip for each in levels], contiguous_strides([x.trips for x in levels]))
        subscript = f"[{TripSpeller()(trips)}]" if self.is_array or chunk else ""
        names = {k: f"({self._of_chunk(k, chunk)})" for k in self.names} if chunk else self.names
        return {
            k: Operand(n + subscript, dtypes[k], self.state.is_vector) for k, n in names.items()
        }

    def _type(self, part: int) -> str:
        return self.printer.type_of(self.state.combiner.dtypes[part], self.state.is_vector)

    def _chunk_size(self, part: int) -> str:
        return f"sl::spaced<{self._type(part)}>({self.frame.spell(self.state.count)})"

    def _of_chunk(self, part: int, chunk: str) -> str:
        return f"{self._all_chunks[part]} + {chunk} * {self._chunk_size(part)}"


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
    def __init__(
        self,
        states: Sequence[State],
        targets: Sequence[Element | None],
        reduces_lanes: bool,
        printer: BodyPrinter,
        frame: Frame,
    ) -> None:
        parts = range(len(targets))
        self.states = [StateVariables(state, parts, printer, frame) for state in states]
        self.targets, self.reduces_lanes = targets, reduces_lanes
        self.printer, self.frame = printer, frame

    def enter(self, depth: int) -> None:
        for variables in self.states:
            if variables.state.depth == depth:
                variables.start(to_identity=True)

    def step(self, values: Sequence[Operand]) -> None:
        printer, combiner = self.printer, self.states[0].state.combiner
        values = list(map(printer.cast, values, combiner.dtypes))
        if self.reduces_lanes and printer.live != str(printer.lanes):
            fills = map(printer.constant, combiner.identity or (), combiner.dtypes)
            values = [
                printer.define(f"sl::first_or({printer.vector(x)}, n, {fill.text})", x.dtype, True)
                for x, fill in zip(values, fills)
            ]
        self._accumulate(self.states[0], dict(enumerate(values)))

    def leave(self, depth: int) -> None:
        """Drains the state that ends here into the next one, or into the targets."""
        for variables, following in zip(self.states, [*self.states[1:], None]):
            if variables.state.depth == depth:
                with self.frame.loops(variables.state.levels):
                    self._drain(variables, following)

    def _drain(self, variables: StateVariables, following: StateVariables | None) -> None:
        printer, combiner = self.printer, variables.state.combiner
        if variables.state.depth == PER_CHUNK:
            values = _copies(printer, variables.here("0"), variables.state.is_vector)
            with printer.out.block("for (i64 chunk = 1; chunk < chunks; ++chunk) {", "}"):
                assign(printer, values, combine(printer, combiner, values, variables.here("chunk")))
        else:
            values = variables.here()
        if variables.state.is_vector and self.reduces_lanes:
            values = self._across_lanes(combiner, values)
        if following:
            dtypes = following.state.combiner.dtypes
            self._accumulate(following, {k: printer.cast(x, dtypes[k]) for k, x in values.items()})
            return
        for part, target in enumerate(self.targets):
            if target:
                narrows = values[part].dtype == torch.float64 != target.buffer.dtype
                printer.store(
                    *target, printer.cast(values[part], torch.float32) if narrows else values[part]
                )

    def _accumulate(self, variables: StateVariables, values: Parts) -> None:
        current = variables.here()
        assign(
            self.printer, current, combine(self.printer, variables.state.combiner, current, values)
        )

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

    def __init__(
        self,
        state: State,
        axis: Variable,
        used: Collection[int],
        printer: BodyPrinter,
        frame: Frame,
    ) -> None:
        self.printer, self.frame, self.axis, self.combiner = printer, frame, axis, state.combiner
        self.along_lanes = axis == printer.lane_axis
        is_split = state.depth == PER_CHUNK
        self.first = "first" if is_split else "0"
        parts = _parts_needed(state.combiner, used, self.along_lanes or is_split)
        self.states = [StateVariables(state, parts, printer, frame)]

    def enter(self, depth: int) -> None:
        if self.states[0].state.depth == depth:
            self.states[0].start(to_identity=False)

    def leave(self, depth: int) -> None:
        """A scan leaves nothing behind."""

    def step(self, values: Sequence[Operand], captures: Sequence[Operand]) -> Parts:
        printer, carry = self.printer, self.states[0].here()
        current = _copies(printer, {k: values[k] for k in carry}, self.states[0].state.is_vector)
        if self.along_lanes:
            self._scan_lanes(current, captures)
        with printer.out.block(f"if ({self.axis} != {self.first}) {{", "}"):
            right = dict(enumerate(values)) | current
            assign(printer, current, combine(printer, self.combiner, carry, right, captures))
        last = "sl::broadcast_last({})" if self.along_lanes else "{}"
        assign(
            printer, carry, {k: x._replace(text=last.format(x.text)) for k, x in current.items()}
        )
        return current

    def join_chunks(self) -> None:
        """Turns each chunk's total into the carry that the next chunk starts from."""
        variables, printer = self.states[0], self.printer
        with (
            printer.out.block("for (i64 chunk = 1; chunk < chunks; ++chunk) {", "}"),
            self.frame.loops(variables.state.levels),
        ):
            before, this = variables.here("(chunk - 1)"), variables.here("chunk")
            assign(printer, this, combine(printer, self.combiner, before, this))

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
