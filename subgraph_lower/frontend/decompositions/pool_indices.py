"""Lets training keep less for the backward of max pooling."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat.operators import suggest_memory_format
from ...lowering.nodes import aten, is_plain

_BACKWARDS = [
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
]
_is_narrowed = contextvars.ContextVar("is_narrowed", default=False)


def pooling_decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: functools.partial(_from_less, op, rank) for rank, op in enumerate(_BACKWARDS, 2)}


def _from_less(op: Any, rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    """It needs only the layout of `x`, and 32 bits of an index. The partitioner does the rest."""
    *settings, indices = rest
    if _is_narrowed.get() or not is_plain(x) or indices.dtype != torch.int64:
        return NotImplemented
    if statically_known_true(math.prod(x.shape[-rank:]) < 2**31):
        indices = indices.int().long()
    layout = grad.new_zeros(x.shape).contiguous(memory_format=suggest_memory_format(x))
    token = _is_narrowed.set(True)
    try:
        return op(grad, layout, *settings, indices)
    finally:
        _is_narrowed.reset(token)
