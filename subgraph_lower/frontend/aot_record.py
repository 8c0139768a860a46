"""What AOTAutograd has found out about the graph that it is compiling."""

from __future__ import annotations

from typing import Any

from torch._guards import TracingContext


def metadata() -> Any:
    """Its record of the inputs and outputs, or None once it has finished with the graph."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)
