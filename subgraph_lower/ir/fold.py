"""A tracer that simplifies as it records. Every rewrite here is exact, NaN and -0.0 included."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from ..faults import Fault
from ..index import (
    Expr,
    FloorDiv,
    Max,
    Min,
    Ranges,
    Variable,
    always_nonnegative,
    always_within,
    as_expr,
    bounds,
    largest_magnitude,
    narrowed,
    ranges_of,
    simplify,
    symbols,
)
from .body import Combiner
from .buffer import Buffer, Element
from .dtypes import Number, value_dtype
from .trace import TracingOpsHandler, Value

_LARGEST_SIZE = 2**40
_POSITION_LIMITS = {torch.int64: 2**60, torch.int32: 2**31}
_WIDENED = torch.int32, torch.int64
_AS_NONNEGATIVE = {
    "ge": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
    "le": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
}
_ON_INDICES: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "floordiv": FloorDiv,
    "minimum": Min,
    "maximum": Max,
}


class FoldingTracer(TracingOpsHandler):
    """Simplifies indices with the ranges of the loop's axes, and folds what becomes constant.

    Integer arithmetic on positions (`arange`, a causal mask) turns into index arithmetic, where
    passes can reason about it and emitters can keep it out of 64-bit vector lanes.
    """

    def __init__(self, axes: Iterable[tuple[Variable, Expr]] = ()) -> None:
        super().__init__()
        self.ranges = ranges_of(axes)

    def ranges_under(self, mask: Value | None) -> Ranges:
        """The ranges of the variables wherever `mask` is true."""
        facts, pending = [], [] if mask is None else [mask]
        while pending:
            value = pending.pop()
            if value.definition.op == "and_":
                pending += value.operands
            elif value.definition.op == "nonnegative":
                facts.append(value.definition.attrs[0])
        return narrowed(self.ranges, facts) if facts else self.ranges

    def within(self, index: Expr, start: Expr | int, end: Expr) -> Value:
        """`start <= index < end`."""
        return self.nonnegative(index - start) & self.nonnegative(end - 1 - index)

    def apply(self, op: str, *operands: Value | Number) -> Value:
        values = self._as_values(op, operands)
        folded = self._fold_logic(op, values)
        if folded is None and values[0].dtype in _POSITION_LIMITS:
            folded = self._fold_positions(op, values)
        if folded is None and op in ("mul", "div") and values[1].constant == 1:
            folded = values[0]
        return super().apply(op, *values) if folded is None else folded

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        op, _, _, attrs = value.definition
        if op == "constant":
            return self.constant(attrs[0], dtype)
        exact = value.dtype == torch.int64 or self._position(value) is not None
        if op == "index_value" and exact and dtype == value_dtype(dtype):
            return self.index_value(attrs[0], dtype)
        if op == "cast" and (value.operands[0].dtype, *attrs) == (dtype, torch.int64) == _WIDENED:
            return value.operands[0]
        # A load of half precision is not yet rounded, since a pass may put its formula there.
        if op == "cast" and attrs[0] == dtype:
            return value
        return super().cast(value, dtype)

    def index_value(self, index: Expr | int, dtype: torch.dtype = torch.int64) -> Value:
        index = simplify(index, self.ranges)
        if index.is_Integer:
            return self.constant(int(index), dtype)
        if dtype == torch.bool:
            return self.ne(self.index_value(index), 0)
        return super().index_value(index, dtype)

    def nonnegative(self, index: Expr) -> Value:
        index = simplify(index, self.ranges)
        if always_nonnegative(index, self.ranges):
            return self.constant(True, torch.bool)
        if always_nonnegative(-1 - index, self.ranges):
            return self.constant(False, torch.bool)
        return super().nonnegative(index)

    def as_index(self, value: Value, size: Expr) -> Expr:
        index = self._position(value)
        if index is not None and always_within(index, size, self.ranges):
            return index
        variable = super().as_index(value, size)
        self.ranges |= ranges_of([(variable, size)])
        return variable

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        if mask is not None and mask.constant is False:
            return self.constant(0, buffer.dtype)
        mask = None if mask is None or mask.constant else mask
        return super().load(buffer, simplify(index, self.ranges_under(mask)), mask)

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Value | None = None) -> None:
        if mask is None or mask.constant is not False:
            mask = None if mask is None or mask.constant else mask
            super().store(buffer, simplify(index, self.ranges), value, mask)

    def check(self, holds: Value, fault: Fault) -> None:
        if not holds.constant:
            super().check(holds, fault)

    def reduce(
        self, combiner: Combiner, values: Sequence[Value], targets: Sequence[Element | None]
    ) -> None:
        tidy = [t and Element(t.buffer, simplify(t.offset, self.ranges)) for t in targets]
        super().reduce(combiner, values, tidy)

    def _fold_logic(self, op: str, values: list[Value]) -> Value | None:
        first = values[0]
        if first.dtype != torch.bool:
            return None
        if op == "where":
            if first.constant is not None or values[1] is values[2]:
                return values[1] if first.constant else values[2]
        elif op == "not_":
            if first.constant is not None:
                return self.constant(not first.constant, torch.bool)
            if first.definition.op == "nonnegative":
                return self.nonnegative(-1 - first.definition.attrs[0])
        elif op in ("and_", "or_"):
            for one, other in (values, values[::-1]):
                if one.constant is not None or one is other:
                    return other if one.constant == (op == "and_") else one
        return None

    def _fold_positions(self, op: str, values: list[Value]) -> Value | None:
        indices = [self._position(value) for value in values]
        if any(index is None for index in indices):
            return None
        if op in _AS_NONNEGATIVE:
            return self.nonnegative(_AS_NONNEGATIVE[op](*indices))
        if op in ("eq", "ne"):
            equal = self.ge(*values) & self.le(*values)
            return equal if op == "eq" else ~equal
        divisor = values[-1].constant
        if op in _ON_INDICES and (op != "floordiv" or (divisor is not None and divisor > 0)):
            index = simplify(_ON_INDICES[op](*indices), self.ranges)
            if self._cannot_overflow(index, values[0].dtype):
                return self.index_value(index, values[0].dtype)
        return None

    def _position(self, value: Value) -> Expr | None:
        """The index that an integer value is equal to, if there is one."""
        op, _, _, attrs = value.definition
        if op in ("index_value", "constant") and value.dtype in _POSITION_LIMITS:
            index = as_expr(attrs[0])
            return index if self._cannot_overflow(index, value.dtype) else None
        return None

    def _cannot_overflow(self, index: Expr, dtype: torch.dtype) -> bool:
        """Indices are reasoned about as true integers, while values wrap."""
        for end in bounds(index, self.ranges):
            # A symbol that is not known to be a size may be any integer that the user passed.
            if end is None or not all(s.is_nonnegative for s in symbols(end)):
                return False
            if largest_magnitude(end, _LARGEST_SIZE) >= _POSITION_LIMITS[dtype]:
                return False
        return True
