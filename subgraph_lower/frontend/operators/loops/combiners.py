"""An associative scan as a loop, for a combiner that mixes the elements of small operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ....compat.operators import OperatorBase
from ....compat.tracing import is_traceable_wrapper_subclass
from ....ir.dtypes import NAMES
from ....lowering.nodes import example
from ....lowering.registry import LOOPS, POINTWISE
from .autograd import run_traced
from .graph import is_alias, is_product
from .step import TracedLoop

__all__ = ["joined", "scan_by_steps", "split_first"]

_LARGEST_SIDE = 64  # Beyond this, the library's products make up for twice the work.


def scan_by_steps(
    combine: Callable[..., list[Tensor]],
    xs: Sequence[Tensor],
    captures: Sequence[Any],
    dim: int,
    reverse: bool,
    only_products: bool,
) -> list[Tensor] | None:
    """Scans along axis 0, which was axis `dim` of the user's. None if a kernel cannot do it."""
    length, count = xs[0].size(0), len(xs)
    if any(map(is_traceable_wrapper_subclass, (*xs, *captures))) or not guard_or_false(length > 0):
        return None

    def step(*args: Any) -> list[Tensor]:
        return 2 * list(combine(args[:count], args[count : 2 * count], *args[2 * count :]))

    firsts, rests = zip(*[split_first(x, 0, reverse) for x in xs])
    loop = TracedLoop(step, [first[0] for first in firsts], rests, captures)
    nodes = loop.graph.ancestors(loop.graph.outputs + loop.graph.effects)
    if not all(map(_runs_in_a_kernel, nodes)) or (
        only_products and not any(map(is_product, nodes))
    ):
        return None
    stacks = run_traced(loop, length - 1, reverse, dim)[count:]
    pairs = zip(firsts, stacks)
    return [joined(x.movedim(0, dim), ys, dim, reverse).movedim(dim, 0) for x, ys in pairs]


def split_first(x: Tensor, dim: int, reverse: bool) -> tuple[Tensor, Tensor]:
    """The slice where a scan starts, which keeps its axis, and all the others."""
    others = x.size(dim) - 1
    return x.narrow(dim, others if reverse else 0, 1), x.narrow(dim, int(not reverse), others)


def joined(first: Tensor, rest: Tensor, dim: int, reverse: bool) -> Tensor:
    return torch.cat([rest, first] if reverse else [first, rest], dim)


def _runs_in_a_kernel(node: fx.Node) -> bool:
    value = example(node)
    if isinstance(value, Tensor) and value.dtype not in NAMES:
        return False
    if is_product(node):
        sides = [size for operand in example(node.args[-2:]) for size in operand.shape[-1:]]
        return not any(statically_known_true(side > _LARGEST_SIDE) for side in sides)
    is_operator = isinstance(node.target, OperatorBase)
    return not is_operator or is_alias(node) or node.target in POINTWISE or node.target in LOOPS
