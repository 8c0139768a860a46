"""Keeps the notes on a graph's loops, and works out why those that are left stayed unrolled."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import fx

from ...compat.tracing import InstructionTranslator
from ..dynamo_nodes import name_of, value_of
from .large_trips import FEW_AND_LARGE
from .notes import FEWEST_TRIPS, LONG, ROLLED, UNROLLED, Note, loop_around, warn_if_long
from .signatures import can_be_in_a_body, depends_on_data, type_of

_LAYERS = "each trip reads tensors of its own, as layers do"
_SHORT = "it is too short to gain"


def not_traced_once(speculation_log: object) -> dict[tuple[str, int], str]:
    """Why Dynamo unrolled the loop at a line. Its log lasts when it starts a frame again."""
    return vars(speculation_log).setdefault("subgraph_lower_unrolled", {})  # type: ignore[no-any-return]


class _Line(NamedTuple):
    """The nodes that one line of the source left in the graph."""

    trace: str
    trips: int
    why: str


class LoopNotes:
    """Reading the source to find a loop's line takes time, so that waits until someone asks."""

    def __init__(self) -> None:
        try:
            self._not_traced_once = not_traced_once(
                InstructionTranslator.current_tx().speculation_log
            )
        except AttributeError:  # Something other than Dynamo made the graph.
            self._not_traced_once = {}
        self._kept: list[Note] = []
        self._lines: list[_Line] = []

    def __iter__(self) -> Iterator[Note]:
        for note in self._kept:
            if note.became == ROLLED and (why := self._not_traced_once.get((note.file, note.line))):
                note.why = f"not traced once, as {why}"
            yield note
        yield from self._unrolled(self._lines)

    def add(self, note: Note | None) -> None:
        self._kept += filter(None, [note])

    def add_leftovers(
        self, graph: fx.Graph, before: Mapping[str | None, int], reasons: Mapping[str | None, str]
    ) -> None:
        by_line = collections.defaultdict(list)
        for node in graph.nodes:
            if node.op.startswith("call") and node.stack_trace and before[node.stack_trace] > 1:
                by_line[node.stack_trace, node.target].append(node)
        lines = [
            _Line(trace, len(nodes), reasons.get(trace) or _why(nodes))
            for (trace, _), nodes in by_line.items()
            if len(nodes) > 1 and name_of(nodes[0]) not in ("getitem", "clone")
        ]
        self._lines += lines
        is_meant = any(x.why in (_LAYERS, FEW_AND_LARGE) and x.trips >= LONG for x in lines)
        if not is_meant and any(line.trips >= LONG for line in lines):
            for note in self._unrolled(lines):
                warn_if_long(note)

    def _unrolled(self, lines: Sequence[_Line]) -> Iterator[Note]:
        by_loop = collections.defaultdict(list)
        for line in lines:
            by_loop[loop_around([line.trace])].append(line)
        kept = {(note.file, note.line) for note in self._kept}
        for place, found in by_loop.items():
            # A line may hold an operator twice, and may run in only some of the trips.
            trips = collections.Counter(line.trips for line in found).most_common(1)[0][0]
            if place and (place not in kept or trips >= FEWEST_TRIPS):
                whys = [line.why for line in found if line.why] or ["its trips differ"]
                yield Note(*place, trips, UNROLLED, whys[0] if trips >= FEWEST_TRIPS else _SHORT)


def _why(nodes: Sequence[fx.Node]) -> str:
    if len(nodes) < FEWEST_TRIPS:
        return ""
    inputs = {x for node in nodes for x in node.all_input_nodes if x.op == "placeholder"}
    if len(inputs) >= FEWEST_TRIPS:
        return _LAYERS
    if not can_be_in_a_body(nodes[0]):
        name = name_of(nodes[0]) or nodes[0].name
        return f"it calls {name}, which has an effect that a loop cannot carry"
    if depends_on_data(nodes[0]):
        return "it reads a number or a size from a tensor's values"
    types = {type_of([*map(value_of, [node, *node.all_input_nodes])]) for node in nodes}
    if len(types) >= FEWEST_TRIPS // 2:
        return "its shapes change from trip to trip"
    return ""
