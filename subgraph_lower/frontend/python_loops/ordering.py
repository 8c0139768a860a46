"""Puts each view that a trip reads into that trip, so that all trips have the same nodes.

For `for row in x` Dynamo takes all the rows before the first trip, and it drops the results of a
call that a trip does not use.
"""

from __future__ import annotations

import collections
import itertools
import operator
from typing import Any

from torch import Tensor, fx

from ..dynamo_nodes import changes_metadata, name_of, placed, value_of
from .notes import FEWEST_TRIPS
from .signatures import MODES, arguments_of, is_item

IS_ROW_COPY = "subgraph_lower_row_copy"  # marks a copy of a row of a stack, which nothing changes
_SPLITS = ("unbind", "split", "chunk")


def order_by_trip(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if isinstance(value_of(node), (list, tuple)) and node.users:
            _index_directly(node) if _is_long_split(node) else _take_all_items(node)
    position, eras = {node: n for n, node in enumerate(graph.nodes)}, _eras(graph)
    movable = [node for node in graph.nodes if node.meta.get(IS_ROW_COPY)]
    for base in [node for node in graph.nodes if len(node.users) >= FEWEST_TRIPS]:
        rows = [user for user in base.users if _is_row_of(base, user)]
        movable += rows if len(rows) >= FEWEST_TRIPS else []
    moved: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)  # to just ahead of the key
    for row in sorted(movable, key=position.__getitem__):
        if (place := min(row.users, key=position.__getitem__, default=None)) is None:
            graph.erase_node(row)
            continue
        while eras[place] != eras[row]:
            place = place.prev
        moved[place] += [row] * (place is not row)

    def take_rows(node: fx.Node) -> None:
        ahead = [x for x in node.all_input_nodes if x in moved[node]] + moved[node]
        for row in dict.fromkeys(ahead):
            node.prepend(row)
            take_rows(row)

    rows = list(itertools.chain(*moved.values()))
    for node in moved.keys() - set(rows):
        take_rows(node)


def _eras(graph: fx.Graph) -> dict[fx.Node, tuple[int, bool]]:
    """Equal for places at which a view would be the same: its base's shape and the modes are."""
    switches = [node for node in graph.nodes if name_of(node) == "_set_grad_enabled"]
    # Dynamo records only changes, so the first tells the mode that the graph starts in.
    eras, era = {}, (0, bool(switches) and not switches[0].args[0])
    for node in graph.nodes:
        eras[node] = era
        if name_of(node) == "_set_grad_enabled":
            era = era[0], bool(node.args[0])
        elif changes_metadata(node) or (value_of(node) is None and _may_switch(node)):
            era = era[0] + 1, era[1]
    return eras


def _may_switch(node: fx.Node) -> bool:
    return node.op.startswith("call") and name_of(node) not in (*MODES, "setitem")


def _is_row_of(base: fx.Node, node: fx.Node) -> bool:
    if name_of(node) not in ("getitem", "select", "narrow") or node.args[0] is not base:
        return False
    index = arguments_of(node)[1:]
    is_basic = all(x is None or x is ... or type(x) is int for x in index)
    has_list = any(isinstance(x, list) for x in itertools.chain(node.args, _items(node.args[1])))
    return isinstance(value_of(base), Tensor) and is_basic and not has_list


def _items(index: object) -> tuple[object, ...]:
    return index if isinstance(index, tuple) else ()


def _is_long_split(node: fx.Node) -> bool:
    is_long = name_of(node) in _SPLITS and len(value_of(node)) >= FEWEST_TRIPS
    axis = _axis(node) if is_long else None
    if not isinstance(axis, int) or not node.args or not all(map(is_item, node.users)):
        return False
    return name_of(node) == "unbind" or all(type(x.size(axis)) is int for x in value_of(node))


def _axis(node: fx.Node) -> object:
    at = 1 if name_of(node) == "unbind" else 2
    return (
        node.args[at] if len(node.args) > at else node.kwargs.get("dim", node.kwargs.get("axis", 0))
    )


def _index_directly(split: fx.Node) -> None:
    graph, axis, parts = split.graph, _axis(split), value_of(split)
    is_unbind = name_of(split) == "unbind"
    starts = [0, *itertools.accumulate(1 if is_unbind else x.size(axis) for x in parts)]
    for item in list(split.users):
        n: Any = item.args[1] % len(parts)  # type: ignore[operator]
        where = (n,) if is_unbind else (starts[n], starts[n + 1] - starts[n])
        with graph.inserting_before(split):
            args: Any = split.args[0], axis, *where
            row = graph.call_method("select" if is_unbind else "narrow", args)
        item.replace_all_uses_with(placed(row, split, value_of(item)))
        graph.erase_node(item)
    graph.erase_node(split)


def _take_all_items(node: fx.Node) -> None:
    items, values = [user for user in node.users if is_item(user)], value_of(node)
    taken = {item.args[1]: item for item in items}
    if not items or len(taken) < len(items) or not all(isinstance(x, Tensor) for x in values):
        return
    for n in reversed(range(len(values))):
        if n not in taken:
            with node.graph.inserting_after(node):
                item = node.graph.call_function(operator.getitem, (node, n))
            taken[n] = placed(item, node, values[n])
        node.append(taken[n])
        taken[n].stack_trace = node.stack_trace
