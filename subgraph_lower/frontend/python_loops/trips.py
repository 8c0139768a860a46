"""Proves that stretches of nodes with equal signatures are the trips of one loop.

That holds if each operand of each node is, in all trips, either one and the same node from before
the loop, or the node a fixed distance back. Where that distance leads out of the loop, in the first
trips, any tensor of the right type will do: it is a first carry.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ir import leaves
from ..dynamo_nodes import name_of, storage_of, value_of
from .notes import FEWEST_TRIPS, Unrollable
from .repeats import Repeat, repeats
from .signatures import SYMBOLS, type_of

_FARTHEST = 8  # trips back
_SAME = 0  # as the distance of an operand that is the same node in every trip


class Order:
    """The calls of a graph, in order, and what shares memory."""

    def __init__(self, graph: fx.Graph, written: set[int | None]) -> None:
        self.nodes = [node for node in graph.nodes if node.op.startswith("call")]
        self.position = {node: n for n, node in enumerate(self.nodes)}
        self.position[graph.output_node()] = len(self.nodes)
        self.written = written
        self.returned = {storage_of(value_of(x)) for x in graph.output_node().all_input_nodes}
        self.makers: dict[int | None, int] = {}  # for each storage, where it first appears
        for node in graph.nodes:
            for value in leaves(value_of(node)):
                self.makers.setdefault(storage_of(value), self.position.get(node, -1))


def _operands(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)  # type: ignore[arg-type]
    return [operand for operand in found if operand.op != "get_attr"]


@dataclasses.dataclass(frozen=True)
class Trips:
    """`count` stretches of `period` nodes."""

    order: Order
    start: int
    count: int
    period: int

    @property
    def stop(self) -> int:
        return self.start + self.count * self.period

    def node(self, trip: int, place: int) -> fx.Node:
        return self.order.nodes[self.start + trip * self.period + place]

    def nodes(self, trip: int) -> list[fx.Node]:
        return [self.node(trip, place) for place in range(self.period)]

    def part(self, first: int, count: int) -> Trips:
        return Trips(self.order, self.start + first * self.period, count, self.period)

    def later_users(self, node: fx.Node) -> list[fx.Node]:
        return [
            user for user in node.users if self.order.position.get(user, self.stop) >= self.stop
        ]

    def wiring(self, trip: int) -> tuple[int | None, ...]:
        """For each operand, its distance if that is the same in this trip and the next."""
        position, found = self.order.position, []
        for place in range(self.period):
            node, following = self.node(trip, place), self.node(trip + 1, place)
            for ours, theirs in zip(_operands(node), _operands(following), strict=True):
                at = position.get(ours, -1)
                is_kept = at >= 0 and position.get(theirs) == at + self.period
                is_kept = is_kept and position[node] - at <= _FARTHEST * self.period
                found.append(_SAME if ours is theirs else position[node] - at if is_kept else None)
        return tuple(found)

    def columns(self, trips: int) -> Iterator[tuple[int, tuple[fx.Node, ...]]]:
        """Each operand in the first trips, with the place of the node that reads it."""
        for place in range(self.period):
            rows = [_operands(self.node(trip, place)) for trip in range(min(trips, self.count))]
            yield from ((place, column) for column in zip(*rows))

    def starts_well(self, wiring: Sequence[Any]) -> bool:
        """Whether its first trips follow a wiring that the others are known to have."""
        position = self.order.position
        for distance, (place, column) in zip(wiring, self.columns(_FARTHEST + 2)):
            for trip, operand in enumerate(column):
                at = self.start + trip * self.period + place - distance
                is_outside = position.get(operand, -1) < self.start
                if distance == _SAME:
                    fits = is_outside and operand is column[-1]
                elif at >= self.start:
                    fits = position.get(operand) == at
                else:
                    carried = value_of(self.node(0, (place - distance) % self.period))
                    fits = is_outside and type_of(value_of(operand)) == type_of(carried)
                if not fits:
                    return False
        return True

    def depths(self, wiring: Sequence[Any]) -> dict[int, int]:
        """For each node of the body that later trips read, how many trips later at most."""
        found: dict[int, int] = {}
        for distance, (place, _) in zip(wiring, self.columns(1)):
            if distance > place:
                back, source = divmod(place - distance, self.period)
                found[source] = max(found.get(source, 0), -back)
        return found

    def leaving(self, trip: int) -> frozenset[int]:
        """The places of this trip's nodes that are read after the loop."""
        return frozenset(n for n in range(self.period) if self.later_users(self.node(trip, n)))


@dataclasses.dataclass(frozen=True)
class Proof:
    trips: Trips
    wiring: tuple[Any, ...]
    depths: Mapping[int, int]
    stacked: frozenset[int]  # the places whose values are read after the loop, from every trip


