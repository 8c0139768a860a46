"""Moves elementwise work on whole sequences into the Python loop that reads or fills them.

Mamba's reference code makes `[batch, time, width, state]` tensors before its loop, from much
smaller ones. Made row by row in the loop, they are never stored, nor are their gradients.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...ir import leaves
from ...lowering.nodes import size_hint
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
from ..windows import Axes, elements, is_pointwise, windows_of
from .bodies import Opened, new_like
from .loop import joined
from .signatures import MODES, can_be_in_a_body
from .stacks import loops_in

_NARROWEST = 256  # Elements in a row. With fewer, the work fills vectors better outside the loop.
_VIEWS = ("getitem", "unsqueeze", "transpose", "permute", "movedim")
_ROWS = ("select", "getitem")


def fuse_into_loops(root: fx.GraphModule, context: Context) -> None:
    for graph in dict.fromkeys(loop.graph for loop in loops_in(root)):
        fusion = _Fusion(graph)
        while any(map(fusion.push_in, graph.nodes)) or any(map(fusion.pull_in, graph.nodes)):
            pass
    for loop in loops_in(root):
        subgraph_of(loop.args[0]).recompile()


def _row_axis(user: fx.Node, base: fx.Node) -> tuple[int, Any] | None:
    """The axis and the index, if `user` is `base[:, t]` or the like."""
    if name_of(user) not in _ROWS or user.args[0] is not base or user.kwargs:
        return None
    rank = value_of(base).dim()
    if name_of(user) == "select":
        items: list[Any] = [*[slice(None)] * (user.args[1] % rank), user.args[2]]  # type: ignore
    else:
        items = list(user.args[1]) if isinstance(user.args[1], tuple) else [user.args[1]]
    if sum(item is ... for item in items) == 1:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (rank + 1 - len(items))
    others = [(axis, x) for axis, x in enumerate(items) if x != slice(None)]
    is_row = len(others) == 1 and type(value_of(others[0][1])) in (int, torch.SymInt)
    return others[0] if is_row else None


def _never_sums(node: fx.Node) -> bool:
    if name_of(node) == "einsum" and isinstance(node.args[0], str):
        operands, arrow, result = node.args[0].partition("->")
        return bool(arrow) and set(operands) <= set(result + ", ")
    return is_pointwise(node) or name_of(node) in _VIEWS


class _Fusion:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._written = graph, written_storages(graph.nodes)
        self._opened = functools.cache(Opened)

    def _is_free(self, node: fx.Node) -> bool:
        """Whether it gives the same wherever it runs, in the same modes."""
        values = [value_of(x) for x in [node, *node.all_input_nodes]]
        is_pure = can_be_in_a_body(node) and self._written.isdisjoint(map(storage_of, values))
        return (
            is_pure
            and isinstance(values[0], Tensor)
            and "get_attr" not in (x.op for x in node.all_input_nodes)
        )

    def _keeps_modes(self, first: fx.Node, last: fx.Node) -> bool:
        while first is not last:
            inner = self._opened(first.next).graph.nodes if is_loop(first.next) else ()
            first = first.next
            if first.op == "root" or any(map(_switches, [first, *inner])):
                return False
        return True

    def _cut(self, node: fx.Node, axis: int) -> Axes | None:
        """How to cut its operands for a row of it."""
        if not node.op.startswith("call") or not self._is_free(node) or not _never_sums(node):
            return None
        ways = windows_of(node, {}, size_hint(value_of(node).size(axis)))
        return next((cut for cut, found in ways if found == axis), None)

    def _least_to_read(self, node: fx.Node, axis: int, depth: int = 8) -> int:
        cut = self._cut(node, axis) if depth else None
        parts = [self._least_to_read(x, at, depth - 1) for x, at in (cut or {}).items()]
        return min(elements(node), sum(parts)) if cut else elements(node)

    def pull_in(self, node: fx.Node) -> bool:
        """Computes each row of `node` where it is read, if only rows are, and that saves memory."""
        loops = [self._opened(user) for user in node.users if is_loop(user)]
        if not loops or not isinstance(value_of(node), Tensor):
            return False
        # A row that is computed is no view of anything, so nobody may be able to tell.
        if any(node in leaves(loop.loop.args[2]) for loop in loops) or self._is_seen(node):
            return False
        readers: list[Any] = [(user, node, None) for user in node.users if not is_loop(user)]
        for loop in loops:
            readers += [(user, loop.captures[node], loop) for user in loop.captures[node].users]
        rows = [_row_axis(user, base) for user, base, _ in readers]
        if not rows or None in rows or len({row[0] for row in rows if row}) > 1:
            return False
        axis = rows[0][0]  # type: ignore[index]
        is_wide = elements(node) >= _NARROWEST * size_hint(value_of(node).size(axis))
        if not is_wide or not (cut := self._cut(node, axis)):
            return False
        reads = sum(self._least_to_read(x, at) for x, at in cut.items())
        is_read_once = all(len(loop.captures[node].users) == 1 for loop in loops) and not loops[1:]
        is_as_cheap = reads <= elements(node) and is_read_once and name_of(node) not in _VIEWS
        gains = reads * 2 <= elements(node) or is_as_cheap
        if not gains or not self._keeps_modes(node, max(node.users)):
            return False
        for (user, _, loop), row in zip(readers, rows):
            with user.graph.inserting_before(user):
                operand = loop.capture if loop else lambda x: x
                made = _on_row(node, user.graph, cut, axis, row[1], operand)  # type: ignore[index]
            user.replace_all_uses_with(made)
            user.graph.erase_node(user)
        for loop in loops:
            loop.release(node)
        self._graph.erase_node(node)
        return True

    def _is_seen(self, node: fx.Node) -> bool:
        """Whether the graph or a loop returns a view of it."""
        graphs = [self._graph, *[self._opened(x).graph for x in node.users if is_loop(x)]]
        results = [x for graph in graphs for x in graph.output_node().all_input_nodes]
        return storage_of(value_of(node)) in map(storage_of, map(value_of, results))

    def push_in(self, whole: fx.Node) -> bool:
        """Applies the one user of a stack of a loop's outputs to each of them instead."""
        is_cat = whole.target is torch.cat and len(whole.args) == 2
        pieces: Any = whole.args[0] if is_cat else [whole]
        stacks = [x for x in pieces if x.target is joined and len(x.users) == 1]
        if len(stacks) != 1 or len(whole.users) != 1 or stacks[0].args[2]:
            return False
        (user,), (rows, dim, _) = whole.users, stacks[0].args
        if rows.target is not operator.getitem or len(rows.users) > 1 or not is_loop(rows.args[0]):
            return False
        loop, dim = self._opened(rows.args[0]), dim % value_of(whole).dim()
        if is_cat and (whole.args[1] % value_of(whole).dim() != dim or not _are_rows(pieces, dim)):
            return False
        kept = [*loop.graph.output_node().all_input_nodes, *leaves(loop.loop.args[2])]
        if not self._written.isdisjoint(storage_of(value_of(x)) for x in kept):
            return False  # A later trip may change a row before it is stacked.
        way = self._way(user, whole, dim)
        if not way or not self._shrinks(user, way[1], elements(whole)):
            return False
        others = [x for x in user.all_input_nodes if x is not whole]
        late = self._to_hoist(others, loop.loop)
        if late is None or not self._keeps_modes(loop.loop.prev, user):
            return False
        for node in sorted(late):
            loop.loop.prepend(node)
        self._push(user, whole, pieces, *way, loop)
        return True

    def _way(self, user: fx.Node, whole: fx.Node, dim: int) -> tuple[Axes, int] | None:
        length = size_hint(value_of(whole).size(dim))
        is_wide = elements(whole) >= _NARROWEST * length
        if not is_wide or not user.op.startswith("call") or not self._is_free(user):
            return None
        return next(iter(windows_of(user, {whole: dim}, length)), None)

    def _shrinks(self, node: fx.Node, axis: int, size: int) -> bool:
        """Whether it, or what it alone feeds, is much smaller than `size`, and a new tensor."""
        is_new = storage_of(value_of(node)) not in map(
            storage_of, map(value_of, node.all_input_nodes)
        )
        if is_new and elements(node) * 4 <= size and value_of(node).is_contiguous():
            return name_of(node) != "linear"
        user = next(iter(node.users)) if len(node.users) == 1 else None
        way = user and self._way(user, node, axis)
        return bool(user and way) and self._shrinks(user, way[1], size)  # type: ignore

    def _to_hoist(self, nodes: list[fx.Node], loop: fx.Node) -> set[fx.Node] | None:
        """Those of them and their operands that come after the loop, if they could come before."""
        late: set[fx.Node] = set()
        for node in nodes:  # The list grows.
            if node is loop or (node > loop and not (self._is_free(node) and _never_sums(node))):
                return None
            if node > loop and node not in late:
                late.add(node)
                nodes += node.all_input_nodes
        return late

    def _push(
        self, user: fx.Node, whole: fx.Node, pieces: Any, cut: Axes, axis: int, loop: Opened
    ) -> None:
        place = next(n for n, piece in enumerate(pieces) if piece.target is joined)
        rows, output = pieces[place].args[0], loop.graph.output_node()
        ys = list(output.args[0])  # type: ignore[arg-type]
        with loop.graph.inserting_before(output):
            index = add_call(user, loop.graph, operator.add, loop.trip, place)
            window = add_call(user, loop.graph, "unsqueeze", ys[rows.args[1]], cut[whole])
            ys[rows.args[1]] = y = _on_row(
                user, loop.graph, cut, axis, index, loop.capture, {whole: window}
            )
        output.args = (tuple(ys),)
        rows.meta["example_value"] = new_like(
            value_of(y), (value_of(rows).size(0), *value_of(y).shape)
        )
        value_of(loop.loop)[rows.args[1]] = value_of(rows)
        with self._graph.inserting_before(user):
            call = functools.partial(add_call, user, self._graph)
            new = []
            for n, piece in enumerate(pieces):
                if n == place:
                    new.append(call(joined, rows, axis, False))
                else:
                    index = n if n < place else n - len(pieces)
                    row = _on_row(user, self._graph, cut, axis, index, lambda x: x, {whole: piece})
                    new.append(call("unsqueeze", row, axis))
            made = call(torch.cat, new, axis) if new[1:] else new[0]
        user.replace_all_uses_with(made)
        for node in dict.fromkeys([user, whole, pieces[place]]):
            self._graph.erase_node(node)


