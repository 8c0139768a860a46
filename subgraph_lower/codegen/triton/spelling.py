"""How types, numbers, conversions and indices are written in Triton."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable

import sympy
import torch

from ...index import (
    Constant,
    Expr,
    FloorDiv,
    Max,
    Min,
    Operation,
    Ranges,
    Speller,
    Variable,
    always_nonnegative,
    symbols,
)
from ...ir.dtypes import HALVES, Number, convert, value_dtype


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def filled(value: Number, dtype: torch.dtype, shape: str = "[]") -> str:
    """A typed constant. Triton would round a bare literal to float32, and loses the sign of 0."""
    kind = type_name(dtype)
    if not dtype.is_floating_point:
        return f"tl.full({shape}, {int(value)}, {kind})"
    if math.copysign(1, value) < 0 and (value == 0 or math.isnan(value)):
        wide = dtype == torch.float64
        (bits,) = struct.unpack("q" if wide else "i", struct.pack("d" if wide else "f", value))
        return f"tl.full({shape}, {bits}, tl.int{64 if wide else 32}).to({kind}, bitcast=True)"
    if not math.isfinite(value):
        return f'tl.full({shape}, float("{value}"), {kind})'
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    shortest = next((each for each in shorter if convert(each, dtype) == value), float(value))
    return f"tl.full({shape}, {shortest!r}, {kind})"


def converted(text: str, source: torch.dtype, dtype: torch.dtype) -> str:
    """Takes the steps that `Tensor.to` takes. `text` must bind as tightly as a name does."""
    if source == dtype:
        return text
    if dtype == torch.bool:
        return f"({text} != 0)"
    if dtype in HALVES:
        text = converted(text, source, torch.float32)
    elif source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
        text = converted(text, source, torch.int64 if dtype == torch.uint8 else torch.int32)
    return f"{text}.to({type_name(dtype)})"


def to_memory(text: str, dtype: torch.dtype) -> str:
    """A value as a buffer of `dtype` holds it. A bool is a byte there."""
    if dtype == torch.bool:
        return f"{text}.to(tl.uint8)"
    return converted(text, value_dtype(dtype), dtype)


def from_memory(text: str, dtype: torch.dtype) -> str:
    return converted(text, torch.uint8 if dtype == torch.bool else dtype, value_dtype(dtype))


class IndexSpeller(Speller):
    """An index in the function's `INDEX` type, or in int64 if `is_wide`."""

    def __init__(
        self,
        note_size: Callable[[sympy.Symbol], None],
        ranges: Callable[[], Ranges] = frozenset,
        is_wide: bool = False,
    ) -> None:
        self._note_size, self._ranges, self._is_wide = note_size, ranges, is_wide

    def symbol(self, symbol: sympy.Symbol) -> str:
        if not isinstance(symbol, (Variable, Constant)):
            self._note_size(symbol)
        return f"tl.cast({symbol.name}, tl.int64)" if self._is_wide else str(symbol.name)

    def operation(self, expr: Operation) -> str:
        a, b = expr.args
        if isinstance(expr, (Min, Max)):
            name = "minimum" if isinstance(expr, Min) else "maximum"
            return f"tl.{name}({self.typed(a)}, {self.typed(b)})"
        # Triton's own operators truncate, and are miscompiled for some negative dividends.
        if always_nonnegative(a, self._ranges()) and always_nonnegative(b, self._ranges()):
            return super().operation(expr)
        name = "floordiv" if isinstance(expr, FloorDiv) else "floormod"
        return f"sl.{name}({self.typed(a)}, {self.typed(b)})"

    def typed(self, expr: Expr) -> str:
        """For where a bare integer would get a type of its own."""
        kind = "tl.int64" if self._is_wide else "INDEX"
        is_bare = all(isinstance(symbol, Constant) for symbol in symbols(expr))
        return f"tl.full([], {self(expr)}, {kind})" if is_bare else self(expr)
