"""Compiles a Dynamo graph, or takes what an earlier process made of it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .. import counters
from ..compat.tracing import TracingContext, tracing, without_autocast
from ..options import Options
from ..runtime.launch import Host
from . import overlap
from .aot_record import metadata
from .aten_compiler import as_our_fault, boxed, counted_compile, or_raise_later
from .direct.inference import Bookkeeping, called_directly, needs_no_wrappers
from .direct.training import trained_directly
from .saving import functions, restarts, store, wrappers
from .saving.draft import Draft
from .saving.fingerprint import Uncacheable
from .saving.key import key_of
from .splitting import split

Function = Callable[..., Any]

_log = logging.getLogger("subgraph_lower")


def compile_function(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Function:
    key, is_ahead_of_time = _key(module, inputs, options), wrappers.is_compiling_ahead()
    for data, contents in store.candidates(key, inputs) if key else ():
        try:
            function = functions.load(contents, overlap.eagerly(module), is_guarded=True)
        except Exception as error:  # Compiling afresh either works, or says what is wrong.
            _log.warning("subgraph_lower could not load a cached graph: %r", error)
            continue
        store.adopt(key, data, contents, inputs)
        counters.add("graph_cache_hits")
        return functions.SavedFunction(data) if is_ahead_of_time else function
    with restarts.remembered(key) if key and not is_ahead_of_time else contextlib.nullcontext():
        if key:
            counters.add("graph_cache_misses")
        return _compile(
            module, inputs, options, Draft(options, key, is_ahead_of_time), is_ahead_of_time
        )


def _key(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    try:
        return key_of(module, inputs, options) if store.is_enabled() else ""
    except Uncacheable as reason:
        _log.info("this graph is not cached: %s", reason)
        return ""


def _compile(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    draft: Draft,
    is_ahead_of_time: bool,
) -> Function:
    examples = list(inputs)  # emptied below: a backward that compiles later must not keep them
    hosts: dict[str, Host] = {}
    bookkeeping: Bookkeeping | None = None
    context, records = TracingContext.try_get(), draft.is_wanted
    # Lowering it later might add guards too late, or see another setting.
    is_symbolic = any(isinstance(each, torch.SymInt) for each in inputs)
    backward_waits = not (is_symbolic or torch.are_deterministic_algorithms_enabled())

    def build(graph: fx.GraphModule, kind: str) -> Any:
        nonlocal bookkeeping
        compiled = counted_compile(options, graph, kind)
        with as_our_fault(options, graph, kind):
            # Ahead of time it may be for another machine, and runs from its saved form.
            host: Any = (lambda inputs: None) if is_ahead_of_time else compiled.load()
            draft.add_graph(kind, compiled)
        if kind == "inference" and needs_no_wrappers(module, examples, compiled):
            bookkeeping = Bookkeeping.of(metadata())
        hosts[kind] = host
        return host

    def compile(graph: fx.GraphModule, kind: str) -> Any:
        draft.expect_graph(kind)
        if is_ahead_of_time:
            host = build(graph, kind)
        elif kind == "backward" and records and backward_waits:  # torch asks for it at once
            host = _at_first_call(lambda: or_raise_later(build, graph, kind), context)
        else:
            host = or_raise_later(build, graph, kind)
        return wrappers.in_slot(boxed(host), kind) if records else host

    with wrappers.recording() if records else contextlib.nullcontext():
        wrapped, safeguards = split(module, inputs, options, compile)
    examples.clear()
    draft.add_function(wrapped, bookkeeping, safeguards, inputs)
    if is_ahead_of_time:
        return functions.SavedFunction(draft.data)
    if bookkeeping is not None:
        wrapped = called_directly(hosts["inference"], bookkeeping)
    elif "forward" in hosts:
        wrapped = trained_directly(wrapped, hosts)
    return safeguards.around(wrapped, overlap.eagerly(module))


def _at_first_call(make: Callable[[], Function], context: Any) -> Function:
    """Many a forward that could be differentiated never is."""

    @functools.cache
    def made() -> Function:
        with tracing(context), without_autocast():
            return make()

    return lambda inputs: made()(inputs)
