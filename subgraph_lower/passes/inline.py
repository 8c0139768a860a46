"""Replaces loads of a pointwise result by its formula, where that beats a trip through memory."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from ..index import (
    ONE,
    Expr,
    FloorDiv,
    Mod,
    always_within,
    exact_quotient,
    linear,
    operation_count,
    simplify,
    variables,
)
from ..ir import Axis, Buffer, Call, Fault, FoldingTracer, Instruction, Loop, Program, Replay, Value
from ..ir.axes import merge_axes, strides_in
from ..machine import Machine
from .handover import handovers
from .lifetimes import Lifetimes

_CHEAP = 8  # arithmetic that is worth repeating to save a buffer
_MEMORY_TRIP = 48  # likewise, in all, for a buffer of more elements than the cache holds
_MOST_INSTRUCTIONS = 300
_DEEPEST = 32
_REUSED = 4
_UNPACKING = 600  # arithmetic for each weight, in all, that costs less than storing it unpacked
_MOST_INDEX_OPERATIONS = 24


@dataclasses.dataclass
class _Formula:
    """A pointwise producer, measured with everything that is inlined into it."""

    loop: Loop
    cost: int
    instructions: int
    depth: int
    sources: frozenset[Buffer]


def inline(program: Program, machine: Machine) -> Program:
    formulas = _choose(program, machine)
    recipes = {buffer: _Recipe.of(program, buffer, each.loop) for buffer, each in formulas.items()}
    needed = set(program.kept_buffers)
    steps = []
    for step in reversed(program.steps):
        if isinstance(step, Loop):
            if needed.isdisjoint(step.writes):
                continue
            if not formulas.keys().isdisjoint(step.reads):
                ops = _Inliner(step.axes, recipes)
                step.body.replay(ops)
                step = Loop(step.axes, ops.finish(), step.overwrites)
        needed.update(step.reads)
        steps.append(step)
    return program.with_steps(reversed(steps))


def _choose(program: Program, machine: Machine) -> dict[Buffer, _Formula]:
    writers: dict[Buffer, int] = defaultdict(int)
    reads: dict[Buffer, list[tuple[Loop, Instruction]]] = defaultdict(list)
    in_memory = set(program.kept_buffers)
    pinned = {value for _, value in program.updates}  # their formulas read inputs that will change
    era = 0
    era_of: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = {}
    overwritten_at = {each.old: each.write for each in handovers(program)}
    for number, step in enumerate(program.steps):
        last_read.update(dict.fromkeys(step.reads, number))
        era += isinstance(step, Call) and step.barrier
        pinned.update(buffer for buffer in step.reads if era_of.get(buffer, era) != era)
        if not program.frozen.issuperset(step.writes):
            pinned.update(program.frozen.intersection(step.reads))  # computed once, not per call
        for buffer in step.writes:
            writers[buffer] += 1
            era_of[buffer] = era
        if isinstance(step, Loop):
            for load in step.body.having("load"):
                reads[load.attrs[0].buffer].append((step, load))
        else:
            in_memory.update(step.reads)

    chosen: dict[Buffer, _Formula] = {}
    lifetimes = Lifetimes(program, machine.own_cache_bytes)
    for number, loop in enumerate(program.steps):
        if not isinstance(loop, Loop) or loop.body.having("reduce", "scan"):
            continue
        if len(loop.body.writes) > len(loop.writes):  # several elements at once, as a factorisation
            continue
        formula = _measure(loop, chosen)
        expires = min((overwritten_at.get(b, math.inf) for b in formula.sources), default=math.inf)
        pinned.update(buffer for buffer in loop.writes if last_read.get(buffer, 0) > expires)
        for buffer in loop.writes:
            passed = itertools.islice(program.steps, number, last_read.get(buffer, 0))
            if len(reads[buffer]) == 1 and lifetimes.piles_up(
                formula.sources, [buffer], number, passed
            ):
                continue
            invertible = writers[buffer] == 1 and _nested_strides(program, buffer, loop) is not None
            if invertible and reads[buffer] and buffer not in pinned:  # noqa: SIM102
                if _pays(program, machine, buffer, formula, reads[buffer], buffer in in_memory):
                    chosen[buffer] = formula
    return chosen


def _measure(loop: Loop, chosen: dict[Buffer, _Formula]) -> _Formula:
    inner = [chosen[read.buffer] for read in loop.body.reads if read.buffer in chosen]
    direct = frozenset(buffer for buffer in loop.reads if buffer not in chosen)
    return _Formula(
        loop,
        loop.body.cost + sum(each.cost for each in inner),
        len(loop.body.instructions) - 1 - len(inner) + sum(each.instructions for each in inner),
        1 + max((each.depth for each in inner), default=0),
        direct.union(*(each.sources for each in inner)),
    )


def _pays(
    program: Program,
    machine: Machine,
    buffer: Buffer,
    formula: _Formula,
    reads: list[tuple[Loop, Instruction]],
    in_memory: bool,
) -> bool:
    if formula.depth > _DEEPEST or formula.instructions > _MOST_INSTRUCTIONS:
        return False
    numel = max(program.estimate(buffer.numel), 1)
    evaluations = sum(_evaluations(program, numel, *read) for read in reads) / numel
    if evaluations > _REUSED and any(reader.is_product for reader, _ in reads):
        return not in_memory and _feeds_a_product(program, buffer, formula, evaluations)
    if formula.cost <= (0 if formula.sources else _CHEAP) and formula.instructions <= 2 * _CHEAP:
        return True
    if in_memory:
        return False  # fusion can pass the value on as it is stored
    if evaluations <= 1.25:
        # Each copy of a masked formula costs its tests everywhere, however little is read.
        is_masked = len(reads) > 1 and bool(formula.loop.body.having("nonnegative"))
        return formula.instructions * len(reads) <= _MOST_INSTRUCTIONS and not is_masked
    if evaluations > 1.25 * len(reads):
        return formula.cost <= 1  # it is broadcast, so its buffer is the small one
    traffic = sum(
        min(program.estimate(source.numel), numel) * source.dtype.itemsize
        for source in formula.sources
    ) / (numel * buffer.dtype.itemsize)
    # Storing costs about two loads, since the line is read before it is written.
    saves_traffic = len(reads) * traffic <= traffic + 2 + len(reads)
    # Fusion cannot hand a value to readers that want it at different places, as a scan's backward.
    starts = {(linear(load.attrs[0].offset).get(ONE, 0), bool(load.args)) for _, load in reads}
    is_stored_in_vain = len(starts) > 1 and 4 * numel >= machine.own_cache_bytes // 2
    budget = _MEMORY_TRIP // (len(reads) - 1) if is_stored_in_vain else _CHEAP
    return formula.cost <= budget and formula.instructions <= 4 * _CHEAP and saves_traffic


def _feeds_a_product(
    program: Program, buffer: Buffer, formula: _Formula, evaluations: float
) -> bool:
    """A register tile has no room for more work, unless that unpacks much smaller weights."""
    size = lambda each: program.estimate(each.numel) * each.dtype.itemsize
    is_packed = any(not each.dtype.is_floating_point for each in formula.sources)
    if is_packed and 2 * sum(map(size, formula.sources)) <= size(buffer):
        return formula.cost * evaluations <= _UNPACKING
    is_copy = [each.op for each in formula.loop.body.instructions] == ["load", "store"]
    return (
        is_copy
        and formula.instructions == 1
        and not formula.cost
        and formula.loop.reads[0].dtype == buffer.dtype
    )


def _evaluations(program: Program, numel: int, reader: Loop, load: Instruction) -> int:
    """How often one load would run the formula."""
    iterations = program.estimate(reader.iterations)
    if not load.args:
        return iterations
    # Under a mask, as in `cat`, only axes that neither it nor the index mentions repeat the work.
    masking = [reader.body.instructions[number] for number in reader.body.needed_by(load.args)]
    indices = [index for each in (load, *masking) for index in each.indices]
    moving, repeats = frozenset().union(*map(variables, indices)), 1
    for axis in reader.axes:
        repeats *= 1 if axis.variable in moving else program.estimate(axis.size)
    return min(iterations, numel * repeats)


def _nested_strides(program: Program, buffer: Buffer, loop: Loop) -> list[tuple[Axis, Expr]] | None:
    """The store's axes from the outermost, if dividing an offset by their strides undoes it."""
    (offset,) = [write.offset for write in loop.body.writes if write.buffer == buffer]
    chain = sorted(strides_in(offset, loop.axes), key=lambda each: -program.estimate(each[1]))
    # No two iterations store to one element, so strides that divide each other are nested.
    nested = all(exact_quotient(a, b) is not None for (_, a), (_, b) in itertools.pairwise(chain))
    whole = len(chain) == len(loop.axes) and linear(offset).get(ONE, 0) == 0
    return chain if nested and whole else None


