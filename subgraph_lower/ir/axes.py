"""Changes of a loop's axes that keep the set of its iterations."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..index import (
    ZERO,
    Expr,
    FloorDiv,
    Mod,
    Variable,
    exact_quotient,
    expand,
    magnitude,
    stride_of,
)
from .buffer import Element
from .fold import FoldingTracer
from .loops import Axis, Loop, axis_variable

_SHORT_SIZES = range(2, 16)


def retraced(loop: Loop, axes: Sequence[Axis], mapping: Mapping[Variable, Expr]) -> Loop:
    """`loop` over other axes. `mapping` gives the old variables in terms of the new."""
    if all(old == new for old, new in mapping.items()) and set(axes) == set(loop.axes):
        return Loop(tuple(axes), loop.body, loop.overwrites)
    ops = FoldingTracer(axes)
    loop.body.replay(ops, indices=mapping)
    return Loop(tuple(axes), ops.finish(), loop.overwrites)


def unused_variable(loops: Iterable[Loop], also: Collection[Variable] = ()) -> Variable:
    used = {axis.variable for loop in loops for axis in loop.axes}.union(also)
    return next(v for v in map(axis_variable, itertools.count()) if v not in used)


def split_axis(loop: Loop, variable: Variable, inner: Expr, outer: Variable) -> Loop:
    """Makes `variable` run to `inner` only, inside the new axis `outer`."""
    axes: list[Axis] = []
    for axis in loop.axes:
        if axis.variable == variable:
            axes += [Axis(outer, exact_quotient(axis.size, inner)), Axis(variable, inner)]
        else:
            axes.append(axis)
    if len(axes) == len(loop.axes):
        return loop
    return retraced(loop, axes, {variable: outer * inner + variable})


def strides_in(index: Expr, axes: Iterable[Axis]) -> list[tuple[Axis, Expr]]:
    """The axes that `index` moves along evenly, each with its stride."""
    found = ((axis, stride_of(index, axis.variable)) for axis in axes)
    return [(axis, stride) for axis, stride in found if stride is not None and stride != 0]


def short_last_axis(loop: Loop) -> Axis | None:
    """The axis along which `loop` writes neighbours, if that is too short to fill the lanes."""
    strides = strides_in(loop.body.writes[0].offset, loop.axes)
    return next((a for a, stride in strides if stride == 1 and a.size in _SHORT_SIZES), None)


def digit(index: Expr, stride: Expr, size: Expr) -> Expr:
    """The position along the dimension of a dense layout that has this stride and size."""
    return Mod(FloorDiv(index, magnitude(stride)), size)


def merge_axes(loops: Sequence[Loop], shared: Collection[Variable] = ()) -> list[Loop]:
    """Joins axes that every index of every loop walks as if they were one."""
    scanned = frozenset().union(*(loop.scanned for loop in loops))
    indices = list({index for loop in loops for index in loop.body.indices})
    sizes = {variable: size for loop in loops for variable, size in loop.axes}
    strides = {v: [stride_of(index, v) for index in indices] for v in sizes if v not in scanned}
    strides = {variable: each for variable, each in strides.items() if None not in each}
    kind = {v: (v in shared, [Axis(v, sizes[v]) in loop.axes for loop in loops]) for v in strides}
    absorbed: dict[Variable, Expr] = {}
    while True:
        pairs = (
            (outer, inner)
            for outer, inner in itertools.permutations(strides, 2)
            if kind[outer] == kind[inner]
            and all(a == expand(b * sizes[inner]) for a, b in zip(strides[outer], strides[inner]))
        )
        if (pair := next(pairs, None)) is None:
            break
        outer, inner = pair
        sizes[inner] = expand(sizes[inner] * sizes[outer])
        absorbed[outer] = ZERO
        del strides[outer]
    if not absorbed:
        return list(loops)
    remaining = lambda loop: [Axis(v, sizes[v]) for v, _ in loop.axes if v not in absorbed]
    return [retraced(loop, remaining(loop), absorbed) for loop in loops]


def redirected(loop: Loop, moves: Mapping[Element, Element]) -> Loop:
    """`loop` with these elements somewhere else."""
    return loop.with_elements(lambda _, element: moves.get(element, element)) if moves else loop
