"""Routes torch's own entry points to ours, for models that call them."""

from __future__ import annotations

import contextlib
import importlib
import sys
import types
from typing import Any

from . import flex_attention
from .associative_scan import associative_scan

__all__ = ["disable", "enable"]

_torch_scan = importlib.import_module("torch._higher_order_ops.associative_scan").associative_scan
_replaced: list[tuple[Any, str, Any]] = []  # (owner, attribute, what it held)


def enable() -> contextlib.ExitStack:
    """Makes torch's `associative_scan` ours, and lets its `flex_attention` train on CPU.

    Modules that have already imported the scan by its name are updated too. Calling this again
    changes nothing. It lasts until `disable()`, or with `with enable():` until the block ends.
    """
    undo = contextlib.ExitStack()
    if not _replaced:
        for owner, name, replacement in flex_attention.patches():
            _replaced.append((owner, name, getattr(owner, name)))
            setattr(owner, name, replacement)
        _rebind(_torch_scan, _routed_scan)
        undo.callback(disable)
    return undo


def disable() -> None:
    """Undoes `enable()`."""
    _rebind(_routed_scan, _torch_scan)
    while _replaced:
        setattr(*_replaced.pop())


def _routed_scan(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    # A function of its own, so that `disable` can tell it from an import of ours.
    return associative_scan(combine_fn, xs, dim, reverse, combine_mode)


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # Reading the dictionary wakes no lazy module.
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if names.get("associative_scan") is old:
                names["associative_scan"] = new