@dataclasses.dataclass
class _Recipe:
    """The instructions that give one buffer's element, and how to find its position."""

    loop: Loop
    strides: list[tuple[Axis, Expr]]
    numbers: list[int]
    result: int

    @staticmethod
    def of(program: Program, buffer: Buffer, loop: Loop) -> _Recipe:
        (loop,) = merge_axes([loop])  # fewer axes leave fewer divisions to simplify away
        stores = loop.body.having("store")
        (result,) = [store.args[0] for store in stores if store.attrs[0].buffer == buffer]
        checks = [number for number, each in loop.body.numbered() if each.op == "check"]
        strides = _nested_strides(program, buffer, loop)
        assert strides is not None
        return _Recipe(loop, strides, loop.body.needed_by([result, *checks]), result)


def _uses(index: Expr, counts: dict[Expr, int]) -> int:
    """The sum of the counts of the variables, each as often as the index names it."""
    return counts.get(index, 0) + sum(_uses(part, counts) for part in index.args)


class _Inliner(FoldingTracer):
    """Expands loads of inlined buffers. A formula inherits the mask of the load it replaces."""

    def __init__(self, axes: Iterable[Axis], recipes: dict[Buffer, _Recipe]) -> None:
        super().__init__(axes)
        self._recipes = recipes
        self._mask = self.constant(True, torch.bool)
        self._expanded: dict[tuple[Buffer, Expr, int], Value] = {}

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        mask = self._mask if mask is None else self._mask & mask
        if mask.constant is None and not self._needs_mask(index, mask, buffer):
            mask = self.constant(True, torch.bool)
        if buffer not in self._recipes or mask.constant is False:
            return super().load(buffer, index, mask)
        key = buffer, index, mask.number
        if key not in self._expanded:
            position = self._position_in(self._recipes[buffer], index, mask)
            if position is None:
                return super().load(buffer, index, mask)
            outer = self._mask, self.origin
            self._mask = mask
            self._expanded[key] = self._expand(self._recipes[buffer], position)
            self._mask, self.origin = outer
        return self._expanded[key]

    def check(self, holds: Value, fault: Fault) -> None:
        super().check(holds | ~self._mask, fault)

    def _needs_mask(self, index: Expr, mask: Value, buffer: Buffer) -> bool:
        """A scale inside one piece of a `cat` does not, and can then be shared and hoisted."""
        narrowed = {each.variable for each in self.ranges_under(mask) - self.ranges}
        if buffer in self._recipes or not narrowed or narrowed & variables(index):
            return True
        return not always_within(index, buffer.span, self.ranges)

    def _position_in(self, recipe: _Recipe, index: Expr, mask: Value) -> dict[Expr, Expr] | None:
        """None where an index would grow too long: each reshape in a chain doubles it."""
        ranges, position = self.ranges_under(mask), {}
        for axis, stride in recipe.strides:
            whole = stride == 1
            position[axis.variable] = simplify(index if whole else FloorDiv(index, stride), ranges)
            index = index if whole else simplify(Mod(index, stride), ranges)
        counts = {variable: operation_count(each) for variable, each in position.items()}
        written_out = lambda own: operation_count(own) + _uses(own, counts)
        longest = max(map(written_out, recipe.loop.body.indices)) if any(counts.values()) else 0
        return position if longest <= _MOST_INDEX_OPERATIONS else None

    def _expand(self, recipe: _Recipe, position: dict[Expr, Expr]) -> Value:
        replay = Replay(recipe.loop.body, self, (), position)
        for number in recipe.numbers:
            replay.run(number)
        value: Value = replay.values[recipe.result]
        return value
