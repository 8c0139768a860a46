"""Records scalar operations as a `Body`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ..faults import Fault
from ..index import Expr, IndirectIndex, Variable, as_expr, substitute
from .body import Body, Combiner
from .buffer import Buffer, Element
from .dtypes import Number, convert, value_dtype
from .handler import OpsHandler
from .instruction import EFFECTS, Instruction, Origin
from .primitives import result_dtype

# One object for each sign, since a NaN in a tuple equals only itself.
_NANS = {1.0: (math.nan, "nan"), -1.0: (-math.nan, "-nan")}


def _operator(op: str, reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Value | Number) -> Value:
        return self.tracer.apply(op, *((*others, self) if reflected else (self, *others)))

    return method


class Value:
    """A scalar being traced. Python's operators work on it, but for `==` and `!=`."""

    __slots__ = ("dtype", "number", "tracer")

    def __init__(self, tracer: TracingOpsHandler, number: int, dtype: torch.dtype) -> None:
        self.tracer, self.number, self.dtype = tracer, number, dtype

    @property
    def definition(self) -> Instruction:
        return self.tracer.instructions[self.number]

    @property
    def operands(self) -> list[Value]:
        return [self.tracer.values[number] for number in self.definition.args]

    @property
    def constant(self) -> Number | None:
        """The value, if it is known while compiling."""
        return self.definition.attrs[0] if self.definition.op == "constant" else None

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth while compiling; use ops.where")

    def __repr__(self) -> str:
        return f"%{self.number}"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __neg__, __invert__ = _operator("neg"), _operator("not_")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")


class TracingOpsHandler(OpsHandler[Value]):
    """Records what it is given. An operation that was recorded before is not recorded again.

    A Python number among a primitive's operands takes the dtype of the others.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.values: list[Value] = []
        self.origin: Origin | None = None
        self._origins: list[Origin | None] = []
        self._known: dict[Instruction, Value] = {}
        self._params = 0

    def param(self, dtype: torch.dtype) -> Value:
        """Declares the body's next parameter."""
        self._params += 1
        return self._record("param", value_dtype(dtype), (), self._params)

    def finish(self, *results: Value, unused: Callable[[Instruction], bool] | None = None) -> Body:
        """The body so far, less what neither a result nor an effect needs.

        Effects for which `unused` holds are dropped too.
        """
        live = {value.number for value in results}
        for number in reversed(range(len(self.instructions))):
            instruction = self.instructions[number]
            if instruction.op in EFFECTS and not (unused and unused(instruction)):
                live.add(number)
            if number in live:
                live.update(instruction.inputs)
        params = [n for n, each in enumerate(self.instructions) if each.op == "param"]
        order = params + sorted(live.difference(params))
        renumbered = {old: new for new, old in enumerate(order)}
        code = order[len(params) :]
        renamed = {
            IndirectIndex.of(number): IndirectIndex.of(renumbered[number])
            for number in code
            if self.instructions[number].op == "as_index"
        }
        return Body(
            tuple(self.values[number].dtype for number in params),
            tuple(_renumbered(self.instructions[number], renumbered, renamed) for number in code),
            tuple(renumbered[value.number] for value in results),
            tuple(self._origins[number] for number in code),
        )

    def locate(self, origin: Origin | None) -> None:
        self.origin = origin

    def apply(self, op: str, *operands: Value | Number) -> Value:
        values = self._as_values(op, operands)
        return self._record(op, result_dtype(op, [value.dtype for value in values]), values)

    def constant(self, value: Number, dtype: torch.dtype) -> Value:
        value = convert(value, dtype)
        attrs = _NANS[math.copysign(1, value)] if value != value else (value, repr(value))
        return self._record("constant", value_dtype(dtype), (), *attrs)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self._record("cast", value_dtype(dtype), [value], dtype)

    def bitcast(self, value: Value, dtype: torch.dtype, source: torch.dtype) -> Value:
        return self._record("bitcast", value_dtype(dtype), [value], dtype, source)

    def index_value(self, index: Expr | int, dtype: torch.dtype = torch.int64) -> Value:
        return self._record("index_value", value_dtype(dtype), (), as_expr(index))

    def nonnegative(self, index: Expr) -> Value:
        return self._record("nonnegative", torch.bool, (), index)

    def as_index(self, value: Value, size: Expr) -> Expr:
        return IndirectIndex.of(self._record("as_index", None, [value], size).number)

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        masks = [] if mask is None else [mask]
        return self._record("load", value_dtype(buffer.dtype), masks, Element(buffer, index))

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Value | None = None) -> None:
        masks = [] if mask is None else [mask]
        self._record("store", None, [value, *masks], Element(buffer, index))

    def check(self, holds: Value, fault: Fault) -> None:
        self._record("check", None, [holds], fault)

    def reduce(
        self, combiner: Combiner, values: Sequence[Value], targets: Sequence[Element | None]
    ) -> None:
        self._record("reduce", None, values, combiner, *targets)

    def scan(
        self,
        combiner: Combiner,
        axis: Variable,
        values: Sequence[Value],
        captures: Sequence[Value] = (),
    ) -> tuple[Value, ...]:
        scan = self._record("scan", None, [*values, *captures], combiner, axis)
        return tuple(self._record("part", t, [scan], k) for k, t in enumerate(combiner.dtypes))

    def _as_values(self, op: str, operands: Sequence[Value | Number]) -> list[Value]:
        alike = operands[1:] if op == "where" else operands
        dtype = next((each.dtype for each in alike if isinstance(each, Value)), None)
        if dtype is None:
            raise TypeError(f"{op} needs a traced operand to take its dtype from")
        return [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]

    def _record(self, op: str, dtype: Any, args: Sequence[Value], *attrs: Any) -> Value:
        instruction = Instruction(op, dtype, tuple([value.number for value in args]), attrs)
        value = self._known.get(instruction)
        if value is None:
            value = self._known[instruction] = Value(self, len(self.instructions), dtype)
            self.instructions.append(instruction)
            self.values.append(value)
            self._origins.append(self.origin)
        return value


def _renumbered(
    instruction: Instruction, numbers: dict[int, int], variables: dict[Variable, Variable]
) -> Instruction:
    def renamed(attr: Any) -> Any:
        if isinstance(attr, Element):
            return Element(attr.buffer, substitute(attr.offset, variables))
        return substitute(attr, variables) if isinstance(attr, sympy.Expr) else attr

    op, dtype, args, attrs = instruction
    attrs = tuple(map(renamed, attrs)) if variables else attrs
    return Instruction(op, dtype, tuple([numbers[arg] for arg in args]), attrs)
