"""Finds the stretches of a sequence that repeat."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_MOST_PERIODS = 48


class Repeat(NamedTuple):
    """From `start` to `stop`, items that are `period` apart are equal."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.stop - self.start) // self.period


def repeats(items: Sequence[Hashable], fewest: int) -> list[Repeat]:
    """Those of at least `fewest` periods, the longest first and then the finest.

    A period is found if some item comes just once in it.
    """
    last: dict[Hashable, int] = {}
    gaps: collections.Counter[int] = collections.Counter()
    for n, item in enumerate(items):
        if item in last:
            gaps[n - last[item]] += 1
        last[item] = n
    periods = [gap for gap, count in gaps.most_common(_MOST_PERIODS) if count >= fewest - 1]
    found = [each for period in periods for each in _of_period(items, period)]
    found = [each for each in found if each.count >= fewest]
    return sorted(found, key=lambda each: (each.start - each.stop, each.period))


def _of_period(items: Sequence[Hashable], period: int) -> Iterator[Repeat]:
    start = 0
    for is_equal, group in itertools.groupby(map(operator.eq, items, items[period:])):
        length = len(list(group))
        if is_equal:
            yield Repeat(start, start + length + period, period)
        start += length
