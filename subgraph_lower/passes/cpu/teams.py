"""Finds runs of independent nests, as in a `foreach` list, that threads can take whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...ir import Buffer, Nest
from ...ir.cpu_plan import WORK_PER_THREAD, CpuPlan

_SHARES_PER_THREAD = 6  # no nest may be more than one of these, or threads would wait for it


def form_teams(steps: Sequence[Any], threads: int) -> Iterator[Any]:
    """One parallel region then serves the run, and its small nests are threaded too."""
    for team, run in enumerate(_independent_runs(steps)):
        works = [int(step.plan.work) for step in run if _is_static_nest(step)]
        least = max(
            2 * WORK_PER_THREAD, max(works, default=0) * _SHARES_PER_THREAD * max(threads, 2)
        )
        if sum(works) >= least:
            run = [replace(step, plan=replace(step.plan, team=team)) for step in run]
        yield from run


def _is_static_nest(step: Any) -> bool:
    return isinstance(step, Nest) and isinstance(step.plan, CpuPlan) and step.plan.work.is_Integer


def _independent_runs(steps: Sequence[Any]) -> Iterator[list[Any]]:
    run: list[Any] = []
    touched: set[Buffer] = set()
    written: set[Buffer] = set()
    for step in steps:
        is_free = written.isdisjoint(step.reads) and touched.isdisjoint(step.writes)
        if run and not (is_free and _is_static_nest(step) and _is_static_nest(run[-1])):
            yield run
            run, touched, written = [], set(), set()
        run.append(step)
        touched.update(step.reads, step.writes)
        written.update(step.writes)
    yield run
