"""Routes the entry points of torch and transformers to ours, for models that call them."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from ..compat.operators import torch_associative_scan
from ..compat.tracing import is_exporting
from ..frontend.operators import flex_attention
from ..frontend.operators.associative_scan.entry import associative_scan
from . import dynamo_loops, transformers_layers
from .backends import backend_is_ours

__all__ = ["disable", "enable"]

_torch_scan = torch_associative_scan
_replaced: list[tuple[Any, str, Any]] = []  # (owner, attribute, what it held)


def enable() -> contextlib.ExitStack:
    """Patches torch and transformers, so that more of an unmodified model reaches this backend.

    - Dynamo traces a `for` loop's body once, and traces `nn.RNN`, `nn.LSTM` and `nn.GRU`.
    - Torch's `associative_scan` is ours, also in modules that have imported it by its name.
    - Torch's `flex_attention` trains on CPU.
    - The recurrent layers of Hugging Face's models run through `scan` when they are compiled.

    What other backends compile stays as it was. Calling this again changes nothing. It lasts until
    `disable()`, or with `with enable():` until the block ends.
    """
    undo = contextlib.ExitStack()
    if not _replaced:
        _replace(flex_attention.patches())
        _replace(dynamo_loops.patches())
        for name, module in list(sys.modules.items()):
            if transformers_layers.is_model_file(name):
                _replace(transformers_layers.patches(module))
        sys.meta_path.insert(0, _LaterModels)
        _rebind(_torch_scan, _routed_scan)
        undo.callback(disable)
    return undo


def disable() -> None:
    """Undoes `enable()`."""
    _rebind(_routed_scan, _torch_scan)
    if _LaterModels in sys.meta_path:
        sys.meta_path.remove(_LaterModels)
    while _replaced:
        setattr(*_replaced.pop())


def _replace(patches: Iterable[tuple[Any, str, Any]]) -> None:
    for owner, name, replacement in patches:
        _replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)


class _LaterModels(importlib.machinery.SourceFileLoader):
    """transformers imports a model's file only when the model is made, which may be after now."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if not transformers_layers.is_model_file(name):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if _replaced:
            _replace(transformers_layers.patches(module))


def _routed_scan(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    # A function of its own, so that `disable` can tell it from an import of ours.
    if torch.compiler.is_dynamo_compiling() and not (is_exporting() or backend_is_ours()):
        return _torch_scan(combine_fn, xs, dim, reverse, combine_mode)
    return associative_scan(combine_fn, xs, dim, reverse, combine_mode)


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # Reading the dictionary wakes no lazy module.
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if names.get("associative_scan") is old:
                names["associative_scan"] = new
