"""`while_loop`, and `cond` in a step: sequential levels that a flag ends."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from .. import drivers
from ..index import ONE, ZERO, Expr, FloorDiv, Max, simplify
from ..ir import FoldingTracer, Value, View, combiners
from .builder import ProgramBuilder
from .control_flow import driven
from .finished_rows import running_rows
from .generator import settled
from .graph import GraphLowering
from .nodes import Unsupported, example
from .reasons import require_supported
from .registry import higher_order
from .site import Position, Site
from .state import ENDLESS, Span, draws, in_kernel, until_false, with_state
from .trip import Trip

_BURST = 1 << 26  # elements that a GPU's `while_loop` works on before Python sees whether to stop
_LEAST_TRIP = 1 << 10  # what a trip costs at least, in those elements


@higher_order("while_loop")
def while_loop(graph: GraphLowering, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    try:
        if any(kwargs.values()) or not all(isinstance(each, View) for each in args[2]):
            raise Unsupported("it carries numbers, or changes an operand")
        is_cpp = graph.options.target_for(args[2][0].buffer.device.type) == "cpp"
        if not (is_cpp or graph.program.is_step or draws(args)):
            return _in_bursts(graph, node, *args)
        unpacks = all(user.target is operator.getitem for user in node.users)
        read = {user.args[1] for user in node.users if user.users} if unpacks else None
        return in_kernel(graph, node, functools.partial(_while, read=read), args)
    except Unsupported as why:
        return driven(graph, node, *args, why=why, **kwargs)


def _in_bursts(graph: GraphLowering, node: fx.Node, *args: Any) -> Any:
    """Nothing can stop a GPU's kernel, so it makes a bounded number of trips and runs again."""
    test, body, carried, extra = args
    require_supported(example(node.args), node.meta["val"], graph.options)
    program = ProgramBuilder("burst", graph.options, graph.program)
    examples = [*node.meta["val"], *example(node.args[3])]
    inputs, bindings = program.holders(["operand"] * len(examples), examples)
    operands = list(map(program.value_of, inputs, examples))
    site, count = Site(program, node), len(carried)
    work = sum((each.numel for each in operands if isinstance(each, View)), ONE * _LEAST_TRIP)
    trips = simplify(Max(FloorDiv(ONE * _BURST, work), ONE))
    _while(site, test, body, operands[:count], operands[count:], trips)
    (goes_on,) = _beside(site, test, [*site.results, *operands[count:]])
    program.add(site.steps)
    for empty in (each for each in site.results if each.numel == 0):
        program.allocate(empty.buffer, site.origin)
    burst = program.finish(inputs, bindings, [*site.results, goes_on], ())
    return graph.call(node, drivers.in_bursts, (burst, carried, extra), {})


def _beside(site: Site, module: fx.GraphModule, operands: Sequence[Any]) -> list[View]:
    """Runs a subgraph once, outside the loop."""
    once = Trip(site)
    once.generator = site.program.generator
    results = once.run(module, operands)
    site.program.generator = once.generator
    site.steps += once.children
    return results


def _while(
    site: Site,
    test: fx.GraphModule,
    body: fx.GraphModule,
    first: Sequence[View],
    extra: Sequence[Any],
    most_trips: Expr = ENDLESS,
    read: Collection[Any] | None = None,
) -> None:
    """If not all of the last carries are `read`, their positions are given."""
    count = len(first)
    if example(test.graph.output_node().all_input_nodes[0]).dtype != torch.bool:
        raise Unsupported("its condition is not a bool")
    wanted = range(count) if read is None else read
    if not draws([test, body]) and (rows := running_rows(test, body, wanted)):
        return _until_rows_finish(site, rows, body, first, extra, most_trips)

    def run(whole: Trip, states: list[View], span: Span) -> Trip:
        trip = whole.inner(until_false(site.sequential(span.most), states[count]))
        results = trip.run(body, [*states[:count], *extra], count)
        trip.carry(states, [*results, *trip.run(test, [*results, *extra])])
        return trip

    starts = [*first, *_beside(site, test, [*first, *extra])]
    with_state(site, [test, body], starts, site.results, run, most_trips, has_flag=True)


def _until_rows_finish(
    site: Site,
    rows: fx.GraphModule,
    body: fx.GraphModule,
    first: Sequence[View],
    extra: Sequence[Any],
    most_trips: Expr,
) -> None:
    """The flag is a reduction over the rows, which a schedule may do for each slice of them."""

    def flag_of(trip: Trip, carries: Sequence[View]) -> View:
        running, *shared = trip.run(rows, [*carries, *extra])
        flag = trip.local("flag", (), running)

        def runs(ops: FoldingTracer, at: Position) -> Value:
            others = (ops.load(each.buffer, each.offset) for each in shared)
            return functools.reduce(operator.and_, others, site.read(ops, running, at))

        with trip.collecting():
            site.reduce(
                combiners.total(torch.bool), running.sizes, range(running.rank), runs, [flag]
            )
        return flag

    whole = Trip(site)
    states = whole.states(first)
    flag = flag_of(whole, states)
    trip = Trip(site, until_false(site.sequential(most_trips), flag).but(is_by_rows=True))
    results = trip.run(body, [*states, *extra], len(states))
    trip.carry([*states, flag], [*results, flag_of(trip, results)])
    whole.children.append(trip.nest())
    whole.copy(site.results, states)
    site.steps.append(whole.nest())


@higher_order("cond")
def cond(graph: GraphLowering, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    """Outside a loop the host chooses, and each branch may use the library."""
    if not graph.program.is_step or any(kwargs.values()):
        return driven(graph, node, *args, **kwargs)
    return in_kernel(graph, node, _branches, args)


def _branches(
    site: Site, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]
) -> None:
    """Each branch is a level of at most one trip."""
    whole, before = Trip(site), site.program.generator if draws([if_true, if_false]) else None
    before = before and settled(site, before)
    corner = (ZERO,) * getattr(predicate, "rank", 0)
    with whole.collecting():
        flags = [site.temporary((), torch.bool, name) for name in ("then", "otherwise")]
        holds = lambda ops: ops.cast(site.read(ops, predicate, corner), torch.bool)
        site.define(flags[0], lambda ops, _: holds(ops))
        site.define(flags[1], lambda ops, _: ~holds(ops))
    parts = [site.temporary(x.sizes, x.dtype, "twister") for x in before.parts] if before else []
    for branch, flag in zip((if_true, if_false), flags):
        trip = Trip(site, until_false(site.sequential(ONE), flag))
        trip.generator = before
        results = trip.run(branch, operands)
        trip.copy([*site.results, *parts], [*results, *trip.generator_parts()])
        whole.children.append(trip.nest())
    site.steps.append(whole.nest())
    if before:
        site.program.generator = before.holding(parts)
