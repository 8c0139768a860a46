"""Where Dynamo ended a graph and went back to Python, and why."""

from __future__ import annotations

import dataclasses
import linecache
import os
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..compat.tracing import get_compilation_metrics, graph_break_reasons

_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    """A line that Dynamo cannot put into a graph. Nothing fuses across it."""

    source: str  # the user's line, as "model.py:12: print(x)"
    reason: str

    def __str__(self) -> str:
        return self.reason + (f"\n  {self.source}" if self.source else "")


def break_at(stack: Sequence[traceback.FrameSummary], message: str) -> GraphBreak:
    """From Dynamo's message, which is a heading, an explanation and many hints."""
    heading, *details = (line.strip() for line in message.strip().splitlines() or [""])
    if heading.startswith("generic_jump"):
        heading = "A branch or a loop depends on the value of a tensor"
    labelled = (line for line in details if line.startswith("Explanation: "))
    explanation = next(labelled, "").removeprefix("Explanation: ")
    reason = f"{heading}: {explanation}" if explanation else heading
    # A break inside torch.nn is told at the user's line that led there.
    frames = [frame for frame in stack if not frame.filename.startswith(_TORCH)] or stack
    if not frames:
        return GraphBreak("", reason)
    file, number = frames[-1].filename, frames[-1].lineno or 0
    code = linecache.getline(file, number).strip()
    return GraphBreak(f"{os.path.basename(file)}:{number}: {code}", reason)


def break_after(module: fx.GraphModule) -> GraphBreak | None:
    """The break that ends one of Dynamo's graphs, unless its function returned."""
    why = getattr(module, "compile_subgraph_reason", None)
    return break_at(why.user_stack, why.reason) if why and why.graph_break else None


class BreakWatcher:
    """Collects the breaks from now on, including those with no graph before them."""

    def __init__(self) -> None:
        # The records are held, so that their ids stay theirs.
        self._seen = {id(record): record for record in _records()}
        self._found: dict[str, GraphBreak] = {}

    def update(self) -> tuple[GraphBreak, ...]:
        """All so far. A line is met again for each of its callers, but listed once."""
        for record in _records():
            if id(record) not in self._seen:
                self._seen[id(record)] = record
                if found := _break_in(record):
                    self._found.setdefault(found.source or found.reason, found)
        return tuple(self._found.values())


def _records() -> list[Any]:
    return [*graph_break_reasons, *get_compilation_metrics()]


def _break_in(record: Any) -> GraphBreak | None:
    if hasattr(record, "user_stack"):
        return break_at(record.user_stack, record.reason)
    # Dynamo cannot resume inside a loop, so a break there shows only as a function that it skipped.
    if "Unsupported" not in str(record.fail_type) or not record.fail_user_frame_filename:
        return None
    file, line = record.fail_user_frame_filename, record.fail_user_frame_lineno
    return break_at([traceback.FrameSummary(file, line, "")], record.fail_reason or "")
