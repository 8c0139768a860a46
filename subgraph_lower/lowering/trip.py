"""Lowers one trip of a loop with state, by the ordinary rules, into a nest's children."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from torch import fx

from ..index import Expr
from ..ir import Buffer, Call, Carry, Level, Loop, Nest, View, leaves, unique
from .builder import ProgramBuilder
from .generator import Generator, settled
from .graph import GraphLowering
from .nodes import Unsupported, example
from .reasons import IN_PYTHON
from .site import Site


def row(stack: View, index: Expr) -> View:
    return View(
        stack.buffer, stack.sizes[1:], stack.strides[1:], stack.offset + index * stack.strides[0]
    )


class Trip:
    """Collects the loops that run once for each trip of a level, or with no level just once."""

    def __init__(self, site: Site, *levels: Level) -> None:
        self.site, self.levels = site, levels
        self.program = ProgramBuilder("step", site.program.options, site.program)  # with no library
        self.program.is_step = True
        self.children: list[Loop | Nest] = []
        self._locals: list[Buffer] = []
        self._carries: list[Carry] = []
        self.generator: Generator | None = None  # after the draws so far
        self._generator_states: list[View] = []

    def inner(self, level: Level) -> Trip:
        """A trip further in, which carries this one's generator along with its states."""
        trip = Trip(self.site, level)
        trip.generator = self.generator
        trip._generator_states = self.generator_parts()
        return trip

    def generator_parts(self) -> list[View]:
        with self.collecting():
            self.generator = self.generator and settled(self.site, self.generator)
        return self.generator.parts if self.generator else []

    @contextlib.contextmanager
    def collecting(self, are_locals: bool = True) -> Iterator[None]:
        """The loops that the site gets meanwhile become children, and their results locals."""
        before, self.site.steps = self.site.steps, []
        try:
            yield
        finally:
            steps, self.site.steps = self.site.steps, before
        self._take(steps, are_locals)

    def _take(self, steps: Sequence[Any], are_locals: bool = True) -> None:
        results = {each.buffer for each in self.site.results}
        for step in steps:
            if isinstance(step, (Loop, Nest)):
                self.children.append(step)
                self._locals += [x for x in step.writes if are_locals and x not in results]
            else:
                self.site.steps.append(_movable(step))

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
        with self.collecting(are_locals=False):
            for target, source in zip(targets, sources, strict=True):
                if source.buffer.device != self.site.result.buffer.device:
                    raise Unsupported("its tensors are on different devices")
                self.site.copy(target, source)

    def run(self, module: fx.GraphModule, operands: Sequence[Any], carried: int = 0) -> list[View]:
        """The first operands are `carried`, so a write to a part of one need not copy it."""
        placeholders = example(module.graph.find_nodes(op="placeholder"))
        self.program.updated.update(each.buffer for each in operands[:carried])
        operands = list(map(self._as_traced, operands, placeholders))
        self.program.generator = self.generator
        results = list(leaves(GraphLowering(module, self.program).run(*operands)))
        self.generator, steps, self.program.steps = self.program.generator, self.program.steps, []
        self._take(steps)
        self.site.program.constants.update(self.program.constants)
        if not all(isinstance(each, View) for each in results):
            raise Unsupported("its step returns something that is not a plain tensor")
        return results

    def carry(self, states: Sequence[View], values: Sequence[View]) -> None:
        """Makes these the states' next values."""
        states, values = [*states, *self._generator_states], [*values, *self.generator_parts()]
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
            self._carries += [Carry(state.buffer, value.buffer)] * (state.numel != 0)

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
    if reason.startswith(IN_PYTHON):
        raise Unsupported(reason.removeprefix(IN_PYTHON))
    raise Unsupported(f"its step calls {origin.operator}{where}: {reason}")
