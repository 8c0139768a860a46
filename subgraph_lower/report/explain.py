"""A short account of what was fused and what was not, of each subgraph, and of memory."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import fx

from ..compat.operators import HigherOrderOperator
from ..frontend.fallbacks import fallbacks_of, generic_scan_nodes, nodes_of
from ..ir import Call, leaves, unique
from ..lowering.nodes import operator_name, origin_of
from ..pipeline import CompiledGraph
from . import memory
from .kernels import kernels_of, launches, origins_in
from .runner import Runner
from .schedules import own_products
from .text import byte_size, counted, short_name, table

_FRAME = re.compile(r'^\s*File "(.*)", line \d+, in (.*)$', re.MULTILINE)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_OPERATORS = 8
_MOST_BUFFERS = 20
_ROLES = {
    "associative_scan": ("combine_fn",),
    "flex_attention": ("score_mod", "mask_mod"),
    "flex_attention_backward": ("score_mod", "derivative of score_mod", "mask_mod"),
    "cond": ("true branch", "false branch"),
    "while_loop": ("condition", "body"),
    "while_loop_stack_output": ("condition", "body"),
}


def explain(runner: Runner) -> str:
    return "\n\n".join(filter(None, (explain_fusion(runner), explain_memory(runner))))


def explain_fusion(runner: Runner) -> str:
    compiled = runner.compiled
    kernels, fallbacks = kernels_of(compiled), fallbacks_of(compiled)
    fused = [(k.name, k.nests, byte_size(k.bytes_moved), _listed(k.operators)) for k in kernels]
    unfused = [
        (short_name(each.operator), place(each.source), _why(each.reason, each.expected))
        for each in fallbacks
    ]
    products = [
        (short_name(origin.operator), place(origin.source), *how)
        for origin, *how in own_products(compiled)
    ]
    notes = [] if runner.forward else runner.loops
    loops = [(note.place, note.trips, note.became, note.why) for note in notes]
    breaks = [runner.graph_break] if runner.graph_break else []
    sections = [
        _table(("kernel", "nests", "moves", "fused"), fused, right=(1, 2)),
        _table(("not fused", "at", "why"), unfused),
        _table(("product", "at", "in", "runs as"), products),
        _table(("loop at", "trips", "became", "why"), loops, right=(1,)),
        _table(("subgraph", "at", "became"), _subgraphs(compiled)),
        _table(("ends at a graph break", "why"), [(each.source, each.reason) for each in breaks]),
    ]
    counts = f"{counted(len(kernels), 'kernel')}, {counted(len(fallbacks), 'fallback')}"
    title = f"{compiled.program.name} graph of {function_name(compiled.module)}: {counts}"
    return "\n\n".join([title, *filter(None, sections)])


def explain_memory(runner: Runner) -> str:
    sections = []
    if saved := memory.saved_for_backward(runner):
        own = byte_size(sum(each.nbytes for each in saved if not each.role))
        sections.append(_buffers(f"saves {own} for the backward, beside inputs", saved))
    again: dict[str, list[str]] = {}
    for origin in memory.recomputed(runner) if runner.forward else ():
        again.setdefault(place(origin.source), []).append(origin.operator)
    sections.append(_table(("recomputes", "at"), [(_listed(x), at) for at, x in again.items()]))
    if found := memory.workspaces(runner.compiled.program):
        largest, count = max(found, key=lambda each: each[0].nbytes)
        holds = f"{count} temporaries" if count > 1 else "1 temporary"
        among = f", the largest of {len(found)}" * (len(found) > 1)
        sections.append(f"  workspace of {byte_size(largest.nbytes)} for {holds}{among}")
    if peak := memory.peak(runner):
        is_call = isinstance(peak.step, Call)
        during = short_name(peak.step.origin.operator) if is_call else peak.step.name
        sections.append(_buffers(f"peak of {byte_size(peak.nbytes)}, in {during}", peak.live))
    return "\n\n".join(filter(None, sections))


def _buffers(title: str, held: Sequence[memory.Held]) -> str:
    """Buffers that differ only in name, as in repeated layers, share a row. The largest lead."""
    alike: dict[Any, list[memory.Held]] = {}
    for each in held:
        origin = each.origin if each.role != "input" else None
        made_by = (short_name(origin.operator), origin.source) if origin else ("", "")
        alike.setdefault((each.shape, each.role, *made_by), []).append(each)
    total = lambda same: sum(each.nbytes for each in same)
    groups = sorted(alike.items(), key=lambda item: (item[0][1] == "input", -total(item[1])))
    rows = [
        (
            same[0].name + f" (x{len(same)})" * (len(same) > 1),
            shape,
            byte_size(total(same)),
            role,
            at,
        )
        for (shape, role, _, at), same in groups[:_MOST_BUFFERS]
    ]
    if rest := [each for _, same in groups[_MOST_BUFFERS:] for each in same]:
        rows.append((f"{len(rest)} more", "", byte_size(total(rest)), "", ""))
    return f"  {title}\n" + _table(("buffer", "shape", "bytes", "", "from"), rows, right=(2,))


def function_name(module: fx.GraphModule) -> str:
    """The outermost of the user's functions that the graph was traced from."""
    for node in module.graph.nodes:
        for file, name in _FRAME.findall(node.meta.get("stack_trace") or ""):
            if not file.startswith(_PACKAGE):
                return str(name)
    return "a function"


