"""Replaces functions in a Dynamo graph that torch would split into something slow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...compat.operators import NATIVE_LAYERS
from ...compat.tracing import no_python_dispatcher
from .context import Context


def replace_composites(module: fx.GraphModule, context: Context) -> None:
    for graph in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        nodes = [node for node in graph.graph.nodes if node.target in _REPLACEMENTS]
        for node in nodes:
            node.target = _REPLACEMENTS[node.target]
        if nodes:
            graph.recompile()


def _as_in_eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """As gathers, `interpolate` would have a backward of slow scatters."""

    def resample(*args: Any, **kwargs: Any) -> Any:
        with no_python_dispatcher():
            return function(*args, **kwargs)

    resample.__name__ = resample.__qualname__ = f"whole_{function.__name__}"
    return resample


def pad_by_cat(
    input: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> torch.Tensor:
    """torch pads in a circle by copies within the result, each of which becomes a pass over it."""
    padded = torch.nn.functional.pad(input, pad, mode, value)  # for its errors, if it is not used
    if mode != "circular" or not all(isinstance(each, int) and each >= 0 for each in pad):
        return padded
    for dim, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        tail = input.narrow(-dim, input.size(-dim) - before, before)
        input = torch.cat((tail, input, input.narrow(-dim, 0, after)), -dim)
    return input.contiguous()


_RESAMPLERS = [
    torch.nn.functional.interpolate,
    *(value for name, value in vars(NATIVE_LAYERS).items() if "upsample_" in name),
]
_REPLACEMENTS: dict[Any, Any] = {
    **{function: _as_in_eager(function) for function in _RESAMPLERS},
    **dict.fromkeys([torch.nn.functional.pad, NATIVE_LAYERS.pad], pad_by_cat),
}
