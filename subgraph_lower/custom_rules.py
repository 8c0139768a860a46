"""Lets users say what their own pointwise operators compute."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import sympy
import torch
from torch import fx

from .compat.operators import OpOverload, OpOverloadPacket
from .errors import SubgraphLowerError
from .ir import HostValue, TracingOpsHandler, Value, leaves, map_leaves
from .lowering.nodes import Unsupported, example
from .lowering.registry import POINTWISE, PointwiseRule, Promotion, signature_problem
from .options import choose

Rule = TypeVar("Rule", bound=Callable[..., Any])


def register_pointwise(operator: Any, *, promote: Promotion = "result") -> Callable[[Rule], Rule]:
    """A decorator that gives a custom operator a formula, so that it fuses like a built-in one.

        @register_pointwise(torch.ops.mylib.softcap)
        def softcap(ops, x, cap):
            return cap * ops.tanh(x / cap)

    The rule takes `ops` and then the schema's arguments: one element of each tensor, and others as
    they are. Before that, elements are converted to the result's dtype, to their common dtype if
    `promote` is "operands" (for predicates), or not at all if it is "none".
    """
    op = _overload(operator)
    choose("promotion", promote, ("result", "operands", "none"))
    if problem := _schema_problem(op):
        raise ValueError(f"{op._schema} cannot have a pointwise rule: {problem}")

    def register(rule: Rule) -> Rule:
        if problem := signature_problem(rule, op):
            raise TypeError(f"{problem}. A rule takes `ops`, and then the operator's arguments.")
        POINTWISE[op] = PointwiseRule(_guarded(rule, op), promote, check=_require_broadcast)
        return rule

    return register


def _overload(operator: Any) -> Any:
    operator = getattr(operator, "_opoverload", operator)  # what `torch.library.custom_op` returns
    if isinstance(operator, OpOverloadPacket):
        names = operator.overloads()
        if len(names) != 1:
            raise ValueError(f"{operator} has the overloads {', '.join(names)}: pass one of them")
        return getattr(operator, names[0])
    if not isinstance(operator, OpOverload):
        raise TypeError(
            f"expected an operator such as torch.ops.mylib.myop, not {type(operator).__name__}"
        )
    return operator


def _schema_problem(op: Any) -> str | None:
    schema = op._schema
    if op.namespace in ("aten", "prims"):
        return "it is one of torch's own operators"
    if schema.is_mutable or op.is_view:
        return "it mutates an argument, or returns a view of one"
    if not schema.returns or any(str(each.type) != "Tensor" for each in schema.returns):
        return "it must return a tensor, or a tuple of them"
    kinds = [str(each.type) for each in schema.arguments]
    if "Tensor" not in kinds or any("List" in kind and "Tensor" in kind for kind in kinds):
        return "it must take a tensor, and no list of tensors"
    return None


def _guarded(rule: Callable[..., Any], op: Any) -> Callable[..., Any]:
    """Blames a failure on the user's rule, which would otherwise look like a bug of ours."""

    @functools.wraps(rule)
    def formula(ops: TracingOpsHandler, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(functools.partial(_as_operand, ops), (args, kwargs))
        try:
            results = list(leaves(rule(ops, *args, **kwargs)))
        except Exception as error:
            raise SubgraphLowerError(
                f"the rule {rule.__name__} for {op} raised {error!r}"
            ) from error
        count = len(op._schema.returns)
        if len(results) != count or not all(isinstance(x, (Value, int, float)) for x in results):
            raise SubgraphLowerError(
                f"the rule {rule.__name__} for {op} must return {count} traced values or numbers, "
                f"not {results}"
            )
        return results

    return formula


def _as_operand(ops: TracingOpsHandler, argument: Any) -> Any:
    """An int that varies with the shapes becomes a traced int64."""
    if isinstance(argument, HostValue):
        raise Unsupported("a float that its rule takes is known only at run time")
    if isinstance(argument, sympy.Expr):
        return int(argument) if argument.is_Integer else ops.index_value(argument)
    return argument


def _require_broadcast(node: fx.Node) -> None:
    """With any other shapes, a kernel would read outside the operands."""
    operands = leaves(example((node.args, node.kwargs)))
    shapes = [each.shape for each in operands if isinstance(each, torch.Tensor)]
    results = [each.shape for each in leaves(node.meta["val"])]
    try:
        fits = all(shape == torch.broadcast_shapes(*shapes) for shape in results)
    except RuntimeError:
        fits = False
    if not fits:
        raise SubgraphLowerError(
            f"{node.target} has a pointwise rule, but it is not pointwise: operands of shapes "
            f"{[list(each) for each in shapes]} give {[list(each) for each in results]}"
        )
