"""Lowers the subgraphs of flex attention: `mask_mod`, `score_mod` and the joint backward graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ...index import ZERO, Expr, FloorDiv, Mod, as_expr, dot, simplify
from ...ir import Axis, Body, Buffer, Element, Fault, FoldingTracer, Value, contiguous_strides
from ...ir.dtypes import Number, value_dtype
from ..builder import ProgramBuilder
from ..nodes import Unsupported, aten, example, packet_of
from ..site import Position, checked_index
from .places import permutation
from .rows import Row, RowLowering, is_short, positions

Entry = tuple[Position, Value]
_TRUE_DIVISIONS = str(aten.div.Tensor), str(aten.div.Scalar)


class _ScoreTracer(FoldingTracer):
    """Starts a body with the parameters `score` and `visible`.

    Torch traces mods in the dtype of the inputs, but scores are never narrower than float32, so
    here that dtype stands for the dtype of the scores.
    """

    def __init__(self, axes: Sequence[Axis], inputs: torch.dtype) -> None:
        super().__init__(axes)
        self._inputs = inputs
        self.score, self.visible = self.param(inputs), self.param(torch.bool)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return super().cast(value, self._widened(dtype))

    def constant(self, value: Number, dtype: torch.dtype) -> Value:
        return super().constant(value, self._widened(dtype))

    def apply(self, op: str, *operands: Value | Number) -> Value:
        """A constant that divides the raw score is part of the product's scale."""
        if op == "div" and operands[0] is self.score and isinstance(operands[1], Value):
            is_plain = self.origin and self.origin.operator in _TRUE_DIVISIONS
            if is_plain and 1e-6 < (divisor := operands[1].constant or 0) < 1e6:
                return super().apply("mul", self.score, 1 / divisor)
        return super().apply(op, *operands)

    def check(self, holds: Value, fault: Fault) -> None:
        super().check(holds | ~self.visible, fault)

    def _widened(self, dtype: torch.dtype) -> torch.dtype:
        return value_dtype(dtype) if dtype == self._inputs else dtype


@dataclasses.dataclass(frozen=True)
class Mods:
    """Lowers the mods of one node. `dtype` is that of the query."""

    program: ProgramBuilder
    axes: tuple[Axis, ...]
    dtype: torch.dtype

    def mask(self, graph: fx.GraphModule, captures: Sequence[Any]) -> Body | None:
        ops = FoldingTracer(self.axes)
        keeps = ops.cast(self._run(graph, ops, "mask_mod", (), captures), torch.bool)
        return None if keeps.constant else ops.finish(keeps)

    def score(self, graph: fx.GraphModule, captures: Sequence[Any]) -> Body:
        ops = _ScoreTracer(self.axes, self.dtype)
        return ops.finish(self._modified(graph, ops, captures))

    def joint(
        self,
        score_graph: fx.GraphModule,
        joint_graph: fx.GraphModule,
        captures: Sequence[Any],
        targets: Mapping[int, Buffer],
    ) -> Body:
        """`targets` holds the buffer for the gradient of each capture that is wanted."""
        ops = _ScoreTracer(self.axes, self.dtype)
        gradient = ops.param(self.dtype)
        modified = self._modified(score_graph, ops, captures)
        lowering = _JointLowering(
            joint_graph, ops, role="the gradient of score_mod", program=self.program
        )
        results = lowering.run(ops.score, *self._position(ops), gradient, *captures)
        # Equal stores would be recorded once, so addends of one element are summed first.
        sums: dict[Element, Value] = {}
        for number, buffer in targets.items():
            for position, value in _entries(results[5 + number]):
                element = Element(buffer, simplify(buffer.whole.at(position).offset, ops.ranges))
                value = ops.cast(value, ops.score.dtype)
                sums[element] = sums[element] + value if element in sums else value
        for element, value in sums.items():
            ops.store(*element, value, ops.visible)
        of_score = ops.constant(0, self.dtype) if results[0] is None else results[0]
        return ops.finish(modified, ops.cast(of_score, self.dtype))

    def _modified(self, graph: fx.GraphModule, ops: _ScoreTracer, captures: Sequence[Any]) -> Value:
        return ops.cast(self._run(graph, ops, "score_mod", [ops.score], captures), self.dtype)

    def _run(
        self,
        graph: fx.GraphModule,
        ops: FoldingTracer,
        name: str,
        leading: Sequence[Value],
        captures: Sequence[Any],
    ) -> Value:
        role = f"the {name} of flex_attention"
        lowering = RowLowering(graph, ops, role=role, program=self.program)
        (result,) = lowering.run(*leading, *self._position(ops), *captures)
        return result

    def _position(self, ops: FoldingTracer) -> list[Value]:
        return [ops.index_value(ZERO if size == 1 else variable) for variable, size in self.axes]


