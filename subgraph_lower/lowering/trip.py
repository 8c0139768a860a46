"""Lowers one trip of a loop with state, by the ordinary rules, into a nest's children."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
from torch import fx

from ..index import Expr, size_symbol
from ..ir import Axis, Buffer, Call, Carry, Level, Loop, Mark, Nest, View, leaves, unique
from .builder import ProgramBuilder
from .graph import GraphLowering
from .nodes import Unsupported, example
from .site import Site


def row(stack: View, index: Expr) -> View:
    return View(
        stack.buffer, stack.sizes[1:], stack.strides[1:], stack.offset + index * stack.strides[0]
    )


def sequential(site: Site, size: Expr, end: Expr | None = None) -> Level:
    """A level with a variable of its own, which may `end` before `size`."""
    variable = size_symbol(f"t{next(site.program.trips)}", 0)
    level = Level.over(Axis(variable, size), Mark.SEQUENTIAL)
    return level if end is None else level.but(end=end)


class Trip:
    """Collects the loops that run once for each trip of a level, or with no level just once."""

    def __init__(self, site: Site, *levels: Level) -> None:
        self.site, self.levels = site, levels
        self.program = ProgramBuilder("step", site.program.options, site.program)  # with no library
        self.children: list[Loop | Nest] = []
        self._locals: list[Buffer] = []
        self._carries: list[Carry] = []

    def local(self, name: str, sizes: Sequence[Expr], like: View) -> View:
        view = self.program.dense(
            f"{self.site.node.name}_{name}", sizes, like.dtype, like.buffer.device
        )
        self._locals.append(view.buffer)
        return view

    def states(self, first: Sequence[Any]) -> list[View]:
        """Locals that start with these values, for a trip further in to carry."""
        if not all(isinstance(each, View) for each in first):
            raise Unsupported("a carry is not a plain tensor")
        states = [self.local("state", each.sizes, each) for each in first]
        self.copy(states, first)
        return states

    def copy(self, targets: Sequence[View], sources: Sequence[View]) -> None:
        site = self.site
        before, site.steps = site.steps, []
        for target, source in zip(targets, sources, strict=True):
            if source.buffer.device != site.result.buffer.device:
                raise Unsupported("its tensors are on different devices")
            site.copy(target, source)
        self.children += site.steps
        site.steps = before

    def run(self, module: fx.GraphModule, operands: Sequence[Any], carried: int = 0) -> list[View]:
        """The first operands are `carried`, so a write to a part of one need not copy it."""
        placeholders = example(module.graph.find_nodes(op="placeholder"))
        self.program.updated.update(each.buffer for each in operands[:carried])
        operands = list(map(self._as_traced, operands, placeholders))
        results = list(leaves(GraphLowering(module, self.program).run(*operands)))
        steps, self.program.steps = self.program.steps, []
        for step in steps:
            if isinstance(step, (Loop, Nest)):
                self.children.append(step)
                self._locals += step.writes
            else:
                self.site.steps.append(_movable(step))
        self.site.program.constants.update(self.program.constants)
        if not all(isinstance(each, View) for each in results):
            raise Unsupported("its step returns something that is not a plain tensor")
        return results

    def carry(self, states: Sequence[View], values: Sequence[View]) -> list[View]:
        """Makes these the states' next values, and gives the buffers that hold them."""
        following = []
        for state, value in zip(states, values, strict=True):
            is_free = (
                value.buffer in self._locals and value.buffer not in dict(self._carries).values()
            )
            if not (
                is_free
                and value == value.buffer.whole
                and value.buffer.is_laid_out_like(state.buffer)
            ):
                self.copy([own := self.local("next", state.sizes, state)], [value])
                value = own
            following.append(value)
            self._carries += [Carry(state.buffer, value.buffer)] * (state.numel != 0)
        return following

    def nest(self) -> Nest:
        local = unique(buffer for buffer in self._locals if buffer.numel != 0)
        return Nest(self.levels, tuple(self.children), local, tuple(self._carries))

    def _as_traced(self, operand: Any, placeholder: Any) -> Any:
        """The views inside a subgraph assume the strides that it was traced on."""
        if not isinstance(operand, View):
            return operand
        strides = self.program.sizes.of(placeholder.stride())
        if all(
            n == 1 or sympy.expand(a - b) == 0
            for n, a, b in zip(operand.sizes, operand.strides, strides)
        ):
            return operand
        copy = self.program.buffer_like("row", placeholder).whole
        self._locals.append(copy.buffer)
        self.copy([copy], [operand])
        return copy


def _movable(step: Any) -> Call:
    """A call of the host's that can be made once, before the loop. No other can be made at all."""
    if isinstance(step, Call) and not (step.reason or step.programs or step.reads):
        return step
    origin, reason = step.origin, getattr(step, "reason", None) or "only the host can run it"
    where = f" ({origin.source})" if origin.source else ""
    raise Unsupported(
        f"the loop runs in Python, since its step calls {origin.operator}{where}: {reason}"
    )
