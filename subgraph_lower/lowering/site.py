"""What a rule works with while it lowers one node of the outer graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ..index import ONE, ZERO, Expr, dot, estimate, is_nonnegative, product, size_symbol
from ..ir import (
    Axis,
    Combiner,
    Fault,
    FoldingTracer,
    HostValue,
    Level,
    Loop,
    Mark,
    Nest,
    Value,
    View,
    axis_variable,
    leaves,
    map_leaves,
)
from ..ir.dtypes import HALVES, value_dtype
from .builder import ProgramBuilder
from .elementwise import number_as_value
from .nodes import Unsupported, origin_of

Position = tuple[Expr, ...]
Formula = Callable[[FoldingTracer, Position], Any]


class Site:
    """Collects the loops of one node. If the rule gives up half way, none of them is kept.

    `results` are fresh buffers with the sizes and strides that eager would give.
    """

    def __init__(self, program: ProgramBuilder, node: fx.Node) -> None:
        self.program, self.node, self.origin = program, node, origin_of(node)
        self.steps: list[Any] = []
        self.value = map_leaves(self._new_result, node.meta["val"])
        self.results: list[View] = [each for each in leaves(self.value) if each is not None]

    @property
    def result(self) -> View:
        return self.results[0]

    def temporary(self, sizes: Sequence[Expr], dtype: torch.dtype, name: str = "partial") -> View:
        device = self.result.buffer.device
        return self.program.dense(f"{self.node.name}_{name}", sizes, dtype, device)

    def temporary_like(self, like: View, dtype: torch.dtype, name: str) -> View:
        """A temporary whose dims lie in memory in the same order as those of `like`."""
        hints = self.program.sizes.hints
        order = sorted(range(like.rank), key=lambda dim: -estimate(like.strides[dim], hints))
        dense = self.temporary([like.sizes[dim] for dim in order], dtype, name)
        strides = tuple(dense.strides[order.index(dim)] for dim in range(like.rank))
        return View(dense.buffer, like.sizes, strides)

    def loop(self, sizes: Sequence[Expr], trace: Formula, overwrites: bool = False) -> None:
        """Adds a loop over `sizes` whose body is whatever `trace(ops, position)` records."""
        axes, position = axes_for(sizes)
        if any(size == 0 for size in sizes):
            return
        ops = FoldingTracer(axes)
        ops.locate(self.origin)
        trace(ops, position)
        self.steps.append(Loop(axes, ops.finish(), overwrites))

    def sequential(self, size: Expr, end: Expr | None = None) -> Level:
        """A level with a variable of its own, which may `end` before `size`."""
        variable = size_symbol(f"t{next(self.program.trips)}", 0)
        level = Level.over(Axis(variable, size), Mark.SEQUENTIAL)
        return level if end is None else level.but(end=end)

    @contextlib.contextmanager
    def under(self, level: Level) -> Iterator[None]:
        """The loops that are added meanwhile run once for each trip of a sequential level."""
        first = len(self.steps)
        yield
        self.steps[first:] = [Nest((level,), tuple(self.steps[first:]))]

    def define(self, target: View, formula: Formula) -> None:
        """Fills `target` with `formula(ops, position)`."""
        self.loop(target.sizes, lambda ops, at: self.write(ops, target, at, formula(ops, at)))

    def copy(self, target: View, source: View) -> None:
        self.define(target, lambda ops, at: self.read(ops, source, at))

    def write(
        self,
        ops: FoldingTracer,
        target: View,
        at: Sequence[Expr],
        value: Value,
        mask: Value | None = None,
    ) -> None:
        rounds = target.dtype in HALVES and self.program.options.emulate_precision_casts
        dtype = target.dtype if rounds else value_dtype(target.dtype)
        ops.store(*target.at(at), ops.cast(value, dtype), mask)

    def read(
        self,
        ops: FoldingTracer,
        operand: Any,
        at: Sequence[Expr] = (),
        dtype: torch.dtype | None = None,
        mask: Value | None = None,
    ) -> Value:
        """An element of a tensor, which broadcasts, or a number; converted if `dtype` is given."""
        if isinstance(operand, HostValue):
            operand = self.program.number_in_memory(operand, self.result.buffer.device, self.origin)
        if not isinstance(operand, View):
            return number_as_value(ops, operand, dtype)
        if operand.buffer.device != self.result.buffer.device:
            operand = self.program.scalar_on(operand, self.result.buffer.device, self.origin)
        buffer, offset = operand.at(at)
        value = ops.load(buffer, offset, mask)
        return value if dtype is None else ops.cast(value, dtype)

    def reduce(
        self,
        combiner: Combiner,
        sizes: Sequence[Expr],
        dims: Collection[int],
        formula: Formula,
        into: Sequence[View | None] | None = None,
    ) -> list[Any]:
        """Folds `formula(ops, position)`, one value per part of the state, over `dims`.

        The targets, which are temporaries unless given, have `dims` as axes of size one.
        """
        kept = [ONE if dim in dims else size for dim, size in enumerate(sizes)]
        targets = list(into or [self.temporary(kept, t, combiner.name) for t in combiner.dtypes])
        count = product(sizes[dim] for dim in dims)

        def trace(ops: FoldingTracer, at: Position) -> None:
            if count == 0:
                values = list(map(ops.constant, combiner.identity or (), combiner.dtypes))
            else:
                values = list(map(ops.cast, leaves(formula(ops, at)), combiner.dtypes))
            if count not in (0, 1):
                return ops.reduce(combiner, values, [t.at(at) if t else None for t in targets])
            for target, value in zip(targets, values):
                if target:
                    self.write(ops, target, at, value)

        self.loop(kept if count == 0 else sizes, trace)
        return targets

    def _new_result(self, example: torch.Tensor | None) -> View | None:
        if example is None:
            return None  # a gradient that nobody asked for
        buffer = self.program.buffer_like(self.node.name, example)
        repeats = any(n != 1 and stride == 0 for n, stride in zip(buffer.sizes, buffer.strides))
        if repeats and buffer.numel != 0:
            raise Unsupported("elements of its result share memory", expected=True)
        return buffer.whole


def axes_for(sizes: Sequence[Expr]) -> tuple[tuple[Axis, ...], Position]:
    """The axes of a loop over `sizes`, and the position. A size of one needs no axis."""
    axes: list[Axis] = []
    position = []
    for size in sizes:
        if size != 1:
            axes.append(Axis(axis_variable(len(axes)), size))
        position.append(ZERO if size == 1 else axes[-1].variable)
    return tuple(axes), tuple(position)


def position_dtype(count: Expr) -> torch.dtype:
    """Twice as many 32-bit positions fit in a vector."""
    return torch.int32 if count.is_Integer and count < 2**31 else torch.int64


def stays_in_buffer(view: View) -> bool:
    """Whether that is certain. Tracing does not check it for the strides that a user gives."""
    last = view.offset + dot([size - 1 for size in view.sizes], view.strides)
    bounds = view.offset, view.buffer.span - 1 - last, *view.strides
    return view.numel == 0 or all(map(is_nonnegative, bounds))


def replaced(items: Sequence[Any], dim: int, item: Any) -> tuple[Any, ...]:
    return (*items[:dim], item, *items[dim + 1 :])


def checked_index(
    ops: FoldingTracer, value: Value, size: Expr, wraps: bool, mask: Value | None = None
) -> Expr:
    """An index read from a tensor. Outside `[0, size)` it is reported, and 0 is used instead."""
    if not is_nonnegative(size - 1):
        raise Unsupported("it indexes a dimension that may be empty", expected=True)
    value, limit = ops.cast(value, torch.int64), ops.index_value(size)
    if wraps:
        value = ops.where(value < 0, value + limit, value)
    inside = (value >= 0) & (value < limit)
    ops.check(inside if mask is None else inside | ~mask, Fault.BAD_INDEX)
    return ops.as_index(ops.where(inside, value, 0), size)
