"""Sums of products, such as matrix products and convolutions, as passes and emitters see them."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ..index import Variable, variables
from . import combiners
from .body import Body
from .instruction import Instruction

Axes = frozenset[Variable]


class Factor(NamedTuple):
    value: int  # its number in the body
    axes: Axes  # that it changes along


class Product(NamedTuple):
    """A `reduce` that adds up `left * right` over the axes that are `summed`."""

    reduce: int  # its number in the body
    left: Factor
    right: Factor
    summed: Axes

    @property
    def batch(self) -> Axes:
        return (self.left.axes & self.right.axes) - self.summed

    @property
    def rows(self) -> Axes:
        return self.left.axes - self.right.axes - self.summed

    @property
    def columns(self) -> Axes:
        return self.right.axes - self.left.axes - self.summed


def multiplied(body: Body, fold: Instruction) -> tuple[int, ...]:
    """The two values whose product an instruction adds up, or none if it does anything else."""
    if fold.op != "reduce" or fold.attrs[0] != combiners.total(fold.attrs[0].dtypes[0]):
        return ()
    term = body.definition(fold.args[0])
    return term.args if term and term.op == "mul" else ()


def axes_of_values(body: Body, axes: Collection[Variable]) -> dict[int, Axes]:
    """For each value, the axes that it changes along."""
    every, found = frozenset(axes), dict[int, Axes]()
    for number, instruction in body.numbered():
        own = (variables(index) & every for index in instruction.indices)
        inputs = (found[each] for each in instruction.inputs)
        found[number] = every if instruction.op == "scan" else frozenset().union(*own, *inputs)
    return found


def products_in(body: Body, axes: Collection[Variable]) -> tuple[Product, ...]:
    """The sums of products of a body that runs over `axes`."""
    sums = [(n, each, pair) for n, each in body.numbered() if (pair := multiplied(body, each))]
    moving = axes_of_values(body, axes) if sums else {}
    return tuple(
        Product(
            number,
            Factor(left, moving[left]),
            Factor(right, moving[right]),
            frozenset(axes) - variables(fold.elements[0].offset),
        )
        for number, fold, (left, right) in sums
    )
