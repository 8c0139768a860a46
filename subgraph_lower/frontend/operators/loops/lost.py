"""Says so, once, when a graph break leaves a loop to Python."""

from __future__ import annotations

import functools
import logging
import os
import sys
from typing import Any

import torch
from torch import fx

from ....compat.tracing import graph_break_reasons
from ....lowering.nodes import LIBRARIES

__all__ = ["warn_if_lost"]

_log = logging.getLogger("subgraph_lower")
_HERE = os.path.dirname(__file__)


@torch.compiler.disable
def warn_if_lost(region: Any, name: str) -> None:
    """A region that Dynamo could trace is a graph, and any other is still a function."""
    if isinstance(region, fx.GraphModule):
        return
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    _warn(name, frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def _warn(name: str, file: str, line: int) -> None:
    cause = "Dynamo cannot trace its step"
    in_loops = lambda record: any(x.filename.startswith(_HERE) for x in record.user_stack)
    for record in list(filter(in_loops, graph_break_reasons))[-1:]:
        for x in [x for x in record.user_stack if not x.filename.startswith(LIBRARIES)][-1:]:
            cause += f" ({os.path.basename(x.filename)}:{x.lineno}: {x.line})"
        cause += ": " + record.reason.strip().partition("\n")[0]
    where = f"{os.path.basename(file)}:{line}"
    _log.warning("%s: the %s runs in Python, since %s", where, name, cause)
