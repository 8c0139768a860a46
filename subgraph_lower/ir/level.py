"""One `for` of the loop tree, and how its trips run."""

from __future__ import annotations

import dataclasses
import enum
import functools

import sympy

from ..index import (
    ONE,
    ZERO,
    Expr,
    Min,
    Variable,
    as_expr,
    ceil_div,
    exact_quotient,
    simplify,
    size_symbol,
)
from .buffer import Element
from .loops import Axis

THREAD_COUNT = size_symbol("threads", 1)  # how many a kernel may use, known when it is called


class Mark(enum.Enum):
    # Before scheduling:
    FREE = "free"  # in any order
    SEQUENTIAL = "sequential"  # a trip may read what earlier ones wrote
    # What scheduling makes of a free axis:
    SERIAL = "serial"
    UNROLLED = "unrolled"
    LANES = "lanes"  # `lanes` consecutive trips at a time
    SQUARES = "transposed in registers"  # both levels of a map of one operand, by squares
    THREADS = "threads"  # Each trip is a chunk, which any one thread may take.
    DISTRIBUTED = "distributed"  # all such levels' trips, in an equal run for each chunk
    GRID = "grid"  # a program of a GPU for each trip


PARALLEL = frozenset({Mark.THREADS, Mark.DISTRIBUTED, Mark.GRID, Mark.LANES})


@dataclasses.dataclass(frozen=True)
class Level:
    """`for variable in range(start, end, step)`, within an axis of `size`.

    A tiled axis has two levels, and the outer one's variable is where the inner one starts. So
    bodies keep their indices however they are scheduled. The variable of a sequential level is a
    size to the loops inside it, which lets every pass treat one trip as a program of its own.
    """

    variable: sympy.Symbol
    size: Expr
    mark: Mark
    start: Expr
    end: Expr
    length: Expr  # the most that `end - start` can be
    step: Expr = ONE
    lanes: Expr = ONE
    condition: Element | None = None  # a sequential level also ends when this is false
    # The condition says whether any row runs, and a trip changes nothing in a row that does not.
    is_by_rows: bool = False
    trip_work: Expr = ZERO  # if the level may run for long, so that it must look out for Ctrl-C
    overlaps: bool = False  # the last lanes start early and repeat some work, instead of a mask
    dimension: int = 0  # which one of a tile of several dimensions the lanes are
    # A matrix unit runs the products under it. On a GPU, that is a sum over its lanes. On a CPU,
    # such levels are a leaf's last: its rows, its columns and then those of the sum.
    is_dot: bool = False
    descends: bool = False  # the lanes run against the axis, as memory does
    names: tuple[Expr, ...] = ()  # index arithmetic that is done once, at the start of a trip

    @staticmethod
    def over(axis: Axis, mark: Mark = Mark.FREE, step: Expr | int = 1) -> Level:
        variable, size = axis
        return Level(variable, size, mark, ZERO, size, size, sympy.sympify(step))

    @staticmethod
    def window(axis: Axis, mark: Mark, start: Expr, length: Expr | int) -> Level:
        """The part of an axis from `start`, which is a multiple of `length`."""
        length = sympy.sympify(length)
        is_whole = exact_quotient(axis.size, length) is not None
        end = start + length if is_whole else Min(start + length, axis.size)
        return Level(axis.variable, axis.size, mark, start, end, length)

    def tiled(self, name: str, length: int) -> tuple[Level, Level]:
        """A serial level over tiles of this length, and this one within a tile."""
        tile = Variable(f"{self.variable}_{name}")
        outer = Level(
            tile, self.size, Mark.SERIAL, self.start, self.end, self.length, as_expr(length)
        )
        end = tile + length if self._is_multiple(length) else Min(tile + length, self.end)
        return outer, self.but(start=tile, end=end, length=outer.step)

    def but(self, **changes: object) -> Level:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def axis(self) -> Axis:
        return Axis(self.variable, self.size)

    @functools.cached_property
    def trips(self) -> Expr:
        """At most. Each lane counts as one."""
        return simplify(ceil_div(self.length, self.step))

    @functools.cached_property
    def passes(self) -> Expr:
        """How often the code under this level runs, at most."""
        return ONE if self.trips == self.lanes else simplify(ceil_div(self.trips, self.lanes))

    @property
    def is_loop(self) -> bool:
        """Whether one program of a grid may make several passes."""
        return self.mark is Mark.SEQUENTIAL or (self.mark is not Mark.GRID and self.passes != 1)

    @functools.cached_property
    def is_ragged(self) -> bool:
        """Whether some lanes may lie past the end."""
        return not (self.overlaps or self._is_multiple(self.lanes))

    def _is_multiple(self, count: Expr | int) -> bool:
        """Whether `end - start` always is. A window starts at a multiple of its length."""
        spans = [self.end - self.start]
        if isinstance(self.end, Min):
            spans = [self.length, self.end.args[1]]
        return count == 1 or all(exact_quotient(n, as_expr(count)) is not None for n in spans)

    @property
    def bounds(self) -> tuple[Expr, ...]:
        return self.start, self.end, self.step, *([self.condition.offset] if self.condition else [])
