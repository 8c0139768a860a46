"""Tells each Python loop how its results are used, so that none has to be copied."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import fx

from ..dynamo_nodes import is_loop
from ..rewrites.context import Context
from .loop import joined


def loops_in(root: fx.GraphModule) -> Iterator[fx.Node]:
    for module in [each for each in root.modules() if isinstance(each, fx.GraphModule)]:
        if loops := list(filter(is_loop, module.graph.nodes)):
            yield from loops
            module.recompile()


def lay_out_stacks(root: fx.GraphModule, context: Context) -> None:
    for loop in loops_in(root):
        used: dict[Any, fx.Node] = {item.args[1]: item for item in loop.users if item.users}
        carried, dims = len(loop.args[2]), []  # type: ignore[arg-type]
        for stack in (item for n, item in used.items() if n >= carried and len(item.users) == 1):
            join: Any = next(iter(stack.users))
            if join.target is joined:
                _, dim, flatten = join.args
                join.args = (*join.args, True)
                dims.append(dim - flatten if dim < 0 else dim)
        unused = tuple(n for n in range(carried) if n not in used)
        loop.args = (*loop.args[:4], dims[0] if dims else 0, unused)
