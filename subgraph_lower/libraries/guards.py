"""What tracing assumed of the dynamic sizes, as comparisons that a library can make."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..codegen.library.interface import Comparison, Guard
from ..errors import SubgraphLowerError
from ..index import as_expr
from ..ir import unique
from ..lowering.nodes import example
from ..lowering.sizes import Sizes, Unbound

_LARGEST_SIZE = 2**40  # far above any real one, and far below where counting bytes overflows
_OVER_REALS: dict[str, Any] = {
    "ToFloat": operator.pos,
    "FloatPow": operator.pow,
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": operator.truediv,
}


def guards_of(module: fx.GraphModule) -> tuple[Guard, ...]:
    given = [x for x in example(module.graph.find_nodes(op="placeholder")) if _is_symbol(x)]
    if not given:
        return ()
    shapes, sizes = given[0].node.shape_env, Sizes()
    for size in given:
        sizes.learn(size)

    def comparison(fact: Any) -> Comparison:
        if not isinstance(fact, sympy.Rel) or not all(side.is_integer for side in fact.args):
            raise Unbound(str(fact))
        left, right = (sizes(shapes.create_symintnode(side, hint=None)) for side in fact.args)
        return Comparison(left, fact.rel_op, right)

    def guards() -> Iterator[Guard]:
        for size in given:
            known = shapes.var_to_range[size.node.expr]
            yield (Comparison(sizes(size), ">=", as_expr(max(known.lower, 0))),)
            yield (Comparison(sizes(size), "<=", as_expr(min(known.upper, _LARGEST_SIZE))),)
        for fact in [*_ranges_of_replaced(shapes), *(guard.expr for guard in shapes.guards)]:
            for clause in sympy.And.make_args(sympy.to_cnf(shapes.replace(fact))):
                if sympy.true not in (shapes.bound_sympy(clause).lower, _over_reals(clause)):
                    yield tuple(map(comparison, sorted(sympy.Or.make_args(clause), key=str)))

    try:
        return unique(guards())
    except Unbound as error:
        raise SubgraphLowerError(
            f"The function was traced for sizes at which {error}, and a library can check only "
            "arithmetic on whole numbers. Save it with those sizes fixed."
        ) from None


def _ranges_of_replaced(shapes: Any) -> Iterator[Any]:
    """Such a size has become a formula of the others, whose own ranges may not imply its range."""
    for symbol in shapes.replacements:
        known = shapes.var_to_range[symbol]
        if symbol.is_integer and not free_unbacked_symbols(symbol):
            yield from [symbol >= known.lower] if known.lower > 0 else []
            yield from [symbol <= known.upper] if known.upper < _LARGEST_SIZE else []


def _over_reals(fact: Any) -> Any:
    """With sympy's own arithmetic for that of floats, so that it can tell a result's sign."""
    is_known = lambda part: type(part).__name__ in _OVER_REALS
    if not (isinstance(fact, sympy.Rel) and fact.rhs.is_zero and fact.rel_op == ">="):
        return fact
    return fact.replace(is_known, lambda part: _OVER_REALS[type(part).__name__](*part.args))


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and bool(value.node.expr.is_Symbol)
