"""The candidates for running one loop on one thread."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...index import Variable
from ...ir import Element
from ..dots import Dot
from .profile import Access, Profile

STRIP = 8  # rows that are folded in registers before an array of accumulators is touched
_MOST_UNROLLED_TRIPS = 16
_JAMS = 2, 3, 4, 6, 8, 12
_LONGEST_JAM = 14  # worth its many rows only if a weight then passes once
_LEAST_REUSE = 4
_SLAB_BYTES = 16 << 10  # so that two fit the first cache
_FEWEST_SLABS = 3
_MOST_SLAB_ROWS = 112  # With more, the wait for a weight is hidden anyway.


class Slab(NamedTuple):
    """Some terms of a panel, which all `rows` take while its weights are in the first cache."""

    terms: int
    rows: frozenset[Variable]


class Walk(NamedTuple):
    """The order is: other axes, the jammed axes' tiles, the lanes, `inside`, the jammed trips."""

    along: Variable | None = None  # the axis of the lanes; None for scalar code
    lanes: int = 1
    inside: tuple[Variable, ...] = ()  # folded axes, whose accumulators then stay in registers
    strip: Variable | None = None  # one of those, of which only `STRIP` rows are inside
    jams: tuple[tuple[Variable, int], ...] = ()  # several trips at once, which share their loads
    unrolled: frozenset[Variable] = frozenset()  # innermost axes with no loop left
    packed: frozenset[Element] = frozenset()  # read from copies that are laid out for this walk
    has_panels: bool = False  # the lanes' axis is cut into whole registers and a narrower rest
    slab: Slab | None = None
    across: Variable | None = None  # the loop only copies, from this axis's order into the lanes'
    dot: Dot | None = None  # the matrix unit takes the lanes' axis, the jammed one and `inside`

    @property
    def walked(self) -> frozenset[Variable]:
        """The axes that it needs more than one position of."""
        rows = self.slab.rows if self.slab else dict(self.jams)
        return frozenset(filter(None, [*self.inside, *rows, self.along, self.across]))

    def granule(self, variable: Variable) -> int:
        """A block of this axis must be a multiple of this."""
        return self.lanes if variable == self.along else dict(self.jams).get(variable, 1)

    def __str__(self) -> str:
        if self.dot:
            return f"AMX tiles of {self.dot.rows} and {self.along}, weights packed"
        words = [f"{self.lanes} lanes along {self.along}" if self.along else "scalar"]
        words += [f"{count} of {variable} at once" for variable, count in self.jams]
        if self.inside:
            rows = f"{STRIP} rows of " * bool(self.strip)
            words.append(f"{rows}{', '.join(map(str, self.inside))} in registers")
        words += [f"slabs of {self.slab.terms}"] if self.slab else []
        words += [f"{name} packed" for name in sorted(each.buffer.name for each in self.packed)]
        return ", ".join(words)


def candidates(profile: Profile, fixed: Collection[Variable], is_minor: bool) -> Iterator[Walk]:
    """Folded axes that are `fixed` belong to levels further out, and cannot go inside the lanes.

    A loop that `is_minor` takes those axes one position at a time, as its neighbours may want to.
    """
    loop, machine = profile.loop, profile.context.machine
    axes = [axis.variable for axis in loop.axes]
    alongs: list[Variable | None] = [
        v for v in reversed(axes) if profile.context.has_lanes and not (is_minor and v in fixed)
    ]
    alongs = [v for v in alongs if v and (profile.sizes[v] > 1 or v not in profile.static)]
    if loop.accumulates:  # lanes must not collide, and across rows they are slower than none
        alongs = [v for v in alongs[:1] if v not in loop.ordered]
    elif loop.overwrites and len(loop.ordered) > 1:  # the last of two colliding values must win
        last = [v for v in axes if v in loop.ordered][-1]
        alongs = [v for v in alongs if v not in loop.ordered or v == last]
    if not alongs or len(profile.static) == len(axes):
        alongs.append(None)
    # Jamming a shared axis makes all the stages take several rows at once, which few repay.
    sliding = profile.window and profile.window.access
    is_reused = all(profile.reuse(access) > 1 or access is sliding for access in profile.accesses)
    may_jam = (is_reused and not is_minor) or not fixed or bool(profile.context.changing)
    for along in alongs:
        counts = [machine.lanes * n for n in (1, 2, 4)] if along else [1]
        for lanes in counts:
            # With a fixed size, the compiler drops the registers that have no live lane.
            slack = 1.99 if along in profile.static else 1.5
            if along and lanes > max(machine.lanes, slack * profile.sizes[along]):
                continue
            for inside, strip in _insides(profile, along, fixed):
                is_kept = all(not f.is_scan and along not in f.along for f in profile.folds)
                walk = Walk(along, lanes, inside, strip)
                walk = walk._replace(has_panels=bool(along and inside and not strip and is_kept))
                for jams in _jams(profile, walk) if may_jam else [()]:
                    yield _in_slabs(profile, _unrolled(profile, walk._replace(jams=jams), fixed))


