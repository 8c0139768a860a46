"""Writes an FX graph as a script that lowers it again. It holds shapes, but none of the inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from ..compat.operators import outside_tracing
from ..compat.tracing import ConstantSource, FakeTensorMode
from ..lowering.nodes import size_hint
from ..options import Options, parse_options
from ..pipeline import CompiledGraph, compile_graph

_LARGEST_LITERAL = 256
_HEADER = '''\
"""Lowers one graph of subgraph_lower again, and builds its kernels. Made with torch {version}.

If the graph calls custom operators, import their module here first.
"""

import math
import operator
from math import inf, nan

import torch
from torch import device

from subgraph_lower.report.reproducer import relower
'''


def reproducer(module: fx.GraphModule, options: Options, name: str) -> str:
    settings = {**dataclasses.asdict(options), "fallback_ops": sorted(options.fallback_ops)}
    examples = {n.name: n.meta.get("val") for n in module.graph.find_nodes(op="placeholder")}
    ending = [
        f"compiled = relower(Graph(), inputs, {name!r}, {settings!r})",
        "compiled.load()",
        'print("lowered and built:", ", ".join(compiled.sources) or "no kernel")',
    ]
    parts = [*_classes(module, "Graph"), "\n".join(_inputs_function(examples)), "\n".join(ending)]
    return _HEADER.format(version=torch.__version__) + "\n\n" + "\n\n\n".join(parts) + "\n"


def relower(
    graph: torch.nn.Module, inputs: Callable[..., list[Any]], name: str, options: dict[str, Any]
) -> CompiledGraph:
    """Traces the script's graph on fake tensors, which gives each node its sizes and strides."""
    shape_env = ShapeEnv()

    def size(name: str, hint: int) -> Any:
        symbol = shape_env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        return shape_env.create_symintnode(symbol, hint=hint)

    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env), torch.no_grad():
        return compile_graph(make_fx(graph)(*inputs(size)), parse_options(options), name)


def _classes(module: fx.GraphModule, name: str) -> Iterator[str]:
    """Subgraphs first, since each graph holds an instance of its own."""
    lines = [f"class {name}(torch.nn.Module):"]
    for attribute in dict.fromkeys(str(n.target) for n in module.graph.find_nodes(op="get_attr")):
        value = getattr(module, attribute)
        if isinstance(value, fx.GraphModule):
            yield from _classes(value, f"{name}_{attribute}")
            lines.append(f"    {attribute} = {name}_{attribute}()")
        else:
            lines.append(f"    {attribute} = {_constant(value)}")
    code = module.graph.python_code("self").src.strip()
    yield "\n".join(lines + [f"    {line}".rstrip() for line in code.splitlines()])


def _constant(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"None  # a {type(value).__name__}, which cannot be written down"
    with outside_tracing():
        if math.prod(value.shape) <= _LARGEST_LITERAL and value.numel():
            return f"torch.tensor({value.tolist()!r}, dtype={value.dtype}, device='{value.device}')"
    return _example(value)


def _inputs_function(examples: dict[str, Any]) -> Iterator[str]:
    yield "def inputs(size):"
    hints = {}
    for example in examples.values():
        is_tensor = isinstance(example, torch.Tensor)
        for number in (*example.shape, *_strides(example)) if is_tensor else (example,):
            if isinstance(number, torch.SymInt):
                node = number.node
                for symbol in node.expr.free_symbols:
                    hints[symbol.name] = size_hint(
                        node.shape_env.create_symintnode(symbol, hint=None)
                    )
    yield from (f"    {name} = size({name!r}, {max(hints[name], 2)})" for name in sorted(hints))
    yield "    return ["
    yield from (f"        {_example(example)},  # {name}" for name, example in examples.items())
    yield "    ]"


def _strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.stride() if tensor.layout == torch.strided else ()


def _example(value: Any) -> str:
    if isinstance(value, torch.SymInt):
        return str(PythonPrinter().doprint(value.node.expr))
    if not isinstance(value, torch.Tensor):
        return repr(size_hint(value))
    sizes, strides = (
        f"[{', '.join(map(_example, each))}]" for each in (value.shape, _strides(value))
    )
    return f"torch.empty_strided({sizes}, {strides}, dtype={value.dtype}, device='{value.device}')"
