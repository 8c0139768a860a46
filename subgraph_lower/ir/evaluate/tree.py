"""The meaning of a loop tree, scheduled or not. Only sequential levels go trip by trip."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor

from ...errors import InternalError
from ...faults import Fault, raise_fault
from ...index import Expr, Variable, substitute
from ..body import Combiner
from ..buffer import Buffer, Element
from ..dtypes import value_dtype
from ..instruction import Instruction
from ..level import THREAD_COUNT, Level, Mark
from ..loops import Loop
from ..tree import Leaf, Nest
from ..trips import Trips
from .body import Evaluator

_THREADS = 3  # few sizes are distributed out evenly among these


class _Local(NamedTuple):
    """A copy of a local for each trip of the scheduled levels around it."""

    depth: int
    dims: list[int]
    span: int
    values: Tensor
    is_written: Tensor


class _Scope(NamedTuple):
    path: tuple[Level, ...]
    sizes: Mapping[sympy.Symbol, int]
    locals: Mapping[Buffer, _Local]


def run_tree(
    tree: Nest, memory: Mapping[Buffer, Tensor], sizes: Mapping[sympy.Symbol, int]
) -> None:
    """`memory` has a tensor for each buffer that the tree reads or writes."""
    _TreeRun(memory, tree.device).nest(tree, 0, _Scope((), {THREAD_COUNT: _THREADS, **sizes}, {}))


class _TreeRun:
    def __init__(self, memory: Mapping[Buffer, Tensor], device: torch.device) -> None:
        self.memory, self.device = memory, device

    def nest(self, nest: Nest, done: int, scope: _Scope) -> None:
        """Runs what lies under the first `done` levels."""
        if not done and nest.unit and nest.unit.variants:
            scope = scope._replace(sizes={**scope.sizes, **dict(nest.unit.variants[0].constants)})
        if done == len(nest.levels):
            return self._trip(nest, scope)
        level = nest.levels[done]
        inner = scope._replace(path=(*scope.path, level))
        if level.mark is not Mark.SEQUENTIAL:
            return self.nest(nest, done + 1, inner)
        for trip in range(*(int(substitute(each, scope.sizes)) for each in level.bounds[:3])):
            if level.condition and not self._is_true(level.condition, scope):
                break
            self.nest(nest, done + 1, inner._replace(sizes={**scope.sizes, level.variable: trip}))

    def _is_true(self, flag: Element, scope: _Scope) -> bool:
        ops = _LeafEvaluator(self, scope)
        return bool((ops.load(*flag) & ops.live).any())

    def _trip(self, nest: Nest, scope: _Scope) -> None:
        fresh = {buffer: self._allocate(buffer, scope) for buffer in nest.locals}
        scope = scope._replace(locals={**scope.locals, **fresh})
        for child in nest.children:
            if isinstance(child, Nest):
                self.nest(child, 0, scope)
            else:
                self._loop(child, scope)
        following = [scope.locals[carry.next].values.clone() for carry in nest.carries]
        for carry, values in zip(nest.carries, following):
            scope.locals[carry.current].values.copy_(values)

    def _allocate(self, buffer: Buffer, scope: _Scope) -> _Local:
        dims = [dim for dim, level in enumerate(scope.path) if level.mark is not Mark.FREE]
        shape = Trips(scope.path, scope.sizes).shape
        is_empty = any(substitute(size, scope.sizes) <= 0 for size in buffer.sizes)
        span = 0 if is_empty else int(substitute(buffer.span, scope.sizes))
        count = span * math.prod(shape[dim] for dim in dims)
        values = torch.zeros(count, dtype=buffer.dtype, device=self.device)
        return _Local(
            len(scope.path), dims, span, values, torch.zeros_like(values, dtype=torch.bool)
        )

    def _loop(self, loop: Loop, scope: _Scope) -> None:
        scope = scope._replace(path=scope.path + tuple(map(Level.over, loop.axes)))
        depths = {buffer: local.depth for buffer, local in scope.locals.items()}
        ops = _LeafEvaluator(self, scope, Leaf(loop, scope.path, depths))
        if all(ops.shape) or loop.body.having("reduce"):
            loop.body.replay(ops)
        if ops.faults:
            names = [buffer.name for buffer in loop.writes] or ["a check"]
            raise_fault(ops.faults, f"the loop that computes {names[0]}")


class _LeafEvaluator(Evaluator):
    """A loop that accumulates takes its target for zeros, and combines what it stores."""

    leaf: Leaf

    def __init__(self, run: _TreeRun, scope: _Scope, leaf: Leaf | None = None) -> None:
        super().__init__(scope.path, run.memory, scope.sizes, run.device)
        self._locals, self.live = scope.locals, self.trips.live()
        self._sums = leaf.loop.writes[0] if leaf and leaf.loop.accumulates else None
        if leaf:
            self.leaf = leaf

    def load(self, buffer: Buffer, index: Expr, mask: Tensor | None = None) -> Tensor:
        values, offsets, live = self._place(buffer, index, self.live & self._or_true(mask))
        local = self._locals.get(buffer)
        if local and not local.is_written[offsets[live]].all():
            raise InternalError(f"an element of {buffer.name} is read before it is written")
        loaded = offsets.new_zeros(offsets.shape, dtype=buffer.dtype)
        if buffer != self._sums:
            loaded[live] = values[offsets[live]]
        return loaded.to(value_dtype(buffer.dtype))

    def store(self, buffer: Buffer, index: Expr, value: Tensor, mask: Tensor | None = None) -> None:
        live = self.live & self._or_true(mask)
        self._write(buffer, index, value, live.expand(self.shape) if self._sums else live)

    def check(self, holds: Tensor, fault: Fault) -> None:
        super().check(holds | ~self.live, fault)

    def reduce(
        self, combiner: Combiner, values: Sequence[Tensor], targets: Sequence[Element | None]
    ) -> None:
        assert combiner.identity is not None
        dims = self.leaf.folded(Instruction("reduce", None, (), (combiner, *targets)))
        fills = [self.constant(*each) for each in zip(combiner.identity, combiner.dtypes)]
        rows = [self._rows(torch.where(self.live, *each), dims) for each in zip(values, fills)]
        while len(rows[0]) != 1:
            if len(rows[0]) % 2 or not len(rows[0]):
                rows = [torch.cat([r, x.expand(1, *r.shape[1:])]) for r, x in zip(rows, fills)]
            else:
                rows = self._combine(combiner, [r[0::2] for r in rows], [r[1::2] for r in rows])
        shape = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        for row, target in zip(rows, targets):
            if target:
                self._write(*target, row.reshape(shape), self.trips.live(ignoring=dims))

    def scan(
        self,
        combiner: Combiner,
        axis: Variable,
        values: Sequence[Tensor],
        captures: Sequence[Tensor] = (),
    ) -> tuple[Tensor, ...]:
        """Trips that do not happen come after all that do, so they spoil nothing."""
        dims = self.leaf.folded(Instruction("scan", None, (), (combiner, axis)))
        rows = [self._rows(value, dims) for value in values]
        extra = [self._rows(value, dims)[:1] for value in captures]
        live, live_rows = self.live, self._rows(self.live, dims)
        gap = 1
        while gap < len(live_rows):
            self.live = live_rows[gap:]
            later = self._combine(
                combiner, [r[:-gap] for r in rows], [r[gap:] for r in rows], extra
            )
            rows = [torch.cat([row[:gap], rest]) for row, rest in zip(rows, later)]
            gap *= 2
        self.live = live
        unfolded = lambda row: row.reshape([*(self.shape[dim] for dim in dims), *row.shape[1:]])
        return tuple(unfolded(row).movedim(list(range(len(dims))), dims) for row in rows)

    def _rows(self, value: Tensor, dims: list[int]) -> Tensor:
        """With these dimensions as one, in front."""
        moved = value.expand(self.shape).movedim(dims, list(range(len(dims))))
        return moved[None].flatten(0, len(dims))

    def _combine(
        self,
        combiner: Combiner,
        left: list[Tensor],
        right: list[Tensor],
        captures: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        results = combiner.body.replay(self, *left, *right, *captures)
        return [result.expand(left[0].shape) for result in results]

    def _write(self, buffer: Buffer, index: Expr, value: Tensor, live: Tensor) -> None:
        value, live = torch.broadcast_tensors(value, live)
        values, offsets, live = self._place(buffer, index, live)
        offsets, stored = offsets[live], value.expand(live.shape)[live].to(buffer.dtype)
        if buffer == self._sums and self.leaf.loop.keeps_greatest:
            values.scatter_reduce_(0, offsets, stored, "amax")
        elif buffer == self._sums:
            values.index_add_(0, offsets, stored)
        else:
            values[offsets] = stored
        if local := self._locals.get(buffer):
            local.is_written[offsets] = True

    def _place(self, buffer: Buffer, index: Expr, live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The flat memory, and offsets into it with a mask of the same shape."""
        local = self._locals.get(buffer)
        copy = self.trips.number(local.dims if local else ())
        offsets, copy, live = torch.broadcast_tensors(self.index(index), copy, live)
        if not local:
            return self._flat(buffer, offsets[live]), offsets, live
        if ((offsets[live] < 0) | (offsets[live] >= local.span)).any():
            raise InternalError(
                f"an access lies outside the {local.span} elements of {buffer.name}"
            )
        return local.values, copy * local.span + offsets, live
