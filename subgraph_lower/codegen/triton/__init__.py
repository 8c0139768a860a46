"""The Triton emitter. It writes text, and does not import Triton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir import Kernel
from ...options import Options
from .attention import attention_module
from .function import TritonModule
from .kernel import kernel_module


def emit_triton(steps: Sequence[Any], options: Options) -> dict[str, TritonModule]:
    """The module of each kernel or attention step, by name."""
    modules: dict[str, TritonModule] = {}
    for step in steps:
        if step.name in modules:
            continue
        if isinstance(step, Kernel):
            modules[step.name] = kernel_module(step)
        else:
            modules[step.name] = attention_module(step)
    return modules
