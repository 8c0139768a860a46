"""Our scans as `torch.export` records them: in torch's own operators, which any runtime can take.

An `autograd.Function` would lose its backward there, and that of `associative_scan` is wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from ...compat.operators import SCAN_CUTS_CONSTANT_CARRIES, torch_scan
from ...compat.tracing import is_exporting
from .associative_scan.generic import Step, generic_scan

_MOST_UNROLLED = 32  # steps


def stays_a_loop(length: Any) -> bool:
    return is_exporting() and not statically_known_true(length <= _MOST_UNROLLED)


def loop(
    step: Callable[[Sequence[Tensor]], tuple[list[Tensor], Any]],
    carries: Sequence[Tensor],
    rows: Sequence[Tensor],
    length: Any,
    reverse: bool,
    dim: int,
) -> tuple[list[Tensor], Any]:
    """The last carries and the stacked outputs, and those outputs in their pytree."""

    def body(carried: list[Tensor], slices: list[Tensor]) -> Any:
        nexts, y = step([*carried[: len(carries)], *slices[: len(rows)]])
        return _fresh(nexts or carried), _fresh(y)

    if SCAN_CUTS_CONSTANT_CARRIES:
        carries = _depending_on(step([*carries, *(x[0] for x in rows)])[0], carries)
    # Torch's operator needs one of each.
    init, xs = _fresh(list(carries)) or [torch.zeros(())], list(rows) or [torch.arange(length)]
    last, ys = torch_scan(body, init, xs, reverse=reverse)
    stacks = [y.movedim(0, dim).contiguous() for y in pytree.tree_leaves(ys) if y is not None]
    return [*last[: len(carries)], *stacks], ys


def associative_scan(step: Step, leaves: Sequence[Tensor], dim: int, reverse: bool) -> list[Tensor]:
    """By halves, which takes a known length and a `vmap` that Dynamo cannot always trace."""
    xs = [leaf.movedim(dim, 0) for leaf in leaves]
    if has_static_value(xs[0].size(0)) and not torch.compiler.is_dynamo_compiling():
        return [y.movedim(0, dim) for y in generic_scan(step, xs, (), reverse)]

    def body(args: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        is_first, left, right = args[-1], args[: len(xs)], args[len(xs) : -1]
        results = [torch.where(is_first, x, y) for x, y in zip(right, step(left, right))]
        return results, results

    # Leaving out the first slice instead would make a size that tracing must know is not 1.
    length, start = xs[0].size(0), -1 if reverse else 0
    is_first = torch.arange(length, device=xs[0].device) == start % length
    ys = loop(body, [x[start] for x in xs], [*xs, is_first], length, reverse, dim)[0]
    return ys[len(xs) :]


def _depending_on(sources: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
    """The same values, which need a gradient whenever any of the sources does."""
    is_inexact = lambda x: x.is_floating_point() or x.is_complex()
    zero = sum(x[None][:0].sum().real for x in sources if is_inexact(x))
    return [(x - zero).to(x.dtype) if is_inexact(x) else x for x in values]


def _fresh(tree: Any) -> Any:
    """Torch's operator refuses aliases, and a carry whose strides change."""
    copy = lambda x: x if x is None else x.clone(memory_format=torch.contiguous_format)
    return pytree.tree_map(copy, tree)
