"""The public `associative_scan`, and how its combiner gets through Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ....compat.functorch import is_transforming
from ....compat.tracing import comptime
from .. import exported
from ..lifting import Region, lift, requiring_grad, runner
from . import leaves as scan_leaves
from .dispatch import scan
from .generic import generic_scan

__all__ = ["associative_scan", "scan_region"]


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
        combine_mode: A `combine_fn` that is pointwise, or multiplies small matrices, is fused in
            either mode. Any other is reported as a fallback unless this is "generic".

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

    if is_transforming():  # Dynamo lifts no closure under those.
        ys = generic_scan(step, [leaf.movedim(dim, 0) for leaf in leaves], (), reverse)
        return pytree.tree_unflatten([y.movedim(0, dim) for y in ys], spec)

    count, expect_pointwise = len(leaves), combine_mode == "pointwise"

    def region(untraced: bool = False) -> list[Tensor]:
        if untraced:
            return scan(step, leaves, (), dim, reverse, expect_pointwise)
        operands = _two_slices(leaves, dim, reverse, expect_pointwise)
        combined = step(operands[:count], operands[count:])
        comptime(_stop_if_operands_changed)
        return _all_slices(combined, leaves)

    return pytree.tree_unflatten(lift(_as_scan, region), spec)


_scan_untraced = torch.compiler.disable(scan)


def _stop_if_operands_changed(context: Any) -> None:
    """The scan then runs untraced, which raises the same error as without `torch.compile`."""
    operands = context.get_local("operands").as_proxy()
    if any(each.node.meta["example_value"]._version for each in operands):
        context.graph_break("associative_scan: combine_fn must not change its arguments in place.")


@torch.compiler.allow_in_graph
def _two_slices(leaves: list[Tensor], dim: int, *options: Any) -> list[Tensor]:
    shapes = [leaf.shape[:dim] + leaf.shape[dim + 1 :] for leaf in leaves]
    return requiring_grad([x.new_empty(shape) for x, shape in zip(leaves * 2, shapes * 2)])


@torch.compiler.allow_in_graph
def _all_slices(combined: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    return requiring_grad([torch.empty_like(leaf) for leaf in leaves])


def _as_scan(traced: Any) -> Callable[..., Any]:
    return runner(traced, _run_region)


def scan_region(module: fx.GraphModule, operands: Sequence[Any]) -> Region | None:
    """The region, if it is that of an `associative_scan`."""
    is_scan = any(node.target is _two_slices for node in module.graph.nodes)
    return Region(module, operands, _two_slices, _all_slices) if is_scan else None


def _run_region(module: fx.GraphModule, *operands: Any) -> Any:
    region = Region(module, operands, _two_slices, _all_slices)
    leaves, *options = region.arguments
    step = lambda left, right, *captures: region.call([*left, *right], captures)
    return region.finish(scan(step, leaves, region.captures, *options))
