"""The meaning of a `Body`: each value is a tensor that holds it at every point of the loop."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from ..errors import InternalError
from ..index import Expr, FloorDiv, Max, Min, Mod, Variable, variables
from .body import Combiner
from .buffer import Buffer, Element, span_of
from .dtypes import Number, value_dtype
from .faults import Fault
from .handler import OpsHandler
from .primitives import PRIMITIVES

_INDEX_OPERATIONS: dict[type, Any] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    Min: torch.minimum,
    Max: torch.maximum,
}


class Evaluator(OpsHandler[Tensor]):
    """Computes with tensors. `memory` holds a tensor for each buffer, laid out as it says.

    With no axes it is a plain elementwise interpreter: `body.replay(Evaluator(), x, y)`.
    """

    def __init__(
        self,
        axes: Sequence[tuple[Variable, int]] = (),
        memory: Mapping[Buffer, Tensor] | None = None,
        sizes: Mapping[sympy.Symbol, int] | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.axes = [variable for variable, _ in axes]
        self.shape = [size for _, size in axes]
        self.memory, self.device = memory or {}, device
        self.faults = 0
        self.bound = {s: torch.tensor(n, device=device) for s, n in (sizes or {}).items()}
        for dim, (variable, size) in enumerate(axes):
            trailing = [1] * (len(axes) - dim - 1)
            self.bound[variable] = torch.arange(size, device=device).view(size, *trailing)

    def index(self, index: Expr) -> Tensor:
        if index.is_Integer:
            return torch.tensor(int(index), device=self.device)
        if index.is_Symbol:
            return self.bound[index]
        return functools.reduce(_INDEX_OPERATIONS[type(index)], map(self.index, index.args))

    def apply(self, op: str, *operands: Tensor) -> Tensor:
        return PRIMITIVES[op].meaning(*operands)

    def constant(self, value: Number, dtype: torch.dtype) -> Tensor:
        return torch.tensor(value, dtype=dtype, device=self.device)

    def cast(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        return value.to(dtype).to(value_dtype(dtype))

    def bitcast(self, value: Tensor, dtype: torch.dtype, source: torch.dtype) -> Tensor:
        return value.to(source).view(dtype).to(value_dtype(dtype))

    def index_value(self, index: Expr, dtype: torch.dtype) -> Tensor:
        return self.index(index).to(dtype)

    def nonnegative(self, index: Expr) -> Tensor:
        return self.index(index) >= 0

    def as_index(self, value: Tensor, size: Expr) -> Expr:
        variable = Variable(f"read{len(self.bound)}")
        self.bound[variable] = value
        return variable

    def load(self, buffer: Buffer, index: Expr, mask: Tensor | None = None) -> Tensor:
        offsets, live = torch.broadcast_tensors(self.index(index), self._or_true(mask))
        loaded = offsets.new_zeros(offsets.shape, dtype=buffer.dtype)
        loaded[live] = self._flat(buffer, offsets[live])[offsets[live]]
        return loaded.to(value_dtype(buffer.dtype))

    def store(self, buffer: Buffer, index: Expr, value: Tensor, mask: Tensor | None = None) -> None:
        parts = self.index(index), value, self._or_true(mask)
        offsets, value, live = torch.broadcast_tensors(*parts)
        self._flat(buffer, offsets[live])[offsets[live]] = value[live].to(buffer.dtype)

    def check(self, holds: Tensor, fault: Fault) -> None:
        if all(self.shape) and not holds.all():
            self.faults |= fault

    def reduce(
        self, combiner: Combiner, values: Sequence[Tensor], targets: Sequence[Element | None]
    ) -> None:
        assert combiner.identity is not None
        kept = variables(next(target for target in targets if target).offset)
        dims = [dim for dim, axis in enumerate(self.axes) if axis not in kept]
        shape = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        front = list(range(len(dims)))
        rows = [
            v.expand(self.shape).movedim(dims, front)[None].flatten(0, len(dims)) for v in values
        ]
        while len(rows[0]) != 1:
            if len(rows[0]) % 2 or not len(rows[0]):
                padding = [
                    r.new_full((1, *r.shape[1:]), x) for r, x in zip(rows, combiner.identity)
                ]
                rows = [torch.cat(pair) for pair in zip(rows, padding)]
            else:
                rows = self._combine(combiner, [r[0::2] for r in rows], [r[1::2] for r in rows])
        for row, target in zip(rows, targets):
            if target:
                self.store(*target, row.reshape(shape))

    def scan(
        self,
        combiner: Combiner,
        axis: Variable,
        values: Sequence[Tensor],
        captures: Sequence[Tensor] = (),
    ) -> tuple[Tensor, ...]:
        dim = self.axes.index(axis)
        rows = [value.expand(self.shape).movedim(dim, 0) for value in values]
        extra = [value.expand(self.shape).movedim(dim, 0)[:1] for value in captures]
        gap = 1
        while gap < self.shape[dim]:
            later = self._combine(
                combiner, [r[:-gap] for r in rows], [r[gap:] for r in rows], extra
            )
            rows = [torch.cat([row[:gap], rest]) for row, rest in zip(rows, later)]
            gap *= 2
        return tuple(row.movedim(0, dim) for row in rows)

    def _combine(
        self,
        combiner: Combiner,
        left: list[Tensor],
        right: list[Tensor],
        captures: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        results = combiner.body.replay(self, *left, *right, *captures)
        return [result.expand(left[0].shape) for result in results]

    def _or_true(self, mask: Tensor | None) -> Tensor:
        return self.constant(True, torch.bool) if mask is None else mask

    def _flat(self, buffer: Buffer, offsets: Tensor) -> Tensor:
        tensor = self.memory[buffer]
        span = span_of(tensor.shape, tensor.stride())
        if ((offsets < 0) | (offsets >= span)).any():
            raise InternalError(f"an access lies outside the {span} elements of {buffer.name}")
        return tensor.as_strided((span,), (1,))


class Accumulator(Evaluator):
    """For a loop that accumulates: it takes its `target` for zeros, and adds what it stores."""

    def __init__(self, target: Buffer, *args: Any) -> None:
        super().__init__(*args)
        self._target = target

    def load(self, buffer: Buffer, index: Expr, mask: Tensor | None = None) -> Tensor:
        loaded = super().load(buffer, index, mask)
        return torch.zeros_like(loaded) if buffer == self._target else loaded

    def store(self, buffer: Buffer, index: Expr, value: Tensor, mask: Tensor | None = None) -> None:
        assert mask is None
        offsets, terms = (each.expand(self.shape).flatten() for each in (self.index(index), value))
        self._flat(buffer, offsets).index_add_(0, offsets, terms.to(buffer.dtype))
