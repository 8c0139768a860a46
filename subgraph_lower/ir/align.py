"""Lines a loop's axes up with those of loops that touch the same memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from ..index import (
    Expr,
    Variable,
    exact_quotient,
    expand,
    is_nonnegative,
    magnitude,
    simplify,
    stride_of,
    variables,
)
from .axes import digit, retraced, split_axis, strides_in, unused_variable
from .buffer import Buffer, Element
from .loops import Axis, Loop


def align(
    stages: Sequence[Loop], shared: frozenset[Variable], loop: Loop, weigh: Callable[[Buffer], int]
) -> tuple[list[Loop], frozenset[Variable], Loop]:
    """Renames the axes of `loop` after the axes of `stages` that walk memory as they do.

    An axis on either side is split when it spans several of the other's, and reversed when it
    runs the other way, unless it is scanned. Axes with no counterpart get unused names.
    """
    stages = list(stages)
    for _ in range(8):
        mapping, split = _match(stages, loop, weigh)
        if split is None:
            break
        in_loop, variable, inner = split
        outer = unused_variable([*stages, loop])
        if in_loop:
            loop = split_axis(loop, variable, inner, outer)
        else:
            stages = [split_axis(stage, variable, inner, outer) for stage in stages]
            shared |= {outer} if variable in shared else set()
    else:
        mapping = {}
    names: dict[Variable, Variable] = {}
    indices = {}
    for variable, size in loop.axes:
        name, reverses = mapping.get(variable) or (unused_variable(stages, names.values()), False)
        names[variable] = name
        if reverses and variable in loop.scanned:
            stages = [retraced(stage, stage.axes, {name: size - 1 - name}) for stage in stages]
            reverses = False
        indices[variable] = size - 1 - name if reverses else name
    axes = [Axis(names[variable], size) for variable, size in loop.axes]
    return stages, shared, retraced(loop, axes, indices)


def _match(
    stages: Sequence[Loop], loop: Loop, weigh: Callable[[Buffer], int]
) -> tuple[dict[Variable, tuple[Variable, bool]], tuple[bool, Variable, Expr] | None]:
    """The counterparts, or else an axis to split first: (is it the loop's, which, inner size)."""
    mapping: dict[Variable, tuple[Variable, bool]] = {}
    scanned = frozenset().union(*(stage.scanned for stage in stages))
    for stage, theirs, ours in _anchors(stages, loop, weigh):
        others = {magnitude(s): (a, s) for a, s in strides_in(theirs.offset, stage.axes)}
        own = {magnitude(s): (a, s) for a, s in strides_in(ours.offset, loop.axes)}
        for step, (axis, stride) in own.items():
            other, other_stride = others.get(step, (None, None))
            taken = {name for name, _ in mapping.values()}
            if other is None or axis.variable in mapping or other.variable in taken:
                continue
            reverses = stride != other_stride
            if axis.size == other.size:
                if not (reverses and axis.variable in loop.scanned and other.variable in scanned):
                    mapping[axis.variable] = other.variable, reverses
            elif _continues(axis, other, step, others) and axis.variable not in loop.scanned:
                return mapping, (True, axis.variable, other.size)
            elif _continues(other, axis, step, own) and other.variable not in scanned:
                return mapping, (False, other.variable, axis.size)
    return mapping, None


def _continues(long: Axis, short: Axis, stride: Expr, beside: Collection[Expr]) -> bool:
    """Whether `long` covers `short`, and then goes on as an axis `beside` that one does."""
    covers = exact_quotient(long.size, short.size) is not None
    return covers and expand(stride * short.size) in beside


def _anchors(
    stages: Sequence[Loop], loop: Loop, weigh: Callable[[Buffer], int]
) -> list[tuple[Loop, Element, Element]]:
    """Pairs of accesses to one buffer. Dependences come first, then the larger buffers."""
    ranked = []
    for stage in reversed(stages):  # a loop can only become part of the last stage that it needs
        for rank, theirs, ours in (
            (0, stage.body.writes, loop.body.reads),
            (1, stage.body.reads, loop.body.reads),
            (2, stage.body.writes, loop.body.writes),
        ):
            by_buffer = {element.buffer: element for element in reversed(theirs)}
            for element in ours:
                if other := by_buffer.get(element.buffer):
                    ranked.append(((rank, -weigh(element.buffer)), (stage, other, element)))
    return [anchor for _, anchor in sorted(ranked, key=lambda entry: entry[0])]


def meet_only_within(variable: Variable, a: Loop, at_a: Expr, b: Loop, in_b: Element) -> bool:
    """Whether the two indices can be equal only when `variable` has one value in both loops.

    It looks for a digit of the offset that is the same one-to-one function of `variable` in each.
    """
    stride = stride_of(at_a, variable)
    if stride is None or stride == 0 or not is_nonnegative(magnitude(stride)):
        return False
    size = next(axis.size for axis in a.axes if axis.variable == variable)
    larger = [magnitude(s) for _, s in strides_in(at_a, a.axes)]
    counts = [exact_quotient(each, magnitude(stride)) for each in larger]
    for count in (size, *(each for each in counts if each not in (None, 1, size))):
        here = simplify(digit(at_a, stride, count), a.ranges)
        one_to_one = variables(here) == {variable} and stride_of(here, variable) in (1, -1)
        if one_to_one and here == simplify(digit(in_b.offset, stride, count), b.ranges_for(in_b)):
            return True
    return False


def still_shared(shared: frozenset[Variable], stage: Loop, loop: Loop) -> frozenset[Variable]:
    """The axes along which `loop` reads only what `stage` wrote at the same position."""
    for write in stage.body.writes:
        for read in loop.body.reads:
            if read.buffer == write.buffer:
                pair = stage, write.offset, loop, read
                shared = frozenset(v for v in shared if meet_only_within(v, *pair))
    return shared
