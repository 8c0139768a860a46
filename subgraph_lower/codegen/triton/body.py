"""Prints a `Body` as Triton statements over tiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ...index import Expr, Ranges, Variable, fits_32_bits, ranges_of, variables
from ...ir import PRIMITIVES, Buffer, Fault, OpsHandler, Origin
from ...ir.dtypes import Number, value_dtype
from ...ir.loops import Hints
from .function import Function
from .spelling import IndexSpeller, converted, filled, from_memory, to_memory, type_name

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and_": "&", "or_": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_LIBDEVICE = """copysign floor ceil trunc exp exp2 expm1 log log2 log10 log1p tanh erf erfc sin cos
    tan asin acos atan sinh cosh asinh acosh atanh atan2 pow fmod hypot nextafter erfinv lgamma
    erfcx"""
_FUNCTIONS = {
    **{name: f"libdevice.{name}" for name in _LIBDEVICE.split()},
    **{name: f"sl.{name}" for name in ("truncdiv", "floordiv", "shl", "shr", "gcd")},
    **{name: f"tl.{name}" for name in ("abs", "fma", "where")},
    **{f"bessel_{name}": f"libdevice.{name}" for name in ("j0", "j1", "y0", "y1")},
    **{name: f"libdevice.cyl_bessel_{name}" for name in ("i0", "i1")},
    "round": "libdevice.rint",
    "exp_nonpositive": "libdevice.exp",
}


class Operand(NamedTuple):
    """A named value. Its extent is 1 along all but `axes`; with no axes it may be a scalar."""

    text: str
    dtype: torch.dtype
    axes: frozenset[Variable] = frozenset()


class Lanes(NamedTuple):
    """One dimension of a tile: its extent, and the name of its mask if it can pass the end."""

    block: str
    mask: str | None = None


class BodyPrinter(OpsHandler[Operand]):
    """`lanes` lists the tile's dimensions in order, each under the variable that runs along it.

    The surrounding code defines every variable under its own name, in the type `INDEX`: those in
    `lanes` as tensors of the tile's rank, and the others as scalars.
    """

    def __init__(
        self, function: Function, lanes: Mapping[Variable, Lanes], ranges: Ranges = frozenset()
    ) -> None:
        self.function, self.out = function, function.out
        self.lanes, self.ranges = lanes, ranges
        self.spell = IndexSpeller(function.note_size, lambda: self.ranges)
        self._spell_wide = IndexSpeller(function.note_size, lambda: self.ranges, is_wide=True)
        self.hints = Hints()
        self._indirect: dict[Variable, frozenset[Variable]] = {}

    def define(self, text: str, dtype: torch.dtype, axes: Iterable[Variable] = ()) -> Operand:
        name = self.out.value_name()
        self.out.line(f"{name} = {text}")
        return Operand(name, dtype, frozenset(axes))

    def axes_of(self, index: Expr) -> frozenset[Variable]:
        found = variables(index)
        indirect = (self._indirect[v] for v in found if v in self._indirect)
        return found.intersection(self.lanes).union(*indirect)

    def dimension(self, axis: Variable) -> int:
        return list(self.lanes).index(axis)

    def shape(self, axes: Iterable[Variable]) -> str:
        extents = (lanes.block if v in axes else "1" for v, lanes in self.lanes.items())
        return f"[{', '.join(extents)}]"

    def live(self, axes: Iterable[Variable], *others: Operand | None) -> str:
        """The condition for lanes that exist along `axes` and where `others` hold, if any."""
        masks = [lanes.mask for v, lanes in self.lanes.items() if v in axes and lanes.mask]
        return " & ".join([*masks, *(each.text for each in others if each)])

    def address(self, buffer: Buffer, index: Expr, axes: Iterable[Variable] | None = None) -> str:
        """Given `axes`, a tile of pointers that extends along them: Triton would not broadcast."""
        self.function.note_reach(index, self.ranges)
        text = self.function.pointer(buffer)
        if index != 0:
            text += f" + {self.spell.tight(index) if index.is_Add else self.spell(index)}"
        own = self.axes_of(index)
        missing = frozenset(axes or ()) - own
        if missing or (axes is not None and self.lanes and not own):
            text += f" + tl.full({self.shape(missing)}, 0, tl.int32)"
        return text

    def locate(self, origin: Origin | None) -> None:
        self.out.origin = origin or self.out.origin

    def apply(self, op: str, *operands: Operand) -> Operand:
        dtype, axes = operands[-1].dtype, _axes(*operands)
        text = self._primitive(op, dtype, [each.text for each in operands])
        return self.define(text, torch.bool if PRIMITIVES[op].compares else dtype, axes)

    def _primitive(self, op: str, dtype: torch.dtype, texts: list[str]) -> str:
        listed, is_single = ", ".join(texts), dtype == torch.float32
        self.function.may_loop |= op == "gcd"
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(texts)
        if op in _FUNCTIONS:
            return f"{_FUNCTIONS[op]}({listed})"
        match op:
            case "neg":  # Triton subtracts from zero, which gives 0.0 for -0.0
                return f"{listed} * -1.0" if dtype.is_floating_point else f"-{listed}"
            case "not_":
                return f"{listed} ^ 255" if dtype == torch.uint8 else f"~{listed}"
            case "div":  # the plain float32 forms of these two are approximate
                return f"tl.div_rn({listed})" if is_single else " / ".join(texts)
            case "sqrt":
                return f"tl.sqrt_rn({listed})" if is_single else f"tl.sqrt({listed})"
            case "maximum" | "minimum" if dtype == torch.bool:
                return (" | " if op == "maximum" else " & ").join(texts)
            case "maximum" | "minimum":
                return f"tl.{op}({listed}{', tl.PropagateNan.ALL' * dtype.is_floating_point})"
        self.function.libraries.add("special")
        self.function.may_loop = True
        if "chebyshev" in op or "hermite" in op:
            family, _, kind = op.removeprefix("shifted_").rpartition("_")
            x = f"{texts[0]} + {texts[0]} - 1" if op.startswith("shifted_") else texts[0]
            return f'special.{family}({x}, {texts[1]}, "{kind}")'
        return f"special.{op}({listed})"

    def constant(self, value: Number, dtype: torch.dtype) -> Operand:
        return self.define(filled(value, value_dtype(dtype)), value_dtype(dtype))

    def cast(self, value: Operand, dtype: torch.dtype) -> Operand:
        if value.dtype == dtype:
            return value
        text = converted(converted(value.text, value.dtype, dtype), dtype, value_dtype(dtype))
        return self.define(text, value_dtype(dtype), value.axes)

    def bitcast(self, value: Operand, dtype: torch.dtype, source: torch.dtype) -> Operand:
        kind = type_name(torch.uint8 if dtype == torch.bool else dtype)
        text = from_memory(f"{to_memory(value.text, source)}.to({kind}, bitcast=True)", dtype)
        return self.define(text, value_dtype(dtype), value.axes)

    def index_value(self, index: Expr, dtype: torch.dtype) -> Operand:
        spell = self.spell if fits_32_bits(index, self.ranges) else self._spell_wide
        # In Triton's interpreter a loop's variable is a Python int, which has no `.to`.
        text = f"tl.cast({spell.typed(index)}, {type_name(dtype)})"
        return self.define(text, dtype, self.axes_of(index))

    def nonnegative(self, index: Expr) -> Operand:
        self.function.note_reach(index, self.ranges)
        return self.define(f"{self.spell.typed(index)} >= 0", torch.bool, self.axes_of(index))

    def as_index(self, value: Operand, size: Expr) -> Expr:
        self.function.note_reach(size)
        variable = Variable(self.define(f"{value.text}.to(INDEX)", torch.int64).text)
        self.ranges |= ranges_of([(variable, size)])
        self._indirect[variable] = value.axes
        return variable

    def load(self, buffer: Buffer, index: Expr, mask: Operand | None = None) -> Operand:
        axes = self.axes_of(index) | _axes(mask)
        policy = "last" if buffer in self.hints.kept else "first" * (buffer in self.hints.streamed)
        place, evicts = (
            self.address(buffer, index, mask and axes),
            f'eviction_policy="evict_{policy}"',
        )
        text = _call("tl.load", place, self.live(axes, mask), evicts * bool(policy))
        return self.define(from_memory(text, buffer.dtype), value_dtype(buffer.dtype), axes)

    def store(
        self, buffer: Buffer, index: Expr, value: Operand, mask: Operand | None = None
    ) -> None:
        axes = self.axes_of(index) | _axes(value, mask)
        self.function.pointer(buffer, is_written=True)
        place, stored = self.address(buffer, index, axes), to_memory(value.text, buffer.dtype)
        self.out.line(_call("tl.store", place, stored, self.live(axes, mask)))

    def check(self, holds: Operand, fault: Fault) -> None:
        fails = self.live(holds.axes, holds._replace(text=f"~{holds.text}"))
        word = self.function.fault_word()
        self.out.line(f"sl.report({word}, {fails}, {int(fault)})  # {fault.name}")


def _axes(*operands: Operand | None) -> frozenset[Variable]:
    return frozenset().union(*(each.axes for each in operands if each))


def _call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(filter(None, arguments))})"
