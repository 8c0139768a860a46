"""Follows the axes of a tensor through views, by sizes alone and without adding guards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..nodes import aten, example, packet_of

Size = int | torch.SymInt

SAME_TENSOR = {aten.alias, aten.detach}
RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.expand, *SAME_TENSOR}
PERMUTATIONS = {aten.permute, aten.transpose, aten.t}


class Dim(NamedTuple):
    """A dimension that moves by `step` along an axis."""

    axis: int
    step: Size


Place = tuple[Dim | None, ...]  # None for a dimension of size one


class Matrix(NamedTuple):
    """A matrix or a batch of them, perhaps with the last two dimensions swapped."""

    node: fx.Node
    is_swapped: bool

    @property
    def swapped(self) -> Matrix:
        return Matrix(self.node, not self.is_swapped)

    @property
    def sizes(self) -> tuple[Size, Size]:
        rows, columns = shape_of(self.node)[-2:]
        return (columns, rows) if self.is_swapped else (rows, columns)


def matrix_behind(node: Any) -> Matrix:
    """Looks through transposes and aliases, which autograd puts around what it saved."""
    packet, rank = packet_of(node), len(shape_of(node))
    if packet in SAME_TENSOR:
        return matrix_behind(node.args[0])
    swap = [*range(rank - 2), rank - 1, rank - 2]
    if packet in PERMUTATIONS and permutation(rank, *node.args[1:]) == swap:
        return matrix_behind(node.args[0]).swapped
    return Matrix(node, False)


def shape_of(node: Any) -> Sequence[Size]:
    return tuple(example(node).shape)


def same(a: Any, b: Any) -> bool:
    """Of sizes, and of tuples of them such as places."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b if a is None or b is None else statically_known_true(a == b)


def whole_axes(axes: Sequence[int], sizes: Sequence[Size]) -> Place:
    return tuple(None if same(size, 1) else Dim(axis, 1) for axis, size in zip(axes, sizes))


def after_view(node: fx.Node, place: Place) -> Place | None:
    """The place of a view, given that of its operand. None if it drops or repeats elements."""
    if packet_of(node) in PERMUTATIONS:
        return tuple(place[dim] for dim in permutation(len(place), *node.args[1:]))
    if packet_of(node) in RESHAPES and example(node).dtype == example(node.args[0]).dtype:
        return reshaped(place, shape_of(node.args[0]), shape_of(node))
    return None


def reshaped(place: Place, before: Sequence[Size], after: Sequence[Size]) -> Place | None:
    """None if a new dimension would cover old ones that are not one run along one axis."""
    runs: list[tuple[Dim, Size]] = []
    for dim, size in zip(reversed(place), reversed(before)):
        if dim is None:
            continue
        if runs and same(dim, (runs[-1][0].axis, runs[-1][0].step * runs[-1][1])):
            runs[-1] = runs[-1][0], runs[-1][1] * size
        else:
            runs.append((dim, size))
    found: list[Dim | None] = []
    taken: Size = 1
    for size in reversed(after):
        if same(size, 1):
            found.append(None)
            continue
        if not runs:
            return None
        found.append(Dim(runs[0][0].axis, runs[0][0].step * taken))
        taken = taken * size
        if same(taken, runs[0][1]):
            runs, taken = runs[1:], 1
    return None if runs else tuple(reversed(found))


def strides_as(tensor: torch.Tensor, sizes: Sequence[Size]) -> list[Size] | None:
    """The strides that `tensor` has as a view with these sizes, if it can be one."""
    layout = zip(tensor.shape, tensor.stride())
    memory = tuple(None if same(size, 1) else Dim(0, stride) for size, stride in layout)
    place = reshaped(memory, tensor.shape, sizes)
    return None if place is None else [dim.step if dim else 0 for dim in place]


def permutation(rank: int, *args: Any) -> list[int]:
    """The order of dimensions after `permute`, `transpose` or `t` with these arguments."""
    if len(args) == 1:
        return [dim % rank for dim in args[0]]
    order, (one, other) = list(range(rank)), args or (0, -1)
    if order:
        order[one], order[other] = order[other], order[one]
    return order
