"""Gathers the parts of a saved function. The last may come only with the first backward call."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ...compat.tracing import TracingContext
from ...options import Options
from ...pipeline import CompiledGraph
from ..direct.inference import Bookkeeping
from ..splitting import Safeguards
from . import functions, store
from .graphs import save_graph
from .key import other_guards
from .references import Unsavable
from .wrappers import save_wrappers

_log = logging.getLogger("subgraph_lower")


class Draft:
    """Goes into the cache under `key`, if there is one. Ahead of time, it must become `data`."""

    def __init__(self, options: Options, key: str, is_ahead_of_time: bool) -> None:
        self.is_wanted = bool(key or is_ahead_of_time)
        self.data = b""
        self._options, self._key, self._is_ahead_of_time = options, key, is_ahead_of_time
        self._assumed = key and _unstored_guards()
        self._contents: dict[str, Any] = {"graphs": {}}
        self._awaited: set[str] = {"function"}

    def expect_graph(self, kind: str) -> None:
        self._awaited.add(kind)

    def add_graph(self, kind: str, compiled: CompiledGraph) -> None:
        if self.is_wanted:
            with self._adding(kind):
                self._contents["graphs"][kind] = save_graph(compiled)

    def add_function(
        self,
        wrapped: Any,
        bookkeeping: Bookkeeping | None,
        safeguards: Safeguards,
        inputs: Sequence[Any],
    ) -> None:
        """`wrapped` is AOTAutograd's result. A graph that is called directly has `bookkeeping`."""
        if self._key and self._assumed != _unstored_guards():
            _log.info("this graph is not cached: tracing added guards on floats or on overlap")
            self._key, self.is_wanted = "", self._is_ahead_of_time
        if self.is_wanted:
            with self._adding("function"):
                self._contents.update(
                    wrappers=save_wrappers(wrapped) if bookkeeping is None else None,
                    duties=bookkeeping and tuple(bookkeeping),
                    aliasing=tuple(safeguards.aliasing),
                    edges=tuple(safeguards.edges),
                    guards=functions.size_guards(inputs),
                    compiler=store.compiler_name(),
                )

    @contextlib.contextmanager
    def _adding(self, part: str) -> Iterator[None]:
        try:
            yield
        except Unsavable as reason:
            if self._is_ahead_of_time:
                raise
            _log.info("this graph is not cached: %s", reason)
            self.is_wanted, self._contents = False, {}
            return
        self._awaited.discard(part)
        if not self._awaited:
            data = functions.pack(self._contents, self._options)
            if self._key:
                store.add(self._key, data)
            self.is_wanted, self._contents = False, {}
            self.data = data if self._is_ahead_of_time else b""


def _unstored_guards() -> Any:
    """What tracing has assumed, and a hit would not check."""
    return other_guards(), len(TracingContext.get().guards_context.aotautograd_guards)
