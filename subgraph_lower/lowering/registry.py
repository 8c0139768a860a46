"""The rules, one per ATen overload.

A rule takes the schema's arguments in order, with defaults filled in, and keyword-only ones by
name. Before them comes the handler (pointwise rules) or the `Site` (all others).
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from ..compat.operators import OpOverload, has_kernel

Function = TypeVar("Function", bound=Callable[..., Any])
Promotion = Literal["result", "operands", "none"]


@dataclasses.dataclass(frozen=True)
class PointwiseRule:
    """`formula(ops, ...)` gets a value for each Tensor and Scalar argument.

    Broadcasting and promotion have happened by then: to the result's dtype, to the common dtype
    of the operands (comparisons), or not at all. Arguments named in `keep` are never promoted.
    Those in `stores` are written out as they are, so a number there must fit the result's dtype.
    With `wants_dtype`, the dtype that the result is stored in comes right after `ops`.
    """

    formula: Callable[..., Any]
    promote: Promotion = "result"
    keep: tuple[str, ...] = ()
    stores: tuple[str, ...] = ()
    wants_dtype: bool = False
    check: Callable[[Any], None] | None = None  # sees the FX node first, for users' rules


class Draw(NamedTuple):
    """A random operator in the step of a loop, and a bound on its use of the generator."""

    rule: Callable[..., None]
    most_words: Callable[..., Any]  # of the node, and the program's sizes


DRAWS: dict[Any, Draw] = {}
POINTWISE: dict[Any, PointwiseRule] = {}
LOOPS: dict[Any, Callable[..., Any]] = {}
HIGHER_ORDER: dict[str, Callable[..., Any]] = {}


def pointwise(
    *operators: Any,
    promote: Promotion = "result",
    keep: tuple[str, ...] = (),
    stores: tuple[str, ...] = (),
    wants_dtype: bool = False,
) -> Callable[[Function], Function]:
    """Registers a rule that serves the outer graph and every kind of subgraph."""

    def register(formula: Function) -> Function:
        for op in _overloads(operators):
            POINTWISE[op] = PointwiseRule(formula, promote, keep, stores, wants_dtype)
        return formula

    return register


def as_primitive(op: str, *operators: Any, promote: Promotion = "result") -> None:
    """For operators that are a primitive, operand for operand."""
    pointwise(*operators, promote=promote)(lambda ops, *operands: ops.apply(op, *operands))


def loops(*operators: Any) -> Callable[[Function], Function]:
    """Registers `rule(site, ...)`, which adds the loops that fill `site.results`."""

    def register(rule: Function) -> Function:
        LOOPS.update(dict.fromkeys(_overloads(operators), rule))
        return rule

    return register


def higher_order(*names: str) -> Callable[[Function], Function]:
    """Registers `rule(graph, node, *args, **kwargs)`, which returns the node's lowered value."""

    def register(rule: Function) -> Function:
        HIGHER_ORDER.update(dict.fromkeys(names, rule))
        return rule

    return register


def _overloads(operators: tuple[Any, ...]) -> Iterator[Any]:
    """A packet such as `aten.add` stands for its functional overloads that return tensors."""
    for operator in operators:
        if isinstance(operator, OpOverload):
            yield operator
            continue
        for name in operator.overloads():
            schema = getattr(operator, name)._schema
            if (
                not schema.is_mutable
                and all(str(result.type) == "Tensor" for result in schema.returns)
                and has_kernel(f"{schema.name}.{schema.overload_name}".strip("."))
            ):
                yield getattr(operator, name)


def signature_problem(rule: Callable[..., Any], op: Any) -> str | None:
    """Why `rule` cannot be called with the arguments of `op`, if it cannot."""
    arguments = op._schema.arguments
    positional = [each.name for each in arguments if not each.kwarg_only]
    keywords = {each.name: None for each in arguments if each.kwarg_only}
    try:
        inspect.signature(rule).bind("ops", *positional, **keywords)
    except TypeError as error:
        return f"{rule.__name__}{inspect.signature(rule)} does not fit {op._schema}: {error}"
    return None
