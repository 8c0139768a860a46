"""The element types of the IR."""

from __future__ import annotations

import math
import struct

import torch

Number = bool | int | float

NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
HALVES = (torch.float16, torch.bfloat16)


def value_dtype(stored: torch.dtype) -> torch.dtype:
    """Half precision exists in memory only: a value loaded from it is float32."""
    return torch.float32 if stored in HALVES else stored


def dtype_name(dtype: torch.dtype) -> str:
    return NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def lowest(dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def convert(number: Number, dtype: torch.dtype) -> Number:
    """`number` as `dtype` holds it: floats round and integers wrap."""
    if dtype == torch.bool:
        return bool(number)
    if not dtype.is_floating_point:
        low, bits = torch.iinfo(dtype).min, 8 * dtype.itemsize
        return (int(number) - low) % 2**bits + low if math.isfinite(number) else low
    if dtype == torch.float64:
        return float(number)
    if isinstance(number, int) and (extra := number.bit_length() - 53) > 0:
        # Rounding to float64 on the way could make a tie. One bit stands for all that it drops.
        number = (number >> extra | bool(number % 2**extra)) << extra
    single = _round_to("f", float(number))
    if dtype == torch.bfloat16 and math.isfinite(single):
        (bits,) = struct.unpack("<I", struct.pack("<f", single))
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return float(struct.unpack("<f", struct.pack("<I", bits))[0])
    return _round_to("e", single) if dtype == torch.float16 else single


def _round_to(code: str, number: float) -> float:
    try:
        return float(struct.unpack("<" + code, struct.pack("<" + code, number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)
