"""Loops with state, each as one nest around a sequential level.

A loop whose step needs the host, or a library, runs in Python instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .. import drivers
from ..index import ZERO, Expr, Min, as_expr, ceil_div, estimate, simplify
from ..ir import Element, Level, View
from .builder import ProgramBuilder
from .control_flow import driven, loop_in_python
from .graph import GraphLowering
from .nodes import Unsupported, example
from .reasons import require_supported
from .registry import higher_order
from .site import Site
from .trip import Trip, row, sequential

_BURST = 1 << 26  # iterations of a `while_loop`, after which Python sees whether to stop
_LEAST_TRIP = 16  # what a trip costs at least, in those iterations


@higher_order("subgraph_lower_steps")
def steps(graph: GraphLowering, node: fx.Node, *args: Any) -> Any:
    return _natively(graph, node, _steps, args)


@higher_order("subgraph_lower_steps_back")
def steps_back(graph: GraphLowering, node: fx.Node, *args: Any) -> Any:
    return _natively(graph, node, _steps_back, args)


def _natively(graph: GraphLowering, node: fx.Node, rule: Callable[..., None], args: Any) -> Any:
    try:
        require_supported(example(node.args), node.meta["val"], graph.options)
        return graph.at_site(node, lambda site: rule(site, *args[:-1]))
    except Unsupported as why:
        return loop_in_python(graph, node, args, Unsupported(why.reason))


def _in_chunk(site: Site, number: Expr, length: Expr, chunk: int) -> Level:
    return sequential(site, as_expr(chunk), simplify(Min(chunk, length - number * chunk)))


def _steps(
    site: Site,
    step: fx.GraphModule,
    first: Sequence[View],
    xs: Sequence[View],
    captures: Sequence[Any],
    length: Expr | int,
    reverse: bool,
    chunk: int,
) -> None:
    length, count, whole = as_expr(length), len(first), Trip(site)
    ys = site.results[count : len(site.results) - count * bool(chunk)]
    states = whole.states(first)
    if chunk:
        chunks = Trip(site, sequential(site, simplify(ceil_div(length, chunk))))
        number = chunks.levels[0].variable
        chunks.copy([row(each, number) for each in site.results[count + len(ys) :]], states)
        trip = Trip(site, _in_chunk(site, number, length, chunk))
        done = number * chunk + trip.levels[0].variable
    else:
        trip = Trip(site, sequential(site, length))
        done = trip.levels[0].variable
    at = length - 1 - done if reverse else done
    results = trip.run(step, [*states, *(row(x, at) for x in xs), *captures], count)
    trip.copy([row(y, at) for y in ys], results[count:])
    trip.carry(states, results[:count])
    if chunk:
        chunks.children.append(trip.nest())
    whole.children.append((chunks if chunk else trip).nest())
    whole.copy(site.results[:count], states)
    site.steps.append(whole.nest())


def _steps_back(
    site: Site,
    advance: fx.GraphModule,
    back: fx.GraphModule,
    kept: Sequence[View],
    first: Sequence[View],
    xs: Sequence[View],
    captures: Sequence[Any],
    length: Expr | int,
    reverse: bool,
    chunk: int,
) -> None:
    length, count, whole = as_expr(length), len(first), Trip(site)
    carries = whole.states(first)
    chunks = Trip(site, sequential(site, simplify(ceil_div(length, chunk))))
    number = chunks.levels[0].size - 1 - chunks.levels[0].variable

    def operands(within: Expr) -> tuple[Expr, list[Any]]:
        done = number * chunk + within
        at = length - 1 - done if reverse else done
        return at, [*(row(x, at) for x in xs), *captures]

    # Each state is computed from the row before it, so nothing is stored twice.
    states = [chunks.local("states", [as_expr(chunk), *k.sizes[1:]], k) for k in kept]
    chunks.copy([row(each, ZERO) for each in states], [row(each, number) for each in kept])
    level = _in_chunk(site, number, length, chunk)
    again = Trip(site, level.but(end=level.end - 1))
    within = level.variable
    results = again.run(advance, [*(row(each, within) for each in states), *operands(within)[1]])
    again.copy([row(each, within + 1) for each in states], results)

    trip = Trip(site, level := _in_chunk(site, number, length, chunk))
    within = level.end - 1 - level.variable
    at, inputs = operands(within)
    results = trip.run(back, [*carries, *(row(each, within) for each in states), *inputs], count)
    trip.copy([row(y, at) for y in site.results[count:]], results[count:])
    trip.carry(carries, results[:count])
    chunks.children += [again.nest(), trip.nest()]
    whole.children.append(chunks.nest())
    whole.copy(site.results[:count], carries)
    site.steps.append(whole.nest())


@higher_order("while_loop")
def while_loop(graph: GraphLowering, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    """A kernel runs a bounded number of trips, so that the user can interrupt the loop."""
    test, body, carried, extra = args
    try:
        if any(kwargs.values()) or not all(isinstance(each, View) for each in carried):
            raise Unsupported("the loop runs in Python, since it carries numbers or mutates")
        require_supported(example(node.args), node.meta["val"], graph.options)
        program = ProgramBuilder("burst", graph.options, graph.program)
        examples = [*node.meta["val"], *example(node.args[3])]
        inputs, bindings = program.holders(["operand"] * len(examples), examples)
        operands = list(map(program.value_of, inputs, examples))
        site = Site(program, node)
        goes_on = _burst(site, test, body, operands)
    except Unsupported as why:
        return driven(graph, node, *args, why=Unsupported(why.reason), **kwargs)
    program.add(site.steps)
    for empty in (each for each in site.results if each.numel == 0):
        program.allocate(empty.buffer, site.origin)
    burst = program.finish(inputs, bindings, [*site.results, goes_on], ())
    return graph.call(node, drivers.in_bursts, (burst, carried, extra), {})


def _burst(site: Site, test: fx.GraphModule, body: fx.GraphModule, operands: list[Any]) -> View:
    count, whole = len(site.results), Trip(site)
    states, extra = whole.states(operands[:count]), operands[count:]
    (condition,) = whole.states(whole.run(test, [*states, *extra]))
    if condition.dtype != torch.bool:
        raise Unsupported("the loop runs in Python, since its condition is not a bool")
    trip = Trip(site)
    following = trip.carry(states, trip.run(body, [*states, *extra], count))
    trip.carry([condition], trip.run(test, [*following, *extra]))
    sizes = (loop.iterations for loop in trip.nest().stages)
    work = sum(estimate(each, site.program.sizes.hints) for each in sizes) + _LEAST_TRIP
    level = sequential(site, as_expr(max(_BURST // work, 1)))
    trip.levels = (level.but(condition=Element(condition.buffer, ZERO)),)
    whole.children.append(trip.nest())
    goes_on = site.temporary(condition.sizes, torch.bool, "goes_on")
    whole.copy([*site.results, goes_on], [*states, condition])
    site.steps.append(whole.nest())
    return goes_on