@dataclasses.dataclass(frozen=True)
class _Sparse:
    """A tensor that is zero but for a few addends, like one score's gradient for a capture."""

    entries: tuple[Entry, ...] = ()


def _entries(tensor: _Sparse | Row | Value | None) -> tuple[Entry, ...]:
    if isinstance(tensor, Row):
        return tuple((tuple(map(as_expr, at)), x) for at, x in tensor.elements.items())
    if isinstance(tensor, Value):
        return (((), tensor),)
    return tensor.entries if tensor else ()


class _JointLowering(RowLowering):
    """Also follows the operators that undo indexing and views, keeping their results sparse."""

    def lower_call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, result = node.target, example(node)
        if str(target) == "flex_lib.zeros_and_scatter.default":
            return self._indexed(node, args[1], args[2])
        if _is_zeros(node) and result.numel() != 1:
            return _Sparse()
        empty = bool(args) and isinstance(args[0], _Sparse) and not args[0].entries
        if target is aten.index_put.default and empty:
            return self._indexed(node, args[1], args[2])
        if target is aten.select_scatter.default and empty:
            dim, index = args[2] % result.dim(), as_expr(args[3])
            index += self.program.sizes(result.size(dim)) if index.is_negative else 0
            return self._moved(args[1], lambda at: (*at[:dim], index, *at[dim:]))
        if any(isinstance(arg, _Sparse) for arg in args):
            if (sparse := self._on_sparse(node, args, kwargs)) is not None:
                return sparse
            args = list(map(self._spelt_out, args, example(node.args)))
        return super().lower_call(node, args, kwargs)

    def element(self, operand: Any) -> Any:
        return operand if isinstance(operand, _Sparse) else super().element(operand)

    def _on_sparse(self, node: fx.Node, args: Any, kwargs: Any) -> _Sparse | None:
        target, sizes = node.target, self.program.sizes.of(node.meta["val"].shape)
        packet = packet_of(node)
        if packet in (aten._to_copy, aten.alias, aten.detach, aten.clone):
            return args[0]
        if target is aten.add.Tensor and not kwargs and all(isinstance(x, _Sparse) for x in args):
            return _Sparse(args[0].entries + args[1].entries)
        if packet in (aten.permute, aten.t, aten.transpose):
            order = permutation(len(sizes), *args[1:])
            return self._moved(args[0], lambda at: tuple(at[dim] for dim in order))
        if packet in (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze):
            before = self.program.sizes.of(example(node.args[0]).shape)
            return self._moved(args[0], lambda at: _reshaped(at, before, sizes))
        return None

    def _spelt_out(self, operand: Any, tensor: Any) -> Any:
        if not isinstance(operand, _Sparse):
            return operand
        if not is_short(tensor):
            raise Unsupported("it works on the gradient of a whole captured tensor")
        ops, dtype = self.ops, value_dtype(tensor.dtype)

        def element(place: Sequence[int]) -> Value:
            total = ops.constant(0, dtype)
            for at, addend in operand.entries:
                is_here = [ops.within(i, n, as_expr(n + 1)) for i, n in zip(at, place)]
                total += ops.where(functools.reduce(ops.and_, is_here), ops.cast(addend, dtype), 0)
            return total

        return Row(tensor.shape, list(map(element, positions(tensor.shape))))

    def _indexed(self, node: fx.Node, indices: Sequence[Any], source: Any) -> _Sparse | Value:
        """`source` at `indices` of a tensor of zeros. An index of None takes a whole dimension."""
        sizes = self.program.sizes.of(node.meta["val"].shape)
        if not sizes:
            return source
        if any(isinstance(index, Row) for index in indices):
            raise Unsupported("it indexes by a row")
        indices = [*indices, *[None] * (len(sizes) - len(indices))]
        chosen = [
            None if index is None else checked_index(self.ops, self.element(index), size, True)
            for index, size in zip(indices, sizes)
        ]

        def place(at: Position) -> Position:
            rest = list(at)
            return tuple((rest.pop(0) if rest else ZERO) if i is None else i for i in chosen)

        return self._moved(source, place)

    def _moved(self, source: Any, place: Callable[[Position], Position]) -> _Sparse:
        return _Sparse(tuple((place(at), x) for at, x in _entries(self.element(source))))


def _is_zeros(node: fx.Node) -> bool:
    packet = packet_of(node)
    if packet in (aten.full, aten.full_like):
        return example(node.args[1]) == 0
    return packet in (aten.zeros, aten.zeros_like, aten.new_zeros)


def _reshaped(at: Position, before: Sequence[Expr], after: Sequence[Expr]) -> Position:
    flat = dot(at, contiguous_strides(before))
    return tuple(Mod(FloorDiv(flat, step), n) for n, step in zip(after, contiguous_strides(after)))
