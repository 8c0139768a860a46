"""Checks the arguments of `scan` and `while_loop`, and what their functions return.

Dynamo traces all of this, so it is plain Python over shapes and dtypes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..associative_scan.leaves import named_leaves, shape_text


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
    return check_carry(init, result[0], "scan")


def check_carry(init: Any, carry: Any, who: str) -> list[Tensor]:
    carries = []
    pairs = zip(_named(init, init, "init", who), _named(init, carry, "init", who))
    for (name, old), (_, new) in pairs:
        if old is None and new is None:
            continue
        if old is None or not isinstance(new, Tensor):
            kind = "None" if old is None else "a tensor"
            raise _error(f"{name} is {kind}, but step returned {type(new).__name__} for it", who)
        both_float = old.is_floating_point() and new.is_floating_point()
        if both_float and torch.is_autocast_enabled(old.device.type):
            new = new.to(old.dtype)
        if new.dtype != old.dtype:
            raise _changed(name, "dtype", str(old.dtype), str(new.dtype), who)
        if new.shape != old.shape:
            raise _changed(name, "shape", shape_text(old.shape), shape_text(new.shape), who)
        if new.device != old.device:
            raise _changed(name, "device", str(old.device), str(new.device), who)
        carries.append(new)
    return carries


def check_while_arguments(cond: Any, step: Any, init: Any) -> None:
    for name, function in ("cond", cond), ("step", step):
        if not callable(function):
            raise _error(f"{name} must be callable, not {type(function).__name__}", "while_loop")
    if not _named_tensors(init, "init", "while_loop"):
        raise _error("init holds no tensor", "while_loop")


def check_condition(holds: Any, init: Any, like: Tensor | None = None) -> Tensor:
    """Returns it, with no axes if it is one value. Later ones must be `like` the first."""
    who = "while_loop"
    if not isinstance(holds, Tensor) or holds.dtype != torch.bool:
        kind = str(holds.dtype) if isinstance(holds, Tensor) else type(holds).__name__
        raise _error(f"cond must return a bool tensor, not {kind}", who)
    holds = holds.reshape(()) if holds.numel() == 1 else holds
    if like is not None and holds.shape != like.shape:
        shapes = f"{shape_text(like.shape)} and then {shape_text(holds.shape)}"
        raise _error(f"cond returned the shapes {shapes}", who)
    for name, x in _named_tensors(init, "init", who):
        if x.dim() and x.shape[: holds.dim()] != holds.shape:
            raise _error(
                f"cond returned shape {shape_text(holds.shape)}, but {name} has shape "
                f"{shape_text(x.shape)}. A carry begins with the rows' shape, or has no axes",
                who,
            )
    return holds


def _named(template: Any, tree: Any, name: str, who: str) -> list[tuple[str, Any]]:
    return named_leaves(template, tree, name, "step", lambda message: _error(message, who))


def _named_tensors(tree: Any, root: str, who: str = "scan") -> list[tuple[str, Tensor]]:
    named = [(name, leaf) for name, leaf in _named(tree, tree, root, who) if leaf is not None]
    for name, leaf in named:
        if not isinstance(leaf, Tensor):
            raise _error(f"{name} must be a tensor or None, not {type(leaf).__name__}", who)
        if leaf.layout != torch.strided or leaf.is_nested:
            raise _error(f"{name} must be a dense tensor", who)
    return named


def _changed(name: str, what: str, old: str, new: str, who: str) -> ValueError:
    change = f"{name} has {what} {old}, but step returned {what} {new} for it"
    return _error(f"{change}. A carry keeps its {what}", who)


def _error(message: str, who: str = "scan") -> ValueError:
    return ValueError(f"{who}: {message}.")
