"""Which nodes of an unrolled graph could be the same node of a loop's body.

Equal signatures mean the same operation, from the same line, with the same constants and a result
of the same type. They say nothing of which nodes it reads, nor of the numbers that may change.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...compat.tracing import FakeTensor
from ...ir import leaves
from ..dynamo_nodes import changes_metadata, name_of, subgraph_of, value_of
from .numbers import changing_positions

MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BY_VALUE = (str, bool, type(None), type(...), torch.dtype, torch.device, torch.memory_format)

Key = Any  # hashable


def can_be_in_a_body(node: fx.Node) -> bool:
    """Whether it only computes values, writes to tensors or switches a mode."""
    if node.op not in ("call_function", "call_method") or changes_metadata(node):
        return False
    if name_of(node) in (*MODES, "setitem"):
        return True
    values = [each for each in leaves(value_of(node)) if each is not None]
    return bool(values) and all(map(_is_plain, values))


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) is FakeTensor and value.layout == torch.strided
    return is_tensor or isinstance(value, (int, float, *SYMBOLS))


def depends_on_data(node: fx.Node) -> bool:
    """Whether it is a number or has a size that only the data can tell."""
    values = [x for x in leaves(value_of(node)) if isinstance(x, (Tensor, *SYMBOLS))]
    sizes = [n for x in values for n in (x.shape if isinstance(x, Tensor) else [x])]
    return any(free_unbacked_symbols(n) for n in sizes if isinstance(n, SYMBOLS))


def type_of(value: Any) -> Key:
    if isinstance(value, Tensor):
        sizes = tuple(n if isinstance(n, int) else n.node.expr for n in value.shape)
        return value.dtype, value.device, sizes
    return tuple(map(type_of, value)) if isinstance(value, (list, tuple)) else type(value)


def arguments_of(node: fx.Node) -> list[Any]:
    """The leaves of its arguments, in the order in which `fx.node.map_aggregate` meets them."""
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


class Signatures(dict[fx.Node, int]):
    """Each node's signature, as a number."""

    def __init__(self, is_in_a_body: bool) -> None:
        super().__init__()
        self._numbers: dict[Key, int] = {}
        self._is_in_a_body = is_in_a_body

    def __missing__(self, node: fx.Node) -> int:
        key: Key = node
        is_of_the_trip = self._is_in_a_body and isinstance(value_of(node), SYMBOLS)
        if can_be_in_a_body(node) and (is_of_the_trip or not depends_on_data(node)):
            key = self._call(node, changing_positions(node), None), node.stack_trace
        self[node] = self._numbers.setdefault(key, len(self._numbers))
        return self[node]

    def exact(self, node: fx.Node, names: dict[Any, int]) -> Key:
        """With every number as it is, and with these names for the nodes that it reads."""
        return self._call(node, (), names)

    def _call(self, node: fx.Node, free: tuple[int, ...], names: dict[Any, int] | None) -> Key:
        args = tuple(self._argument(x, n in free, names) for n, x in enumerate(node.args))
        kwargs = self._argument(node.kwargs, False, names)
        return node.op, node.target, args, kwargs, type_of(value_of(node))

    def _argument(self, x: Any, is_free: bool, names: dict[Any, int] | None) -> Key:
        if isinstance(x, fx.Node):
            if x.op == "get_attr":
                return self.of_attribute(subgraph_of(x))
            # Layers differ in nothing but their weights.
            is_weight = x.op == "placeholder" and isinstance(value_of(x), torch.nn.Parameter)
            return names[x] if names else x if is_weight else fx.Node
        if isinstance(x, (list, tuple, slice)):
            items = (x.start, x.stop, x.step) if isinstance(x, slice) else x
            return type(x), *[self._argument(item, is_free, names) for item in items]
        if isinstance(x, dict):
            return dict, *[(key, self._argument(item, False, names)) for key, item in x.items()]
        if type(x) in (int, float, complex):
            fits = isinstance(x, float) or (isinstance(x, int) and abs(x) < 2**53)
            return type(x) if is_free and fits else (type(x), repr(x))
        return (type(x), x) if isinstance(x, _BY_VALUE) else ("object", id(x))

    def of_attribute(self, attribute: Any) -> Key:
        """Dynamo makes new subgraphs in every trip, so they count by what they hold."""
        if not isinstance(attribute, fx.GraphModule):
            return "object", id(attribute)
        nodes = [node for node in attribute.graph.nodes if node.op != "get_attr"]
        names = {node: n for n, node in enumerate(nodes)}
        key = tuple(node.op if node.op == "placeholder" else self._call(node, (), names)
                    for node in nodes)  # fmt: skip
        return "subgraph", self._numbers.setdefault(key, len(self._numbers))


def is_item(node: fx.Node) -> bool:
    """Whether it takes one of the results of another node."""
    is_indexed = node.target is operator.getitem and isinstance(node.args[1], int)
    return is_indexed and isinstance(value_of(node.args[0]), (list, tuple))
