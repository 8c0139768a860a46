"""Keeps what a graph computes from frozen weights, until one of them is replaced or changed."""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

Prepare = Callable[[list[torch.Tensor]], Any]

_address = torch.Tensor.data_ptr
_version = operator.attrgetter("_version")


class Prepared:
    """Results by the addresses of their weights, since one graph may serve many modules.

    They are dropped when the memory of any of those weights is.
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
        if entry is None or entry.state != state or entry.statistics != b"".join(entry.watched):
            del entry  # so that two copies never exist at once
            self._entries.pop(addresses, None)
            entry = _Entry(weights, state, prepare(list(weights)), self._forgetting(addresses))
            self._entries[addresses] = entry
        return entry.results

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
        self.watched = [
            (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
            for weight in filter(_may_be_statistics, weights)
        ]
        self.statistics = b"".join(self.watched)


def _may_be_statistics(weight: torch.Tensor) -> bool:
    """ATen's batch norm updates its running statistics and leaves their versions as they were."""
    is_vector = weight.dim() == 1 and weight.is_contiguous() and weight.is_floating_point()
    return is_vector and weight.is_cpu and not isinstance(weight, torch.nn.Parameter)
