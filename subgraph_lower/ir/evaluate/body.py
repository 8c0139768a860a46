"""The meaning of a `Body`: each value is a tensor that holds it at every point of the loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import sympy
import torch
from torch import Tensor

from ...errors import InternalError
from ...faults import Fault
from ...index import Expr, Variable, as_expr
from ..buffer import Buffer, span_of
from ..dtypes import Number, value_dtype
from ..handler import OpsHandler
from ..level import Level
from ..loops import Axis
from ..primitives import PRIMITIVES
from ..trips import Trips


class Evaluator(OpsHandler[Tensor]):
    """Computes with tensors. `memory` holds a tensor for each buffer, laid out as it says.

    With no axes it is a plain elementwise interpreter: `body.replay(Evaluator(), x, y)`.
    """

    def __init__(
        self,
        axes: Sequence[tuple[Variable, int] | Level] = (),
        memory: Mapping[Buffer, Tensor] | None = None,
        sizes: Mapping[sympy.Symbol, int] | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.memory, self.device = memory or {}, device
        self.faults = 0
        levels = [
            x if isinstance(x, Level) else Level.over(Axis(x[0], as_expr(x[1]))) for x in axes
        ]
        self.trips = Trips(levels, sizes or {}, device)
        self.shape, self.bound, self.index = self.trips.shape, self.trips.bound, self.trips.index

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

    def _or_true(self, mask: Tensor | None) -> Tensor:
        return self.constant(True, torch.bool) if mask is None else mask

    def _flat(self, buffer: Buffer, offsets: Tensor) -> Tensor:
        tensor = self.memory[buffer]
        span = span_of(tensor.shape, tensor.stride())
        if ((offsets < 0) | (offsets >= span)).any():
            raise InternalError(f"an access lies outside the {span} elements of {buffer.name}")
        return tensor.as_strided((span,), (1,))
