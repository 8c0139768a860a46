"""The loop tree: fused loops, loops with state, and the same once they are scheduled."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ..index import Constant, Expr, Ranges, Variable, product, ranges_of, symbols, variables
from .buffer import Buffer, Element, Storage
from .instruction import Instruction, Origin
from .level import THREAD_COUNT, Level, Mark
from .loops import Axis, Loop, origins_of, unique

WORK_PER_CYCLE = 16
WORK_PER_THREAD = 1 << 16  # less than this does not pay for waking one


class Carry(NamedTuple):
    """At the end of each trip of a sequential level, `current` takes the value of `next`.

    Both are locals. Loops before the level give `current` its first value, and loops after it read
    the last. A pass then computes `next` in place where that is safe, and else adds a copy. A
    CPU's schedule turns large copies back into carries, for which the two exchange their memory.
    """

    current: Buffer
    next: Buffer


class Choice(NamedTuple):
    """A way to run a nest, and what the cost model expects of it, in cycles."""

    name: str
    cost: float


class Variant(NamedTuple):
    """One way to build a grid: its warps, and a value for each of its `Constant`s."""

    warps: int
    constants: tuple[tuple[Constant, int], ...] = ()


class Unit(NamedTuple):
    """Marks a scheduled nest that is one function of a CPU, or one grid of a GPU."""

    work: Expr  # roughly, in instructions on single elements
    choices: tuple[Choice, ...] = ()  # the chosen one first
    variants: tuple[Variant, ...] = ()  # the first is used, unless they are timed


@dataclasses.dataclass(frozen=True)
class Nest:
    """On each trip of `levels`, the children run in order, with `locals` of that trip's own.

    A `reduce` folds over the levels, inside its target's lifetime, that the target's index does
    not depend on, and is complete when the outermost of those ends. A `scan` runs along its axis
    and through the tiles around that, and starts afresh in each thread or program.

    Under free levels a local still has its full layout, and each trip uses its own part of it. So
    there, running each child whole, one after another, is right too.
    """

    levels: tuple[Level, ...]
    children: tuple[Nest | Loop, ...]
    locals: tuple[Buffer, ...] = ()
    carries: tuple[Carry, ...] = ()
    side_by_side: bool = False  # the children are independent, and run at the same time
    names: tuple[Expr, ...] = ()  # arithmetic on sizes that is done once, before the levels
    unit: Unit | None = None
    storage: tuple[Storage, ...] = ()  # for each local, once it is scheduled
    waits: bool = False  # a barrier for the threads of a GPU's program comes before it

    @staticmethod
    def of(shared: Sequence[Axis], stages: Iterable[Loop], local: Iterable[Buffer] = ()) -> Nest:
        """Fused loops, each of which lists the shared axes among its own."""
        own = lambda loop: tuple(axis for axis in loop.axes if axis not in shared)
        children = tuple(dataclasses.replace(stage, axes=own(stage)) for stage in stages)
        return Nest(tuple(map(Level.over, shared)), children, tuple(local))

    def but(self, **changes: Any) -> Nest:
        return dataclasses.replace(self, **changes)

    @property
    def shared(self) -> tuple[Axis, ...]:
        return tuple(level.axis for level in self.levels)

    @functools.cached_property
    def stages(self) -> tuple[Loop, ...]:
        """Each leaf as a loop over all the axes around it, as within one sequential trip."""
        return tuple(leaf.whole for leaf in self.leaves)

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(self.leaves_under((), {}))

    def leaves_under(self, path: tuple[Level, ...], depths: Mapping[Buffer, int]) -> Iterator[Leaf]:
        path += self.levels
        depths = {**depths, **dict.fromkeys(self.locals, len(path))} if self.locals else depths
        for child in self.children:
            if isinstance(child, Nest):
                yield from child.leaves_under(path, depths)
            else:
                yield Leaf(child, path + tuple(map(Level.over, child.axes)), depths)

    def walk(self) -> Iterator[Nest]:
        """This nest and all that are inside it."""
        yield self
        for child in self.children:
            if isinstance(child, Nest):
                yield from child.walk()

    def with_loops(self, change: Callable[[Loop], Loop]) -> Nest:
        visit = lambda each: each.with_loops(change) if isinstance(each, Nest) else change(each)
        return self.but(children=tuple(map(visit, self.children)))

    def with_storage(self, storage: Mapping[Buffer, Storage]) -> Nest:
        children = (c.with_storage(storage) if isinstance(c, Nest) else c for c in self.children)
        return self.but(children=tuple(children), storage=tuple(storage[b] for b in self.locals))

    def without_barriers(self) -> Nest:
        """A faulty schedule, with which to show that a race is caught."""
        bare = lambda c: (
            c.without_barriers() if isinstance(c, Nest) else c.placed(barriers=frozenset())
        )
        return self.but(children=tuple(map(bare, self.children)), waits=False)

    @functools.cached_property
    def all_storage(self) -> dict[Buffer, Storage]:
        return {b: place for nest in self.walk() for b, place in zip(nest.locals, nest.storage)}

    @functools.cached_property
    def all_levels(self) -> tuple[Level, ...]:
        return tuple(level for nest in self.walk() for level in nest.levels)

    @functools.cached_property
    def all_locals(self) -> tuple[Buffer, ...]:
        return unique(buffer for nest in self.walk() for buffer in nest.locals)

    @functools.cached_property
    def is_sequential(self) -> bool:
        """Whether it is, or holds, a loop with state."""
        return any(level.mark is Mark.SEQUENTIAL for level in self.all_levels)

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        written = [buffer for child in self.children for buffer in child.writes]
        written += [carry.current for carry in self.carries]
        return unique(buffer for buffer in written if buffer not in self.locals)

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        read = [level.condition.buffer for level in self.levels if level.condition]
        read += [buffer for child in self.children for buffer in child.reads]
        return unique(buffer for buffer in read if buffer not in self.locals)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return unique(self.reads + self.writes)

    @functools.cached_property
    def sizes(self) -> frozenset[sympy.Symbol]:
        """Those that it needs from outside."""
        formulas = [each for level in self.levels for each in (*level.bounds, level.size)]
        formulas += [each for buffer in self.locals for each in buffer.sizes + buffer.strides]
        formulas += [self.unit.work] if self.unit else []
        found = frozenset().union(*map(symbols, formulas), *(c.sizes for c in self.children))
        bound = {THREAD_COUNT, *(level.variable for level in self.levels)}
        return frozenset(s for s in found - bound if not isinstance(s, (Variable, Constant)))

    @property
    def device(self) -> torch.device:
        return next(b.device for leaf in self.leaves for b in leaf.loop.writes + leaf.loop.reads)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return origins_of([leaf.loop.body for leaf in self.leaves])

    @property
    def programs(self) -> Expr:
        """How many of them a grid has."""
        return product(level.size for level in self.levels if level.mark is Mark.GRID)

    @property
    def choices(self) -> tuple[Choice, ...]:
        return self.unit.choices if self.unit else ()


class Leaf(NamedTuple):
    """A loop at its place in a tree."""

    loop: Loop
    path: tuple[Level, ...]  # the levels around the body, from the outermost
    depths: Mapping[Buffer, int]  # for each local, how many of those lie outside it

    @property
    def whole(self) -> Loop:
        walked = (level.axis for level in self.path if level.mark is not Mark.SEQUENTIAL)
        tiles = frozenset().union(*(variables(level.start) for level in self.path))
        axes = tuple(axis for axis in walked if axis.variable not in tiles)
        return dataclasses.replace(self.loop, axes=axes)

    @property
    def ranges(self) -> Ranges:
        return ranges_of([*(level.axis for level in self.path), *self.loop.body.indirect])

    @property
    def lanes(self) -> Level | None:
        """The outermost level that has them. On a CPU there is no other."""
        return next((level for level in self.path if level.mark is Mark.LANES), None)

    def lanes_around(self, buffer: Buffer) -> Level | None:
        """A local that is declared under the lanes has a copy for each."""
        return self.lanes if self.lanes in self.path[: self.depths.get(buffer, 0)] else None

    def settled_by(self, known: Iterable[sympy.Symbol]) -> set[sympy.Symbol]:
        """These variables, and those of the tiles that they lie in."""
        settled = set(known)
        for level in reversed(self.path):
            if level.variable in settled:
                settled |= variables(level.start)
        return settled

    def folded(self, fold: Instruction) -> list[int]:
        """The depths of the levels that a reduction or a scan runs over."""
        if fold.op == "scan":
            along, first = self.settled_by(fold.attrs[1:]), 0
        else:
            target = fold.elements[0]
            kept = self.settled_by(variables(target.offset))
            along = {level.variable for level in self.path} - kept
            first = self.depths.get(target.buffer, 0)
        afresh = Mark.THREADS, Mark.GRID, Mark.SEQUENTIAL
        first = max([first, *(d + 1 for d, x in enumerate(self.path) if x.mark is afresh[2])])
        return [
            depth
            for depth, level in enumerate(self.path[first:], first)
            if level.variable in along and level.mark not in afresh
        ]

    def scope(self, fold: Instruction) -> int:
        """The depth at which a fold's state must exist. Distributed levels count as one."""
        depth = min(self.folded(fold), default=len(self.path))
        is_distributed = lambda at: at < len(self.path) and self.path[at].mark is Mark.DISTRIBUTED
        while is_distributed(depth) and is_distributed(depth - 1):
            depth -= 1
        return depth

    def outermost_loop(self, fold: Instruction) -> int | None:
        """On a GPU a fold keeps a state only if it runs over a loop, and then from this depth."""
        return next((depth for depth in self.folded(fold) if self.path[depth].is_loop), None)

    def state_levels(self, fold: Instruction) -> list[Level]:
        """A fold's state has an entry for each trip of these: the unfolded ones in its scope."""
        scope, folded = self.scope(fold), self.folded(fold)
        return [x for depth, x in enumerate(self.path) if depth >= scope and depth not in folded]


