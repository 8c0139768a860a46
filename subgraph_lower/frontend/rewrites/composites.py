"""Replaces functions in a Dynamo graph that torch would split into something slow or wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...compat.operators import NATIVE_LAYERS, is_contiguous_or_false
from ...compat.tracing import no_python_dispatcher
from ...lowering.nodes import is_plain
from ..dynamo_nodes import name_of, value_of
from .complex_numbers.parts import memory_order
from .context import Context

_FILL_A_MASK = "bernoulli_", "alpha_dropout", "alpha_dropout_", "dropout_"


def replace_composites(module: fx.GraphModule, context: Context) -> None:
    for graph in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        nodes = [node for node in graph.graph.nodes if node.target in _REPLACEMENTS]
        for node in nodes:
            node.target = _REPLACEMENTS[node.target]
        draws = list(filter(_loses_its_order, graph.graph.nodes))
        for node in draws:
            function = node.target if callable(node.target) else torch.Tensor.bernoulli_
            node.op, node.target = "call_function", _in_memory_order(function)
        if nodes or draws:
            graph.recompile()


def _loses_its_order(node: fx.Node) -> bool:
    """`bernoulli_` fills in the order of memory, but torch's functional form goes by position."""
    name, tensors = name_of(node), [x for x in node.all_input_nodes if is_plain(value_of(x))]
    is_in_place = node.kwargs.get("inplace") or node.args[3:] == (True,)
    fills = name in _FILL_A_MASK or (name == "dropout" and is_in_place)
    is_alone = bool(fills and tensors) and tuple(tensors) == node.args[:1]
    return is_alone and not is_contiguous_or_false(value_of(tensors[0]))


def _in_memory_order(function: Callable[..., Any]) -> Callable[..., Any]:
    def draw(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        order = memory_order(x)
        result = function(view := x.permute(order), *args, **kwargs)
        return x if result is view else result.permute([*map(order.index, range(x.dim()))])

    draw.__name__ = draw.__qualname__ = f"ordered_{function.__name__}"
    return draw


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
