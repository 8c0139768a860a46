"""The one module that names `torch._inductor`, where AOTAutograd keeps interfaces and settings."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from torch._inductor import config
from torch._inductor.output_code import OutputCode

__all__ = ["OutputCode", "keeping_random_draws", "without_torchs_key"]


def keeping_random_draws() -> AbstractContextManager[Any]:
    """By default an unused draw counts as dead code, and dropping it shifts all later ones."""
    patched: AbstractContextManager[Any] = config.patch(fallback_random=True)
    return patched


def without_torchs_key() -> AbstractContextManager[Any]:
    """AOTAutograd's own cache key imports Inductor's code generators and hashes all of torch."""
    patched: AbstractContextManager[Any] = config.patch(
        fx_graph_cache=False, fx_graph_remote_cache=False
    )
    return patched
