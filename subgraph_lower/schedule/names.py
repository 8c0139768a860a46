"""Moves index arithmetic to the outermost level where it is known."""

from __future__ import annotations

from ..index import Expr, FloorDiv, Mod, operations, spell, symbols, variables
from ..ir import Loop, Mark, Nest


def with_names(unit: Nest) -> Nest:
    """What differs from lane to lane, or depends on data, stays in the bodies."""
    named, left = _visit(unit, frozenset())
    return named.but(names=_in_order(left))


def _visit(nest: Nest, scalars: frozenset[Expr]) -> tuple[Nest, set[Expr]]:
    """Also gives the operations that no level of the nest is needed for."""
    opened = (x for x in nest.levels if x.mark not in (Mark.LANES, Mark.SQUARES) and not x.is_dot)
    scalars |= {level.variable for level in opened}
    children: list[Nest | Loop] = []
    left: set[Expr] = set()
    for child in nest.children:
        if isinstance(child, Nest):
            child, found = _visit(child, scalars)
        else:
            found = {each for index in child.body.indices for each in operations(index)}
        children.append(child)
        left.update(each for each in found if variables(each) <= scalars)
    levels = []
    for level in reversed(nest.levels):
        here = {each for each in left if level.variable in symbols(each)}
        left -= here
        levels.append(level.but(names=_in_order(here)) if here else level)
        in_bounds = (each for bound in level.bounds for each in operations(bound))
        left.update(each for each in in_bounds if isinstance(each, (FloorDiv, Mod)))
    return nest.but(levels=tuple(reversed(levels)), children=tuple(children)), left


def _in_order(formulas: set[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(formulas, key=lambda each: (len(operations(each)), spell(each))))
