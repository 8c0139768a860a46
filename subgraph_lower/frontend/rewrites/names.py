"""Gives the inputs of an ATen graph the names that the user knows them by."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import fx

from .context import Context

# What Dynamo's sources say of how a value is reached, as in `L['self']._modules['fc']`.
_PLUMBING = {"L", "G", "self", "_modules", "_parameters", "_buffers", "__closure__", "__dict__"}
_PLUMBING |= {"cell_contents", "__self__", "__func__", "function", "args"}
_MOST_WORDS = 3


def user_names(traced: fx.GraphModule, parameters: Sequence[str]) -> tuple[str, ...]:
    """For each input of a Dynamo graph, such as `x` or `fc_weight`, or else "".

    If the traced function only passes `*args` on, `parameters` say what those are called.
    """
    return tuple(_user_name(node, parameters) for node in traced.graph.find_nodes(op="placeholder"))


def _user_name(node: fx.Node, parameters: Sequence[str]) -> str:
    source = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", "")
    text = source() if callable(source) else source
    for number, name in enumerate(parameters):
        text = text.replace(f"L['args'][{number}]", name)
    words = [word for word in re.findall(r"\w+", text) if word not in _PLUMBING]
    return "" if all(map(str.isdecimal, words)) else "_".join(words[-_MOST_WORDS:])


def name_inputs(module: fx.GraphModule, context: Context) -> None:
    """Sets `meta["name"]`, which lowering prefers to `primals_1` or `tangents_1`."""
    for node in module.graph.find_nodes(op="placeholder"):
        description = node.meta.get("desc")
        kind = type(description).__name__
        if kind == "PlainAOTInput" and description.idx < len(context.input_names):
            node.meta["name"] = context.input_names[description.idx]
        elif kind == "TangentAOTInput":
            node.meta["name"] = "grad_out"
