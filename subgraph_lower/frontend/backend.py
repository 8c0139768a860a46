"""What `torch.compile(..., backend="subgraph_lower")` calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ..options import parse_options
from . import inspector
from .compilation import compile_function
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
    given = module, example_inputs, parse_options(options, mode)
    inspected = None if is_compiling_ahead() else inspector.current.compile(*given)
    return inspected or compile_function(*given)
