"""Lowers torch's `associative_scan` operator to a scan by the user's combiner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from ..drivers import sequential_scan
from ..errors import SubgraphLoweringException
from ..ir import Body, Combiner, FoldingTracer, HostValue, Replay, TracingOpsHandler, Value, View
from ..ir.dtypes import value_dtype
from .graph import GraphLowering
from .nodes import Unsupported, example
from .reasons import require_supported
from .registry import higher_order
from .site import Position, Site, axes_for
from .subgraph import PointwiseSubgraphLowering

_ROLE = "the combine_fn of associative_scan"


@higher_order("associative_scan")
def associative_scan(
    graph: GraphLowering, node: fx.Node, combine: fx.GraphModule, xs: Sequence[View], extra: Any
) -> Any:
    try:
        require_supported(example(node.args[1]), node.meta["val"], graph.options)
        return graph.at_site(node, lambda site: _scan_loop(site, combine, xs, extra))
    except SubgraphLoweringException as refusal:
        why = Unsupported(str(refusal))
    except Unsupported as unsupported:
        why = unsupported
    return graph.call(node, sequential_scan, (graph.nested(combine, "combine"), xs, extra), {}, why)


def _scan_loop(site: Site, combine: fx.GraphModule, xs: Sequence[View], extra: Any) -> None:
    sizes = site.result.sizes
    if any(x.sizes != sizes for x in xs):
        raise Unsupported("its leaves differ in shape")
    body = _trace_combine(site, combine, xs, extra)

    def trace(ops: FoldingTracer, at: Position) -> None:
        values: Sequence[Value] = [site.read(ops, x, at) for x in xs]
        if sizes[0] != 1:
            combiner, captures = _hoist_captures(body, ops)
            ops.locate(site.origin)
            values = ops.scan(combiner, at[0], values, captures)
        for result, value in zip(site.results, values):
            site.write(ops, result, at, value)

    site.loop(sizes, trace)


def _trace_combine(site: Site, combine: fx.GraphModule, xs: Sequence[View], extra: Any) -> Body:
    axes, position = axes_for(site.result.sizes)
    ops, program, device = FoldingTracer(axes), site.program, site.result.buffer.device
    captured = [
        program.number_in_memory(each, device, site.origin)
        if isinstance(each, HostValue) and program.is_number(each)
        else each
        for each in extra
    ]
    if any(isinstance(each, HostValue) for each in captured):
        raise Unsupported("it captures something that is not a plain tensor", expected=True)
    lowering = PointwiseSubgraphLowering(
        combine, ops, role=_ROLE, shape=xs[0].sizes[1:], position=position[1:], program=program
    )
    results = lowering.run(*[ops.param(x.dtype) for x in (*xs, *xs)], *captured)
    body = ops.finish(*[ops.cast(value, value_dtype(x.dtype)) for value, x in zip(results, xs)])
    if body.having("as_index"):
        raise Unsupported(f"{_ROLE} looks its operands up in a table")
    if any(element.buffer.device != device for element in body.reads):
        raise Unsupported("it captures a tensor from another device", expected=True)
    return body


def _hoist_captures(body: Body, loop: FoldingTracer) -> tuple[Combiner, list[Value]]:
    """Moves what the combiner reads from memory, or knows of its position, into the loop."""
    inner = TracingOpsHandler()
    replay = Replay(body, inner, [inner.param(dtype) for dtype in body.params])
    outside, captures = Replay(body, loop), []
    for number, instruction in body.numbered():
        if instruction.op in ("load", "index_value", "nonnegative"):
            outside.run(number)
            captures.append(outside.values[number])
            replay.values[number] = inner.param(captures[-1].dtype)
        else:
            replay.run(number)
    return Combiner("combine", inner.finish(*[replay.values[n] for n in body.results])), captures
