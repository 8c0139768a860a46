"""Says what a program keeps in registers, and where its threads wait for each other."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from ...ir import Loop, Nest, Storage
from ...ir.hazards import Place, missing_barriers, reusable_loads


def placed(grid: Nest) -> Nest:
    """Its locals are in registers: what those cannot hold is a local of the nest around it."""
    grid = grid.with_storage(dict.fromkeys(grid.all_locals, Storage.REGISTERS))
    return with_barriers(_marked(grid, "reused", reusable_loads(grid)))


def with_barriers(tree: Nest) -> Nest:
    """For a grid, or for several that one program runs in turn."""
    missing, numbers = missing_barriers(tree, hoists=True), itertools.count()

    def waiting(nest: Nest) -> Nest:
        waits = next(numbers) in missing or nest.waits
        children = (waiting(each) if isinstance(each, Nest) else each for each in nest.children)
        return nest.but(children=tuple(children), waits=waits)

    places = [each for each in missing if isinstance(each, tuple)]
    return _marked(waiting(tree), "barriers", places) if missing else tree


def _marked(tree: Nest, field: str, places: Collection[Place]) -> Nest:
    leaves = itertools.count()

    def mark(loop: Loop) -> Loop:
        leaf = next(leaves)
        numbers = getattr(loop.placement, field) | {n for at, n in places if at == leaf}
        return loop.placed(**{field: numbers})

    return tree.with_loops(mark) if places else tree
