"""Checks a scan's arguments and its combiner's results, and broadcasts the leaves.

Dynamo traces all of this, so it is plain Python over shapes and dtypes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

__all__ = [
    "align",
    "check_arguments",
    "check_shapes",
    "common_shape",
    "flatten_result",
    "named_leaves",
    "shape_text",
    "widen",
]


def check_arguments(combine_fn: Any, xs: Any, dim: Any, reverse: Any, combine_mode: Any) -> None:
    if not callable(combine_fn):
        raise _error(f"combine_fn must be callable, not {type(combine_fn).__name__}")
    if not isinstance(dim, int):
        raise _error(f"dim must be an int, not {type(dim).__name__}")
    if not isinstance(reverse, bool):
        raise _error(f"reverse must be a bool, not {type(reverse).__name__}")
    if combine_mode not in ("pointwise", "generic"):
        raise _error(f"combine_mode must be 'pointwise' or 'generic', not '{combine_mode}'")
    named = _named_leaves(xs, xs)
    if not named:
        raise _error("xs holds no tensor")
    for name, leaf in named:
        if not isinstance(leaf, Tensor):
            raise _error(f"{name} must be a tensor, not {type(leaf).__name__}")
        if leaf.layout != torch.strided or leaf.is_nested:
            raise _error(f"{name} must be a dense tensor")
        if leaf.device != named[0][1].device:
            raise _error(
                f"{name} is on {leaf.device}, but {named[0][0]} is on {named[0][1].device}"
            )


def align(xs: Any, leaves: list[Tensor], dim: int, combine_mode: str) -> tuple[list[Tensor], int]:
    """Gives every leaf the same length at `dim`, which is returned counted from the front.

    Leaves of unlike ranks can be read in two ways. By broadcasting, their last axes line up. By
    torch's rule, `dim` is the same axis of each, as in matrices `[T, n, n]` with vectors `[T, n]`.
    """
    rank = max([leaf.dim() for leaf in leaves])
    if not -rank <= dim < rank:
        raise _error(f"dim {dim} is out of range for {_describe(xs)}")
    if any([leaf.dim() != rank for leaf in leaves]):
        axis = dim + leaves[0].dim() if dim < 0 else dim
        by_rule = all([0 <= axis < leaf.dim() for leaf in leaves]) and all(
            [leaf.size(axis) == leaves[0].size(axis) for leaf in leaves]
        )
        broadcasts = common_shape([leaf.shape for leaf in leaves]) is not None
        if by_rule and (combine_mode == "generic" or not broadcasts):
            return leaves, axis
        if not broadcasts:
            raise _error(f"the leaves do not broadcast: {_describe(xs)}")
        if by_rule and dim >= 0:
            raise _error(
                f"dim {dim} could mean that axis of each leaf, or of their broadcast shape: "
                f"{_describe(xs)}. Give them the same number of axes"
            )
        leaves = [leaf[(None,) * (rank - leaf.dim())] for leaf in leaves]
    dim %= rank
    if all([guard_or_false(leaf.size(dim) == leaves[0].size(dim)) for leaf in leaves]):
        return leaves, dim
    length = common_shape([[leaf.size(dim)] for leaf in leaves])
    if length is None:
        raise _error(f"the leaves differ in length along dim {dim}: {_describe(xs)}")
    return [_expand_axis(leaf, dim, length[0]) for leaf in leaves], dim


def widen(combine: Callable[..., list[Tensor]], leaves: list[Tensor], dim: int) -> list[Tensor]:
    """Expands each leaf that the combiner broadcasts against a larger one. Others stay small."""
    if all([leaf.shape == leaves[0].shape for leaf in leaves]):
        return leaves
    widest = common_shape([leaf.select(dim, 0).shape for leaf in leaves])
    if widest is None:
        return leaves
    for _ in range(len(leaves)):  # Each round carries a shape one leaf further.
        left = [leaf.select(dim, 0).clone() for leaf in leaves]
        results = combine(left, [operand.clone() for operand in left])
        grown = [
            i
            for i, result in enumerate(results)
            if result.dim() == left[i].dim()
            and result.shape != left[i].shape
            and _broadcasts_to(left[i].shape, result.shape)
            and _broadcasts_to(result.shape, widest)
        ]
        if not grown:
            break
        leaves = list(leaves)
        for i in grown:
            shape = results[i].shape
            leaves[i] = leaves[i].expand([*shape[:dim], -1, *shape[dim:]])
    return leaves


def flatten_result(xs: Any, result: Any, operands: Sequence[Tensor]) -> list[Tensor]:
    """The leaves of a combiner's result in the order of `xs`, with their dtypes checked."""
    leaves = []
    for (name, value), operand in zip(_named_leaves(xs, result), operands):
        if not isinstance(value, Tensor):
            raise _error(f"combine_fn returned {type(value).__name__} for the tensor {name}")
        if value.dtype != operand.dtype:
            both_float = value.is_floating_point() and operand.is_floating_point()
            if not (both_float and torch.is_autocast_enabled(operand.device.type)):
                raise _error(
                    f"{name} is {operand.dtype}, but combine_fn returned {value.dtype} for it. "
                    "Cast the leaf or the result"
                )
            value = value.to(operand.dtype)
        leaves.append(value)
    return leaves


