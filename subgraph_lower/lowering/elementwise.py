"""Applies a pointwise rule to one element: promotion before it, and the result's dtype after."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import fx

from ..compat.operators import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from ..ir import TracingOpsHandler, Value, leaves
from ..ir.dtypes import HALVES, highest, lowest, value_dtype
from .nodes import Unsupported, by_schema, call_by_schema, example
from .registry import POINTWISE

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_OPERAND_TYPES = {"Tensor", "Optional[Tensor]", "number", "Optional[number]"}


@functools.cache
def _operand_names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if str(each.type) in _OPERAND_TYPES]


def number_as_value(ops: TracingOpsHandler, number: Any, dtype: torch.dtype | None) -> Value:
    """A Python number or a size. With no dtype it gets the widest of its kind."""
    if isinstance(number, sympy.Expr):
        return ops.cast(ops.index_value(number, torch.int64), dtype or torch.int64)
    if type(number) not in _NUMBER_DTYPES:
        raise Unsupported(f"an operand is a {type(number).__name__}", expected=True)
    return ops.constant(number, dtype or _NUMBER_DTYPES[type(number)])


def require_fits(operand: Any, dtype: torch.dtype) -> None:
    """A number that overflows `dtype` is left to ATen, which raises eager's error."""
    if isinstance(operand, (int, float)) and dtype != torch.bool:
        if dtype.is_floating_point:
            fits = not math.isfinite(operand) or abs(operand) <= torch.finfo(dtype).max
        else:
            fits = lowest(dtype) <= operand <= highest(dtype)
        if not fits:
            raise Unsupported(f"{operand} does not fit in {dtype}", expected=True)


def apply_rule(
    ops: TracingOpsHandler,
    node: fx.Node,
    arguments: Mapping[str, Any],
    read: Callable[[Any], Any],
    emulate_precision: bool,
) -> list[Value]:
    """The node's results. `read` gives the current element of a tensor, and numbers as they are."""
    rule = POINTWISE[node.target]
    if rule.check:
        rule.check(node)
    result_dtypes = [tensor.dtype for tensor in leaves(node.meta["val"])]
    names = [name for name in _operand_names(node.target) if arguments[name] is not None]
    common = None
    if rule.promote == "operands":
        examples = by_schema(node.target, example(node.args), example(node.kwargs))
        promoted = [examples[name] for name in names if name not in rule.keep]
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        # Half precision rounds here, or a value would not compare equal to its stored copy.
        common = elementwise_dtypes(*promoted, type_promotion_kind=kind)[1]
    elif rule.promote == "result":
        common = value_dtype(result_dtypes[0])

    given = dict(arguments)
    for name in names:
        operand, dtype = read(arguments[name]), None if name in rule.keep else common
        if name in rule.stores:
            dtype = result_dtypes[0]
            require_fits(operand, dtype)
        if not isinstance(operand, Value):
            given[name] = number_as_value(ops, operand, dtype)
        else:
            given[name] = operand if dtype is None else ops.cast(operand, dtype)

    formula = rule.formula
    if rule.wants_dtype:
        formula = lambda ops, *args, **kwargs: rule.formula(ops, result_dtypes[0], *args, **kwargs)
    try:
        results = call_by_schema(formula, node.target, ops, given)
    except TypeError:
        # Tracing lets `gelu` of integers through, and it is for ATen to refuse it.
        if result_dtypes[0].is_floating_point or not str(node.target).startswith("aten."):
            raise
        raise Unsupported(f"it is not defined on {result_dtypes[0]}") from None
    values = []
    for result, dtype in zip(leaves(results), result_dtypes):
        rounds = emulate_precision and dtype in HALVES
        value = result if isinstance(result, Value) else ops.constant(result, dtype)
        values.append(ops.cast(value, dtype if rounds else value_dtype(dtype)))
    return values
