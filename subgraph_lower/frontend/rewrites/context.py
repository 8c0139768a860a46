"""What a rewrite is told besides the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import fx

from ...options import Options
from ..python_loops.leftovers import LoopNotes

Snapshot = Callable[[fx.GraphModule, str], Any]  # of a graph of some kind, for people to read

_KEY = "subgraph_lower_context"


@dataclasses.dataclass(frozen=True)
class Context:
    """One for a Dynamo graph, and one derived from that for each ATen graph that comes of it."""

    options: Options
    kind: str  # "dynamo", "joint", "forward", "backward" or "inference"
    input_names: tuple[str, ...] = ()  # what the user calls each of Dynamo's inputs
    unversioned: frozenset[int] = frozenset()  # those whose changes leave no trace
    snapshot: Snapshot | None = None
    loops: LoopNotes = dataclasses.field(default_factory=LoopNotes)  # what became of Python's
    # For each rewrite that has run on the way to this graph, what it left, if anyone looks.
    history: dict[str, Any] = dataclasses.field(default_factory=dict)

    def derived(self, kind: str) -> Context:
        return dataclasses.replace(self, kind=kind, history=dict(self.history))

    def attach(self, module: fx.GraphModule) -> None:
        module.meta[_KEY] = self

    def __deepcopy__(self, memo: Any) -> Context:
        return self  # torch copies graphs with their `meta`

    @staticmethod
    def of(module: fx.GraphModule) -> Context | None:
        return module.meta.get(_KEY)
