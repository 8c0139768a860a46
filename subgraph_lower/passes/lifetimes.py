"""Whether putting work off would keep much more memory alive than doing it now."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..ir import Buffer, Loop, Program


class Lifetimes:
    """A running total of large products is the usual case: put off, it keeps all its terms."""

    def __init__(self, program: Program, cache_bytes: int) -> None:
        self._program, self._cache_bytes = program, cache_bytes
        self._last_read = {b: n for n, step in enumerate(program.steps) for b in step.reads}
        written = {buffer for step in program.steps for buffer in step.writes}
        self._temporaries = written - program.kept_buffers

    def piles_up(
        self, reads: Iterable[Buffer], writes: Iterable[Buffer], done: int, passed: Iterable[Any]
    ) -> bool:
        """For work that ends with step number `done`, and would wait for the steps `passed`."""
        made = set(writes)
        is_dead = lambda b: b in self._temporaries and self._last_read.get(b, 0) <= done
        freed = self._bytes(b for b in set(reads) - made if is_dead(b))
        kept = self._bytes(b for b in made if not is_dead(b))
        is_heavy = lambda step: not isinstance(step, Loop) or step.is_product
        return freed >= 2 * kept > 2 * self._cache_bytes and any(map(is_heavy, passed))

    def _bytes(self, buffers: Iterable[Buffer]) -> int:
        return sum(self._program.estimate(each.numel) * each.dtype.itemsize for each in buffers)
