"""The Triton emitter. It writes text, and does not import Triton."""

from __future__ import annotations

from typing import Any

from ...ir import KernelStep
from .attention.step import attention_module
from .function import TritonModule
from .kernel import kernel_module


def emit_triton(step: Any) -> TritonModule:
    """The module of a kernel or an attention step."""
    return kernel_module(step) if isinstance(step, KernelStep) else attention_module(step)