@dataclasses.dataclass(frozen=True)
class KernelStep:
    """Scheduled nests that run in one call from the host, as `tree` arranges them."""

    name: str
    tree: Nest

    @property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(nest for nest in self.tree.walk() if nest.unit)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.tree.reads

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.tree.writes

    @property
    def sizes(self) -> frozenset[sympy.Symbol]:
        return self.tree.sizes

    @property
    def device(self) -> torch.device:
        return self.tree.device

    @property
    def origins(self) -> tuple[Origin, ...]:
        return self.tree.origins


def tree_of(step: object) -> Nest | None:
    """A step's loops, unless it has none."""
    if isinstance(step, Loop):
        return Nest((), (step,))
    if isinstance(step, KernelStep):
        return step.tree
    return step if isinstance(step, Nest) else None


def loops_in(step: object) -> tuple[Loop, ...]:
    tree = tree_of(step)
    return tree.stages if tree else ()


def arguments_of(step: Any) -> tuple[tuple[Buffer, ...], tuple[sympy.Symbol, ...]]:
    """What the host passes to a kernel or an attention step, on every target."""
    return unique(step.reads + step.writes), tuple(sorted(step.sizes, key=str))


def structure_of(tree: Nest) -> Hashable:
    """Equal for two trees if one's code serves the other, given the other's arguments."""
    buffers = arguments_of(tree)[0] + tree.all_locals
    numbers = {buffer: (n, buffer.dtype, buffer.device) for n, buffer in enumerate(buffers)}

    def anonymous(attr: Any) -> Any:
        return (numbers[attr.buffer], attr.offset) if isinstance(attr, Element) else attr

    def of(node: Nest | Loop) -> Hashable:
        if isinstance(node, Loop):
            code = [(*each[:3], *map(anonymous, each.attrs)) for each in node.body.instructions]
            ahead, cached = node.hints.prefetches, (node.hints.streamed, node.hints.kept)
            hints = *map(anonymous, ahead), *(frozenset(map(numbers.get, x)) for x in cached)
            return node.axes, node.overwrites, hints, node.placement, *code
        levels = tuple(
            x.but(condition=anonymous(x.condition)) if x.condition else x for x in node.levels
        )
        local = tuple((numbers[buffer], buffer.sizes) for buffer in node.locals)
        variants = node.unit.variants if node.unit else None
        carries = tuple((numbers[a], numbers[b]) for a, b in node.carries)
        marks = carries, node.storage, node.side_by_side, node.waits, variants
        return levels, local, marks, *map(of, node.children)

    return of(tree)
