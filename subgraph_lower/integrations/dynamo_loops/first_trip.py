"""Shows that a loop's first trip did just what its body does, so that the loop can take it over."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ...frontend.dynamo_nodes import value_of
from ...frontend.python_loops.signatures import SYMBOLS, Signatures, type_of

_ALWAYS_DEFINED = (operator.add, operator.sub, operator.mul, operator.neg)


def is_number(node: fx.Node) -> bool:
    return isinstance(value_of(node), (int, float, torch.Size, *SYMBOLS))


def work_among(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if node.op.startswith("call") and not is_number(node)]


class FirstTrip:
    """`twins` has, for each node of the body and each carry, what it was in the first trip."""

    def __init__(
        self, first: Sequence[fx.Node], trip: fx.Node, subgraphs: Mapping[str, Any]
    ) -> None:
        self.nodes, self._trip, self._subgraphs = work_among(first), trip, subgraphs
        self._own, self._signatures = set(self.nodes), Signatures(is_in_a_body=True)
        self.twins: dict[fx.Node, fx.Node] = {}

    def matches(self, body: Sequence[fx.Node], carries: Mapping[fx.Node, Any]) -> bool:
        self._carries = carries
        work = [node for node in work_among(body) if node not in carries]
        if len(work) != len(self.nodes):
            return False
        for ours, theirs in zip(work, self.nodes):
            if not self._is_same(_call(ours), _call(theirs)):
                return False
            self.twins[ours] = theirs
        # One that the body never reads can start as anything of its type.
        alike = {type_of(value_of(x)): x for x in self.twins.values() if x not in self._own}
        for carry in carries.keys() - self.twins.keys():
            if type_of(value_of(carry)) in alike:
                self.twins[carry] = alike[type_of(value_of(carry))]
        is_closed = all(
            self._own.issuperset(node.users.keys() - carries.keys()) for node in self._own
        )
        return is_closed and all(
            carry in self.twins and self.twins.get(following) is first
            for carry, (first, following) in carries.items()
        )

    def _is_same(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, fx.Node):
            return self._is_same_node(ours, theirs)
        if type(ours) is not type(theirs):
            return False
        if isinstance(ours, slice):
            return self._is_same(*[(x.start, x.stop, x.step) for x in (ours, theirs)])
        if isinstance(ours, dict):
            return self._is_same(*[list(x.items()) for x in (ours, theirs)])
        if isinstance(ours, (list, tuple)):
            return len(ours) == len(theirs) and all(map(self._is_same, ours, theirs))
        return ours is theirs or (ours == theirs and repr(ours) == repr(theirs))

    def _is_same_node(self, ours: fx.Node, theirs: Any) -> bool:
        if is_number(ours):
            return ours is theirs or _text(self._number(ours)) == _text(value_of(theirs))
        if not isinstance(theirs, fx.Node):
            return False
        if ours.op == theirs.op == "get_attr":
            modules = (self._subgraphs[str(x.target)] for x in (ours, theirs))
            return bool(operator.eq(*map(self._signatures.of_attribute, modules)))
        if ours in self._carries and ours not in self.twins and theirs not in self._own:
            self.twins[ours] = theirs
            return type_of(value_of(ours)) == type_of(value_of(theirs))
        is_capture = ours not in self.twins and ours not in self._carries and ours not in self._own
        return ours is theirs if is_capture else self.twins.get(ours) is theirs

    def _number(self, node: fx.Node) -> Any:
        """Its value in the trip before the body's first."""
        if node is self._trip:
            return -1
        value = value_of(node)
        if not isinstance(value, SYMBOLS) or value.node.hint is not None:
            return value
        args: Any = fx.map_arg(node.args, self._number)
        is_known = all(isinstance(x, (int, float, *SYMBOLS)) for x in args)
        return node.target(*args) if node.target in _ALWAYS_DEFINED and is_known else node  # type: ignore


def _text(number: Any) -> str:
    return str(number.node.expr) if isinstance(number, SYMBOLS) else repr(number)


def _call(node: fx.Node) -> tuple[Any, ...]:
    """Dynamo spells `x[t]` as `select` where `t` is symbolic."""
    if node.target is torch.select and node.args[1] == 0:
        return "call_function", operator.getitem, (node.args[0], node.args[2]), {}
    return node.op, node.target, node.args, dict(node.kwargs)
