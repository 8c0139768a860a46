"""Lets what `enable()` puts in place ask who compiles it, so as to leave other backends alone."""

from __future__ import annotations

import torch

from ..compat.tracing import backend_being_traced_for

_PACKAGE = __name__.partition(".")[0]


@torch.compiler.assume_constant_result  # Dynamo calls it, and keeps each backend's graphs apart.
def backend_is_ours() -> bool:
    """To be called only while Dynamo traces. A `functools.wraps` of our backend counts."""
    return str(getattr(backend_being_traced_for(), "__module__", "")).partition(".")[0] == _PACKAGE
