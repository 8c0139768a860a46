"""Finds the axes along which a loop with state never mixes, and moves them outside of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..index import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Variable,
    exact_quotient,
    expand,
    is_nonnegative,
    simplify,
    stride_of,
    variables,
)
from ..ir import (
    Axis,
    Buffer,
    Carry,
    Combiner,
    Element,
    FoldingTracer,
    Instruction,
    Level,
    Loop,
    Mark,
    Nest,
    Value,
)
from ..ir.axes import digit, split_axis, strides_in, unused_variable


class Independent(NamedTuple):
    size: Expr
    variables: dict[int, Variable]  # by leaf. One that has none computes the same for every slice
    strides: dict[Buffer, Expr]  # in the locals that differ from slice to slice


class Slicing(NamedTuple):
    """How much of an independent axis one slice has. With `lanes`, each lane has one position."""

    axis: Independent
    length: int = 1
    lanes: int = 1


class Analysis:
    """`loops` are the leaves, with their axes split so that each of `axes` is one of those."""

    def __init__(self, nest: Nest, estimate: Callable[[Expr], int]) -> None:
        self.nest, self.locals = nest, frozenset(nest.all_locals)
        self.loops = [leaf.loop for leaf in nest.leaves]
        self.axes: list[Independent] = []
        self.mixed: list[tuple[Independent, list[Loop]]] = []  # each with the leaves split for it
        self._pairs = [carry for each in nest.walk() for carry in each.carries]
        self._flags = {level.condition.buffer for level in nest.all_levels if level.condition}
        by_rows = {x.condition.buffer for x in nest.all_levels if x.condition and x.is_by_rows}
        self._own_flags = by_rows | {pair.next for pair in self._pairs if pair.current in by_rows}
        is_dense = all(expand(buffer.span - buffer.numel) == 0 for buffer in self.locals)
        states = [carry.current for carry in self._pairs] or list(nest.all_locals) or nest.writes
        seed = max(states, key=lambda buffer: estimate(buffer.numel), default=None)
        dims = {
            (stride, axis.size)
            for loop in self.loops
            for element in loop.body.reads + loop.body.writes
            if element.buffer == seed
            for axis, stride in strides_in(element.offset, loop.axes)
        }
        # The finest first, since a flattened axis can be split into those but not the reverse.
        for stride, size in sorted(dims, key=lambda dim: (estimate(dim[1]), estimate(dim[0]))):
            if is_dense and seed and is_nonnegative(stride):
                self._try(seed, stride, size)
        self.axes.sort(key=lambda axis: -estimate(next(iter(axis.strides.values()))))  # the seed's

    def _try(self, seed: Buffer, stride: Expr, size: Expr) -> None:
        loops, found = list(self.loops), Independent(size, {}, {seed: stride})
        count = -1
        while count != (count := len(found.variables) + len(found.strides)):
            for pair in self._pairs:
                for a, b in pair, pair[::-1]:
                    if a in found.strides:
                        found.strides.setdefault(b, found.strides[a])
            for number, loop in enumerate(loops):
                if number not in found.variables and not self._follow(found, loops, number, loop):
                    return
        is_paired = all(found.strides.get(a) == found.strides.get(b) for a, b in self._pairs)
        if is_paired and self._flags.isdisjoint(found.strides):
            if all(self._stays_apart(found, number, loop) for number, loop in enumerate(loops)):
                self.loops = loops
                self.axes.append(found)
            else:
                self.mixed.append((found, loops))

    def _follow(self, found: Independent, loops: list[Loop], number: int, loop: Loop) -> bool:
        """Gives the loop its variable if it touches a buffer that has the axis."""
        accesses = loop.body.writes + loop.body.reads
        known = next((each for each in accesses if each.buffer in found.strides), None)
        if known is None:
            return True
        taken = {axis.variables.get(number) for axis in self.axes}
        split = _with_axis(loop, known.offset, found.strides[known.buffer], found.size, taken)
        if split is None:
            return False
        loops[number], found.variables[number] = split
        for buffer, offset in split[0].body.writes + split[0].body.reads:
            if buffer in self.locals and (stride := stride_of(offset, split[1])):
                found.strides.setdefault(buffer, stride)
        return True

    def _stays_apart(self, found: Independent, number: int, loop: Loop) -> bool:
        variable = found.variables.get(number)
        if variable is None:  # only the first slice will store what all compute
            if self.locals.issuperset(loop.writes):
                return True
            is_plain = not (loop.body.having("reduce") or loop.overwrites)
            return is_plain and is_nonnegative(found.size - 1)
        if variable in loop.scanned:
            return False
        for instruction in loop.body.having("load", "store", "reduce"):
            for buffer, offset in instruction.elements:
                if buffer in self.locals and buffer in found.strides:
                    at = digit(offset, found.strides[buffer], found.size)
                    if simplify(at, loop.ranges_at(instruction)) != variable:
                        return False
                elif buffer in self._own_flags and instruction.op == "reduce":
                    continue  # each slice stops when its own rows have
                elif buffer in self.locals:
                    if instruction.op != "load" or variable in variables(offset):
                        return False
                elif instruction.op != "load" and not stride_of(offset, variable):
                    return False
        return True

    def sliced(self, slicings: Sequence[Slicing]) -> Nest:
        """The nest under a level for each of these, with each local as small as one slice's."""
        levels = []
        for number, (axis, length, lanes) in enumerate(slicings):
            count = exact_quotient(axis.size, ONE * length)
            level = Level.over(Axis(Variable(f"b{number}"), count), Mark.SERIAL)
            levels.append(level.but(mark=Mark.LANES, lanes=ONE * lanes) if lanes > 1 else level)
        smaller = {buffer: _part_of(buffer, slicings) for buffer in self.nest.all_locals}
        loops = (
            _sliced(each, n, slicings, levels, smaller, self._own_flags)
            for n, each in enumerate(self.loops)
        )
        return rebuilt(self.nest, loops, smaller).but(levels=tuple(levels))


