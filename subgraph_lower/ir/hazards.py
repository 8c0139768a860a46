"""The order in which one program of a grid touches memory, and what follows from that order.

Any thread of a program may hold any lane, and several may hold the same one. So two accesses to a
buffer conflict if one of them writes, unless both are atomic or the IR keeps their elements apart.
Only a sequential level carries anything from one trip to the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .buffer import Buffer, Element, Storage
from .instruction import Instruction
from .level import Level, Mark
from .loops import Loop
from .tree import Leaf, Nest

Place = tuple[int, int]  # a leaf's number in `leaves`, and an instruction's in its body


class Access(NamedTuple):
    place: Place
    loop: Loop
    instruction: Instruction
    element: Element

    @property
    def writes(self) -> bool:
        return self.instruction.op != "load"

    @property
    def is_reused(self) -> bool:
        return self.place[1] in self.loop.placement.reused


class _Scope(NamedTuple):
    """A nest, with its number in `walk`, or else one of a nest's loops."""

    items: list[_Scope | Access]
    nest: tuple[int, Nest] | None = None
    level: Level | None = None

    def accesses(self) -> Iterator[Access]:
        for item in self.items:
            yield from item.accesses() if isinstance(item, _Scope) else [item]


def _in_order(tree: Nest) -> _Scope:
    """A reduction stores its total when the loops that it folds have ended."""
    held = {buffer for buffer, place in tree.all_storage.items() if place is Storage.REGISTERS}
    leaves, nests = enumerate(tree.leaves), itertools.count()
    totals: dict[int | None, list[Access]] = {}

    def of_leaf(number: int, leaf: Leaf) -> list[Access]:
        loop = leaf.loop
        for n, each in loop.body.numbered():
            depth = leaf.outermost_loop(each) if each.op == "reduce" else None
            for element in each.elements:
                is_addend = each.op == "load" and loop.is_atomic and element.buffer in loop.writes
                if element.buffer not in held and not is_addend:
                    totals.setdefault(depth, []).append(Access((number, n), loop, each, element))
        return totals.pop(None, [])

    def of_nest(nest: Nest, outside: int) -> _Scope:
        number, inside = next(nests), outside + len(nest.levels)
        items: list[_Scope | Access] = []
        for child in nest.children:
            items += [of_nest(child, inside)] if isinstance(child, Nest) else of_leaf(*next(leaves))
        for depth, level in reversed(list(enumerate(nest.levels, outside))):
            if level.is_loop:
                items = [_Scope(items, level=level), *totals.pop(depth, [])]
        return _Scope(items, (number, nest))

    return of_nest(tree, 0)


def reusable_loads(grid: Nest) -> set[Place]:
    """Those whose element was loaded or stored earlier, is still in scope and has not changed."""
    found: set[Place] = set()

    def visit(item: _Scope | Access, known: set[Element]) -> set[Element]:
        if isinstance(item, _Scope):
            changed = {x.element.buffer for x in item.accesses() if x.writes} if item.level else ()
            inside = known = {each for each in known if each.buffer not in changed}
            for each in item.items:
                inside = visit(each, inside)
            return known if item.level else inside
        op, _, args, _ = item.instruction
        if item.writes:
            known = {each for each in known if each.buffer != item.element.buffer}
        elif item.element in known:
            found.add(item.place)
        is_masked = op != "reduce" and len(args) > item.writes
        is_direct = item.instruction.inputs == args and not (item.writes and item.loop.overwrites)
        return known | {item.element} if is_direct and not is_masked else known

    visit(_in_order(grid), set())
    return found


def missing_barriers(tree: Nest, hoists: bool = False) -> dict[int | Place, Buffer]:
    """Where barriers must be added, before a nest or an instruction, and for which buffer.

    If it `hoists`, a conflict with what precedes a loop or a grid is settled in front of that.
    """
    order, missing = _in_order(tree), dict[int | Place, Buffer]()
    # Of any other buffer, each element is written just once.
    rewritten = {x.element.buffer for x in order.accesses() if not x.writes or x.loop.overwrites}

    def conflict(a: Access, b: Access) -> bool:
        if a.element.buffer != b.element.buffer or b.is_reused:
            return False
        if not (a.writes and b.writes):
            return a.writes or b.writes
        if a.loop.is_atomic and b.loop.is_atomic and a.place == b.place:
            return False
        # A store that repeats gives each element to the same thread again.
        return a.element.buffer in rewritten and (a.place != b.place or a.loop.overwrites)

    def visit(item: _Scope | Access, pending: list[Access]) -> list[Access]:
        if isinstance(item, Access):
            place, waits = item.place, item.place[1] in item.loop.placement.barriers
            return after(place, waits, [item], pending) + [item] * (not item.is_reused)
        if item.nest:
            number, nest = item.nest
            is_edge = hoists and (nest.unit or any(level.is_loop for level in nest.levels))
            pending = after(number, nest.waits, list(item.accesses()) if is_edge else [], pending)
        is_sequential = item.level is not None and item.level.mark is Mark.SEQUENTIAL
        inside = pending
        for each in item.items * (1 + is_sequential):
            inside = visit(each, inside)
        may_be_skipped = item.level is not None
        return list({id(x): x for x in inside + pending * may_be_skipped}.values())

    def after(
        place: int | Place, waits: bool, coming: list[Access], pending: list[Access]
    ) -> list[Access]:
        if waits or place in missing:
            return []
        for earlier, later in itertools.product(pending, coming):
            if conflict(earlier, later):
                missing[place] = later.element.buffer
                return []
        return pending

    visit(order, [])
    return missing
