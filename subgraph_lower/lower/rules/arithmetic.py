"""Arithmetic, comparisons, selection and conversion."""

from __future__ import annotations

from typing import Any

import torch

from ...ir import TracingOpsHandler as Ops
from ...ir import Value
from ..nodes import aten
from ..registry import pointwise

prims = torch.ops.prims


@pointwise(aten.mul)
def mul(ops: Ops, a: Value, b: Value) -> Value:
    return a & b if a.dtype == torch.bool else a * b


@pointwise(aten.add)
def add(ops: Ops, a: Value, b: Value, alpha: Value) -> Value:
    return a | (b & alpha) if a.dtype == torch.bool else a + b * alpha


@pointwise(aten.sub)
def sub(ops: Ops, a: Value, b: Value, alpha: Value) -> Value:
    return a - b * alpha


@pointwise(aten.div.Tensor, aten.div.Scalar)
def div(ops: Ops, a: Value, b: Value) -> Value:
    return a / b


@pointwise(aten.where.self, keep=("condition",))
def where(ops: Ops, condition: Value, a: Value, b: Value) -> Value:
    return ops.where(ops.cast(condition, torch.bool), a, b)


def _comparison(op: str) -> None:
    pointwise(getattr(aten, op), promote="operands")(lambda ops, a, b: ops.apply(op, a, b))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)


@pointwise(aten.clone.default, aten.lift_fresh_copy.default)
def clone(ops: Ops, x: Value, memory_format: Any = None) -> Value:
    return x


@pointwise(aten._to_copy.default, prims.convert_element_type.default, promote="none")
def convert(ops: Ops, x: Value, dtype: torch.dtype | None = None, **placement: Any) -> Value:
    return x if dtype is None else ops.cast(x, dtype)


@pointwise(aten.copy.default)
def copy(ops: Ops, destination: Value, source: Value, non_blocking: bool) -> Value:
    return source


@pointwise(aten.full.default, aten.full_like.default)
def full(ops: Ops, shape: Any, value: Value, **placement: Any) -> Value:
    return value


@pointwise(aten.scalar_tensor.default)
def scalar_tensor(ops: Ops, value: Value, **placement: Any) -> Value:
    return value
