"""How the C++ target runs a nest: its loop order, tiles, lanes, threads and scratch memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from ..index import Expr, FloorDiv, Variable, product, spell
from .body import Combiner
from .buffer import Buffer, Element

WORK_PER_THREAD = 1 << 16  # less than this does not pay for waking one
PER_CHUNK = -1  # the depth of a state that outlives a thread's share of the work


class Level(NamedTuple):
    """One `for`. A tiled axis has two: the outer one's variable is where the inner one starts."""

    axis: Variable
    variable: Variable
    start: Expr
    end: Expr
    step: int
    trips: Expr  # at most
    is_ragged: bool = False  # its last step may reach past the end
    steps_back: bool = False  # instead, the last step starts early and repeats some work
    is_unrolled: bool = False

    @property
    def trip(self) -> Expr:
        distance = self.variable - self.start
        return distance if self.step == 1 else FloorDiv(distance, self.step)

    def __str__(self) -> str:
        by = f" by {self.step}" if self.step != 1 else ""
        return f"{self.variable} < {spell(self.end)}{by}"


class State(NamedTuple):
    """A reduction's accumulator or a scan's carry.

    It is declared just outside the level at `depth`, counting a nest's outer levels and then the
    stage's, and has one entry for each trip of `levels`.
    """

    depth: int
    combiner: Combiner
    levels: tuple[Level, ...]
    is_vector: bool

    @property
    def count(self) -> Expr:
        return product(level.trips for level in self.levels)


@dataclasses.dataclass(frozen=True)
class StagePlan:
    levels: tuple[Level, ...]
    lane_axis: Variable | None  # None for scalar code
    lanes: int
    # By instruction. A scan has one state. A reduction may have two, the first draining into the
    # second.
    states: Mapping[int, tuple[State, ...]]
    transposes: bool = False  # it only copies, from the first level's order into the second's
    streamed: frozenset[Buffer] = frozenset()  # results that bypass the cache
    prefetches: tuple[Element, ...] = ()  # in the innermost loop; they may lie outside the buffer


@dataclasses.dataclass(frozen=True)
class CpuPlan:
    """The first `parallel` outer levels form tasks, and each thread runs one chunk of those.

    If `splits_scan`, the one parallel level walks a scanned axis: a first pass finds each chunk's
    total, and a second one scans it from the right carry.
    """

    outer: tuple[Level, ...]
    parallel: int
    work: Expr  # from which the number of threads is chosen at run time
    stages: tuple[StagePlan, ...]
    scratch: Mapping[Buffer, Expr]  # how many elements of each local a thread keeps
    scratch_offsets: Mapping[Element, Expr]
    splits_scan: bool = False
    team: int | None = None  # neighbours with the same number run side by side, a thread each

    def __str__(self) -> str:
        threads = "threads, in two passes," if self.splits_scan else "threads"
        parts = {
            f"{threads} over": self.outer[: self.parallel],
            "then": self.outer[self.parallel :],
        }
        outer = [f"{word} {', '.join(map(str, each))}" for word, each in parts.items() if each]
        lines = [" ".join(outer if self.parallel else ["one thread", *outer])]
        if self.team is not None:
            lines = ["one thread, beside the other nests of its team"]
        for stage in self.stages:
            lanes = f"{stage.lanes} lanes along {stage.lane_axis}" if stage.lane_axis else "scalar"
            lanes = "transposed in registers" if stage.transposes else lanes
            lines.append("  " + ", ".join([*map(str, stage.levels), lanes]))
        lines += [f"  scratch {b.name}[{spell(size)}]" for b, size in self.scratch.items()]
        return "\n".join(lines)
