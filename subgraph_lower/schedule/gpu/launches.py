"""Puts a kernel's grids into few launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ...ir import Buffer, Nest, unique
from ...machine import Machine
from .grids import with_workspace
from .place import with_barriers

_MOST_MEMBERS, _LONGEST_CHAIN = 64, 6
_MOST_POINTERS = 400  # a launch's arguments must fit in 4 KiB


def arrange(nests: Sequence[Nest], machine: Machine) -> Nest:
    """Each child is a launch: its grids run side by side, or else in turn in a single program."""
    launches: list[Nest] = []
    for wave in _waves([grid for nest in nests for grid in nest.walk() if grid.unit]):
        alike: list[list[Nest]] = []
        for grid in wave:
            # The greediest member of a launch sets everyone's registers.
            kin = (each for each in alike if _has_state(each[0]) == _has_state(grid))
            home = next((each for each in kin if _fit_one_launch([*each, grid])), None)
            if home is None:
                alike.append(home := [])
            home.append(grid)
        for members in alike:
            chain = [*(g for g in launches[-1].walk() if g.unit), *members] if launches else []
            is_short = 0 < len(chain) <= _LONGEST_CHAIN and all(g.programs == 1 for g in chain)
            if is_short and _fit_one_launch(chain):
                launches[-1] = with_barriers(Nest((), tuple(chain)))
            else:
                launches.append(Nest((), tuple(members), side_by_side=len(members) > 1))
    return with_workspace(launches, unique(buffer for nest in nests for buffer in nest.locals))


def _has_state(grid: Nest) -> bool:
    return grid.is_sequential or any(stage.body.having("reduce", "scan") for stage in grid.stages)


def _waves(grids: Sequence[Nest]) -> list[list[Nest]]:
    """Each grid goes just after the last wave that it depends on."""
    written: dict[Buffer, int] = defaultdict(int)
    touched: dict[Buffer, int] = defaultdict(int)
    waves: dict[int, list[Nest]] = defaultdict(list)
    for grid in grids:
        wave = 1 + max([0, *(written[b] for b in grid.reads), *(touched[b] for b in grid.writes)])
        written.update(dict.fromkeys(grid.writes, wave))
        touched.update({buffer: max(wave, touched[buffer]) for buffer in grid.buffers})
        waves[wave].append(grid)
    return [waves[number] for number in sorted(waves)]


def _fit_one_launch(grids: Sequence[Nest]) -> bool:
    variants = {grid.unit.variants for grid in grids if grid.unit}
    is_alike = len(variants) == 1 and len(variants.pop()) == 1
    pointers = sum(len(grid.buffers) for grid in grids)
    return is_alike and len(grids) <= _MOST_MEMBERS and pointers <= _MOST_POINTERS
