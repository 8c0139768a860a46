"""Rolls up again the loops that Dynamo has unrolled."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ..dynamo_nodes import (
    add_call,
    is_loop,
    name_of,
    placed,
    storage_of,
    subgraph_of,
    value_of,
    written_storages,
)
from ..rewrites.context import Context
from .bodies import Body
from .large_trips import FEW_AND_LARGE, are_few_and_large
from .loop import joined
from .notes import (
    FEWEST_TRIPS,
    ROLLED,
    TAKES_A_GRADIENT,
    Note,
    Unrollable,
    first_frame,
    loop_around,
)
from .numbers import at_trip
from .ordering import IS_ROW_COPY, order_by_trip
from .repeats import repeats
from .signatures import Signatures, arguments_of
from .trips import Order, Proof, is_join, join_axis, prove

_FEWEST_NODES = 24
_FEWEST_NODES_WITHIN = 160  # A short loop within a loop is faster as straight code.
_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def roll_loops(module: fx.GraphModule, context: Context) -> None:
    # The derivative of a loop has no derivative itself, as that of its trips has.
    if not module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        _roll_within(module, context, is_body=False)
    else:
        lines = _calls_by_line(module.graph)
        context.loops.add_leftovers(module.graph, lines, dict.fromkeys(lines, TAKES_A_GRADIENT))
        for loop in filter(is_loop, module.graph.nodes):  # It comes after the last such call.
            context.loops.add(Note.of(subgraph_of(loop.args[0])))


def _calls_by_line(graph: fx.Graph) -> collections.Counter[str | None]:
    return collections.Counter(node.stack_trace for node in graph.nodes if node.op[:4] == "call")


def _roll_within(module: fx.GraphModule, context: Context, is_body: bool) -> None:
    graph = module.graph
    lines = _calls_by_line(graph)
    reasons: dict[str | None, str] = {}
    if max(lines.values(), default=0) >= FEWEST_TRIPS:
        order_by_trip(graph)
        signatures = Signatures(is_body)
        while proof := _next_loop(graph, signatures, is_body, reasons):
            _Roller(module, proof).roll()
            order_by_trip(graph)
            signatures.clear()
        _remove_unused_subgraphs(module)
    context.loops.add_leftovers(graph, lines, reasons)
    for node in list(graph.nodes):
        if is_loop(node) or node.target is _CHECKPOINT:
            inner = subgraph_of(node.args[0])
            context.loops.add(Note.of(inner))
            _roll_within(inner, context, is_body or is_loop(node))
            inner.recompile()


def _next_loop(
    graph: fx.Graph, signatures: Signatures, is_body: bool, reasons: dict[str | None, str]
) -> Proof | None:
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    found = repeats([signatures[node] for node in nodes], FEWEST_TRIPS)
    order = functools.cache(lambda: Order(graph, written_storages(graph.nodes)))
    fewest = _FEWEST_NODES_WITHIN if is_body else _FEWEST_NODES
    for repeat in found:
        first = nodes[repeat.start : repeat.start + repeat.period]
        computes = any(
            name_of(node) not in ("getitem", "select", "narrow", "clone") for node in first
        )
        if computes and repeat.stop - repeat.start >= fewest:
            try:
                if not is_body and are_few_and_large(first, repeat.count):
                    raise Unrollable(FEW_AND_LARGE)
                return prove(order(), repeat)
            except Unrollable as reason:
                reasons |= {node.stack_trace: str(reason) for node in first} | reasons
    return None


def _remove_unused_subgraphs(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="get_attr", sort=False):
        if not node.users:
            module.graph.erase_node(node)
    named = {node.target for node in module.graph.find_nodes(op="get_attr", sort=False)}
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule) and name not in named:
            delattr(module, name)


class _Roller:
    """Replaces proved trips by one `python_loop`."""

    def __init__(self, module: fx.GraphModule, proof: Proof) -> None:
        self._module, self._proof, self._trips = module, proof, proof.trips
        self._body = Body(module)
        self._copies: list[fx.Node] = []
        # A carry is known by the place that it comes from, and by what the first trips get for it.
        self._carries: dict[tuple[int, tuple[fx.Node, ...]], fx.Node] = {}
        self._numbers: dict[str, fx.Node] = {}

    def roll(self) -> None:
        trips, body, graph = self._trips, self._body, self._module.graph
        distances = iter(self._proof.wiring)
        for place in range(trips.period):
            self._copy(place, distances)
        nexts = [
            self._carries[place, firsts[1:]] if firsts[1:] else self._copies[place]
            for place, firsts in self._carries
        ]
        stacked, nodes = sorted(self._proof.stacked), trips.order.nodes[trips.start : trips.stop]
        traces = [node.stack_trace or "" for node in trips.nodes(0) if name_of(node) != "getitem"]
        note = Note(*loop_around(traces) or first_frame(traces[0]), trips.count, ROLLED)
        with graph.inserting_after(nodes[-1]):
            after = graph.call_function(operator.pos)  # New nodes go ahead of it, in order.
        with graph.inserting_before(after):
            ys = [self._copies[place] for place in stacked]
            loop, lasts, stacks = body.finish(trips.count, nexts, ys, note)
            loop.meta["written"] = written_storages(nodes)
            self._lasts = {
                trips.node(trips.count - len(firsts), place): last
                for (place, firsts), last in zip(self._carries, lasts)
            }
            self._rows = {
                trips.node(trip, place): (stack, trip)
                for place, stack in zip(stacked, stacks)
                for trip in range(trips.count)
            }
            self._changed = {  # Whatever is done to them after the loop, a later stack must see.
                node
                for node in self._rows
                if storage_of(value_of(node)) in trips.order.written
                and not all(map(is_join, trips.later_users(node)))
            }
            users = [user for node in self._rows for user in trips.later_users(node)]
            for join in filter(is_join, dict.fromkeys(users)):
                self._join_stacks(join)
            for node in [*self._lasts, *self._rows]:
                if later := trips.later_users(node):
                    node.replace_all_uses_with(self._alone(node), set(later).__contains__)
        for node in [after, *reversed(nodes)]:
            graph.erase_node(node)

    def _copy(self, place: int, distances: Iterator[int]) -> None:
        trips = self._trips
        nodes = [trips.node(trip, place) for trip in range(trips.count)]
        leaves = []
        for column in zip(*map(arguments_of, nodes)):
            if not isinstance(column[0], fx.Node):
                leaves.append(self._number(column, nodes[0]))
            elif column[0].op == "get_attr" or not (distance := next(distances)):
                leaves.append(self._body.capture(column[0]))
            else:
                back, source = divmod(place - distance, trips.period)
                leaves.append(self._carry(source, column[:-back]) if back else self._copies[source])
        self._copies.append(self._body.copy(nodes[0], leaves))

    def _carry(self, place: int, firsts: tuple[fx.Node, ...]) -> fx.Node:
        """The value at `place` from as many trips back as there are `firsts`."""
        if (place, firsts) not in self._carries:
            if firsts[1:]:
                self._carry(place, firsts[1:])
            self._carries[place, firsts] = self._body.carry(firsts[0])
        return self._carries[place, firsts]

    def _number(self, column: Sequence[Any], like: fx.Node) -> Any:
        if type(column[0]) not in (int, float) or len(set(map(repr, column))) == 1:
            return column[0]
        if (key := repr(column)) not in self._numbers:
            steps = set(map(operator.sub, column[1:], column))
            call = lambda *args: add_call(like, self._body.graph, *args)
            if isinstance(column[0], int) and len(steps) == 1:
                number, step = self._body.trip, steps.pop()
                number = number if step == 1 else call(operator.mul, number, step)
                self._numbers[key] = call(operator.add, number, column[0]) if column[0] else number
            else:
                self._numbers[key] = call(at_trip, tuple(column), self._body.trip)
        return self._numbers[key]

    def _alone(self, node: fx.Node) -> fx.Node:
        """One trip's value, in memory of its own."""
        if node not in self._lasts:
            row = add_call(node, node.graph, operator.getitem, *self._rows[node])
            self._lasts[node] = add_call(node, node.graph, "clone", row)
            self._lasts[node].meta[IS_ROW_COPY] = True
        self._lasts[node].meta["example_value"] = value_of(node)
        return self._lasts[node]

    def _join_stacks(self, join: fx.Node) -> None:
        """Has a `stack` or a `cat` of many trips' values take them from the loop's stacks."""
        graph = join.graph
        runs: list[Any] = []  # nodes, and for a run of rows its stack and their numbers
        joined_parts: Any = join.args[0]
        for part in joined_parts:
            stack, trip = self._rows.get(part, (None, 0))
            is_changed = part in self._changed
            last = runs[-1] if runs and isinstance(runs[-1], tuple) else (None, [])
            if stack is None or is_changed:
                runs.append(part)
            elif last[0] is stack and abs(trip - last[1][-1]) == 1 and trip not in last[1][-2:]:
                last[1].append(trip)
            else:
                runs.append((stack, [trip]))
        with graph.inserting_before(join):
            call = lambda *args: add_call(join, graph, *args)
            flatten = name_of(join) != "stack"
            parts = [self._part(run, call, join_axis(join), flatten) for run in runs]
            whole = call(torch.cat, parts, join_axis(join)) if parts[1:] else parts[0]
        join.replace_all_uses_with(placed(whole, join, value_of(join)))
        graph.erase_node(join)

    def _part(self, run: Any, call: Any, axis: int, flatten: bool) -> fx.Node:
        if isinstance(run, fx.Node):
            return run if flatten else call("unsqueeze", run, axis)  # type: ignore[no-any-return]
        rows, trips = run
        if len(trips) < self._trips.count:
            rows = call("narrow", rows, 0, min(trips), len(trips))
        return call(joined, call("flip", rows, 0) if trips[0] > trips[-1] else rows, axis, flatten)  # type: ignore[no-any-return]
