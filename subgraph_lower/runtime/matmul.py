"""Runs matrix products on `matmul.h` where that beats the library that torch was built with.

Graphs are lowered alike on every machine. The choice is made when the host function is loaded.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from .. import host_machine
from ..errors import SubgraphLowerError
from ..ir.dtypes import HALVES
from ..ir.faults import raise_fault
from . import library

_PRODUCTS = torch.mm, torch.addmm, torch.bmm, torch.baddbmm
_TYPES = {torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.float16: "f16"}
_SOURCE = """#include "matmul.h"
extern "C" int matmul(const sl::matmul::Problem<{0}>* problem) {{
  return sl::matmul::run(*problem);
}}
"""
_NO_BIAS = 0, 0, 0, 1

Rule = Callable[[int, int, int], bool]  # whether ours is faster, by rows, columns and depth

_pack_problem = struct.Struct("21q2d").pack


def stand_ins(objects: Mapping[str, Any], include_dir: Path) -> dict[str, Callable[..., None]]:
    """For `torch.mm` and its kin among `objects`, functions of dense operands and `out=`."""
    products = {name: x for name, x in objects.items() if any(x is each for each in _PRODUCTS)}
    if not products or not (rules := _rules()):
        return {}
    entry = functools.cache(lambda dtype: _entry(dtype, include_dir))  # built at the first product
    return {name: _stand_in(aten, rules, entry) for name, aten in products.items()}


def _rules() -> dict[torch.dtype, Rule]:
    choice = os.environ.get("SUBGRAPH_LOWER_MATMUL") or "auto"
    if choice not in ("auto", "own", "aten"):
        raise SubgraphLowerError(f"SUBGRAPH_LOWER_MATMUL must be auto, own or aten, not {choice!r}")
    if choice == "own":
        return dict.fromkeys(_TYPES, lambda *sizes: all(sizes))
    # The rules were measured on AMD's processors, which alone have SSE4a. MKL is tuned for Intel's.
    features = host_machine.processor().features
    if choice == "aten" or "sse4a" not in features or host_machine.cpu().lanes < 8:
        return {}
    rules: dict[torch.dtype, Rule] = {
        torch.float32: functools.partial(_is_thin, 128),
        torch.float64: functools.partial(_is_thin, 32),
    }
    if "avx512_bf16" not in features:  # ATen then has no vector code for most layouts
        rules |= dict.fromkeys(HALVES, lambda rows, columns, depth: rows * columns * depth >= 4096)
    return rules


def _is_thin(most: int, rows: int, columns: int, depth: int) -> bool:
    """A few rows against a large matrix, which MKL spends too long fetching and packing."""
    few, many = (columns, rows) if columns <= 4 else (rows, columns)
    return 0 < few <= most and min(many, depth) >= 256 and many * depth >= 1 << 18


def _entry(dtype: torch.dtype, include_dir: Path) -> Any:
    entry = library.load_library(_SOURCE.format(_TYPES[dtype]), include_dir).matmul
    entry.argtypes, entry.restype = (ctypes.c_char_p,), ctypes.c_int
    return entry


def _stand_in(
    aten: Any, rules: Mapping[torch.dtype, Rule], entry: Callable[[torch.dtype], Any]
) -> Callable[..., None]:
    def product(*operands: torch.Tensor, out: torch.Tensor, **scales: Any) -> None:
        *bias, a, b = operands
        *batches, rows, columns = out.shape
        depth, rule = a.shape[-1], rules.get(out.dtype)
        is_ours = rule and rule(rows, columns, depth) and all(batches)
        # A scale of zero makes ATen ignore even NaN in what it scales.
        if not is_ours or not all(scales.values()):
            aten(*operands, out=out, **scales)
            return
        problem = _pack_problem(
            torch.get_num_threads(),
            batches[0] if batches else 1,
            rows,
            columns,
            depth,
            *_matrix(a, a.stride()),
            *_matrix(b, b.stride()),
            *(_broadcast(*bias) if bias else _NO_BIAS),
            *_matrix(out, out.stride()),
            scales.get("alpha", 1),
            scales.get("beta", 1),
        )
        if faults := entry(out.dtype)(problem):
            raise_fault(faults, aten.__name__)

    return product


def _matrix(tensor: torch.Tensor, strides: Any) -> tuple[int, ...]:
    """The address, and the strides of batch, row and column."""
    return tensor.data_ptr(), *(0, 0, 0)[len(strides) :], *strides


def _broadcast(bias: torch.Tensor) -> tuple[int, ...]:
    return _matrix(bias, [step * (size > 1) for size, step in zip(bias.shape, bias.stride())])
