"""What `torch.compile(..., backend="subgraph_lower")` calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ..options import parse_options
from . import inspector
from .compilation import compile_function
from .layers.sharing import sharing_layers
from .saving.wrappers import is_compiling_ahead


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **unused: Any,
) -> Callable[..., Any]:
    """Splits a Dynamo graph into forward and backward ATen graphs, and compiles each."""
    chosen = parse_options(options, mode)

    def compile(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        given = graph, inputs, chosen
        return inspector.current.compile(*given) or compile_function(*given)

    if is_compiling_ahead():  # A saved program is one function.
        return compile_function(module, example_inputs, chosen)
    if chosen.mode == "reduce-overhead":  # A CUDA graph records its weights' addresses.
        return compile(module, example_inputs)
    return sharing_layers(module, example_inputs, compile)