def prove(order: Order, repeat: Repeat) -> Proof:
    """The longest loop within a repeat. Its trips may start where that does, or end with it."""
    proofs, reason = [], None
    spare = (repeat.stop - repeat.start) % repeat.period
    for start in dict.fromkeys([repeat.start + spare, repeat.start]):
        try:
            proofs.append(_prove(Trips(order, start, repeat.count, repeat.period)))
        except Unrollable as error:
            reason = reason or error
    if not proofs:
        raise reason  # type: ignore[misc]
    return max(proofs, key=lambda x: (x.trips.stop - x.trips.start, -len(x.depths)))


def _prove(trips: Trips) -> Proof:
    wirings = [trips.wiring(trip) for trip in range(trips.count - 1)]
    first, length = _longest_run([None if None in wiring else wiring for wiring in wirings])
    if 2 * length < len(wirings) and (coarser := _coarser(trips, wirings)):
        return coarser
    if not length:
        raise Unrollable("each trip reads tensors of its own, as layers do")
    wiring, last = wirings[first], first + length
    starts = range(max(first - _FARTHEST, 0), last - FEWEST_TRIPS + 2)
    parts = (trips.part(n, last + 1 - n) for n in starts[: 2 * _FARTHEST + 1])
    if not (wired := next((part for part in parts if part.starts_well(wiring)), None)):
        raise Unrollable("its trips do not read the same things for long enough")

    depths = wired.depths(wiring)
    leaving = [wired.leaving(trip) for trip in range(wired.count)]
    for trip in range(max(wired.count - _FARTHEST, 1), wired.count):
        carried = {place for place, depth in depths.items() if trip + depth >= wired.count}
        leaving[trip] = (leaving[trip] - carried) | (leaving[trip - 1] & carried)
    first, length = _longest_run(leaving)
    if 2 * length < wired.count and (coarser := _coarser(wired, leaving)):
        return coarser
    if length < FEWEST_TRIPS or not wired.part(first, length).starts_well(wiring):
        raise Unrollable("its results are kept from some trips and not from others")
    proof = Proof(wired.part(first, length), wiring, depths, leaving[first])
    _check_values(proof)
    return proof


def _longest_run(items: Sequence[Hashable]) -> tuple[int, int]:
    """Where the most equal items in a row start, and how many they are. None equals nothing."""
    best, start = (0, 0), 0
    for item, group in itertools.groupby(items):
        length = len(list(group))
        best = (start, length) if item is not None and length > best[1] else best
        start += length
    return best


def _coarser(trips: Trips, kinds: Sequence[Hashable]) -> Proof | None:
    """A loop that takes several trips at a time, if they come in a pattern."""
    for pattern in repeats(kinds, FEWEST_TRIPS - 1):
        if pattern.period > 1 and trips.count // pattern.period >= FEWEST_TRIPS:
            return prove(
                trips.order, Repeat(trips.start, trips.stop, trips.period * pattern.period)
            )
    return None


def _check_values(proof: Proof) -> None:
    """Only tensors can pass between trips or leave, and a stack holds copies of them."""
    trips, order = proof.trips, proof.trips.order
    if not all(
        isinstance(value_of(trips.node(0, n)), Tensor) for n in {*proof.depths, *proof.stacked}
    ):
        raise Unrollable("something other than a tensor passes from one trip to the next")
    for distance, (_, column) in zip(proof.wiring, trips.columns(1)):
        if distance == _SAME and not isinstance(value_of(column[0]), (Tensor, int, *SYMBOLS)):
            raise Unrollable("it reads something that is neither a tensor nor a number")
    left = [node for node in order.nodes[trips.start : trips.stop] if trips.later_users(node)]
    sharing = collections.Counter(storage_of(value_of(node)) for node in left)
    for node in left:
        trip, place = divmod(order.position[node] - trips.start, trips.period)
        storage = storage_of(value_of(node))
        is_own = (
            order.makers[storage] >= trips.start + trip * trips.period and sharing[storage] == 1
        )
        is_only_joined = all(map(is_join, trips.later_users(node)))
        is_unseen = storage not in order.written and (
            is_only_joined or storage not in order.returned
        )
        keeps_layout = is_only_joined or value_of(node).is_contiguous()
        if place in proof.stacked and not (keeps_layout and (is_own or is_unseen)):
            raise Unrollable("it keeps views, which a stack of copies cannot stand for")


def is_join(node: fx.Node) -> bool:
    """Whether it is a plain `stack` or `cat`, into a contiguous result."""
    if node.target not in (torch.stack, torch.cat, torch.concat) or set(node.kwargs) - {"dim"}:
        return False
    parts = node.args[0] if node.args else None
    if not isinstance(parts, (list, tuple)) or type(join_axis(node)) is not int:
        return False
    rank = value_of(node).dim() - (name_of(node) == "stack")
    return value_of(node).is_contiguous() and all(value_of(x).dim() == rank for x in parts)


def join_axis(node: fx.Node) -> Any:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
