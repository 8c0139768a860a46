"""Lowers one pointwise subgraph on its own, outside any `torch.compile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from ..compat.tracing import FakeTensorMode, TransformGetItemToIndex
from ..errors import SubgraphLoweringException
from ..index import as_expr
from ..ir import Body
from ..ir.dtypes import NAMES
from ..lowering.subgraph import PointwiseSubgraphLowering
from .decompositions.table import decompositions


@dataclasses.dataclass(frozen=True)
class InputDescriptor:
    """One placeholder of a subgraph. By default it is one element, and a parameter of the body.

    With a `shape` it is a captured contiguous tensor, which the body loads from. With a `size`
    it is an integer, which the body mentions by that name.
    """

    dtype: torch.dtype
    device: torch.device | str = "cpu"
    shape: tuple[int, ...] | None = None
    size: str | None = None


def lower_pointwise_subgraph(
    graph_module: fx.GraphModule, inputs: Sequence[InputDescriptor]
) -> Body:
    """The subgraph as scalar code. Raises `SubgraphLoweringException` if it is not pointwise."""
    placeholders = graph_module.graph.find_nodes(op="placeholder")
    if len(placeholders) != len(inputs):
        raise ValueError(
            f"the graph has {len(placeholders)} placeholders, but {len(inputs)} InputDescriptors "
            "were given"
        )
    for node, descriptor in zip(placeholders, inputs):
        if descriptor.dtype not in NAMES:
            raise SubgraphLoweringException(
                f"{node.name} is {descriptor.dtype}, which kernels do not compute in.\n"
                f"Use one of {', '.join(map(str, NAMES))}."
            )
    traced, examples = _retrace(graph_module, inputs)
    lowering = PointwiseSubgraphLowering(traced)
    program, operands = lowering.program, []
    for node, descriptor, example in zip(placeholders, inputs, examples):
        if descriptor.size is not None:
            program.sizes.name(example, sympy.Symbol(descriptor.size, integer=True))
            operands.append(program.sizes(example))
        elif descriptor.shape is not None:
            sizes, device = list(map(as_expr, descriptor.shape)), torch.device(descriptor.device)
            operands.append(program.dense(node.name, sizes, descriptor.dtype, device))
        else:
            operands.append(lowering.ops.param(descriptor.dtype))
    return lowering.ops.finish(*[each for each in lowering.run(*operands) if each is not None])


def _retrace(
    module: fx.GraphModule, inputs: Sequence[InputDescriptor]
) -> tuple[fx.GraphModule, list[Any]]:
    """The graph in decomposed ATen operators, typed by `inputs` alone."""
    shape_env = ShapeEnv()
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env):
        # No operator's formula depends on the device, and a GPU need not be at hand.
        examples = [
            shape_env.create_unbacked_symint()
            if each.size is not None
            else torch.empty(each.shape or (), dtype=each.dtype)
            for each in inputs
        ]
        shape_env.pending_fresh_unbacked_symbols.clear()

        def run(*args: Any) -> Any:
            with TransformGetItemToIndex():  # or `table[i]` would ask for the value of `i`
                results = fx.Interpreter(module).run(*args, enable_io_processing=False)
            return pytree.tree_leaves(results)

        with fx.traceback.preserve_node_meta():
            return make_fx(run, decompositions())(*examples), examples
