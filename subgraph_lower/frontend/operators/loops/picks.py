"""Indexing by an integer tensor with no axes, as in `table[token]`, within a step.

Torch reads such an index as a Python number, which no graph can hold. Here it is a lookup. Eager's
result is a view, so each write to the result or to its source is passed on to the other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....compat.functorch import unwrapped
from ....lowering.nodes import aten

__all__ = ["Picks"]

_INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64


class Picks(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._picks: list[_Pick] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_scalar, items)):
                self._picks.append(pick := _Pick(args[0], _scalars_by_axis(args[0], items)))
                args = pick.value, tuple(x for x in items if not _is_scalar(x)), *args[2:]
        result = func(*args, **kwargs or {})
        for pick in reversed(self._picks):
            pick.write_back()
        for pick in self._picks:
            pick.refresh()
        return result


class _Pick:
    def __init__(self, source: Tensor, indices: list[Any]) -> None:
        self.source, self._indices = source, indices
        self.value: Tensor = aten.index(source, indices)
        self._versions = self._current()

    def write_back(self) -> None:
        if self._current()[1] != self._versions[1]:
            aten.index_put_(self.source, self._indices, self.value)
            self._versions = self._current()

    def refresh(self) -> None:
        if self._current() != self._versions:
            self.value.copy_(aten.index(self.source, self._indices))
            self._versions = self._current()

    def _current(self) -> list[int]:
        return [unwrapped(x)._version for x in (self.source, self.value)]


def _is_scalar(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype in _INTEGERS


def _scalars_by_axis(source: Tensor, items: Sequence[Any]) -> list[Any]:
    """A copy of each index with no axes, at the axis that it is for, and None at the others."""
    counts = list(map(_axes_taken, items))
    found: list[Any] = []
    for item, count in zip(items, counts):
        if _is_scalar(item):
            found.append(item.to(torch.int64, copy=True))
        else:
            found += [None] * (source.dim() - sum(counts) if item is Ellipsis else count)
    while found[-1] is None:
        found.pop()
    return found


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    is_mask = isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
    return int(item.dim()) if is_mask else 1
