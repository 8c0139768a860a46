"""Loops, and the kernels that they are fused into."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ..index import Expr, Ranges, Variable, product, ranges_of, symbols, variables
from .body import Body, Instruction, Origin
from .buffer import Buffer, Element


class Axis(NamedTuple):
    variable: Variable
    size: Expr


def axis_variable(number: int) -> Variable:
    return Variable(f"i{number}")


def unique(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs `body` at every point of `axes`, in any order but that a scanned axis ascends.

    No two iterations store to one element, and no two loops do, unless the later one
    `overwrites`: then it may hit any element of a buffer that earlier loops have filled. Such
    a loop `accumulates` if it reads that buffer, which it may only to add to the element it stores.
    """

    axes: tuple[Axis, ...]
    body: Body
    overwrites: bool = False

    @property
    def iterations(self) -> Expr:
        return product(axis.size for axis in self.axes)

    @property
    def ranges(self) -> Ranges:
        return ranges_of([*self.axes, *self.body.indirect])

    @property
    def scanned(self) -> frozenset[Variable]:
        return frozenset(scan.attrs[1] for scan in self.body.having("scan"))

    @property
    def accumulates(self) -> bool:
        return self.overwrites and self.writes[0] in self.reads

    @property
    def ordered(self) -> frozenset[Variable]:
        """Scanned axes, and those along which a scatter may hit one element twice."""
        if not self.overwrites:
            return self.scanned
        direct = variables(self.body.writes[0].offset)
        return frozenset(axis.variable for axis in self.axes) - direct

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


@dataclasses.dataclass(frozen=True)
class Nest:
    """Loops that were fused: for each point of the `shared` axes, the stages run in order.

    Every stage lists the shared axes among its own, and reads only what earlier stages wrote at
    the same shared point. So running each stage whole, one after another, is right too.
    A reduction over a shared axis is complete only after the nest. Nothing outside the nest
    uses its `locals`, so a target may keep just the part that belongs to the current point.
    """

    shared: tuple[Axis, ...]
    stages: tuple[Loop, ...]
    locals: tuple[Buffer, ...] = ()
    plan: Any = None  # how a target will run it; set by that target's planning pass

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(b for stage in self.stages for b in stage.writes if b not in self.locals)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return unique(b for stage in self.stages for b in stage.reads if b not in self.locals)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return unique(self.reads + self.writes)

    @property
    def sizes(self) -> frozenset[sympy.Symbol]:
        return frozenset().union(*(stage.sizes for stage in self.stages))

    @property
    def device(self) -> torch.device:
        return self.stages[0].writes[0].device

    @property
    def origins(self) -> tuple[Origin, ...]:
        return origins_of([stage.body for stage in self.stages])


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Nests that run in order, in one call from the host."""

    name: str
    nests: tuple[Nest, ...]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return unique(buffer for nest in self.nests for buffer in nest.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(buffer for nest in self.nests for buffer in nest.writes)

    @property
    def sizes(self) -> frozenset[sympy.Symbol]:
        return frozenset().union(*(nest.sizes for nest in self.nests))

    @property
    def device(self) -> torch.device:
        return self.nests[0].device

    @property
    def origins(self) -> tuple[Origin, ...]:
        return unique(origin for nest in self.nests for origin in nest.origins)


def nests_in(step: Any) -> tuple[Nest, ...]:
    if isinstance(step, Kernel):
        return step.nests
    return (step,) if isinstance(step, Nest) else ()


def loops_in(step: Any) -> list[Loop]:
    if isinstance(step, Loop):
        return [step]
    return [stage for nest in nests_in(step) for stage in nest.stages]


def origins_of(bodies: Sequence[Body]) -> tuple[Origin, ...]:
    return unique(origin for body in bodies for origin in body.origins if origin)


def arguments_of(step: Any) -> tuple[tuple[Buffer, ...], tuple[sympy.Symbol, ...]]:
    """What the host passes to a kernel or an attention step, on every target."""
    return unique(step.reads + step.writes), tuple(sorted(step.sizes, key=str))


def structure_of(step: Nest | Kernel) -> Hashable:
    """Equal for two steps if one's code serves the other, given the other's arguments."""
    nests = nests_in(step)
    buffers = arguments_of(step)[0] + tuple(buffer for nest in nests for buffer in nest.locals)
    numbers = {buffer: (n, buffer.dtype, buffer.device) for n, buffer in enumerate(buffers)}

    def anonymous(attr: Any) -> Any:
        return (numbers[attr.buffer], attr.offset) if isinstance(attr, Element) else attr

    def of_stage(stage: Loop) -> Hashable:
        code = [(*each[:3], *map(anonymous, each.attrs)) for each in stage.body.instructions]
        return stage.axes, stage.overwrites, *code

    return tuple((nest.shared, len(nest.locals), *map(of_stage, nest.stages)) for nest in nests)
