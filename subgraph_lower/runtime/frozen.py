"""Keeps what a graph computes from frozen weights, until one of them is replaced or changed."""

from __future__ import annotations

import ctypes
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir.buffer import span_of

Prepare = Callable[[list[torch.Tensor]], Any]

_SAMPLES = 16  # of each weight
_FORMATS = {8: "Q", 4: "I", 2: "H", 1: "B"}  # integers, so that a NaN equals itself

_address = torch.Tensor.data_ptr
_version = operator.attrgetter("_version")


class Prepared:
    """Results by the addresses of their weights, since one graph may serve many modules.

    They are dropped when the memory of any of those weights is. Fused optimizers, batch norm and
    writes through `.data` leave a weight's version as it was, so samples of it are compared too.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def __call__(self, prepare: Prepare, weights: list[torch.Tensor]) -> Any:
        try:
            state = *map(_version, weights), *map(id, weights)
        except RuntimeError:  # An inference tensor has no version, and can change unseen.
            return prepare(weights)
        addresses = tuple(map(_address, weights))
        entry = self._entries.get(addresses)
        if entry is None or entry.state != state or entry.watched != entry.samples:
            if not all(weight.is_cpu for weight in weights):  # Reading one would stall its device.
                return prepare(weights)
            del entry  # so that two copies never exist at once
            self._entries.pop(addresses, None)
            self._drop_moved()
            entry = _Entry(weights, state, prepare(list(weights)), self._forgetting(addresses))
            self._entries[addresses] = entry
        return entry.results

    def _drop_moved(self) -> None:
        """A storage that is resized, as for offloading, or shared lives on at another address."""
        for addresses, entry in list(self._entries.items()):
            if entry.starts != entry.current_starts():
                self._entries.pop(addresses, None)

    def _forgetting(self, addresses: tuple[int, ...]) -> Callable[[Any], None]:
        owner = weakref.ref(self)  # or the results would wait for the cycle collector

        def forget(_: Any) -> None:
            if prepared := owner():
                prepared._entries.pop(addresses, None)

        return forget


class _Entry:
    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        state: tuple[int, ...],
        results: Any,
        forget: Callable[[Any], None],
    ) -> None:
        self.state, self.results = state, results
        # Not on the tensors: `torch.utils.swap_tensors` refuses one that has a weak reference.
        self.storages = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self.starts = self.current_starts()
        # Comparing the two lists is one call, which copies nothing and runs no Python.
        self.watched = [view for weight in weights for view in _samples(weight)]
        self.samples = [memoryview(view.tobytes()).cast(view.format) for view in self.watched]  # type: ignore[call-overload]

    def current_starts(self) -> list[int | None]:
        storages = (each() for each in self.storages)
        return [None if each is None else each.data_ptr() for each in storages]


def _samples(weight: torch.Tensor) -> list[memoryview]:
    """Views of a few elements, spread over all of its rows and columns."""
    if not (span := span_of(weight.shape, weight.stride())):
        return []
    size = weight.itemsize
    memory = memoryview((ctypes.c_char * (span * size)).from_address(weight.data_ptr())).cast("B")
    if span != weight.numel():  # What lies in its gaps belongs to others.
        starts = (size * _offset(weight, n) for n in range(weight.numel())[_spread(weight.numel())])
        return [memory[start : start + size] for start in starts]
    words = memory.cast(_FORMATS[math.gcd(len(memory), 8)])  # type: ignore[call-overload]
    return [words[_spread(len(words))]]


def _spread(count: int) -> slice:
    """A step that has no factor in common with `count` has none with the length of a row."""
    step = max(count // _SAMPLES, 1)
    while math.gcd(step, count) > 1:
        step -= 1
    return slice((count - 1) % step // 2, None, step)


def _offset(weight: torch.Tensor, element: int) -> int:
    offset = 0
    for size, stride in zip(reversed(weight.shape), reversed(weight.stride())):
        element, index = divmod(element, size)
        offset += index * stride
    return offset
