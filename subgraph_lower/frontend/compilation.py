"""Compiles a Dynamo graph, or takes what an earlier process made of it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext, tracing

from .. import counters
from ..options import Options
from ..runtime.launch import Host
from . import overlap
from .aten_graph import metadata
from .direct_call import Duties, called_directly, needs_no_wrappers
from .direct_training import trained_directly
from .saving import functions, restarts, store, wrappers
from .saving.draft import Draft
from .saving.fingerprint import Uncacheable
from .saving.key import key_of
from .splitting import as_our_fault, boxed, counted_compile, or_raise_later, split

Function = Callable[..., Any]

_log = logging.getLogger("subgraph_lower")


def compile_function(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Function:
    key, ships = _key(module, inputs, options), wrappers.is_compiling_ahead()
    for data, contents in store.candidates(key, inputs) if key else ():
        try:
            function = functions.load(contents, overlap.eagerly(module), is_guarded=True)
        except Exception as error:  # Compiling afresh either works, or says what is wrong.
            _log.warning("subgraph_lower could not load a cached graph: %r", error)
            continue
        store.adopt(key, data, contents, inputs)
        counters.add("graph_cache_hits")
        return functions.SavedFunction(data) if ships else function
    with restarts.remembered(key) if key and not ships else contextlib.nullcontext():
        if key:
            counters.add("graph_cache_misses")
        return _compile(module, inputs, options, Draft(options, key, ships), ships)


def _key(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    try:
        return key_of(module, inputs, options) if store.is_enabled() else ""
    except Uncacheable as reason:
        _log.info("this graph is not cached: %s", reason)
        return ""


def _compile(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, draft: Draft, ships: bool
) -> Function:
    examples = list(inputs)  # emptied below: a backward that compiles later must not keep them
    hosts: dict[str, Host] = {}
    duties: Duties | None = None
    context, records = TracingContext.try_get(), draft.is_wanted
    # Lowering it later might add guards too late, or see another setting.
    is_symbolic = any(isinstance(each, torch.SymInt) for each in inputs)
    backward_waits = not (is_symbolic or torch.are_deterministic_algorithms_enabled())

    def build(graph: fx.GraphModule, kind: str) -> Any:
        nonlocal duties
        compiled = counted_compile(options, graph, kind)
        with as_our_fault(options, graph, kind):
            # What ships may be for another machine, and runs from its saved form.
            host: Any = (lambda inputs: None) if ships else compiled.load()
            draft.add_graph(kind, compiled)
        if kind == "inference" and needs_no_wrappers(module, examples, compiled):
            duties = Duties.of(metadata())
        hosts[kind] = host
        return host

    def compile(graph: fx.GraphModule, kind: str) -> Any:
        draft.expect_graph(kind)
        if ships:
            host = build(graph, kind)
        elif kind == "backward" and records and backward_waits:  # torch asks for it at once
            host = _at_first_call(lambda: or_raise_later(build, graph, kind), context)
        else:
            host = or_raise_later(build, graph, kind)
        return wrappers.in_slot(boxed(host), kind) if records else host

    with wrappers.recording() if records else contextlib.nullcontext():
        wrapped, aliasing = split(module, inputs, options, compile)
    examples.clear()
    draft.add_function(wrapped, duties, aliasing, inputs)
    if ships:
        return functions.SavedFunction(draft.data)
    if duties is not None:
        wrapped = called_directly(hosts["inference"], duties)
    elif "forward" in hosts:
        wrapped = trained_directly(wrapped, hosts)
    return overlap.guarded(wrapped, aliasing, overlap.eagerly(module))


def _at_first_call(make: Callable[[], Function], context: Any) -> Function:
    """Many a forward that could be differentiated never is."""

    @functools.cache
    def made() -> Function:
        with tracing(context), torch._C._DisableAutocast():
            return make()

    return lambda inputs: made()(inputs)
