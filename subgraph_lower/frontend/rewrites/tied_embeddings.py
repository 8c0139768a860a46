"""Adds an embedding's gradient straight to another gradient of the same table.

Language models share their table with the output layer. As torch traces it, the few rows that were
looked up are first spread into a table of zeros, which costs that much memory and three passes.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from ...lowering.nodes import aten, by_schema, example, is_plain, new_node
from .context import Context

_SPREAD = aten.embedding_dense_backward.default


def add_rows_directly(module: fx.GraphModule, context: Context) -> None:
    """Rewrites `table + embedding_dense_backward(...)` to `index_add`, which can run in place."""
    graph = module.graph
    for spread in graph.find_nodes(op="call_function", target=_SPREAD):
        rows, ids, _, padding, scaled = by_schema(_SPREAD, spread.args, spread.kwargs).values()
        total, *others = spread.users
        if others or total.target is not aten.add.Tensor or total.kwargs or scaled:
            continue
        table = total.args[total.args[0] is spread]
        is_alike = _layout(example(table)) == _layout(example(spread)) is not None
        if table is spread or not is_alike or not isinstance(padding, int):
            continue
        call = functools.partial(new_node, spread)
        dense = functools.partial(call, aten.clone.default, memory_format=torch.contiguous_format)
        with graph.inserting_before(total), example(table).fake_mode:
            ids = call(aten.view.default, dense(ids), [-1])
            rows = call(aten.view.default, dense(rows), [-1, example(table).size(1)])
            if padding >= 0:
                is_padding = call(aten.unsqueeze.default, call(aten.eq.Scalar, ids, padding), 1)
                rows = call(aten.masked_fill.Scalar, rows, is_padding, 0)
            total.replace_all_uses_with(call(aten.index_add.default, table, 0, ids, rows))
        graph.erase_node(total)
        graph.erase_node(spread)


def _layout(table: Any) -> Any:
    """None unless `index_add` runs as a kernel, and the sizes can be compared without a guard."""
    if not is_plain(table) or table.device.type != "cpu" or table.element_size() < 4:
        return None
    numbers = *table.shape, *table.stride()
    is_static = all(isinstance(each, int) for each in numbers)
    return (table.dtype, numbers) if is_static and table.numel() else None
