"""A body under axes that may run in any order: what a rule makes, and a leaf of the loop tree."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy

from ..index import (
    Expr,
    Ranges,
    Variable,
    narrowed,
    product,
    ranges_of,
    separates,
    symbols,
    variables,
)
from .body import Body
from .buffer import Buffer, Element, Storage
from .instruction import Instruction, Origin
from .products import Product, products_in


class Axis(NamedTuple):
    variable: Variable
    size: Expr


def axis_variable(number: int) -> Variable:
    return Variable(f"i{number}")


def unique(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


class Hints(NamedTuple):
    """What a schedule tells the caches. It changes no value."""

    prefetches: tuple[Element, ...] = ()  # they may lie outside their buffers
    streamed: frozenset[Buffer] = frozenset()  # what is not worth keeping
    kept: frozenset[Buffer] = frozenset()  # operands that will be read again


class Placement(NamedTuple):
    """Where a scheduled leaf's work is done. A depth counts the levels that lie outside."""

    depths: tuple[int, ...] = ()  # for each instruction; if empty, all run innermost
    prefetch_depths: tuple[int, ...] = ()
    storage: tuple[tuple[int, Storage], ...] = ()  # by number: a fold's state, or a pinned load
    # On a GPU, the numbers of:
    reused: frozenset[int] = frozenset()  # loads of an element that registers already hold
    barriers: frozenset[int] = frozenset()  # accesses before which a program's threads meet


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs `body` at every point of `axes`, in any order but that a scanned axis ascends.

    No two iterations store to one element, and no two loops do, unless the later one
    `overwrites`: then it may hit any element of a buffer that earlier loops have filled. Such
    a loop `accumulates` if it reads that buffer, which it may only to add to the element it stores,
    or else to raise that to a term which is not negative: then it `keeps_greatest`.
    """

    axes: tuple[Axis, ...]
    body: Body
    overwrites: bool = False
    is_atomic: bool = False  # it accumulates, and its additions may run in parallel
    hints: Hints = Hints()  # noqa: RUF009 (a tuple)
    placement: Placement = Placement()  # noqa: RUF009

    def placed(self, **changes: Any) -> Loop:
        return dataclasses.replace(self, placement=self.placement._replace(**changes))

    @property
    def iterations(self) -> Expr:
        return product(axis.size for axis in self.axes)

    @property
    def ranges(self) -> Ranges:
        return ranges_of([*self.axes, *self.body.indirect])

    def ranges_at(self, access: Instruction) -> Ranges:
        """Wherever the mask of a load or a store holds."""
        return self._ranges_if(access.args[access.op == "store" :] if access.op != "reduce" else ())

    def ranges_where_used(self, number: int) -> Ranges:
        """Wherever a value may matter: elsewhere each `where` on its way takes the other side."""
        conditions: dict[int, frozenset[int]] = {}
        for user, each in reversed(list(self.body.numbered())[number + 1 :]):
            outer = conditions.get(user, frozenset())
            for position, value in enumerate(each.inputs):
                own = outer | {each.args[0]} if (each.op, position) == ("where", 1) else outer
                conditions[value] = conditions.get(value, own) & own
        return self._ranges_if(conditions.get(number, ()))

    def _ranges_if(self, conditions: Iterable[int]) -> Ranges:
        facts: list[Expr] = []
        pending = list(conditions)
        while pending:
            condition = self.body.instructions[pending.pop()]
            pending += condition.args if condition.op == "and_" else ()
            facts += condition.attrs if condition.op == "nonnegative" else ()
        return narrowed(self.ranges, facts)

    def ranges_for(self, element: Element) -> Ranges:
        """Wherever the loop touches this element."""
        accesses = (each for each in self.body.instructions if element in each.elements)
        found = set(map(self.ranges_at, accesses))
        return found.pop() if len(found) == 1 else self.ranges

    def with_elements(self, move: Callable[[Instruction, Element], Element]) -> Loop:
        moved = lambda each: (move(each, x) if isinstance(x, Element) else x for x in each.attrs)
        code = tuple(
            i._replace(attrs=tuple(moved(i))) if i.elements else i for i in self.body.instructions
        )
        return dataclasses.replace(self, body=dataclasses.replace(self.body, instructions=code))

    @property
    def scanned(self) -> frozenset[Variable]:
        return frozenset(scan.attrs[1] for scan in self.body.having("scan"))

    @functools.cached_property
    def products(self) -> tuple[Product, ...]:
        return products_in(self.body, [variable for variable, _ in self.axes])

    @functools.cached_property
    def is_product(self) -> bool:
        """Whether its one reduction is a product that uses each element again along some axis."""
        if not self.products or len(self.body.having("reduce")) > 1:
            return False
        every = {variable for variable, _ in self.axes}
        return all(every - variables(each.offset) for each in self.body.reads + self.body.writes)

    @property
    def accumulates(self) -> bool:
        return self.overwrites and self.writes[0] in self.reads

    @property
    def keeps_greatest(self) -> bool:
        maxima = (self.body.instructions[each.args[0]] for each in self.body.having("maximum"))
        return self.accumulates and any(each.elements == self.body.writes for each in maxima)

    @property
    def ordered(self) -> frozenset[Variable]:
        """Scanned axes, and those along which a scatter may hit one element twice."""
        if not self.overwrites:
            return self.scanned
        offset, ranges = self.body.writes[0].offset, self.ranges
        return frozenset(v for v, _ in self.axes if not separates(offset, v, ranges))

    def reduced_by(self, reduce: Instruction) -> frozenset[Variable]:
        kept = variables(reduce.elements[0].offset)
        return frozenset(axis.variable for axis in self.axes) - kept

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return unique(element.buffer for element in self.body.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(element.buffer for element in self.body.writes)

    @property
    def sizes(self) -> frozenset[sympy.Symbol]:
        return self.body.sizes.union(*(symbols(axis.size) for axis in self.axes))


def origins_of(bodies: Sequence[Body]) -> tuple[Origin, ...]:
    return unique(origin for body in bodies for origin in body.origins if origin)
