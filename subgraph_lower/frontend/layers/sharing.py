"""Compiles each different piece of a Dynamo graph once, and calls the pieces in turn."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.tracing import TracingContext, as_made_by_dynamo
from ...lowering.nodes import is_ordinary, is_plain
from ..dynamo_nodes import value_of
from ..python_loops.probe import Kind
from .borders import Piece, pieces_of

Function = Callable[..., Any]
Compile = Callable[[fx.GraphModule, Sequence[Any]], Function]


def sharing_layers(module: fx.GraphModule, inputs: Sequence[Any], compile: Compile) -> Function:
    """The graph as a function. One without equal layers goes to `compile` as it is."""
    is_known = lambda x: isinstance(x, torch.SymInt) or (is_ordinary(x) and is_plain(x))
    can_cut = TracingContext.try_get() and "dynamo_compile_id" in module.meta
    can_cut = can_cut and all(map(is_known, inputs))
    if not (pieces := pieces_of(module.graph) if can_cut else None):
        return compile(module, inputs)
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    # A cached graph checks its guards on the sizes among its inputs, so each piece takes them all.
    sizes = [node for node, x in given.items() if isinstance(x, torch.SymInt)]
    driver, compiled = fx.Graph(), dict[Any, Function]()
    values = {node: driver.placeholder(node.name) for node in given}
    for number, piece in enumerate(pieces):
        piece = piece._replace(inputs=piece.inputs + [x for x in sizes if x not in piece.inputs])
        if (key := piece.key or number) not in compiled:
            examples = [_example(node, given) for node in piece.inputs]
            compiled[key] = _named(compile(_module_of(piece, module), examples), f"piece_{number}")
        call = driver.call_function(compiled[key], tuple(map(values.__getitem__, piece.inputs)))
        for n, node in enumerate(piece.outputs):
            values[node] = driver.call_function(operator.getitem, (call, n))
    for node in module.graph.output_node().all_input_nodes:
        values[node] = values.get(node) or driver.node_copy(node)  # an attribute
    driver.node_copy(module.graph.output_node(), values.__getitem__)
    return fx.GraphModule(module, driver).forward


def _example(node: fx.Node, given: Mapping[fx.Node, Any]) -> Any:
    if node in given or not isinstance(value := value_of(node), Tensor):
        return given.get(node, value_of(node))
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        example: Any = Kind.of(value).made_up()
    example.stands_for_an_ordinary_tensor = True
    return example


def _module_of(piece: Piece, whole: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in piece.inputs}
    for node, copy in copies.items():
        is_input = node.op == "placeholder"
        copy.meta = dict(node.meta) if is_input else {"example_value": value_of(node)}
    for node in piece.nodes:
        copies |= {x: graph.node_copy(x) for x in node.all_input_nodes if x not in copies}
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in piece.outputs))
    return as_made_by_dynamo(fx.GraphModule(whole, graph), whole)


def _named(function: Function, name: str) -> Function:
    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = call.__qualname__ = name
    return call
