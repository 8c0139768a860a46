"""Getting hold of lowered graphs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from .frontend import backend
from .options import DUMP_VARIABLE, Options, parse_options
from .report.graph import LoweredGraph
from .report.runner import Runner
from .tracing import TracedFunction, keeping

_captures: list[list[LoweredGraph]] = []  # one for each `capture()` that is open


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
    _captures.append(graphs)
    try:
        yield graphs
    finally:
        _captures[:] = [each for each in _captures if each is not graphs]


class _CapturesAndDumps(backend.Inspector):
    """`report.save` is imported on demand, to keep the first call short."""

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: Options
    ) -> Callable[..., Any] | None:
        dumps = bool(os.environ.get(DUMP_VARIABLE))
        if not _captures and not dumps:
            return None
        runners: list[Runner] = []
        keep = functools.partial(backend.or_raise_later, keeping(runners, options))
        compiled = backend.split(module, inputs, options, keep, backward_now=True)
        for runner in runners:
            runner.keeps_inputs = bool(_captures)
            if not runner.forward:
                for graphs in _captures:
                    graphs.append(LoweredGraph(runner))
                if dumps:
                    from .report.save import dump

                    dump(runner)
        return compiled

    def on_failure(self, graph: fx.GraphModule, options: Options, kind: str, trace: str) -> str:
        from .report.save import dump_failure

        return dump_failure(graph, options, kind, trace)


backend.inspector = _CapturesAndDumps()
