"""Decompositions for operators whose traced result is laid out differently from eager's.

Each applies the operator to contiguous operands, where it stands down, and restores the layout.
The copies cost nothing once they are inlined.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ... import compat
from ...compat.operators import is_contiguous_or_false, suggest_memory_format
from ...lowering.nodes import aten

_ALWAYS_CONTIGUOUS = [
    aten.isin.Tensor_Tensor,
    aten.log_sigmoid_forward.default,
    aten.normal.Tensor_Tensor,
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
    aten.pow.Scalar,
]
_KEEP_THE_FORMAT = [
    aten.max_unpool2d.default,
    aten.reflection_pad3d.default,
    aten.replication_pad3d.default,
]
_BINARY = [
    aten.copysign.Tensor,
    aten.div.Tensor_mode,
    aten.floor_divide.default,
    aten.heaviside.default,
    aten.logaddexp.default,
    aten.logaddexp2.default,
    aten.logical_and.default,
    aten.logical_or.default,
    aten.logical_xor.default,
    aten.special_xlog1py.default,
    aten.xlogy.Tensor,
]
_SCATTERS = [aten.diagonal_scatter.default, aten.select_scatter.default, aten.slice_scatter.default]


def stride_corrections() -> dict[Any, Callable[..., Any]]:
    return {
        **{op: functools.partial(_contiguous, op) for op in _ALWAYS_CONTIGUOUS},
        **{op: functools.partial(_in_format_of_input, op) for op in _KEEP_THE_FORMAT},
        **{op: functools.partial(_like_any_binary_operator, op) for op in _BINARY},
        **{op: functools.partial(_into_distinct_elements, op) for op in _SCATTERS},
        aten.ldexp.Tensor: _ldexp,
        aten.native_group_norm.default: _group_norm,
        aten.roll.default: _roll,
    }


def _are_contiguous(args: Any) -> bool:
    return all(is_contiguous_or_false(x) for x in args if isinstance(x, torch.Tensor))


def _contiguous(op: Any, *args: Any, **kwargs: Any) -> Any:
    if _are_contiguous(args):
        return NotImplemented
    dense = lambda x: x.clone(memory_format=torch.contiguous_format)
    return op(*[dense(x) if isinstance(x, torch.Tensor) else x for x in args], **kwargs)


def _in_format_of_input(op: Any, x: torch.Tensor, *args: Any) -> Any:
    memory_format = suggest_memory_format(x)
    if memory_format == torch.contiguous_format or _are_contiguous([x, *args]):
        return NotImplemented
    return _contiguous(op, x, *args).contiguous(memory_format=memory_format)


def _group_norm(x: torch.Tensor, *args: Any) -> Any:
    memory_format = suggest_memory_format(x)
    if x.device.type != "cpu" or memory_format == torch.contiguous_format:
        return NotImplemented
    if not compat.group_norm_is_traced_contiguous():
        return NotImplemented
    result, *statistics = aten.native_group_norm(x.contiguous(), *args)
    return result.contiguous(memory_format=memory_format), *statistics


def _roll(x: torch.Tensor, shifts: Any, dims: Any = ()) -> Any:
    """On the CPU it is a `cat` of two slices, which keeps their format."""
    if x.device.type != "cpu" or not dims:
        return NotImplemented
    return _in_format_of_input(aten.roll.default, x, shifts, dims)


def _like_any_binary_operator(op: Any, a: Any, b: Any, **kwargs: Any) -> Any:
    if not all(isinstance(x, torch.Tensor) and x.dim() for x in (a, b)) or _are_contiguous([a, b]):
        return NotImplemented
    if a.dim() == b.dim() and statically_known_true(
        sym_eq((*a.shape, *a.stride()), (*b.shape, *b.stride()))
    ):
        return NotImplemented
    # Only pointwise operators, since this may be inside a pointwise subgraph.
    result = _contiguous(op, a, b, **kwargs)
    return aten.copy(torch.zeros_like(a != b, dtype=result.dtype), result)


def _ldexp(x: torch.Tensor, exponent: torch.Tensor) -> Any:
    """With a float exponent it is `x * 2**exponent`, and such a power is contiguous."""
    if not exponent.is_floating_point():
        return _like_any_binary_operator(aten.ldexp.Tensor, x, exponent)
    if _are_contiguous([exponent]):
        return NotImplemented
    return aten.ldexp.Tensor(x, exponent.clone(memory_format=torch.contiguous_format))


def _into_distinct_elements(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Some versions of torch trace the result as expanded too, where eager copies `x` first."""
    repeats = (
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for size, stride in zip(x.shape, x.stride())
    )
    return op(x.clone(), *args, **kwargs) if any(repeats) else NotImplemented
