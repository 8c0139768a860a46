"""Adds one loop to a group of fused loops, if that is legal and worth it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..index import Expr, Variable, product, variables
from ..ir import Axis, Buffer, Element, FoldingTracer, Loop, Program, Value
from ..ir.align import align, still_shared
from ..ir.axes import strides_in
from ..machine import Machine

_MOST_STAGES = 16
_MOST_INSTRUCTIONS = 500
_SERIAL_ITERATIONS = 16384  # fewer than this run on one thread anyway
_FEW_STREAMS = 16
_TILE_ROWS = 24  # that a task of a product should have
_FEW_VECTORS = 64  # elements; in a shorter row, the lanes that are left over count
_LONG_RUN = 256  # contiguous elements that stream about as well as a whole row


class Limits(NamedTuple):
    """What a large nest must keep to, to run well on one machine."""

    fewest_tasks: int  # independent positions, for the threads
    cached_bytes: int  # of weights that every task reads again
    tallest_columns: int  # a tile of columns any taller leaves the cache between stages

    @staticmethod
    def of(machine: Machine, has_threads: bool) -> Limits:
        # On a GPU, one more launch costs more than a few idle multiprocessors do.
        tasks = 4 if machine.is_gpu else max(4, 2 * machine.threads)
        cache = machine.own_cache_bytes
        return Limits(tasks if has_threads else 1, cache // 4, cache // (4 * _LONG_RUN))


@dataclasses.dataclass(frozen=True)
class Group:
    """A `Nest` in the making."""

    stages: tuple[Loop, ...]
    shared: frozenset[Variable]

    @staticmethod
    def of(loop: Loop) -> Group:
        return Group((loop,), frozenset(axis.variable for axis in loop.axes))


def join(
    program: Program, group: Group, loop: Loop, limits: Limits, is_reread: bool
) -> Group | None:
    """`is_reread` says that a large loop will want to join later for the sake of this one."""
    if loop.overwrites or any(stage.overwrites for stage in group.stages):
        return None
    every = *group.stages, loop
    if any(each.products for each in every) and not all(each.reads for each in every):
        return None  # a border of zeros would only leave fewer axes shared
    weigh = lambda buffer: program.estimate(buffer.numel)
    row = _shortest_row(program, [*group.stages, loop])
    stages, shared, loop = align(group.stages, group.shared, loop, weigh)
    if _shortest_row(program, [*stages, loop]) < min(row, _FEW_VECTORS):
        return None  # as when a group norm's statistics would cut its channels into groups
    if len(loop.scanned.union(*(stage.scanned for stage in stages))) > 1:
        return None
    home = None if loop.is_product else _home_stage(stages, loop)
    common = shared & {axis.variable for axis in loop.axes}
    if loop.is_product:
        rows = common - loop.products[0].summed
        is_cached = _weights(program, loop, rows) <= limits.cached_bytes
        common = rows if is_cached or any(stage.products for stage in stages) else common
    for stage in stages[:home]:
        common = still_shared(common, stage, loop)
    if home is None and any(_is_transposed(program, each, loop, common) for each in stages):
        return None
    if home is None:
        stages.append(loop)
    else:
        stages[home] = _merged(stages[home], loop)
    joined = Group(tuple(stages), common)
    if len(stages) > _MOST_STAGES:
        return None
    if products := [
        s for s in stages if s.is_product and program.estimate(s.iterations) >= _SERIAL_ITERATIONS
    ]:
        is_sibling = loop in products and all(set(s.writes).isdisjoint(loop.reads) for s in stages)
        is_kept = all(_keeps_its_tile(program, each, common, limits) for each in products)
        return joined if is_kept and not is_sibling else None
    if len(stages) == 1 or (common == shared and len(group.stages) > 1):
        return joined
    return joined if _keeps_its_speed(program, joined, limits, is_reread) else None


def _shortest_row(program: Program, loops: Sequence[Loop]) -> float:
    """Of the contiguous axes along which the loops that do most of the work touch most memory."""
    works = [program.estimate(loop.iterations) for loop in loops]
    rows = []
    for loop, work in zip(loops, works):
        if work >= max(max(works) // 4, _SERIAL_ITERATIONS):
            widest = max(loop.body.writes + loop.body.reads, key=lambda e: _reach(program, loop, e))
            rows += [axis.size for axis, step in strides_in(widest.offset, loop.axes) if step == 1]
    return min(map(program.estimate, rows), default=math.inf)


def _is_transposed(program: Program, stage: Loop, loop: Loop, shared: frozenset[Variable]) -> bool:
    """Whether a large stage stores tiles along a shared axis that the loop then stores across.

    Such tiles stay in memory, and only a loop that is alone in its nest transposes in registers.
    """
    tiles = [x for x in stage.body.writes if x.buffer in loop.reads]
    if len(tiles) <= len({x.buffer for x in tiles}) or loop.body.having("reduce"):
        return False
    along = lambda each, x: {a.variable for a, step in strides_in(x.offset, each.axes) if step == 1}
    lanes = along(stage, tiles[0]) & shared
    is_large = program.estimate(loop.iterations) >= _SERIAL_ITERATIONS
    return is_large and any(lanes - along(loop, write) for write in loop.body.writes)


def _home_stage(stages: Sequence[Loop], loop: Loop) -> int | None:
    """The first stage whose body the loop can become part of."""
    reads = set(loop.reads)
    needs = [number for number, stage in enumerate(stages) if not reads.isdisjoint(stage.writes)]
    for number in range(max(needs, default=0), len(stages)):
        stage = stages[number]
        stored = {store.attrs[0] for store in stage.body.having("store") if len(store.args) == 1}
        if (
            set(stage.axes) == set(loop.axes)
            and not stage.is_product
            and all(read in stored for read in loop.body.reads if read.buffer in stage.writes)
            and len(stage.body.instructions) + len(loop.body.instructions) <= _MOST_INSTRUCTIONS
        ):
            return number
    return None


def _keeps_its_tile(
    program: Program, stage: Loop, shared: frozenset[Variable], limits: Limits
) -> bool:
    """Where only a product's rows are shared, every few of them fetch its weights again."""
    reduced = stage.products[0].summed
    extent = lambda axes: math.prod(program.estimate(n) for v, n in stage.axes if v in axes)
    if reduced & shared or all(v in shared | reduced for v, _ in stage.axes):
        return not reduced & shared
    rows, (first, *_) = extent(shared), stage.products
    if first.batch - shared and (own_rows := shared & first.rows):  # noqa: SIM102
        if _weights(program, stage, own_rows) > 2 * limits.cached_bytes:
            return False  # Each row would go through the weights of the whole batch.
    if not (size := _weights(program, stage, shared)):
        return rows >= limits.fewest_tasks
    is_repaid = size <= limits.cached_bytes or rows >= 4 * extent(reduced)
    return rows >= limits.fewest_tasks * _TILE_ROWS and is_repaid


