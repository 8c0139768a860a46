"""Reading FX nodes: where they come from, their arguments, and what their values look like."""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..compat.operators import OpOverload
from ..ir import Origin

aten = torch.ops.aten

_FRAME = re.compile(
    r'^\s*File "(.*)", line (\d+), in (.*)\n(?:(?!\s*File ")\s*(.*))?', re.MULTILINE
)
LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_UNMARKED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor}


class Unsupported(Exception):
    """Raised by a rule that cannot lower this use of its operator, which then runs in ATen.

    `expected` says that no fusing compiler would do better, so that `strict` accepts it.
    """

    def __init__(self, reason: str, expected: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.expected = reason, expected


def operator_name(target: Any) -> str:
    if isinstance(target, (OpOverload, str)):
        return str(target)
    return str(getattr(target, "__name__", type(target).__name__))


def packet_of(node: fx.Node) -> Any:
    """`aten.add` for any of its overloads. Other targets stand for themselves."""
    return getattr(node.target, "overloadpacket", node.target)


def origin_of(node: fx.Node) -> Origin:
    frame = _user_frame(node.meta.get("stack_trace") or "")
    return Origin(node.name, operator_name(node.target), *frame)


@functools.lru_cache(maxsize=4096)
def _user_frame(trace: str) -> tuple[str, int, str, str]:
    """The innermost frame outside torch and this package, or failing that inside torch."""
    frames = [(file, int(n), code.strip(), name) for file, n, name, code in _FRAME.findall(trace)]
    users = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
    others = [frame for frame in frames if not frame[0].startswith(LIBRARIES[1])]
    return (users or others or [("", 0, "", "")])[-1]


def example(argument: Any) -> Any:
    """The fake tensor or symbolic number that stands for a node. Constants stand for themselves."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def new_node(origin: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A call with its example and the user's line of `origin`, at the insertion point."""
    node = origin.graph.call_function(op, args, kwargs)
    node.meta.update(val=op(*example(args), **kwargs), stack_trace=origin.meta.get("stack_trace"))
    return node


def size_hint(number: Any, unknown: int = 8) -> Any:
    """A symbolic number's value in this call, or `unknown` if data decide. It sets no guard."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return number
    return unknown if number.node.hint is None else number.node.hint


def by_schema(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of `op` by name, in the schema's order, with defaults filled in."""
    return {
        name: args[number] if number < len(args) else kwargs.get(name, default)
        for number, (name, default) in enumerate(_parameters(op))
    }


def call_by_schema(rule: Any, op: Any, first: Any, arguments: Mapping[str, Any]) -> Any:
    keywords = _keyword_only(op)
    positional = [value for name, value in arguments.items() if name not in keywords]
    return rule(first, *positional, **{name: arguments[name] for name in keywords})


@functools.cache
def _parameters(op: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.default_value) for each in op._schema.arguments]


@functools.cache
def _keyword_only(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.kwarg_only]


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and (target.is_view or target in _UNMARKED_VIEWS)


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory this one is a view of, or else itself."""
    source = node.all_input_nodes[0] if node.all_input_nodes else node
    is_piece = node.target is operator.getitem and is_view(source.target)
    return base_of(source) if is_piece or is_view(node.target) else node


def users_through_views(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that are given this one's memory."""
    for user in node.users:
        yield user
        if is_view(user.target) or user.target is operator.getitem:
            yield from users_through_views(user)


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor of no subclass, or is known to stand for one while tracing."""
    is_of_torch = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_of_torch or getattr(value, "stands_for_an_ordinary_tensor", False) is True


def is_plain(tensor: Any) -> bool:
    """Whether sizes, strides and memory say all there is to say about the tensor."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not tensor._is_zerotensor()
    )
