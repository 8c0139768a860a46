"""What rewrites ask of the nodes of Dynamo's graphs, whose targets are torch's Python functions."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from ..compat.operators import has_storage
from ..compat.tracing import FakeTensor
from ..ir import leaves

_PLACE = ("stack_trace", "nn_module_stack", "source_fn_stack")
_OWN_OPERATORS = "_ops.aten", "_ops.prims"


def name_of(node: fx.Node) -> str:
    """The name of a method, or of a function from torch or `operator`."""
    if node.op == "call_method":
        return str(node.target)
    home, _, rest = (getattr(node.target, "__module__", None) or "").partition(".")
    is_custom = rest.startswith("_ops.") and rest not in _OWN_OPERATORS  # It may have any name.
    is_known = node.op == "call_function" and home in ("torch", "_operator") and not is_custom
    return getattr(node.target, "__name__", "") if is_known else ""


def value_of(node: Any) -> Any:
    """A node's value without data, as it is when the graph ends. Anything else is itself."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def storage_of(value: Any) -> int | None:
    """The same number for tensors that share memory."""
    has_one = isinstance(value, Tensor) and has_storage(value)
    return value.untyped_storage()._cdata if has_one else None


def written_storages(nodes: Iterable[fx.Node]) -> set[int | None]:
    """The memory that something in the graph writes to, of all that these nodes can see."""
    found = set()
    for node in nodes:
        tensors = [x for x in leaves(value_of(node)) if isinstance(x, Tensor)]
        found |= {storage_of(x) for x in tensors if x.is_inference() or x._version}
        # These leave no trace in a version, at least on tensors without data.
        if name_of(node) == "setitem":
            found.add(storage_of(value_of(node.args[0])))
        elif node.op == "call_function" and (is_loop(node) or name_of(node).endswith("_norm")):
            found |= node.meta.get("written", set()) if is_loop(node) else _statistics(node)
    return found - {None}


def _statistics(node: fx.Node) -> set[int | None]:
    keeps_some = "batch" in name_of(node) or "instance" in name_of(node)
    return {storage_of(value_of(x)) for x in node.all_input_nodes[1:] if keeps_some}


def is_loop(node: fx.Node) -> bool:
    return getattr(node.target, "__qualname__", "") == "python_loop"


def changes_metadata(node: fx.Node) -> bool:
    """Whether it changes a tensor's shape, strides or place in autograd, in place."""
    name = name_of(node)
    if not name.endswith("_") or hasattr(operator, name):
        return False
    packet = getattr(torch.ops.aten, name, None)
    tags = [getattr(packet, each).tags for each in packet.overloads()] if packet else []
    is_of_values = bool(tags) and not any(torch.Tag.inplace_view in each for each in tags)
    return not is_of_values or name == "requires_grad_"


def add_call(like: fx.Node, graph: fx.Graph, target: Callable[..., Any] | str, *args: Any) -> Any:
    """A new node with its value, from the same line as `like`. A string names a method."""
    values = fx.map_arg(args, value_of)
    is_method = isinstance(target, str)
    node = graph.create_node("call_method" if is_method else "call_function", target, args)
    run = getattr(Tensor, target) if isinstance(target, str) else target
    modes = [x.fake_mode for x in leaves(values) if isinstance(x, FakeTensor)]
    with modes[0] if modes else contextlib.nullcontext():
        return placed(node, like, run(*values))


def placed(node: fx.Node, like: fx.Node, value: Any) -> fx.Node:
    node.meta.update({key: like.meta[key] for key in _PLACE if key in like.meta})
    node.meta["example_value"] = value
    return node


def add_subgraph(module: Any, stem: str, subgraph: fx.GraphModule) -> fx.Node:
    """A node that fetches `subgraph`, which gets a name of its own in `module`."""
    names = (f"{stem}_{n}" for n in itertools.count())
    module.add_submodule(name := next(x for x in names if not hasattr(module, x)), subgraph)
    return module.graph.get_attr(name)  # type: ignore[no-any-return]


def subgraph_of(node: Any) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)
