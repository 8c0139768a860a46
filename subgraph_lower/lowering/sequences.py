"""Counted loops with state, each as one nest around a sequential level.

A loop whose step needs the host, or a library, runs in Python instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ..index import ZERO, Expr, FloorDiv, Min, as_expr, ceil_div, simplify
from ..ir import Level, View
from .control_flow import loop_in_python
from .graph import GraphLowering
from .nodes import Unsupported
from .registry import higher_order
from .site import Site
from .state import Span, in_kernel, with_state
from .trip import Trip, row


@higher_order("subgraph_lower_steps")
def steps(graph: GraphLowering, node: fx.Node, *args: Any) -> Any:
    return _natively(graph, node, _steps, args)


@higher_order("subgraph_lower_steps_back")
def steps_back(graph: GraphLowering, node: fx.Node, *args: Any) -> Any:
    return _natively(graph, node, _steps_back, args)


def _natively(graph: GraphLowering, node: fx.Node, rule: Callable[..., None], args: Any) -> Any:
    try:
        return in_kernel(graph, node, rule, args[:-1])
    except Unsupported as why:
        return loop_in_python(graph, node, args, why)


def _in_chunk(site: Site, number: Expr, length: Expr, chunk: int) -> Level:
    return site.sequential(as_expr(chunk), simplify(Min(chunk, length - number * chunk)))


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
    length, count = as_expr(length), len(first)
    ys = site.results[count : len(site.results) - count * bool(chunk)]

    def run(whole: Trip, states: list[View], span: Span) -> Trip:
        if chunk:
            most, some = (simplify(ceil_div(n, chunk)) for n in (span.most, span.count))
            chunks = whole.inner(site.sequential(most, some))
            number = chunks.levels[0].variable
            kept = site.results[count + len(ys) :]
            chunks.copy(
                [row(x, simplify(FloorDiv(span.first, chunk)) + number) for x in kept], states
            )
            trip = whole.inner(_in_chunk(site, number, span.count, chunk))
            done = span.first + number * chunk + trip.levels[0].variable
        else:
            trip = whole.inner(site.sequential(span.most, span.count))
            done = span.first + trip.levels[0].variable
        at = length - 1 - done if reverse else done
        results = trip.run(step, [*states, *(row(x, at) for x in xs), *captures], count)
        trip.copy([row(y, at) for y in ys], results[count:])
        trip.carry(states, results[:count])
        if chunk:
            chunks.children.append(trip.nest())
        return chunks if chunk else trip

    with_state(site, [step], first, site.results[:count], run, length, max(chunk, 1))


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
    chunks = Trip(site, site.sequential(simplify(ceil_div(length, chunk))))
    number = chunks.levels[0].size - 1 - chunks.levels[0].variable

    def operands(within: Expr) -> tuple[Expr, list[Any]]:
        done = number * chunk + within
        at = length - 1 - done if reverse else done
        return at, [*(row(x, at) for x in xs), *captures]

    states = [chunks.local("states", [as_expr(chunk), *k.sizes[1:]], k) for k in kept]
    chunks.copy([row(each, ZERO) for each in states], [row(each, number) for each in kept])
    level = _in_chunk(site, number, length, chunk)
    again = Trip(site, level.but(end=level.end - 1))
    within = level.variable
    # A GPU carries a state in registers. A CPU reads the row before, so as not to store it twice.
    is_carried = site.program.options.target_for(site.result.buffer.device.type) == "triton"
    before = [row(each, within) for each in states]
    before = chunks.states([row(each, number) for each in kept]) if is_carried else before
    results = again.run(advance, [*before, *operands(within)[1]])
    again.copy([row(each, within + 1) for each in states], results)
    if is_carried:
        again.carry(before, results)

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
