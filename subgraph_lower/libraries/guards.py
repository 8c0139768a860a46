"""What tracing assumed of the dynamic sizes, as comparisons that a library can make."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ..codegen.library.interface import Comparison, Guard
from ..errors import SubgraphLowerError
from ..index import as_expr
from ..ir import unique
from ..lowering.nodes import example
from ..lowering.sizes import Sizes, Unbound

_LARGEST_SIZE = 2**40  # far above any real one, and far below where counting bytes overflows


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
            yield (Comparison(sizes(size), ">=", known.lower),)
            yield (Comparison(sizes(size), "<=", as_expr(min(known.upper, _LARGEST_SIZE))),)
        for guard in shapes.guards:
            for clause in sympy.And.make_args(sympy.to_cnf(shapes.replace(guard.expr))):
                if clause != sympy.true:
                    yield tuple(map(comparison, sorted(sympy.Or.make_args(clause), key=str)))

    try:
        return unique(guards())
    except Unbound as error:
        raise SubgraphLowerError(
            f"The function was traced for sizes at which {error}, and a library can check only "
            "arithmetic on whole numbers. Save it with those sizes fixed."
        ) from None


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and bool(value.node.expr.is_Symbol)
