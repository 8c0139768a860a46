"""Finds the dtypes in which an operator is fused, by lowering small calls of it."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import fx

from ..ir import Call
from ..ir.dtypes import NAMES
from ..lowering import lower_graph
from ..lowering.registry import POINTWISE
from ..options import Options

_SHAPES = ((2, 2), (2,), (1, 2, 2), (1, 2, 2, 2), (1, 2, 2, 2, 2))
_TENSOR_DTYPES = {
    **dict.fromkeys(("condition", "mask"), torch.bool),
    **dict.fromkeys(("index", "indices"), torch.int64),
    **dict.fromkeys(("pivots", "LU_pivots"), torch.int32),
}
_ZEROS = ("dim", "dims", "index", "padding")  # any other integer is 1


def fused_dtypes(op: Any) -> list[torch.dtype] | None:
    """Of its main operands. None if no valid call could be guessed from the signature."""
    # Many of ATen's backward kernels trust that their operands fit together.
    if op not in POINTWISE and "backward" in op.__name__:
        return None
    for shape in _SHAPES:
        graphs = {dtype: graph for dtype in NAMES if (graph := _one_call(op, shape, dtype))}
        if graphs:
            return [dtype for dtype, graph in graphs.items() if _fuses(graph)]
    return None


def _one_call(op: Any, shape: tuple[int, ...], dtype: torch.dtype) -> fx.GraphModule | None:
    """A graph of the operator alone, if eager accepts the arguments."""
    args, kwargs = [], {}
    is_factory = all("Tensor" not in str(each.type) for each in op._schema.arguments)
    for argument in op._schema.arguments:
        if argument.name == "dtype" and argument.kwarg_only and is_factory:
            kwargs["dtype"] = dtype
        elif argument.kwarg_only and not argument.has_default_value():
            kwargs[argument.name] = _guess(argument, shape, dtype)
        elif not argument.has_default_value() or argument.name == "min":  # clamp needs a bound
            args.append(_guess(argument, shape, dtype))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = op(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    graph = fx.Graph()

    def as_input(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = value
        return node

    inputs: Any = fx.node.map_aggregate((tuple(args), kwargs), as_input)
    call = graph.call_function(op, *inputs)
    call.meta["val"] = result
    graph.output([call])
    return fx._lazy_graph_module._LazyGraphModule({}, graph)  # whose code is never needed


def _guess(argument: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    kind, integer = str(argument.type), int(argument.name not in _ZEROS)
    shape = () if argument.name == "value" else shape
    shape = shape[:-1] if argument.name.endswith("pivots") else shape
    tensor = torch.ones(shape, dtype=_TENSOR_DTYPES.get(argument.name, dtype))
    by_name = {"dtype": dtype, "pad": [1, 1], "normalized_shape": list(shape[-1:])}
    by_type = {
        "Tensor": tensor,
        "List[Tensor]": [tensor, tensor],
        "List[Optional[Tensor]]": [tensor],
        "number": True if dtype == torch.bool else 1,
        "int": integer,
        "List[int]": [integer] * (argument.N or 1),
        "float": 0.5,
        "bool": argument.name == "training",  # or batch norm reads statistics that it lacks
    }
    if argument.name == "min":
        kind = kind.removeprefix("Optional[").removesuffix("]")
    return by_name.get(argument.name, by_type.get(kind))


def _fuses(graph: fx.GraphModule) -> bool:
    steps = lower_graph(graph, Options()).steps
    return not any(isinstance(step, Call) and step.reason for step in steps)
