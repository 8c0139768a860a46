"""Checks that a rewrite replaces each value by one of the same dtype, shape and device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ...errors import InternalError
from ...ir import leaves
from ...lowering.nodes import size_hint
from ..dynamo_nodes import is_loop
from ..python_loops.notes import Note

_MADE_BY = "subgraph_lower_made_by"


@contextlib.contextmanager
def verified(module: fx.GraphModule, rewrite: str) -> Iterator[None]:
    """Every node that outlives the block must be given the same types as before it."""
    before = {node: _operand_types(node) for node in _nodes(module)}
    graphs = {node.graph for node in before}
    yield
    for node in (each for each in _nodes(module) if each.graph in graphs):
        if node not in before:
            node.meta[_MADE_BY] = rewrite
            continue
        for old, new in zip(before[node], _operand_types(node)):
            if old and new and old != new:
                raise _changed(rewrite, f"an operand of {node.name}", old, new)


def check_when_traced(module: fx.GraphModule) -> None:
    """A new node of a Dynamo graph only promises its type. Tracing it shows the real one."""
    for node in _nodes(module):
        if _MADE_BY in node.meta and (promised := _type_of(node.meta.get("example_value"))):
            with node.graph.inserting_after(node):
                node.graph.call_function(_require, (node, promised, node.meta[_MADE_BY], node.name))
            node.graph.owning_module.recompile()  # type: ignore[union-attr]


def _require(value: Any, promised: str, rewrite: str, name: str) -> None:
    if (found := _type_of(value)) != promised:
        raise _changed(rewrite, name, promised, found)


def _changed(rewrite: str, what: str, old: str, new: str) -> InternalError:
    return InternalError(f"the rewrite {rewrite!r} changed {what} from {old} to {new}")


def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def _operand_types(node: fx.Node) -> list[str]:
    """A Python loop may gain and lose operands and results. Those who use it are checked."""
    if is_loop(node) or (node.op == "output" and Note.of(node.graph.owning_module)):  # type: ignore[arg-type]
        return []
    operands = (x for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node))
    return [_type_of(x.meta.get("val", x.meta.get("example_value"))) for x in operands]


def _type_of(value: Any) -> str:
    """Sizes count by their values in this call, since their formulas may be simplified."""
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return ""
    return f"{value.dtype}{[size_hint(size) for size in value.shape]} on {value.device}"
