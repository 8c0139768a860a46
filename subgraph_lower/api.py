"""Getting hold of lowered graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from .frontend.backend import captures
from .options import parse_options
from .report.graph import LoweredGraph
from .tracing import TracedFunction


def lower(
    function: Callable[..., Any],
    /,
    *args: Any,
    target: str | None = None,
    dynamic: bool = False,
    **options: Any,
) -> LoweredGraph:
    """Lowers `function(*args)`, or a module's call, without building or running anything.

    It must trace as one graph; for code with graph breaks, use `capture`. `target` and `options`
    are those of `torch.compile(options=...)`. With `dynamic`, sizes stay symbolic.
    """
    traced = TracedFunction(function, args, dynamic, parse_options({"target": target, **options}))
    return LoweredGraph(traced.runner, traced.run)


@contextlib.contextmanager
def capture() -> Iterator[list[LoweredGraph]]:
    """Gives a list of the graphs that `torch.compile` sends to this backend during the block.

    Code that was compiled earlier is not compiled again, unless you call `torch.compiler.reset()`.
    Each graph keeps the inputs of its first call, for `profile` and `save`.
    """
    graphs: list[LoweredGraph] = []
    captures.append(graphs)
    try:
        yield graphs
    finally:
        captures[:] = [each for each in captures if each is not graphs]