def check_shapes(xs: Any, results: list[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    for i, operand in enumerate(operands):
        if results[i].shape != operand.shape:
            raise _error(
                f"one step of {_named_leaves(xs, xs)[i][0]} has shape {shape_text(operand.shape)}"
                f", but combine_fn returned shape {shape_text(results[i].shape)} for it"
            )
    return results


def common_shape(shapes: Sequence[Sequence[int]]) -> list[int] | None:
    """What `shapes` broadcast to, or None if they do not."""
    common = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if common[axis] == 1:
                common[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != common[axis]:
                return None
    return common


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return common_shape([shape, target]) == list(target)


def _expand_axis(leaf: Tensor, dim: int, length: int) -> Tensor:
    if leaf.size(dim) == length:
        return leaf
    return leaf.expand([length if axis == dim else -1 for axis in range(leaf.dim())])


def _named_leaves(template: Any, tree: Any) -> list[tuple[str, Any]]:
    return named_leaves(template, tree, "xs", "combine_fn", _error)


def named_leaves(
    template: Any, tree: Any, name: str, function: str, error: Callable[[str], Exception]
) -> list[tuple[str, Any]]:
    """What `tree` holds at each leaf of `template`. Lists match tuples; keys go in any order."""
    if template is None or isinstance(template, Tensor):
        return [(name, tree)]
    if isinstance(template, dict):
        if not isinstance(tree, dict) or set(tree) != set(template):
            keys = ", ".join([str(key) for key in template])
            raise error(f"{name} is a dict of {keys}, but {function} did not return those keys")
        parts = [(f"{name}[{key!r}]", template[key], tree[key]) for key in template]
    elif isinstance(template, (tuple, list)):
        if not isinstance(tree, (tuple, list)) or len(tree) != len(template):
            found = len(tree) if isinstance(tree, (tuple, list)) else f"a {type(tree).__name__}"
            raise error(f"{name} has {len(template)} items, but {function} returned {found}")
        parts = [(f"{name}[{i}]", template[i], tree[i]) for i in range(len(template))]
    else:
        leaves, spec = pytree.tree_flatten(tree)
        if spec != pytree.tree_flatten(template)[1]:
            raise error(f"{function} did not return a {type(template).__name__} like {name}")
        if len(leaves) == 1:
            return [(name, leaves[0])]
        return [(f"leaf {i} of {name}", leaf) for i, leaf in enumerate(leaves)]
    return [
        leaf
        for path, part, value in parts
        for leaf in named_leaves(part, value, path, function, error)
    ]


def _describe(xs: Any) -> str:
    return ", ".join(
        [f"{name} of shape {shape_text(x.shape)}" for name, x in _named_leaves(xs, xs)]
    )


def shape_text(shape: Sequence[int]) -> str:
    return "[" + ", ".join([f"{int(size)}" for size in shape]) + "]"


def _error(message: str) -> ValueError:
    return ValueError(f"associative_scan: {message}.")