def _weights(program: Program, product: Loop, rows: frozenset[Variable]) -> int:
    """The bytes that it reads again for each of the rows."""
    reads = (read for read in product.body.reads if rows.isdisjoint(variables(read.offset)))
    return sum(_reach(program, product, each) * each.buffer.dtype.itemsize for each in reads)


def _keeps_its_speed(program: Program, group: Group, limits: Limits, is_reread: bool) -> bool:
    largest = max(group.stages, key=lambda stage: program.estimate(stage.iterations))
    iterations = program.estimate(largest.iterations)
    if iterations < _SERIAL_ITERATIONS:
        return True
    scanned = frozenset().union(*(stage.scanned for stage in group.stages))
    extent = lambda keep: program.estimate(
        product(a.size for a in largest.axes if keep(a.variable))
    )
    if extent(lambda v: v in group.shared and v not in scanned) < limits.fewest_tasks:
        return False
    # The stages walk columns if an axis of their own lies outside a shared one in memory.
    widest = max(
        largest.body.writes + largest.body.reads, key=lambda e: _reach(program, largest, e)
    )
    strides = {a: abs(program.estimate(s)) for a, s in strides_in(widest.offset, largest.axes)}
    run = min((s for axis, s in strides.items() if axis.variable in group.shared), default=math.inf)
    outside = {axis.variable for axis, stride in strides.items() if stride > run} - group.shared
    height = extent(lambda v: v in outside)
    if height <= _FEW_STREAMS:
        return True
    return is_reread and (run >= _LONG_RUN or height <= limits.tallest_columns)


def _reach(program: Program, loop: Loop, element: Element) -> int:
    return program.estimate(product(axis.size for axis, _ in strides_in(element.offset, loop.axes)))


def _merged(stage: Loop, loop: Loop) -> Loop:
    ops = _Forwarder(stage.axes)
    stage.body.replay(ops)
    loop.body.replay(ops)
    return Loop(stage.axes, ops.finish())


class _Forwarder(FoldingTracer):
    """Hands a stored value straight to a later load of it."""

    def __init__(self, axes: Iterable[Axis]) -> None:
        super().__init__(axes)
        self._stored: dict[Element, Value] = {}

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Value | None = None) -> None:
        super().store(buffer, index, value, mask)
        if mask is None:
            self._stored[Element(buffer, index)] = value

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        value = self._stored.get(Element(buffer, index))
        # Half precision rounds, so that every reader sees the same number.
        return (
            super().load(buffer, index, mask) if value is None else self.cast(value, buffer.dtype)
        )
