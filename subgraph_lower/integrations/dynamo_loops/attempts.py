"""What one frame's earlier traces have shown about its loops, kept when Dynamo starts again."""

from __future__ import annotations

import dataclasses
import types
from typing import Any, NamedTuple, NoReturn

from torch._dynamo.exc import RestartAnalysis

from ...frontend.dynamo_nodes import storage_of
from ...frontend.python_loops.leftovers import not_traced_once

_MOST_RESTARTS = 40  # Dynamo gives up on a frame after 100, and needs some itself.
_MOST_FIRST_TRIPS = 4


class Restart(RestartAnalysis):
    """Dynamo traces the frame again when it catches this."""


class Plan(NamedTuple):
    """How to trace a loop: how many trips at each end are traced one by one."""

    first: int = 1
    last: int = 0
    depth: int = 1  # how many of the newest items of a list a trip may read
    counters: frozenset[str] = frozenset()  # the locals that hold a number that changes


@dataclasses.dataclass
class Attempts:
    plans: dict[tuple[types.CodeType, int], Plan | None] = dataclasses.field(default_factory=dict)
    restarts: int = 0
    is_spoiled: bool = False  # This trace must not be used, even if someone caught the `Restart`.
    open_loops: list[Site] = dataclasses.field(default_factory=list)
    mutated: list[Any] = dataclasses.field(default_factory=list)  # variables, while a loop is open
    # Tensors that must keep these versions, since a copy is read in their place.
    copied: list[tuple[Site, Any, int]] = dataclasses.field(default_factory=list)
    aliases: list[Any] = dataclasses.field(default_factory=list)  # from `.data`
    hooked: list[Any] = dataclasses.field(default_factory=list)  # tensors
    taken_over: list[Site] = dataclasses.field(default_factory=list)
    depth: int = 0  # how many loops that were taken over have not ended

    def begin(self) -> None:
        vars(self).update(vars(Attempts(self.plans, self.restarts)))

    def version_of(self, tensor: Any) -> int:
        """Counts what has been done to it that a copy would miss."""
        is_same = lambda x: storage_of(x) == storage_of(tensor)
        writes = sum(x._version for x in [tensor, *filter(is_same, self.aliases)])
        return int(writes + sum(map(is_same, self.hooked)))

    def unroll_all(self, why: str) -> None:
        """Starts the frame again if it has taken over a loop, and takes over none from then on."""
        if self.taken_over:
            self.restarts = _MOST_RESTARTS
            self.taken_over[0].give_up(why)

    def finish(self) -> None:
        for site, tensor, version in self.copied:
            if self.version_of(tensor) != version:
                site.give_up("the tensors in its list are changed in place later")
        if self.is_spoiled:
            raise Restart(restart_reason="a loop must be traced in another way")

    @staticmethod
    def of(tx: Any) -> Attempts:
        kept: Attempts = vars(tx.speculation_log).setdefault("subgraph_lower", Attempts())
        return kept


class Site:
    """A place in the bytecode at which we may take over from Dynamo."""

    def __init__(self, tx: Any) -> None:
        self._log, self.attempts = tx.speculation_log, Attempts.of(tx)
        self._key = tx.f_code, tx.instruction_pointer
        self.place: tuple[str, int] = tx.f_code.co_filename, tx.lineno
        self.trips: tuple[Any, Any] = None, None  # while it is open: the index, and how many

    @property
    def plan(self) -> Plan | None:
        is_patient = self.attempts.restarts < _MOST_RESTARTS
        return self.attempts.plans.get(self._key, Plan()) if is_patient else None

    def retry(self, plan: Plan | None, why: str) -> NoReturn:
        """Starts the frame again with this plan. With none, Dynamo is left to itself here."""
        if not self.attempts.is_spoiled:
            if plan is None or plan.first > _MOST_FIRST_TRIPS or plan == self.plan:
                plan, not_traced_once(self._log)[self.place] = None, why
            self.attempts.plans[self._key], self.attempts.is_spoiled = plan, True
            self.attempts.restarts += 1
        self._log.clear()  # It lists the steps of a trace that the next will not take.
        raise Restart(restart_reason=why)

    def give_up(self, why: str) -> NoReturn:
        self.retry(None, why)
