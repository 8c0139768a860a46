"""What differs between versions of torch. It is found by feature, never by version number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._functorch import config as functorch_config

__all__ = ["aten_operators", "block_sizes", "functorch_settings"]


def aten_operators(names: Iterable[str]) -> dict[str, Any]:
    """The overload packet for each of the names that this torch has."""
    return {name: getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)}


def functorch_settings(settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Applies, for a block, those of AOTAutograd's settings that this torch has."""
    known = {name: value for name, value in settings.items() if hasattr(functorch_config, name)}
    patched: AbstractContextManager[Any] = functorch_config.patch(known)
    return patched


def block_sizes(block_mask: Sequence[Any]) -> tuple[Any, Any]:
    """Of queries and of keys, from `BlockMask.as_tuple()`, which has grown in the middle."""
    return block_mask[-3], block_mask[-2]
