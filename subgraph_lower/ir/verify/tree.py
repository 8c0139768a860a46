"""Checks a loop tree, scheduled or not.

- A buffer is written before it is read, and a local again on each trip that it lives for.
- Nothing reads a reduction until the outermost level that it folds has ended.
- No two parallel trips write one element, and children that run side by side share no result.
  Lanes may fold into one element, and of a scatter's colliding values a lane or a program may win.
- An unmasked access stays in its buffer, at the first and the last trip of each level.
- In a GPU's program a barrier separates accesses that conflict, and no reused value is stale.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NoReturn

import sympy

from ...compat.operators import outside_tracing
from ...errors import InternalError
from ...index import Expr, estimate, is_nonnegative, separates, stride_of, symbols, variables
from ..buffer import Buffer, Element
from ..hazards import missing_barriers, reusable_loads
from ..instruction import Instruction
from ..level import PARALLEL, THREAD_COUNT, Level, Mark
from ..loops import Loop
from ..printer import format_step
from ..tree import Leaf, Nest
from ..trips import Corners, Trips

_MOST_TRIED = 1 << 18  # trips among which a collision is looked for


def verify_tree(tree: Nest, ready: set[Buffer], hints: Mapping[sympy.Symbol, int]) -> None:
    """`ready` has the buffers that may be read, and gets those that the tree writes."""
    _TreeVerifier(tree, ready, hints).nest(tree, (), {})


def verify_barriers(launch: Nest) -> None:
    """For what one program of a GPU runs: a grid, or several in turn."""
    for buffer in missing_barriers(launch).values():
        problem = f"no barrier separates two accesses to {buffer.name} that conflict"
        raise InternalError(f"{problem}:\n{format_step(launch)}")


class _TreeVerifier:
    def __init__(self, tree: Nest, ready: set[Buffer], hints: Mapping[sympy.Symbol, int]) -> None:
        self.tree, self.ready, self.hints = tree, ready, {**hints, THREAD_COUNT: 3}
        self.unfinished: dict[Buffer, int] = {}  # with the depth at which each is complete

    def refuse(self, problem: str) -> NoReturn:
        raise InternalError(f"{problem}:\n{format_step(self.tree)}")

    def nest(self, nest: Nest, path: tuple[Level, ...], depths: Mapping[Buffer, int]) -> None:
        if nest.unit and nest.unit.variants:
            self.hints.update(nest.unit.variants[0].constants)
            self._reuses(nest)
            verify_barriers(nest)
        self._read([level.condition.buffer for level in nest.levels if level.condition])
        inner = path + nest.levels
        depths = {**depths, **dict.fromkeys(nest.locals, len(inner))}
        self.ready.difference_update(nest.locals)
        for number, child in enumerate(nest.children):
            if isinstance(child, Nest):
                self.nest(child, inner, depths)
            else:
                self._leaf(Leaf(child, inner + tuple(map(Level.over, child.axes)), depths))
            self.unfinished = {b: d for b, d in self.unfinished.items() if d < len(inner)}
            for other in nest.children[:number] if nest.side_by_side else ():
                self._independent(child, other)
        self._read([buffer for carry in nest.carries for buffer in carry])
        self.ready.difference_update(nest.locals)

    def _reuses(self, grid: Nest) -> None:
        marked = {(n, x) for n, leaf in enumerate(grid.leaves) for x in leaf.loop.placement.reused}
        for leaf, number in marked - reusable_loads(grid) if marked else ():
            name = grid.leaves[leaf].loop.body.instructions[number].attrs[0].buffer.name
            self.refuse(f"registers do not hold the current value of {name}")

    def _read(self, buffers: list[Buffer] | tuple[Buffer, ...]) -> None:
        for buffer in buffers:
            if buffer in self.unfinished:
                self.refuse(f"{buffer.name} is read, but is an unfinished reduction")
            if buffer not in self.ready:
                self.refuse(f"{buffer.name} is not there to read")

    def _independent(self, a: Nest | Loop, b: Nest | Loop) -> None:
        for writer, other in (a, b), (b, a):
            if shared := set(writer.writes).intersection(other.reads + other.writes):
                self.refuse(f"nests that run side by side race for {shared.pop().name}")

    def _leaf(self, leaf: Leaf) -> None:
        self._read(leaf.loop.reads)
        for write in leaf.loop.body.having("store", "reduce"):
            for element in write.elements:
                if level := self._racing_level(leaf, write, element):
                    self.refuse(
                        f"two trips of {level.variable}, which run in parallel, may write one "
                        f"element of {element.buffer.name}"
                    )
                if write.op == "reduce":
                    self.unfinished[element.buffer] = leaf.scope(write)
        self.ready.update(leaf.loop.writes)
        with outside_tracing():
            self._bounds(leaf)

    def _bounds(self, leaf: Leaf) -> None:
        """At typical sizes. What depends on data is checked when it runs."""
        known = {*self.hints, *(level.variable for level in leaf.path)}
        is_known = lambda *formulas: all(symbols(each) <= known for each in formulas)
        if not is_known(*(bound for level in leaf.path for bound in level.bounds[:3])):
            return
        corners = Corners(leaf.path, self.hints)
        for number, access in leaf.loop.body.numbered():
            if access.op != "reduce" and len(access.args) > (access.op == "store"):
                continue
            for buffer, offset in access.elements:
                if is_known(offset, buffer.span) and corners.leaves_range(offset, buffer.span):
                    shown = leaf.loop.body.text(number)
                    self.refuse(f"an access leaves {buffer.name}:\n{shown}\nin")

    def _racing_level(self, leaf: Leaf, write: Instruction, element: Element) -> Level | None:
        loop, path = leaf.loop, leaf.path
        if loop.is_atomic:
            return None
        may_collide = write.op == "reduce" or (loop.overwrites and not loop.accumulates)
        excused = {Mark.LANES} if may_collide else set()
        excused |= {Mark.GRID} if may_collide and write.op == "store" else set()
        parallel = [
            depth
            for depth in range(leaf.depths.get(element.buffer, 0), len(path))
            if path[depth].mark in PARALLEL - excused and path[depth].trips != 1
        ]
        proved = _told_apart(leaf, element.offset) if parallel else set()
        doubtful = [depth for depth in parallel if path[depth].variable not in proved]
        if not doubtful:
            return None
        masks = write.args[1:] if write.op == "store" else ()
        masking = [loop.body.instructions[n] for n in loop.body.needed_by(masks)]
        indices = [element.offset, *(index for each in masking for index in each.indices)]
        named = _with_threads(path, leaf.settled_by(v for each in indices for v in variables(each)))
        for depth in doubtful:
            if path[depth].variable not in named or loop.overwrites:
                return path[depth]
        # A loop that does not overwrite vouches for offsets that cannot be proved apart.
        is_plain = not masks and len(write.inputs) == len(write.args)
        with outside_tracing():
            return self._collision(leaf, element, doubtful) if is_plain else None

    def _collision(self, leaf: Leaf, element: Element, doubtful: list[int]) -> Level | None:
        """Tries every trip, at typical sizes."""
        formulas = [
            element.offset,
            *(x for level in leaf.path for x in (*level.bounds, level.trips)),
        ]
        free = {s for each in formulas for s in symbols(each) - variables(each)}
        sizes = {symbol: estimate(symbol, self.hints) for symbol in free}
        sizes |= {level.variable: 0 for level in leaf.path if level.mark is Mark.SEQUENTIAL}
        if math.prod(estimate(level.trips, sizes) for level in leaf.path) > _MOST_TRIED:
            return None
        trips = Trips(leaf.path, sizes)
        live = trips.live().expand(trips.shape)
        copy = trips.number(range(leaf.depths.get(element.buffer, 0)))
        at = lambda values: values.expand(trips.shape)[live]
        # `unique` is a hundred times slower on rows than on numbers, so pairs are numbered.
        paired = lambda a, b: a.unique(return_inverse=True)[1] * (_MOST_TRIED + 1) + b
        places = paired(at(trips.index(element.offset)), at(copy))
        for depth in doubtful:
            if len(paired(places, at(trips.counts[depth])).unique()) > len(places.unique()):
                return leaf.path[depth]
        return None


def _told_apart(leaf: Leaf, offset: Expr) -> set[sympy.Symbol]:
    """The variables that two trips with the same offset certainly agree on."""
    ranges, by_variable = leaf.ranges, {level.variable: level for level in leaf.path}
    known = {v for v in variables(offset) if separates(offset, v, ranges)}
    for level in reversed(leaf.path):
        for tile in variables(level.start) if level.variable in known else ():
            stride, outer = stride_of(level.start, tile), by_variable[tile]
            if stride is not None and (
                is_nonnegative(stride * outer.step - level.length)
                or is_nonnegative(level.step - stride * outer.size)
            ):
                known.add(tile)
    return _with_threads(leaf.path, known)


def _with_threads(path: tuple[Level, ...], known: set[sympy.Symbol]) -> set[sympy.Symbol]:
    """The distributed trips settle the thread, and within one thread they are not parallel."""
    distributed = {level.variable for level in path if level.mark is Mark.DISTRIBUTED}
    threads = {level.variable for level in path if level.mark is Mark.THREADS}
    known = known | {x.variable for x in path if x.mark is Mark.DISTRIBUTED and x.trips == 1}
    return (
        known | distributed | threads
        if distributed and (distributed <= known or threads <= known)
        else known
    )