def _with_axis(
    loop: Loop, offset: Expr, stride: Expr, size: Expr, taken: set[Variable | None]
) -> tuple[Loop, Variable] | None:
    """The loop with an axis that walks this dimension of a buffer, split off another if need be."""
    for (variable, whole), step in strides_in(offset, loop.axes):
        inner = exact_quotient(stride, step)
        if variable in taken or inner is None or not is_nonnegative(inner):
            continue
        if (outer := exact_quotient(whole, expand(inner * size))) is None:
            continue
        if (inner, outer) != (1, 1) and variable in loop.scanned:
            return None
        if inner != 1:
            loop = split_axis(loop, variable, inner, variable := unused_variable([loop]))
        if outer != 1:
            loop = split_axis(loop, variable, size, unused_variable([loop]))
        return loop, variable
    return None


def _part_of(buffer: Buffer, slicings: Sequence[Slicing]) -> Buffer:
    size = buffer.numel
    for axis, length, _ in slicings:
        if buffer in axis.strides:
            size = expand(simplify(FloorDiv(size, axis.size)) * length)
    return dataclasses.replace(buffer, sizes=(size,), strides=(ONE,))


def _sliced(
    loop: Loop,
    number: int,
    slicings: Sequence[Slicing],
    levels: Sequence[Level],
    smaller: dict[Buffer, Buffer],
    flags: set[Buffer],
) -> Loop:
    axes, indices, inner = list(loop.axes), {}, dict[Variable, Expr]()
    for (axis, length, _), level in zip(slicings, levels):
        if variable := axis.variables.get(number):
            within = unused_variable([loop], inner.values()) if length > 1 else ZERO
            inner[variable], indices[variable] = within, level.variable * length + within
            axes = [Axis(within, ONE * length) if a.variable == variable else a for a in axes]

    def moved(instruction: Instruction, element: Element) -> Element:
        buffer, offset = element
        if buffer not in smaller:
            return element
        dims = [(s.axis.strides[buffer], s) for s in slicings if buffer in s.axis.strides]
        for stride, (axis, length, _) in _from_the_outermost(dims):
            variable, ranges = axis.variables[number], loop.ranges_at(instruction)
            above = simplify(FloorDiv(offset, expand(stride * axis.size)), ranges)
            offset -= above * stride * (axis.size - length) + variable * stride
            offset = expand(offset)
        within = (
            inner[s.axis.variables[number]] * _stride_in_part(stride, dims) for stride, s in dims
        )
        return Element(smaller[buffer], expand(offset + sum(within)))

    same = [level.variable for s, level in zip(slicings, levels) if number not in s.axis.variables]
    room = [level.size - 1 - level.variable for level in levels if level.is_ragged]
    axes = [axis for axis in axes if axis.size != 1]
    ops = _OneSlice(axes, same, room, set(smaller.values()), {smaller[each] for each in flags})
    loop.with_elements(moved).body.replay(ops, indices=indices)
    return Loop(tuple(axes), ops.finish(), loop.overwrites)


def _from_the_outermost(dims: list[tuple[Expr, Slicing]]) -> list[tuple[Expr, Slicing]]:
    inside = lambda dim: sum(exact_quotient(dim[0], other) is not None for other, _ in dims)
    return sorted(dims, key=inside, reverse=True)


def _stride_in_part(stride: Expr, dims: list[tuple[Expr, Slicing]]) -> Expr:
    part = stride
    for other, (axis, length, _) in dims:
        if exact_quotient(stride, expand(other * axis.size)) is not None:
            part = expand(simplify(FloorDiv(part, axis.size)) * length)
    return part


class _OneSlice(FoldingTracer):
    """Of the slices that compute the `same` result, the first one stores it."""

    def __init__(
        self,
        axes: Sequence[Axis],
        same: Sequence[Expr],
        room: Sequence[Expr],
        local: set[Buffer],
        flags: set[Buffer],
    ) -> None:
        super().__init__(axes)
        self._axes, self._same, self._room = axes, same, room
        self._local, self._flags = local, flags

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Value | None = None) -> None:
        for variable in self._same if buffer not in self._local else ():
            is_first = self.nonnegative(-variable)
            mask = is_first if mask is None else mask & is_first
        super().store(buffer, index, value, mask)

    def reduce(
        self, combiner: Combiner, values: Sequence[Value], targets: Sequence[Element | None]
    ) -> None:
        """Only a flag loses an axis that it folds. Lanes with no `room` must not hold it up."""
        flag = targets[0]
        if flag and flag.buffer in self._flags:
            values = [functools.reduce(self.and_, map(self.nonnegative, self._room), values[0])]
            if not self._axes:
                return self.store(*flag, values[0])
        super().reduce(combiner, values, targets)


def rebuilt(nest: Nest, loops: Iterator[Loop], smaller: dict[Buffer, Buffer]) -> Nest:
    """The nest with these leaves, and another buffer for each local."""
    children = [
        rebuilt(c, loops, smaller) if isinstance(c, Nest) else next(loops) for c in nest.children
    ]
    flag = lambda level: Element(smaller[level.condition.buffer], level.condition.offset)
    return Nest(
        tuple(
            level.but(condition=flag(level)) if level.condition else level for level in nest.levels
        ),
        tuple(children),
        tuple(smaller[buffer] for buffer in nest.locals),
        tuple(Carry(*map(smaller.__getitem__, carry)) for carry in nest.carries),
    )
