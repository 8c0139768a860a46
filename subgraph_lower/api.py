"""Getting hold of lowered graphs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from .frontend import inspector, overlap
from .frontend.aten_compiler import or_raise_later
from .frontend.splitting import split
from .options import DUMP_VARIABLE, Options, parse_options
from .report.breaks import BreakWatcher, GraphBreak, break_after
from .report.graph import LoweredGraph
from .report.runner import Runner
from .report.text import snapshot
from .tracing import TracedFunction, keeping


class Captured(list[LoweredGraph]):
    """The graphs of a `capture()` block, in order."""

    def __init__(self) -> None:
        self._watcher: BreakWatcher | None = BreakWatcher()
        self._breaks: tuple[GraphBreak, ...] = ()

    @property
    def breaks(self) -> tuple[GraphBreak, ...]:
        """Each line at which Dynamo went back to Python, with the reason."""
        self._look_for_breaks()
        return self._breaks

    def _look_for_breaks(self, is_last: bool = False) -> None:
        if self._watcher:
            self._breaks = self._watcher.update()
        if is_last:
            self._watcher = None


_captures: list[Captured] = []  # one for each `capture()` that is open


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
    given = function, args, dynamic, parse_options({"target": target, **options})
    traced = TracedFunction(*given)

    def save_library(folder: Path, name: str) -> Path:
        from . import libraries  # on demand, to keep the first call short

        return libraries.save_library(*given, folder, name)

    return LoweredGraph(traced.runner, traced.run, save_library)


@contextlib.contextmanager
def capture() -> Iterator[Captured]:
    """Gives a list of the graphs that `torch.compile` sends to this backend during the block.

    Code that was compiled earlier is not compiled again, unless you call `torch.compiler.reset()`.
    Each graph keeps the inputs of its first call, for `profile` and `save`. The list's `breaks`
    gives the line and the reason of each graph break.
    """
    graphs = Captured()
    _captures.append(graphs)
    try:
        yield graphs
    finally:
        graphs._look_for_breaks(is_last=True)
        _captures[:] = [each for each in _captures if each is not graphs]


class _CapturesAndDumps(inspector.Inspector):
    """`report.save` is imported on demand, to keep the first call short."""

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: Options
    ) -> Callable[..., Any] | None:
        dumps = bool(os.environ.get(DUMP_VARIABLE))
        if not _captures and not dumps:
            return None
        runners: list[Runner] = []
        keep = functools.partial(or_raise_later, keeping(runners, options))
        compiled, safeguards = split(module, inputs, options, keep, snapshot)
        for runner in runners:
            runner.keeps_inputs = bool(_captures)
            if not runner.forward:
                runner.graph_break = break_after(module)
                for graphs in _captures:
                    graphs.append(LoweredGraph(runner))
                    graphs._look_for_breaks()  # Dynamo keeps only its latest records.
                if dumps:
                    from .report.save import dump

                    dump(runner)
        return safeguards.around(compiled, overlap.eagerly(module))

    def on_failure(self, graph: fx.GraphModule, options: Options, kind: str, trace: str) -> str:
        from .report.save import dump_failure

        return dump_failure(graph, options, kind, trace)


inspector.current = _CapturesAndDumps()
