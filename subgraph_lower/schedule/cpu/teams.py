"""Finds runs of independent nests, as in a `foreach` list, that threads can take whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...ir import Buffer, Nest
from ...ir.tree import WORK_PER_THREAD
from ...machine import Machine

_SHARES_PER_THREAD = 6  # no nest may be more than one of these, or threads would wait for it


def arrange(nests: Sequence[Nest], machine: Machine) -> Nest:
    """One parallel region then serves the run, and its small nests are threaded too."""
    children: list[Nest] = []
    for run in _independent_runs(nests):
        works = [work for work in map(_static_work, run) if work is not None]
        shares = _SHARES_PER_THREAD * max(machine.threads, 2)
        is_team = sum(works) >= max(2 * WORK_PER_THREAD, max(works, default=0) * shares)
        children += [Nest((), tuple(run), side_by_side=True)] if is_team else run
    return Nest((), tuple(children))


def _static_work(nest: Nest) -> int | None:
    return int(nest.unit.work) if nest.unit and nest.unit.work.is_Integer else None


def _independent_runs(nests: Sequence[Nest]) -> Iterator[list[Nest]]:
    run: list[Nest] = []
    touched: set[Buffer] = set()
    written: set[Buffer] = set()
    for nest in nests:
        is_free = written.isdisjoint(nest.reads) and touched.isdisjoint(nest.writes)
        if run and not (is_free and None not in (_static_work(nest), _static_work(run[-1]))):
            yield run
            run, touched, written = [], set(), set()
        run.append(nest)
        touched.update(nest.reads, nest.writes)
        written.update(nest.writes)
    yield run
