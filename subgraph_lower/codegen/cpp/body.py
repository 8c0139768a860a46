"""Prints a `Body` as C++ statements over scalars and `Vec`s."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ...index import (
    ZERO,
    Expr,
    Ranges,
    Variable,
    fits_32_bits,
    from_linear,
    linear,
    ranges_of,
    stride_of,
    variables,
)
from ...ir import PRIMITIVES, Body, Buffer, Element, Fault, OpsHandler, Origin
from ...ir.dtypes import Number, value_dtype
from ...ir.primitives import ELEMENTARY, SPECIAL
from ..source import Writer
from .spelling import LaneSpeller, ScalarSpeller, is_narrow, literal, storage_type, value_type

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and_": "&", "or_": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_MAY_OVERFLOW = {"add", "sub", "mul", "neg", "abs", "not_", "shl", "floordiv", "truncdiv", "gcd"}
_FAULTS = {
    Fault.BAD_INDEX: "sl::kBadIndex",
    Fault.ZERO_DIVISION: "sl::kZeroDivision",
    Fault.BAD_DISTRIBUTION: "sl::kBadDistribution",
    Fault.BAD_PROBABILITY: "sl::kBadProbability",
    Fault.SINGULAR: "sl::kSingular",
    Fault.NOT_POSITIVE_DEFINITE: "sl::kNotPositiveDefinite",
}


class Operand(NamedTuple):
    """A name or a literal. What is the same in every lane stays a scalar."""

    text: str
    dtype: torch.dtype
    is_vector: bool = False


def headers_for(bodies: Iterable[Body]) -> list[str]:
    """Parsing a header takes time, so only those in use are included."""
    bodies = list(bodies)
    bodies += [fold.attrs[0].body for body in bodies for fold in body.having("reduce", "scan")]
    ops = {instruction.op for body in bodies for instruction in body.instructions}
    groups = {"vmath.h": ELEMENTARY, "special.h": SPECIAL}
    return ["kernel.h", *(header for header, group in groups.items() if not ops.isdisjoint(group))]


class BodyPrinter(OpsHandler[Operand]):
    """Lane `k` computes the iteration at `lane_axis + k`. Only the first `live` lanes are real.

    `address` gives the pointer and the offset that an element is found at. Failed checks are
    ORed into an `int faults` that the surrounding code declares.
    """

    def __init__(
        self,
        out: Writer,
        address: Callable[[Element], tuple[str, Expr]],
        ranges: Ranges = frozenset(),
        lane_axis: Variable | None = None,
        lanes: int | str = 1,
        live: str | None = None,
    ) -> None:
        self.out, self.address, self.ranges = out, address, ranges
        self.lane_axis, self.lanes, self.live = lane_axis, lanes, live or str(lanes)
        self.guard: str | None = None  # a further mask on the lanes whose checks count
        self.streamed: frozenset[Buffer] = frozenset()
        self.spell = ScalarSpeller(lambda: self.ranges)
        self._lane_indices: dict[Variable, str] = {}

    def type_of(self, dtype: torch.dtype, is_vector: bool) -> str:
        return f"Vec<{value_type(dtype)}, {self.lanes}>" if is_vector else value_type(dtype)

    def vector(self, operand: Operand) -> str:
        if operand.is_vector:
            return operand.text
        return f"{self.type_of(operand.dtype, True)}({operand.text})"

    def define(self, text: str, dtype: torch.dtype, is_vector: bool, const: bool = True) -> Operand:
        name = self.out.value_name()
        self.out.line(f"{'const ' * const}{self.type_of(dtype, is_vector)} {name} = {text};")
        return Operand(name, dtype, is_vector)

    def locate(self, origin: Origin | None) -> None:
        self.out.origin = origin or self.out.origin

    def apply(self, op: str, *operands: Operand) -> Operand:
        dtype, is_vector = operands[-1].dtype, any(each.is_vector for each in operands)
        texts = [self.vector(each) if is_vector else each.text for each in operands]
        if op in _INFIX:
            text = f"{operands[0].text} {_INFIX[op]} {operands[1].text}"
        elif op in ("neg", "not_"):
            text = f"{'-' if op == 'neg' else '!' if dtype == torch.bool else '~'}({texts[0]})"
        elif op == "where" and not operands[0].is_vector:
            text = f"{operands[0].text} ? {texts[1]} : {texts[2]}"
        else:
            text = f"sl::{op}({', '.join(texts)})"
        if is_narrow(dtype) and op in _MAY_OVERFLOW:
            text = f"sl::cast<{storage_type(dtype)}>({text})"
        return self.define(text, torch.bool if PRIMITIVES[op].compares else dtype, is_vector)

    def constant(self, value: Number, dtype: torch.dtype) -> Operand:
        return Operand(literal(value, dtype), dtype)

    def cast(self, value: Operand, dtype: torch.dtype) -> Operand:
        if value.dtype == dtype:
            return value
        text = f"sl::cast<{storage_type(dtype)}>({value.text})"
        return self.define(text, value_dtype(dtype), value.is_vector)

    def bitcast(self, value: Operand, dtype: torch.dtype, source: torch.dtype) -> Operand:
        text = f"sl::bitcast<{storage_type(dtype)}, {storage_type(source)}>({value.text})"
        return self.define(text, value_dtype(dtype), value.is_vector)

    def index_value(self, index: Expr, dtype: torch.dtype) -> Operand:
        is_vector = self._varies(index)
        if is_vector:
            text, kind = self._by_lane(index, wraps=dtype == torch.int32)
        else:
            text, kind = f"i64({self.spell(index)})", "i64"
        if kind != storage_type(dtype):
            text = f"sl::cast<{storage_type(dtype)}>({text})"
        return self.define(text, dtype, is_vector)

    def nonnegative(self, index: Expr) -> Operand:
        stride = self._lane_stride(index)
        if stride == 0:
            return self.define(f"{self.spell(index)} >= 0", torch.bool, False)
        if stride is not None and stride.is_Integer and abs(stride) < 1 << 20:
            text = f"sl::nonnegative<{self.lanes}>({self.spell(index)}, {stride})"
        else:
            text = f"{self._by_lane(index)[0]} >= 0"
        return self.define(text, torch.bool, True)

    def as_index(self, value: Operand, size: Expr) -> Expr:
        variable = Variable(self.define(value.text, torch.int64, value.is_vector).text)
        self.ranges |= ranges_of([(variable, size)])
        if value.is_vector:
            self._lane_indices[variable] = variable.name
        return variable

    def load(self, buffer: Buffer, index: Expr, mask: Operand | None = None) -> Operand:
        pointer, index = self.address(Element(buffer, index))
        dtype = value_dtype(buffer.dtype)
        if not self._varies(index):
            condition = "" if mask is None else f", {self._any_lane(mask)}"
            return self.define(f"sl::load({self._at(pointer, index)}{condition})", dtype, False)
        suffix, place = self._access(pointer, index)
        lane_mask = f", {mask.text}" if mask and mask.is_vector else ""
        name = "gather" if suffix is None else f"load{suffix}"
        text = f"sl::{name}<{self.lanes}>({place}, {self.live}{lane_mask})"
        if mask and not mask.is_vector:
            text = f"{mask.text} ? {text} : {self.vector(self.constant(0, dtype))}"
        return self.define(text, dtype, True)

    def store(
        self, buffer: Buffer, index: Expr, value: Operand, mask: Operand | None = None
    ) -> None:
        pointer, index = self.address(Element(buffer, index))
        if not (self._varies(index) or value.is_vector or (mask and mask.is_vector)):
            condition = f", {mask.text}" if mask else ""
            return self.out.line(f"sl::store({self._at(pointer, index)}, {value.text}{condition});")
        suffix, place = self._access(pointer, index)
        if suffix == "" and buffer in self.streamed and not mask:
            suffix = "_streaming"
        name = "scatter" if suffix is None else f"store{suffix}"
        lane_mask = f", {self.vector(mask)}" if mask else ""
        self.out.line(f"sl::{name}({place}, {self.vector(value)}, {self.live}{lane_mask});")

    def check(self, holds: Operand, fault: Fault) -> None:
        fails = holds._replace(text=f"!{holds.text}")
        if self.guard:
            fails = Operand(f"{self.vector(fails)} & {self.guard}", torch.bool, True)
        self.out.line(f"if ({self._any_lane(fails)}) faults |= {_FAULTS[fault]};")

    def _any_lane(self, mask: Operand) -> str:
        if not mask.is_vector:
            return mask.text
        if self.live == str(self.lanes):
            return f"sl::any({mask.text})"
        return f"sl::any({mask.text} & sl::first_lanes<{self.lanes}>({self.live}))"

    def _varies(self, index: Expr) -> bool:
        return any(v == self.lane_axis or v in self._lane_indices for v in variables(index))

    def _lane_stride(self, index: Expr) -> Expr | None:
        if not self._lane_indices.keys().isdisjoint(variables(index)):
            return None
        return ZERO if self.lane_axis is None else stride_of(index, self.lane_axis)

    def _at(self, pointer: str, offset: Expr) -> str:
        text = self.spell(offset)
        if offset == 0:
            return pointer
        return f"{pointer} + ({text})" if offset.is_Add or text[0] == "-" else f"{pointer} + {text}"

    def _access(self, pointer: str, index: Expr) -> tuple[str | None, str]:
        """The kind of vector access, None for a gather, and the arguments that say where."""
        stride = self._lane_stride(index)
        if stride in (1, -1):
            return "" if stride == 1 else "_reversed", self._at(pointer, index)
        if stride is not None:
            is_short = stride.is_Integer and 2 <= stride <= 8
            text = f"sl::Distance<{stride}>{{}}" if is_short else self.spell(stride)
            return "_strided", f"{self._at(pointer, index)}, {text}"
        varying = from_linear({a: c for a, c in linear(index).items() if self._varies(a)})
        return None, f"{self._at(pointer, index - varying)}, {self._by_lane(varying)[0]}"

    def _by_lane(self, index: Expr, wraps: bool = False) -> tuple[str, str]:
        """The index in each lane, and the type of those lanes: the narrower, the faster."""
        is_linear = self._lane_stride(index) is not None
        kind = "i32" if (wraps and is_linear) or fits_32_bits(index, self.ranges) else "i64"
        varying = {
            variable: name if kind == "i64" else f"sl::cast<i32>({name})"
            for variable, name in self._lane_indices.items()
        }
        if self.lane_axis is not None:
            varying[self.lane_axis] = f"(sl::iota<{kind}, {self.lanes}>() + {self.lane_axis})"
        speller = LaneSpeller(kind, self.lanes, varying)
        speller.names = self.spell.names
        return speller(index), kind
