"""Checks the arguments of `scan`, and what its step returns.

Dynamo traces all of this, so it is plain Python over shapes and dtypes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..associative_scan.leaves import named_leaves, shape_text

__all__ = ["check_arguments", "check_result"]


def check_arguments(step: Any, init: Any, xs: Any, dim: Any, reverse: Any, length: Any) -> Any:
    """Returns the number of steps."""
    if not callable(step):
        raise _error(f"step must be callable, not {type(step).__name__}")
    if not isinstance(dim, int):
        raise _error(f"dim must be an int, not {type(dim).__name__}")
    if not isinstance(reverse, bool):
        raise _error(f"reverse must be a bool, not {type(reverse).__name__}")
    if length is not None and not isinstance(length, (int, torch.SymInt)):
        raise _error(f"length must be an int, not {type(length).__name__}")
    if length is not None and length < 0:
        raise _error(f"length must not be negative, but is {int(length)}")
    _named_tensors(init, "init")
    source = "length"
    for name, x in _named_tensors(xs, "xs"):
        if not -x.dim() <= dim < x.dim():
            raise _error(f"dim {dim} is out of range for {name} of shape {shape_text(x.shape)}")
        if length is None:
            length, source = x.size(dim), f"that of {name}"
        elif x.size(dim) != length:
            raise _error(
                f"the size of {name} along dim {dim} is {int(x.size(dim))}, but {source} is "
                f"{int(length)}"
            )
    if length is None:
        raise _error("xs holds no tensor, so length must be given")
    return length


def check_result(init: Any, result: Any, dim: int) -> list[Tensor]:
    """Returns the tensors of the next carry, in the order of `init`."""
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise _error("step must return a pair (carry, y). If it has no output, let y be None")
    for name, y in _named_tensors(result[1], "y"):
        if not -y.dim() - 1 <= dim <= y.dim():
            raise _error(f"{name} of shape {shape_text(y.shape)} cannot be stacked along dim {dim}")
    carries = []
    for (name, old), (_, new) in zip(_named(init, init, "init"), _named(init, result[0], "init")):
        if old is None and new is None:
            continue
        if old is None or not isinstance(new, Tensor):
            kind = "None" if old is None else "a tensor"
            raise _error(f"{name} is {kind}, but step returned {type(new).__name__} for it")
        both_float = old.is_floating_point() and new.is_floating_point()
        if both_float and torch.is_autocast_enabled(old.device.type):
            new = new.to(old.dtype)
        if new.dtype != old.dtype:
            raise _changed(name, "dtype", str(old.dtype), str(new.dtype))
        if new.shape != old.shape:
            raise _changed(name, "shape", shape_text(old.shape), shape_text(new.shape))
        if new.device != old.device:
            raise _changed(name, "device", str(old.device), str(new.device))
        carries.append(new)
    return carries


def _named(template: Any, tree: Any, name: str) -> list[tuple[str, Any]]:
    return named_leaves(template, tree, name, "step", _error)


def _named_tensors(tree: Any, root: str) -> list[tuple[str, Tensor]]:
    named = [(name, leaf) for name, leaf in _named(tree, tree, root) if leaf is not None]
    for name, leaf in named:
        if not isinstance(leaf, Tensor):
            raise _error(f"{name} must be a tensor or None, not {type(leaf).__name__}")
        if leaf.layout != torch.strided or leaf.is_nested:
            raise _error(f"{name} must be a dense tensor")
    return named


def _changed(name: str, what: str, old: str, new: str) -> ValueError:
    return _error(
        f"{name} has {what} {old}, but step returned {what} {new} for it. A carry keeps its {what}"
    )


def _error(message: str) -> ValueError:
    return ValueError(f"scan: {message}.")
