"""Lets a mod compute on short tensors, such as a row of a capture, by spelling out each element."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ...compat.operators import outside_tracing
from ...index import as_expr
from ...ir import Combiner, Value, View, combiners, leaves, map_leaves
from ...ir.dtypes import NAMES, value_dtype
from ..elementwise import apply_rule
from ..nodes import Unsupported, aten, by_schema, example, is_view, packet_of
from ..registry import POINTWISE
from ..subgraph import PointwiseSubgraphLowering

LONGEST_ROW = 32

_MOVES = {aten.cat, aten.stack, aten.flip, aten.roll, aten.select_scatter, aten.slice_scatter}
_largest = functools.partial(combiners.extremum, largest=True)
_smallest = functools.partial(combiners.extremum, largest=False)
_FOLDS: dict[Any, Callable[[torch.dtype], Combiner]] = {
    **dict.fromkeys([aten.sum, aten.mean, aten.any, aten.linalg_vector_norm], combiners.total),
    **dict.fromkeys([aten.prod, aten.all], combiners.product),
    **dict.fromkeys([aten.amax, aten.max], _largest),
    **dict.fromkeys([aten.amin, aten.min], _smallest),
}


class Row:
    """A short tensor of any rank, with its elements in row-major order."""

    def __init__(self, shape: Sequence[int], elements: Sequence[Value]) -> None:
        self.shape, self.elements = tuple(shape), dict(zip(positions(shape), elements))

    def at(self, position: Sequence[int]) -> Value:
        """It broadcasts."""
        last = position[len(position) - len(self.shape) :]
        return self.elements[tuple(i if n > 1 else 0 for i, n in zip(last, self.shape))]


def positions(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def is_short(tensor: Any) -> bool:
    is_fixed = isinstance(tensor, torch.Tensor) and isinstance(tensor.numel(), int)
    return is_fixed and 0 < tensor.numel() <= LONGEST_ROW and tensor.dtype in NAMES


class RowLowering(PointwiseSubgraphLowering):
    """A node's value may also be a `Row`."""

    def lower_call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in leaves(example((node.args, node))) if isinstance(x, torch.Tensor)]
        if not tensors or not all(map(is_short, tensors)):
            return self._without_rows(node, args, kwargs)
        if packet_of(node) in _FOLDS and node.target not in POINTWISE:
            return self._fold(node, by_schema(node.target, self._as_rows(node, args), kwargs))
        if all(each.numel() == 1 for each in tensors) or packet_of(node) is aten.clone:
            return super().lower_call(node, args, kwargs)
        if node.target in POINTWISE and isinstance(example(node), torch.Tensor):
            return self._on_each(node, by_schema(node.target, self._as_rows(node, args), kwargs))
        is_window = is_view(node.target) and isinstance(args[0], View)
        if packet_of(node) in _MOVES or (is_view(node.target) and not is_window):
            return self._move(node, self._as_rows(node, args), kwargs)
        try:
            return self._without_rows(node, args, kwargs)
        except Unsupported:
            if not is_window:
                raise
        return self._move(node, self._as_rows(node, args), kwargs)

    def _without_rows(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        takes_part = node.target is operator.getitem
        if not takes_part and any(isinstance(each, Row) for each in leaves(args)):
            raise Unsupported(f"a row of up to {LONGEST_ROW} elements does not support it")
        return super().lower_call(node, args, kwargs)

    def _as_rows(self, node: fx.Node, args: Any) -> Any:
        def as_row(operand: Any, tensor: Any) -> Any:
            if isinstance(operand, (list, tuple)) and not isinstance(operand, View):
                return list(map(as_row, operand, tensor))
            if isinstance(operand, View):
                places = (tuple(map(as_expr, at)) for at in positions(tensor.shape))
                return Row(tensor.shape, [self.ops.load(*operand.at(at)) for at in places])
            is_element = isinstance(operand, Value) and isinstance(tensor, torch.Tensor)
            return Row(tensor.shape, [operand]) if is_element else operand

        return as_row(args, example(node.args))

    def _on_each(self, node: fx.Node, arguments: dict[str, Any]) -> Row | Value:
        def element(at: tuple[int, ...]) -> Value:
            read = lambda x: x.at(at) if isinstance(x, Row) else self.element(x)
            emulate = self.program.options.emulate_precision_casts
            return apply_rule(self.ops, node, arguments, read, emulate)[0]

        shape = example(node).shape
        return _row_or_value(shape, list(map(element, positions(shape))))

    def _move(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Finds where each element goes by running the operator on their numbers."""
        if not all(isinstance(x, (Row, int, type(None))) for x in leaves((args, kwargs))):
            raise Unsupported("it moves a row's elements by an amount that varies")
        elements: list[Value] = []

        def numbered(operand: Any) -> Any:
            if not isinstance(operand, Row):
                return operand
            start = len(elements)
            elements.extend(operand.elements.values())
            return torch.arange(start, len(elements), device="cpu").view(operand.shape)

        def looked_up(numbers: torch.Tensor) -> Row | Value:
            chosen = [elements[n] for n in numbers.flatten().tolist()]
            return _row_or_value(numbers.shape, [self.ops.cast(x, dtype) for x in chosen])

        dtype = value_dtype(next(leaves(example(node))).dtype)
        is_reshape = packet_of(node) in (aten.view, aten._unsafe_view)
        operator_: Any = aten.reshape if is_reshape else node.target
        with outside_tracing():
            return map_leaves(looked_up, operator_(*map_leaves(numbered, args), **kwargs))

    def _fold(self, node: fx.Node, arguments: dict[str, Any]) -> Row | Value:
        row, packet, result = arguments["self"], packet_of(node), example(node)
        order = arguments.get("ord", 1)
        if not isinstance(result, torch.Tensor) or order not in (1, 2):
            raise Unsupported("a row does not support this form of it")
        listed, rank = arguments.get("dim"), len(row.shape)
        listed = [listed] if isinstance(listed, int) else listed or range(rank)
        dims = {dim % max(rank, 1) for dim in listed}
        dtype = torch.bool if packet in (aten.any, aten.all) else value_dtype(result.dtype)
        groups: dict[tuple[int, ...], list[Value]] = {}
        for at, element in row.elements.items():
            term = self.ops.cast(element, dtype)
            if packet is aten.linalg_vector_norm:
                term = term * term if order == 2 else self.ops.abs(term)
            groups.setdefault(tuple(i for n, i in enumerate(at) if n not in dims), []).append(term)

        def folded(terms: list[Value]) -> Value:
            combine = _FOLDS[packet](terms[0].dtype).body
            value = functools.reduce(lambda a, b: combine.replay(self.ops, a, b)[0], terms)
            value = value / len(terms) if packet is aten.mean else value
            return self.ops.cast(
                self.ops.sqrt(value) if order == 2 else value, value_dtype(result.dtype)
            )

        return _row_or_value(result.shape, list(map(folded, groups.values())))


def _row_or_value(shape: Sequence[int], elements: Sequence[Value]) -> Row | Value:
    return elements[0] if math.prod(shape) == 1 else Row(shape, elements)