def _insides(
    profile: Profile, along: Variable | None, fixed: Collection[Variable]
) -> Iterator[tuple[tuple[Variable, ...], Variable | None]]:
    folds = [fold.along for fold in profile.folds if not fold.is_scan and along not in fold.along]
    movable = [v for v in profile.sizes if v not in profile.loop.ordered and v not in fixed]
    folded = tuple(v for v in movable if v != along and any(v in each for each in folds))
    if profile.loop.products and (rows := [a for a in profile.accesses if along not in a.moving]):
        # The other operand will be packed in whatever order suits this one.
        pitch = lambda v: abs(rows[0].strides.get(v) or math.inf)
        folded = tuple(sorted(folded, key=pitch, reverse=True))
    if folded:
        yield folded, None
        if along and len(folds) == len(profile.folds) and profile.sizes[folded[-1]] > 2 * STRIP:
            yield folded[-1:], folded[-1]
        elif along and len(folded) > 1:
            yield folded[-1:], None
    if along or not folded:
        yield (), None


def _jams(profile: Profile, walk: Walk) -> Iterator[tuple[tuple[Variable, int], ...]]:
    """Only a loop whose accumulators are in registers gains by doing several at once."""
    yield ()
    folded = profile.folded
    is_across = walk.along in folded
    if (
        walk.strip
        or profile.loop.ordered
        or not (is_across or (folded and folded <= {*walk.inside}))
    ):
        return
    kept = [v for v in profile.sizes if v not in folded and v != walk.along]
    shares = lambda v: any(v not in a.moving and a.moving & folded for a in profile.accesses)
    kept = sorted(filter(shares, reversed(kept)), key=lambda v: -min(profile.sizes[v], 24))[:3]
    machine = profile.context.machine
    vectors = max(walk.lanes // machine.lanes, 1) * profile.words
    each = vectors * sum(fold.words for fold in profile.folds) // profile.words
    is_streaming = any(map(profile.is_streamed, profile.accesses))
    is_short = lambda v: v in profile.static and profile.sizes[v] <= _LONGEST_JAM
    whole = lambda v: [_LONGEST_JAM] * (is_streaming and is_short(v))
    counts = lambda v: sorted({_evened(profile, v, n) for n in (*_JAMS, *whole(v))})
    pairs = itertools.combinations(kept, 2) if is_across else ()
    for chosen in [*itertools.combinations(kept, 1), *pairs]:
        for numbers in itertools.product(*map(counts, chosen)):
            # Beside the accumulators, one operand's vectors are held, and the other's pass through.
            operands = vectors * (min(numbers) if numbers[1:] else 1) + 1
            if (window := profile.window) and chosen == (window.positions,):
                operands += vectors * (numbers[0] - 1)  # which later taps use again
            used = each * math.prod(numbers) + operands
            could_grow = numbers[1:] and all(n < profile.sizes[v] for v, n in zip(chosen, numbers))
            if (machine.registers // 2 if could_grow else 0) <= used <= machine.registers:
                yield tuple(zip(chosen, numbers))


def _evened(profile: Profile, variable: Variable, most: int) -> int:
    """As many groups as `most` would give, but with no short last one, which would be slow."""
    size = profile.sizes[variable]
    groups = math.ceil(size / most)
    return math.ceil(size / groups) if variable in profile.static else min(size, most)


def _unrolled(profile: Profile, walk: Walk, fixed: Collection[Variable]) -> Walk:
    """A short loop around very little work is slower than none.

    Where the lanes are further out, locals stay in registers only if no loop indexes them.
    """
    context = profile.context
    inner = [v for v in profile.sizes if v not in walk.walked and v not in fixed]
    inner = [*(() if walk.along or walk.jams else inner), *walk.inside]
    size = profile.cost + len(profile.accesses) + len(profile.folds)
    for _, count in walk.jams:
        size *= count
    budget, unrolled = 64 if context.has_lanes else 320, set()
    for variable in reversed(inner):
        trips = STRIP if variable == walk.strip else profile.sizes[variable]
        size *= trips
        if variable == walk.strip or variable not in profile.static:
            break
        slides = profile.window and walk.jams and variable == profile.window.taps
        if trips > _MOST_UNROLLED_TRIPS or (size > budget and trips > 2 and not slides):
            break
        unrolled.add(variable)
    return walk._replace(unrolled=frozenset(unrolled))


def _in_slabs(profile: Profile, walk: Walk) -> Walk:
    """For a product of few rows with a weight from memory, which is then one steady stream."""
    streamed = (x for x in profile.accesses if walk.along in x.moving and profile.is_streamed(x))
    weight = max(streamed, key=lambda x: profile.count(x.moving), default=None)
    is_static = profile.sizes.keys() - dict(walk.jams) <= profile.static
    if not (weight and is_static and walk.has_panels and walk.jams and profile.loop.is_product):
        return walk
    terms = _SLAB_BYTES // (walk.lanes * weight.itemsize)
    rows, jams = frozenset(profile.sizes) - weight.moving, dict(walk.jams)
    is_few = math.prod(jams.values()) < profile.count(rows) <= _MOST_SLAB_ROWS
    is_long = profile.count(walk.inside) >= _FEWEST_SLABS * terms
    is_plain = jams.keys() <= rows and rows.isdisjoint(profile.folded)
    return walk._replace(slab=Slab(terms, rows)) if is_few and is_long and is_plain else walk


def could_pack(profile: Profile, walk: Walk, access: Access) -> bool:
    is_reused = profile.reuse(access) * profile.context.repeats >= _LEAST_REUSE
    is_walked = walk.along in access.moving or bool(walk.jams and access.moving & {*walk.inside})
    return access.can_pack and is_walked and (is_reused or access.is_frozen)