def _switches(node: fx.Node) -> bool:
    is_call = node.op.startswith("call")
    return name_of(node) in MODES or (is_call and not is_loop(node) and not can_be_in_a_body(node))


def _are_rows(pieces: list[fx.Node], dim: int) -> bool:
    singles = [value_of(x) for x in pieces if x.target is not joined]
    is_alike = len({value_of(x).dtype for x in pieces}) == 1
    return (
        is_alike
        and len(singles) == len(pieces) - 1
        and all(str(x.size(dim)) == "1" for x in singles)
    )


def _on_row(
    node: fx.Node,
    graph: fx.Graph,
    cut: Axes,
    axis: int,
    index: Any,
    operand: Callable[[fx.Node], fx.Node],
    windows: dict[fx.Node, fx.Node] | None = None,
) -> fx.Node:
    """Adds to `graph` what gives the row of `node` at `index`, from rows of its operands."""
    given = dict(windows or {})
    for source in (x for x in node.all_input_nodes if x not in given):
        given[source] = operand(source)
        if source in cut:
            row = graph.call_method("select", (given[source], cut[source], index))
            with value_of(source).fake_mode:
                placed(row, node, value_of(source).select(cut[source], 0))
            given[source] = add_call(node, graph, "unsqueeze", row, cut[source])
    copy = graph.node_copy(node, given.__getitem__)
    with value_of(node).fake_mode:
        copy.meta["example_value"] = value_of(node).narrow(axis, 0, 1)
    return add_call(node, graph, "squeeze", copy, axis)  # type: ignore[no-any-return]
