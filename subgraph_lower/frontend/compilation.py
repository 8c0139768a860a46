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
from . import overlap
from .aten_graph import metadata
from .direct_call import called_directly, needs_no_wrappers
from .saving import functions, store, wrappers
from .saving.fingerprint import Uncacheable
from .saving.graphs import save_graph
from .saving.key import key_of, other_guards
from .saving.references import Unsavable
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
    if key:
        counters.add("graph_cache_misses")
    return _Compilation(options, key, ships).run(module, inputs)


def _key(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    try:
        return key_of(module, inputs, options) if store.is_enabled() else ""
    except Uncacheable as reason:
        _log.info("this graph is not cached: %s", reason)
        return ""


class _Compilation:
    """Gathers the parts of an entry. The last may come only with the first call of a backward."""

    def __init__(self, options: Options, key: str, ships: bool) -> None:
        self.options, self.key, self.ships = options, key, ships
        self.contents: dict[str, Any] = {"graphs": {}, "changed": ()}
        self.kinds: list[str] = []

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Function:
        context, saves = TracingContext.try_get(), bool(self.key or self.ships)
        assumed = _unstored_guards() if self.key else None
        examples = list(inputs)  # emptied below: a backward that compiles later must not keep them
        direct: list[Function] = []

        def build(graph: fx.GraphModule, kind: str) -> Any:
            compiled = counted_compile(self.options, graph, kind)
            with as_our_fault(self.options, graph, kind):
                host = _never_called if self.ships else compiled.load()
                self._save(lambda: self.contents["graphs"].update({kind: save_graph(compiled)}))
            if kind == "inference" and examples and needs_no_wrappers(module, examples, compiled):
                changed = tuple(metadata().mutated_graph_handled_indices_seen_by_autograd)
                self.contents["changed"] = changed
                direct.append(called_directly(host, changed))
            self._store_if_whole()
            return host

        def compile(graph: fx.GraphModule, kind: str) -> Any:
            self.kinds.append(kind)
            if self.ships:
                host = functools.partial(build(graph, kind))
            elif kind == "backward" and examples and not _binds_backward(examples):
                host = _at_first_call(lambda: or_raise_later(build, graph, kind), context)
            else:
                host = or_raise_later(build, graph, kind)
            return wrappers.in_slot(boxed(host), kind) if saves else host

        with wrappers.recording() if saves else contextlib.nullcontext():
            function, aliasing = split(module, inputs, self.options, compile)
        examples.clear()
        if self.key and assumed != _unstored_guards():
            self.key = ""
        saved_wrappers = lambda: None if direct else wrappers.save_wrappers(function)
        self._save(
            lambda: self.contents.update(
                wrappers=saved_wrappers(),
                aliasing=tuple(aliasing),
                guards=functions.size_guards(inputs),
                compiler=store.compiler_name(),
            )
        )
        data = self._store_if_whole()
        if self.ships:
            return functions.SavedFunction(data)
        return overlap.guarded((direct or [function])[0], aliasing, overlap.eagerly(module))

    def _save(self, add_part: Callable[[], None]) -> None:
        try:
            if self.key or self.ships:
                add_part()
        except Unsavable as reason:
            if self.ships:
                raise
            _log.info("this graph is not cached: %s", reason)
            self.key, self.contents["graphs"] = "", {}

    def _store_if_whole(self) -> bytes:
        if "wrappers" not in self.contents or set(self.contents["graphs"]) != set(self.kinds):
            return b""
        data = functions.pack(self.contents, self.options)
        if self.key:
            store.add(self.key, data)
        self.key, self.contents = "", {"graphs": {}}
        return data


def _unstored_guards() -> Any:
    """What tracing has assumed, and a hit would not check."""
    return other_guards(), len(TracingContext.get().guards_context.aotautograd_guards)


def _binds_backward(inputs: Sequence[Any]) -> bool:
    """Lowering it later might add guards too late, or see another setting."""
    is_symbolic = any(isinstance(each, torch.SymInt) for each in inputs)
    return is_symbolic or torch.are_deterministic_algorithms_enabled()


def _at_first_call(make: Callable[[], Function], context: Any) -> Function:
    """Many a forward that could be differentiated never is."""

    @functools.cache
    def made() -> Function:
        with tracing(context), torch._C._DisableAutocast():
            return make()

    return lambda inputs: made()(inputs)


def _never_called(inputs: list[Any]) -> Any:
    raise AssertionError("aot_compile's result runs what was saved")
