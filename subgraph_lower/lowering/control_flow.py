"""Higher-order operators whose subgraphs are whole programs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..errors import SubgraphLoweringException
from ..ir import View, control, map_leaves
from .graph import GraphLowering
from .nodes import Unsupported, example, mutates
from .registry import higher_order
from .subgraph import PointwiseSubgraphLowering


def _driven_by(name: str, driver: Callable[..., Any]) -> None:
    @higher_order(name)
    def rule(graph: GraphLowering, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
        if any(kwargs.values()):
            raise Unsupported(f"it is given {', '.join(kwargs)}", expected=True)
        modules: list[fx.GraphModule] = []

        def as_program(arg: Any) -> Any:
            if not isinstance(arg, fx.GraphModule):
                return arg
            modules.append(arg)
            return graph.nested(arg, f"{name}_body")

        lowered = map_leaves(as_program, args)
        return graph.call(node, driver, lowered, {}, barrier=any(map(_has_mutation, modules)))


_driven_by("cond", control.cond)
_driven_by("switch", control.switch)
_driven_by("while_loop", control.while_loop)
_driven_by("while_loop_stack_output", control.while_loop_stacked)
_driven_by("scan", control.scan)
_driven_by("map_impl", control.map_rows)


def _has_mutation(module: fx.GraphModule) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return any(mutates(node.target) for graph in graphs for node in graph.nodes)


@higher_order("invoke_subgraph")
def invoke_subgraph(
    graph: GraphLowering, node: fx.Node, region: fx.GraphModule, identifier: Any, *operands: Any
) -> Any:
    args = graph.nested(region, "region"), operands
    return graph.call(node, control.invoke, args, {}, barrier=_has_mutation(region))


@higher_order("foreach_map")
def foreach_map(graph: GraphLowering, node: fx.Node, body: fx.GraphModule, *operands: Any) -> Any:
    """One subgraph serves a list of unlike shapes: it is checked whole, then lowered per tensor."""
    check = PointwiseSubgraphLowering(
        body, role="the function of foreach_map", shape=None, program=graph.program
    )
    placeholders = example(body.graph.find_nodes(op="placeholder"))
    try:
        if not all(map(_laid_out_as_traced, example(node.args[1:]), placeholders)):
            raise SubgraphLoweringException("foreach_map was traced on other strides")
        check.run(*[check.ops.param(x.dtype) if isinstance(x, View) else x for x in operands])
    except SubgraphLoweringException as refusal:
        args = graph.nested(body, "foreach_body"), operands
        return graph.call(node, control.invoke, args, {}, Unsupported(str(refusal)))
    return graph.inline(body, operands)


def _laid_out_as_traced(operand: Any, placeholder: Any) -> bool:
    if not isinstance(operand, torch.Tensor):
        return True
    return str(operand.stride()) == str(placeholder.stride())