def place(source: str) -> str:
    """The file and line number, without the code."""
    return source.partition(": ")[0]


def _table(header: tuple[str, ...], rows: Iterable[Any], right: tuple[int, ...] = ()) -> str:
    """Equal rows, as from repeated layers, are shown once with their number."""
    merged = [
        (f"{first} (x{count})" if count > 1 else first, *rest)
        for (first, *rest), count in collections.Counter(rows).items()
    ]
    text = table(header, merged, right) if merged else ""
    return "\n".join("  " + line for line in text.splitlines())


def _listed(operators: Iterable[str]) -> str:
    names = unique(map(short_name, operators))
    more = len(names) - _MOST_OPERATORS
    return ", ".join(names[:_MOST_OPERATORS]) + (f" and {more} more" if more > 0 else "")


def _why(reason: str, expected: bool) -> str:
    return reason.splitlines()[0].rstrip(".") + ("" if expected else " (strict refuses this)")


def _subgraphs(compiled: CompiledGraph) -> Iterator[tuple[str, str, str]]:
    for origin in {reason: at for at, reason in generic_scan_nodes(compiled.module)}.values():
        yield "combine_fn of associative_scan", place(origin.source), "the generic algorithm"
    calls = {step.origin: step for step in compiled.program.all_steps() if isinstance(step, Call)}
    kernels = [(step.name, set(origins_in(step))) for step, _ in launches(compiled)]
    for node in nodes_of(compiled.module):
        if not isinstance(node.target, HigherOrderOperator):
            continue
        origin = origin_of(node)
        its_own = [(name, origins) for name, origins in kernels if origin in origins]
        for role, subgraph in _roles(node):
            inner = [origin_of(each) for each in subgraph.graph.nodes if each.op == "call_function"]
            homes = unique(name for name, held in its_own or kernels if not held.isdisjoint(inner))
            if origin in calls:
                became = "separate steps" if calls[origin].reason else "a program the host calls"
            else:
                became = f"code inside {', '.join(homes)}" if homes else "no code: none is needed"
            operator = origin.operator.removesuffix("_backward")
            yield f"{role} of {operator}", place([*inner, origin][0].source), became


def _roles(node: fx.Node) -> Iterator[tuple[str, fx.GraphModule]]:
    owner: Any = node.graph.owning_module
    attributes = [x.target for x in leaves(node.args) if getattr(x, "op", "") == "get_attr"]
    found = [getattr(owner, name, None) for name in attributes]
    roles = iter(_ROLES.get(operator_name(node.target), ()))
    return ((next(roles, "body"), each) for each in found if isinstance(each, fx.GraphModule))
