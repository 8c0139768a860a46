"""Higher-order operators whose subgraphs are whole programs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .. import drivers
from ..errors import SubgraphLoweringException
from ..ir import View, leaves, map_leaves
from .graph import GraphLowering
from .nodes import Unsupported, example, mutates, operator_name
from .reasons import IN_PYTHON
from .registry import higher_order
from .site import Site
from .subgraph import PointwiseSubgraphLowering

_DRIVERS: dict[str, Callable[..., Any]] = {
    "cond": drivers.cond,
    "switch": drivers.switch,
    "while_loop": drivers.while_loop,
    "while_loop_stack_output": drivers.while_loop_stacked,
    "scan": drivers.scan,
    "map_impl": drivers.map_rows,
}


@higher_order("switch", "while_loop_stack_output", "scan", "map_impl")
def driven(
    graph: GraphLowering, node: fx.Node, *args: Any, why: Unsupported | None = None, **kwargs: Any
) -> Any:
    name = operator_name(node.target)
    if any(kwargs.values()):
        raise Unsupported(f"it is given {', '.join(kwargs)}", expected=True)
    if name == "scan" and args[2][0].sizes[0] == 0:
        # The driver learns the shapes of what it stacks from the first step.
        return graph.at_site(node, lambda site: _keep_carries(site, args[1]))
    modules = [arg for arg in leaves(args) if isinstance(arg, fx.GraphModule)]
    programs = {module: graph.nested(module, f"{name}_body") for module in modules}
    lowered = map_leaves(lambda x: programs[x] if isinstance(x, fx.GraphModule) else x, args)
    why = None if name in ("cond", "switch") else _in_python(why)
    barrier = any(map(_has_mutation, modules)) or not _is_read(node)
    return graph.call(node, _DRIVERS[name], lowered, {}, why, barrier=barrier)


def _is_read(node: fx.Node) -> bool:
    """A loop that is not has been kept for its draws."""
    return any(user.users or user.target is not operator.getitem for user in node.users)


def loop_in_python(graph: GraphLowering, node: fx.Node, args: Any, why: Unsupported) -> Any:
    """Runs `steps` or `steps_back` with its subgraphs as programs of their own."""
    *operands, dims = args
    modules = [arg for arg in operands if isinstance(arg, fx.GraphModule)]
    outputs = example(modules[-1].graph.output_node().args[0])
    ys = outputs[len(outputs) - len(dims) :]
    rows = [(list(graph.program.sizes.of(y.shape)), y.dtype, y.device) for y in ys]
    programs = [graph.nested(module, "step") for module in modules]
    driver = drivers.steps if len(modules) == 1 else drivers.steps_back
    args = *programs, *operands[len(modules) :], rows
    return graph.call(node, driver, args, {}, _in_python(why), barrier=not _is_read(node))


def _in_python(why: Unsupported | None) -> Unsupported:
    return Unsupported(IN_PYTHON + (why.reason if why else "it is in a form that torch must run"))


def _keep_carries(site: Site, carries: Sequence[View]) -> None:
    for result, carry in zip(site.results, carries):
        site.copy(result, carry)


def _has_mutation(module: fx.GraphModule) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return any(mutates(node.target) for graph in graphs for node in graph.nodes)


@higher_order("invoke_subgraph")
def invoke_subgraph(
    graph: GraphLowering, node: fx.Node, region: fx.GraphModule, identifier: Any, *operands: Any
) -> Any:
    args = graph.nested(region, "region"), operands
    return graph.call(node, drivers.invoke, args, {}, barrier=_has_mutation(region))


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
        return graph.call(node, drivers.invoke, args, {}, Unsupported(str(refusal)))
    return graph.inline(body, operands)


def _laid_out_as_traced(operand: Any, placeholder: Any) -> bool:
    if not isinstance(operand, torch.Tensor):
        return True
    return str(operand.stride()) == str(placeholder.stride())
