"""Tables, amounts and FX graphs as plain text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ..ir.body_text import Line, indented
from ..ir.dtypes import dtype_name
from ..lowering.nodes import operator_name, origin_of


class Text(str):
    """A string that a prompt or a notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], right: Sequence[int] = ()) -> str:
    """Columns two spaces apart. Those numbered in `right` are aligned to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    pad = lambda n, cell: cell.rjust(widths[n]) if n in right else cell.ljust(widths[n])
    return "\n".join("  ".join(pad(*each) for each in enumerate(row)).rstrip() for row in cells)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def byte_size(amount: float) -> str:
    for unit in ("B", "kB", "MB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.1f} GB"


def short_name(operator: str) -> str:
    """Without the overload, and without the namespace if it is one of torch's."""
    return ".".join(operator.split(".")[:2]).removeprefix("aten.").removeprefix("prims.")


def graph_lines(module: fx.GraphModule, name: str) -> Iterator[Line]:
    """One typed line for each node, and then the subgraphs."""
    yield Line(f"graph {name}")
    yield from indented(filter(None, map(_node_line, module.graph.nodes)))
    for attribute, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            yield Line("")
            yield from graph_lines(child, attribute)


def snapshot(module: fx.GraphModule, name: str) -> list[Line]:
    return list(graph_lines(module, name))


def _node_line(node: fx.Node) -> Line | None:
    value = node.meta.get("val", node.meta.get("example_value"))
    named = node.name + (f": {_type_of(value)}" if isinstance(value, torch.Tensor) else "")
    if node.op == "placeholder":
        return Line(f"input {named}")
    if node.op == "get_attr":
        return Line(f"constant {named}") if isinstance(value, torch.Tensor) else None
    if node.op == "output":
        return Line(f"return {node.args[0]}")
    arguments = [*map(repr, node.args), *(f"{k}={v!r}" for k, v in node.kwargs.items())]
    return Line(f"{named} = {operator_name(node.target)}({', '.join(arguments)})", origin_of(node))


def _type_of(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"
