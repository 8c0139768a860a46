"""Which nodes of a Dynamo graph can run on a window of a loop's axis, as they do on all of it.

A node qualifies if it is of a kind that never moves elements along an axis that it keeps. Whether
it keeps this one, and where, is found by trying it on tensors that have another length there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from ..lowering.nodes import size_hint
from .dynamo_nodes import name_of, value_of

Axes = Mapping[fx.Node, int]  # For each node that varies along the loop, which axis that is.

_POINTWISE = """
    and_ or_ invert truediv floordiv mod to float double half bfloat16 type_as contiguous where
    expand expand_as broadcast_to
"""
_AXIS_BY_AXIS = """
    getitem select unsqueeze squeeze transpose permute movedim flatten unflatten
    sum mean amax amin logsumexp matmul bmm einsum linear
"""
_ODD_LENGTH = 7919


def is_pointwise(node: fx.Node) -> bool:
    name = name_of(node)
    packet = getattr(torch.ops.aten, name, None) if name and not name.endswith("_") else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", tuple)()]
    tags = {tag for overload in overloads for tag in overload.tags}
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_tagged or name in _POINTWISE.split()


def elements(node: fx.Node) -> int:
    """Those that are distinct in memory."""
    value = value_of(node)
    pairs = zip(value.shape, value.stride()) if isinstance(value, Tensor) else [(0, 1)]
    return math.prod(size_hint(size) for size, stride in pairs if size_hint(stride))


def windows_of(node: fx.Node, given: Axes, length: int) -> Iterator[tuple[Axes, int]]:
    """The ways to cut its operands, those `given` among them, each with the axis of its result.

    Those that cut fewer come first, so an axis that is summed over is never taken for the scan's.
    """
    operands = [x for x in node.all_input_nodes if isinstance(value_of(x), Tensor)]
    is_local = is_pointwise(node) or name_of(node) in _AXIS_BY_AXIS.split()
    is_lookup = name_of(node) == "getitem" and len(operands) > 1
    if not is_local or is_lookup or not isinstance(value_of(node), Tensor):
        return
    if {"out", "inplace"} & {name for name, value in node.kwargs.items() if value}:
        return
    as_long = lambda x: [axis for axis, size in enumerate(_shape(x)) if size == length]
    choices = [[given[x]] if x in given else [None, *as_long(x)] for x in operands]
    whole = _shape(node)
    for choice in sorted(itertools.product(*choices), key=lambda axes: -axes.count(None)):
        cut = {x: axis for x, axis in zip(operands, choice) if axis is not None}
        odd, one = _tried(node, cut, _ODD_LENGTH), _tried(node, cut, 1)
        for axis in range(len(whole)) if cut and odd is not None and one is not None else ():
            expected = [(*whole[:axis], size, *whole[axis + 1 :]) for size in (_ODD_LENGTH, 1)]
            if [odd.shape, one.shape] == expected:  # type: ignore[union-attr]
                yield cut, axis


def takes_the_end(node: fx.Node, source: fx.Node, axis: int, reverse: bool) -> bool:
    """Whether it is a view of the slice where the scan ends, such as `states[:, -1]`."""
    if name_of(node) not in ("getitem", "select") or node.all_input_nodes != [source]:
        return False
    odd, one = (_tried(node, {source: axis}, length) for length in (_ODD_LENGTH, 1))
    if (
        odd is None
        or one is None
        or odd._base is None
        or not odd.shape == one.shape == _shape(node)
    ):
        return False
    position = odd.storage_offset() // odd._base.stride(axis) % _ODD_LENGTH
    return bool(position == (0 if reverse else _ODD_LENGTH - 1))


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(size_hint(n, 0) for n in value_of(node).shape)


def _tried(node: fx.Node, cut: Axes, length: int) -> Tensor | None:
    """The node's result, without values, when the operands have this length. None if it fails."""

    def stand_in(operand: fx.Node) -> Any:
        value = value_of(operand)
        if not isinstance(value, Tensor):
            return size_hint(value)
        shape = [length if n == cut.get(operand) else x for n, x in enumerate(_shape(operand))]
        return torch.empty(shape, dtype=value.dtype, device="meta")

    args, kwargs = fx.map_arg(node.args, stand_in), fx.map_arg(node.kwargs, stand_in)
    try:
        run = getattr(fx.Interpreter(torch.nn.Module(), graph=node.graph), node.op)
        result = run(node.target, args, kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None
    return result if isinstance(result, Tensor) else None
