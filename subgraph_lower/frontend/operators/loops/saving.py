"""What a loop keeps of each step for its backward, and what that computes again."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Sequence

import networkx
from torch import fx

from ....lowering.nodes import example, size_hint
from ....lowering.registry import LOOPS, POINTWISE
from .graph import StepGraph, elements, has_weight, is_alias, is_product, is_random, is_tiny

__all__ = ["choose_saved", "chunk_for", "is_costly", "may_be_saved", "stacking_limit"]


def stacking_limit(graph: StepGraph, carries: Sequence[fx.Node], rows: Sequence[fx.Node]) -> int:
    """The most elements that a value may have to be kept for every step.

    That is a few times what a step reads and writes anyway. The vectors of a cell count too, since
    they are far smaller than the work of multiplying them by its weights.
    """
    moved, varying = sum(map(elements, set(rows))), graph.descendants([*carries, *rows])
    if any(has_weight(node, varying) for node in graph.nodes):
        moved += sum(elements(carry) for carry in carries if example(carry).dim() <= 2)
    return max(3 * moved, 256)


def chunk_for(state: int, limit: int) -> int:
    """Short enough that a chunk's states stay in cache, long enough that few are kept."""
    return 16 if state <= 6 * limit else 32


def may_be_saved(graph: StepGraph, varying: Collection[fx.Node], limit: int) -> list[fx.Node]:
    return [
        node
        for node in graph.nodes
        if node in varying and graph.has_fixed_shape(node) and not is_alias(node)
        if elements(node) <= limit or is_random(_producer(node))
    ]


def choose_saved(
    graph: StepGraph,
    needed: Iterable[fx.Node],
    passes: dict[fx.Node, int],
    varying: Collection[fx.Node],
    replayed: Collection[fx.Node],
) -> list[fx.Node]:
    """The cheapest values from which the `needed` ones follow without costly work: a minimum cut.

    `passes` says, for all that can be had, how often it then goes to or from memory. The
    `replayed` carries cost nothing, like all that is not `varying`.
    """
    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    needed = [node for node in needed if node in varying]
    nodes = [node for node in graph.ancestors(needed) if node in varying]
    for position, node in enumerate(nodes):
        # Of two cuts of one size, the later leaves less to compute.
        cost = (passes.get(node, math.inf) * (elements(node) + 1)) * len(nodes) - position
        flow.add_edge((node.name, "in"), (node.name, "out"), capacity=cost)
        flow.add_edges_from(((x.name, "out"), (node.name, "in")) for x in graph.sources(node))
        results = [node] if node in passes else list(node.users)
        can_be_had = all(each in passes and _producer(each) is node for each in results)
        if node not in replayed and (node.op == "placeholder" or (can_be_had and is_costly(node))):
            flow.add_edge("source", (node.name, "in"))
    flow.add_edges_from(((node.name, "out"), "sink") for node in needed)
    before, _ = networkx.minimum_cut(flow, "source", "sink")[1]
    return [x for x in nodes if (x.name, "in") in before and (x.name, "out") not in before]


def _producer(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_costly(node: fx.Node) -> bool:
    """Products, reductions, inner loops, the library's operators, and what cannot be repeated."""
    if is_product(node):
        *rows, terms = (factors := example(node.args[-2:]))[0].shape
        return not is_tiny(math.prod(map(size_hint, rows)), terms, factors[1].size(-1))
    if is_random(node):
        return True
    if is_alias(node) or node.target is operator.getitem or node.target in POINTWISE:
        return False
    largest = max(map(elements, node.all_input_nodes), default=0)
    return node.target not in LOOPS or largest >= 4 * elements(node)
