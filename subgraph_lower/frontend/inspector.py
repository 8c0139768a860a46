"""Where `capture()` and dumps hook into compiling, from a layer that this one cannot import."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ..options import Options


class Inspector:
    """This one watches nothing."""

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: Options
    ) -> Callable[..., Any] | None:
        """The compiled graph, if anyone wants to look at it."""
        return None

    def on_failure(self, graph: fx.GraphModule, options: Options, kind: str, trace: str) -> str:
        """What to tell the user about a graph that we failed on."""
        return "Please report it."


current = Inspector()
