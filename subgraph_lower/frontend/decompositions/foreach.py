"""Splits the `_foreach_*` operators into one operator per tensor, which fusion joins again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import compat
from ...lowering.nodes import aten

_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid
    sign sin sinh sqrt sub tan tanh trunc
"""
_PER_TENSOR: dict[str, Callable[..., torch.Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: aten.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: aten.addcmul(x, a, b, value=value),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, ord=2, dtype=None: aten.linalg_vector_norm(x, ord, dtype=dtype),
    "zero": aten.zeros_like,
}
_TAKE_A_TENSOR_OF_SCALARS = ("_foreach_addcdiv.Tensor", "_foreach_addcmul.Tensor")


def foreach_decompositions() -> Iterator[tuple[Any, Callable[..., Any]]]:
    wanted = (f"_foreach_{name}" for name in [*_SAME_NAME.split(), *_PER_TENSOR])
    for full_name, packet in compat.aten_operators(wanted).items():
        name = full_name.removeprefix("_foreach_")
        for overload in packet.overloads():
            op = getattr(packet, overload)
            if op.__name__ in _TAKE_A_TENSOR_OF_SCALARS:
                yield (
                    op,
                    functools.partial(_with_scalars, getattr(torch, name.removeprefix("addc"))),
                )
            elif not op._schema.is_mutable:
                yield op, functools.partial(_each, _PER_TENSOR.get(name) or getattr(aten, name))


def _each(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
    columns = [arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _with_scalars(
    combine: Callable[..., torch.Tensor], xs: Any, left: Any, right: Any, scalars: torch.Tensor
) -> list[torch.Tensor]:
    rows = zip(xs, left, right, scalars.unbind(), strict=True)
    return [x + combine(a * value.to(a.dtype), b) for x, a, b, value in rows]
