"""Tries a scan's `combine_fn` on random values, since a scan is silently wrong without this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .experiment import InFloat64

_RELATIVE = 1e-6  # far above float64's rounding, and a little above that of a cast to float32


def check_associative(
    combine_fn: Callable[[Any, Any], Any], example: Any, *, trials: int = 100
) -> None:
    """Asserts that `combine_fn(combine_fn(a, b), c)` equals `combine_fn(a, combine_fn(b, c))`.

    `example` is one operand, such as the first slice of the scan's input. Each leaf's random
    values lie between its least and its greatest, or if those are equal, on both sides of zero.
    Floats are tried in float64. Passing is good evidence, but no proof.
    """
    __tracebackhide__ = True
    leaves, structure = pytree.tree_flatten(example)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError("example must be a tensor, or a pytree of tensors, like one operand")
    generator, compared = torch.Generator().manual_seed(0), 0

    def combine(left: Any, right: Any) -> Any:
        operands = pytree.tree_map(torch.clone, (left, right))
        with torch.no_grad(), InFloat64():
            result = pytree.tree_leaves(combine_fn(*operands))
        if len(result) != len(leaves):
            raise AssertionError(f"combine_fn returns {len(result)} leaves for {len(leaves)}")
        return structure.unflatten(result)

    for _ in range(trials):
        a, b, c = (structure.unflatten([_random(x, generator) for x in leaves]) for _ in range(3))
        early = pytree.tree_leaves_with_path(combine(combine(a, b), c))
        for (path, left), right in zip(early, pytree.tree_leaves(combine(a, combine(b, c)))):
            left, right = torch.broadcast_tensors(left, right)
            defined = left.isfinite() & right.isfinite()
            compared += int(defined.sum())
            if (wrong := defined & _apart(left, right)).any():
                at = tuple(wrong.nonzero()[0].tolist())
                show = lambda tree: _shown(tree, left.shape, at)  # noqa: B023
                raise AssertionError(
                    f"combine_fn is not associative. At {list(at)} in result{pytree.keystr(path)}, "
                    f"(a · b) · c is {show(left)} but a · (b · c) is {show(right)}, where\n"
                    f"  a = {show(a)}\n  b = {show(b)}\n  c = {show(c)}"
                )
    if not compared:
        raise AssertionError("nothing was compared: combine_fn gave no finite value")


def _random(like: Tensor, generator: torch.Generator) -> Tensor:
    like = like.detach()
    if like.is_complex():
        return torch.complex(_random(like.real, generator), _random(like.imag, generator))
    uniform = torch.rand(like.shape, generator=generator, dtype=torch.float64).to(like.device)
    if like.dtype == torch.bool:
        return uniform < 0.5
    known = like.double()[like.double().isfinite()]
    low, high = map(float, known.aminmax()) if len(known) else (0.0, 0.0)
    if low == high:
        low, high = -4 * like.dtype.is_signed, 4
    if like.is_floating_point():
        return low + (high - low) * uniform
    return (low + (high + 1 - low) * uniform).floor().to(like.dtype)


def _apart(left: Tensor, right: Tensor) -> Tensor:
    if not left.is_floating_point() and not left.is_complex():
        return left != right
    sizes = torch.maximum(left.abs(), right.abs()).nan_to_num(0, 0)
    return (left - right).abs() > _RELATIVE * (sizes + sizes.median())


def _shown(tree: Any, shape: torch.Size, at: tuple[int, ...]) -> str:
    """The elements at one position, or whole leaves where their shape is another."""

    def element(leaf: Tensor) -> Any:
        value = leaf[at].item() if leaf.shape == shape else leaf
        return float(f"{value:.6g}") if isinstance(value, float) else value

    return repr(pytree.tree_map(element, tree))
