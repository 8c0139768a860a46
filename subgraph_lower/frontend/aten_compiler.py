"""Compiles one ATen graph, and says whose fault it is if that fails."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from .. import counters
from ..errors import InternalError, SubgraphLowerError
from ..ir import Call
from ..lowering.reasons import IN_PYTHON
from ..options import Options
from ..pipeline import CompiledGraph, compile_graph
from . import inspector
from .fallbacks import fallbacks_of, refuse_unexpected
from .rewrites.context import Context
from .rewrites.stages import rewrite

# From an ATen graph and its kind ("forward", "backward" or "inference") to a boxed callable.
Compile = Callable[[fx.GraphModule, str], Any]

_log = logging.getLogger("subgraph_lower")
_slow_loops: set[str] = set()  # the lines of those that have had their warning


@contextlib.contextmanager
def as_our_fault(options: Options, graph: fx.GraphModule, kind: str) -> Iterator[None]:
    """An error that says nothing about the user's program or machine is a bug of ours."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, (SubgraphLowerError, OSError, MemoryError, Warning))
        if is_explained and not isinstance(error, InternalError):
            raise
        advice = inspector.current.on_failure(graph, options, kind, traceback.format_exc())
        raise InternalError(
            f"subgraph_lower failed on the {kind} graph. This is a bug in subgraph_lower, and not "
            f"in your program.\n  {type(error).__name__}: {error}\n{advice}\nUntil it is fixed, "
            "the option fallback_ops can leave the operators concerned to ATen."
        ) from error


def counted_compile(options: Options, graph: fx.GraphModule, kind: str) -> CompiledGraph:
    """Rewrites and lowers the graph. That is counted, logged and held to `strict`."""
    start = time.perf_counter()
    with as_our_fault(options, graph, kind):
        rewrite(graph, Context.of(graph) or Context(options, kind))
        compiled = compile_graph(graph, options, kind)
    _count(compiled, time.perf_counter() - start)
    if options.strict:
        refuse_unexpected(compiled)
    return compiled


def _count(compiled: CompiledGraph, seconds: float) -> None:
    steps = list(compiled.program.all_steps())
    kernels, fallbacks = sum(not isinstance(s, Call) for s in steps), fallbacks_of(compiled)
    totals = {
        "graphs": 1,
        "kernels": kernels,
        "fallbacks": len(fallbacks),
        "lower_seconds": seconds,
    }
    for name, amount in totals.items():
        counters.add(name, amount)
    summary = "lowered the %s graph in %.3f s: kernels=%d, fallbacks=%d"
    _log.info(summary, compiled.program.name, seconds, kernels, len(fallbacks))
    for fallback in fallbacks:
        is_news = fallback.reason.startswith(IN_PYTHON) and fallback.source not in _slow_loops
        _slow_loops.update([fallback.source] * is_news)
        level = logging.DEBUG if fallback.expected else logging.INFO
        _log.log(logging.WARNING if is_news else level, "not fused: %s", fallback)


def or_raise_later(compile: Compile, graph: fx.GraphModule, kind: str) -> Any:
    """Our errors wait for the graph's call, where Dynamo can neither wrap nor suppress them."""
    try:
        host = compile(graph, kind)
    except SubgraphLowerError as error:
        pending = [error]
        retry = functools.cache(lambda: compile(graph, kind))  # a compiler may get installed

        def host(inputs: list[Any]) -> Any:
            if pending:
                raise pending.pop()
            return retry()(inputs)

    return boxed(host)


def boxed(function: Any) -> Any:
    """Tells AOTAutograd to pass one list, so that the function can free its inputs early."""
    function._boxed_call = True
    return function
