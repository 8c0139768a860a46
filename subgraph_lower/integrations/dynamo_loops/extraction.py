"""Moves the nodes of the trip that stands for many out of Dynamo's graph, into a loop's body."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...frontend.dynamo_nodes import (
    add_call,
    is_loop,
    name_of,
    storage_of,
    value_of,
    written_storages,
)
from ...frontend.python_loops.bodies import Body
from ...frontend.python_loops.notes import Note, Unrollable
from ...frontend.python_loops.numbers import changing_positions
from ...frontend.python_loops.signatures import (
    arguments_of,
    can_be_in_a_body,
    depends_on_data,
)
from .first_trip import is_number


class _Root:
    """Dynamo's graph so far, as much of a graph module as a `Body` needs."""

    def __init__(self, output: Any) -> None:
        self.graph, self.add_submodule = output.graph, output.nn_modules.__setitem__
        vars(self).update(output.nn_modules)


def extract(
    output: Any,
    nodes: Sequence[fx.Node],
    trip: fx.Node,
    count: Any,
    carries: dict[fx.Node, tuple[fx.Node, fx.Node]],
    ys: Sequence[fx.Node],
    note: Note,
    takes_first_trip: bool,
) -> tuple[list[fx.Node], list[fx.Node]]:
    """Returns the last carries and the stacks. `carries` has each one's first and next value."""
    body = Body(_Root(output))
    copies = {node: body.carry(first) for node, (first, _) in carries.items()}
    copies[trip] = add_call(trip, body.graph, operator.sub, body.trip, int(takes_first_trip))
    inside = lambda x: (copies.get(x) or body.capture(x)) if isinstance(x, fx.Node) else x
    numbers = {trip}
    written = written_storages([*nodes, *[x for node in nodes for x in node.all_input_nodes]])
    for node in nodes:
        is_fixed = copies.keys().isdisjoint(node.all_input_nodes)
        if depends_on_data(node):
            is_fixed &= written.isdisjoint(storage_of(value_of(x)) for x in node.all_input_nodes)
        # Dynamo keeps the sizes and the floats that it has read, and may use them after the loop.
        if (
            node in copies
            or node.op in ("get_attr", "placeholder")
            or (is_number(node) and is_fixed)
        ):
            continue
        is_arithmetic = is_number(node) and all(map(is_number, node.all_input_nodes))
        if is_arithmetic and not numbers.isdisjoint(node.all_input_nodes):
            numbers.add(node)
        else:
            _check(node, numbers)
        copies[node] = body.copy(node, list(map(inside, arguments_of(node))))
    for node in reversed([node for node in nodes if node in numbers and node is not trip]):
        if not copies[node].users:  # Python has branched on it.
            body.graph.erase_node(copies[node])
    nexts = [inside(following) for _, following in carries.values()]
    loop, lasts, stacks = body.finish(count, nexts, list(map(inside, ys)), note)
    loop.meta["written"] = written_storages(copies)
    for last, (_, following) in zip(lasts, carries.values()):
        last.meta["example_value"] = without_offset(value_of(following))
    for node in reversed([node for node in nodes if node in copies]):
        output.graph.erase_node(node)
    return lasts, stacks


def _check(node: fx.Node, numbers: set[fx.Node]) -> None:
    """Dynamo may have guessed wherever an unknown number went, so it goes to known places only."""
    name = name_of(node) or node.name
    if not can_be_in_a_body(node):
        raise Unrollable(f"it calls {name}, which has an effect that a loop cannot carry")
    if depends_on_data(node):
        raise Unrollable("a size in it depends on its index, or on a tensor's values")
    given: list[Any] = []
    fixed = [x for n, x in enumerate(node.args) if n not in changing_positions(node)]
    fx.map_arg((fixed[:3] if is_loop(node) else fixed, node.kwargs), given.append)  # type: ignore
    if not numbers.isdisjoint(given):
        raise Unrollable(f"{name} takes a number that changes with the trip")


def without_offset(value: Any) -> Any:
    """The place of `x[t]` in memory is of no use to anyone, and nothing defines it later."""
    offset = value.storage_offset()
    if isinstance(offset, int) or not free_unbacked_symbols(offset):
        return value
    with value.fake_mode, torch.enable_grad():
        return value.as_strided(value.shape, value.stride(), 0)
