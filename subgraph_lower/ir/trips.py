"""Every trip of some levels at once, as tensors with a dimension for each level."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from ..index import Expr, FloorDiv, Max, Min, Mod, substitute
from .level import Level, Mark


def _total(divide: Any) -> Any:
    return lambda a, b: torch.where(b == 0, 0, divide(a, torch.where(b == 0, 1, b)))


_OPERATIONS: dict[type, Any] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    FloorDiv: _total(operator.floordiv),
    Mod: _total(operator.mod),
    Min: torch.minimum,
    Max: torch.maximum,
}


class Trips:
    """Each dimension has its level's greatest number of trips, and `live` says which happen.

    A sequential level is at the one trip that `sizes` gives for its variable.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        sizes: Mapping[sympy.Symbol, int],
        device: torch.device | str = "cpu",
    ) -> None:
        self.levels, self.device = levels, device
        self.bound = {symbol: torch.tensor(n, device=device) for symbol, n in sizes.items()}
        is_one = lambda level: level.mark is Mark.SEQUENTIAL
        self.shape = [1 if is_one(x) else max(int(substitute(x.trips, sizes)), 0) for x in levels]
        self.counts: list[Tensor] = []
        self._within: list[Tensor] = []
        for dim, (level, size) in enumerate(zip(levels, self.shape)):
            count = torch.arange(size, device=device).view(size, *[1] * (len(levels) - dim - 1))
            self.counts.append(count)
            if not is_one(level):
                position = self.index(level.start) + self.index(level.step) * count
                self.bound[level.variable] = position
            self._within.append(self.bound[level.variable] < self.index(level.end))
        self._distributed = [
            dim for dim, level in enumerate(levels) if level.mark is Mark.DISTRIBUTED
        ]

    def index(self, index: Expr) -> Tensor:
        if index.is_Integer:
            return torch.tensor(int(index), device=self.device)
        if index.is_Symbol:
            return self.bound[index]
        return functools.reduce(_OPERATIONS[type(index)], map(self.index, index.args))

    def number(self, dims: Iterable[int]) -> Tensor:
        """Counts the trips of these levels together."""
        number = self.index(sympy.S.Zero)
        for dim in dims:
            number = number * self.shape[dim] + self.counts[dim]
        return number

    def live(self, ignoring: Sequence[int] = ()) -> Tensor:
        """Which trips happen, as far as the other levels say."""
        masks = [mask for dim, mask in enumerate(self._within) if dim not in ignoring]
        if self._distributed and set(ignoring).isdisjoint(self._distributed):
            tasks = math.prod(self.shape[dim] for dim in self._distributed)
            thread, threads = (
                self.counts[self._distributed[0] - 1],
                self.shape[self._distributed[0] - 1],
            )
            first = lambda n: tasks * n // threads
            task = self.number(self._distributed)
            masks.append((first(thread) <= task) & (task < first(thread + 1)))
        partial = (mask for mask in masks if not mask.all())
        return functools.reduce(operator.and_, partial, torch.tensor(True, device=self.device))


class Corners(Trips):
    """Only the first and the last trip of each level. A `while` may end after its first."""

    def __init__(self, levels: Sequence[Level], sizes: Mapping[sympy.Symbol, int]) -> None:
        super().__init__((), sizes)
        self._happens = torch.tensor(True)
        for dim, level in enumerate(levels):
            start, end, step = map(self.index, level.bounds[:3])
            is_last = torch.arange(1 if level.condition else 2).view(-1, *[1] * dim)
            self.bound[level.variable] = start + is_last * ((end - start - 1) // step) * step
            self._happens = self._happens & (start < end)

    def leaves_range(self, index: Expr, size: Expr) -> bool:
        values = self.index(index)
        return bool((((values < 0) | (values >= self.index(size))) & self._happens).any())
