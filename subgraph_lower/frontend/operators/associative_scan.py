"""The public `associative_scan`, and how its combiner gets through Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops import BaseHOP
from torch.fx.experimental.symbolic_shapes import guard_or_false

from . import exported, scan_leaves
from .scan_dispatch import scan
from .scan_generic import generic_scan

__all__ = ["associative_scan"]


def associative_scan(
    combine_fn: Callable[[Any, Any], Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    """The inclusive scan `y[0] = x[0]`, `y[t] = combine_fn(y[t - 1], x[t])` along `dim`.

    Args:
        combine_fn: A pure, associative function of two pytrees like `xs`, each without `dim`. It
            need not commute, and may read other tensors and numbers. It returns such a pytree too.
        xs: A tensor or a pytree of tensors, of any dtypes, whose shapes broadcast.
        dim: The axis to scan.
        reverse: Start from the last element. What has been accumulated stays the first argument.
        combine_mode: A pointwise `combine_fn` is fused in either mode. Any other runs through the
            generic algorithm, which is reported as a fallback unless this is "generic".

    Returns:
        New tensors, in a pytree like `xs`.
    """
    leaves, spec = pytree.tree_flatten(xs)
    scan_leaves.check_arguments(combine_fn, xs, dim, reverse, combine_mode)
    leaves, dim = scan_leaves.align(xs, leaves, dim, combine_mode)
    is_empty = all([guard_or_false(leaf.numel() == 0) for leaf in leaves])
    if is_empty or guard_or_false(leaves[0].size(dim) < 2):
        return pytree.tree_unflatten([leaf.clone() for leaf in leaves], spec)

    def combine(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        result = combine_fn(pytree.tree_unflatten(left, spec), pytree.tree_unflatten(right, spec))
        return scan_leaves.flatten_result(xs, result, right)

    def step(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        return scan_leaves.check_shapes(xs, combine(left, right), right)

    leaves = scan_leaves.widen(combine, leaves, dim)
    if exported.is_exporting():
        return pytree.tree_unflatten(exported.associative_scan(step, leaves, dim, reverse), spec)
    if not torch.compiler.is_dynamo_compiling():
        return pytree.tree_unflatten(_scan_untraced(step, leaves, (), dim, reverse), spec)

    if torch._C._are_functorch_transforms_active():  # Dynamo lifts no closure under those.
        ys = generic_scan(step, [leaf.movedim(dim, 0) for leaf in leaves], (), reverse)
        return pytree.tree_unflatten([y.movedim(0, dim) for y in ys], spec)

    count = len(leaves)
    stand_ins = _stand_ins(leaves, dim)

    def body(*args: Any) -> list[Tensor]:
        return _shaped_like(args[2 * count :], step(args[:count], args[count : 2 * count]))

    results = _lifted_scan(
        body,
        *stand_ins,
        stand_ins=stand_ins,
        leaves=leaves,
        dim=dim,
        reverse=reverse,
        expect_pointwise=combine_mode == "pointwise",
    )
    return pytree.tree_unflatten(results, spec)


_scan_untraced = torch.compiler.disable(scan)


@torch.compiler.allow_in_graph
def _stand_ins(leaves: list[Tensor], dim: int) -> list[Tensor]:
    """Left operands, right operands and results, for Dynamo to trace with. None is ever read."""
    slices = [leaf.new_empty(leaf.shape[:dim] + leaf.shape[dim + 1 :]) for leaf in leaves * 2]
    return _requiring_grad_like(slices, leaves) + [torch.empty_like(leaf) for leaf in leaves]


@torch.compiler.allow_in_graph
def _shaped_like(outputs: Sequence[Any], slices: list[Tensor]) -> list[Tensor]:
    """Dynamo believes that an operator returns what its body does, so tell it the scan's shapes.

    The scan itself passes None for `outputs`, and gets the combiner's results.
    """
    if outputs[0] is None:
        return slices
    return _requiring_grad_like([torch.empty_like(output) for output in outputs], slices)


def _requiring_grad_like(tensors: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    """Dynamo drops the backward of an `autograd.Function` whose inputs seem to need no gradient."""
    for source in sources:
        if source.requires_grad:
            link = source.real.sum()
            return [
                x + link.to(x.dtype) if x.is_floating_point() or x.is_complex() else x
                for x in tensors
            ]
    return tensors


class _LiftedScan(BaseHOP):
    """Makes Dynamo trace the combiner, and pass all that it captures as operands.

    It is never dispatched: calling it runs the scan, so no backend sees it after AOTAutograd.
    """

    @torch.compiler.disable
    def __call__(
        self,
        body: Callable[..., Sequence[Tensor]],
        *operands: Any,
        stand_ins: Sequence[Tensor],
        leaves: Sequence[Tensor],
        **options: Any,
    ) -> tuple[Tensor, ...]:
        # Dynamo orders operands by first use and drops unused ones, so find them by identity.
        position = {id(stand_in): i for i, stand_in in enumerate(stand_ins)}
        captures = [operand for operand in operands if id(operand) not in position]
        order = [position.get(id(operand)) for operand in operands]

        def step(left: Sequence[Tensor], right: Sequence[Tensor], *captured: Any) -> list[Tensor]:
            own, rest = [*left, *right, *[None] * len(left)], iter(captured)
            return list(_located(body)(*[next(rest) if i is None else own[i] for i in order]))

        return tuple(scan(step, leaves, captures, **options))


def _located(body: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    """Interpreting a graph, unlike calling it, passes the user's lines on to what is traced."""
    if not isinstance(body, torch.fx.GraphModule):  # Dynamo could not trace it.
        return body
    return torch.fx.Interpreter(body).run


_lifted_scan = _LiftedScan("subgraph_lower_associative_scan")
