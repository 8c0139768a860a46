"""Adds operators on real tensors to a graph, and converts between those and complex memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ....lowering.nodes import aten, example, size_hint

_INHERITED = "custom", "partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "stack_trace"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def _method(name: str) -> Callable[..., Real]:
    return lambda self, *others: getattr(self.ops, name)(self, *others)


class Real:
    """A tensor that is not complex. Python's operators work on it, but for `==` and `!=`."""

    def __init__(self, ops: Builder, node: fx.Node) -> None:
        self.ops, self.node, self.example = ops, node, example(node)

    __add__, __sub__, __mul__, __truediv__ = map(_method, ("add", "sub", "mul", "div"))
    __lt__, __ge__, __neg__ = map(_method, ("lt", "ge", "neg"))
    __and__, __or__ = map(_method, ("logical_and", "logical_or"))


class Pair(NamedTuple):
    real: Real
    imag: Real

    def map(self, function: Callable[[Real], Real]) -> Pair:
        return Pair(function(self.real), function(self.imag))


class Builder:
    """Adds nodes to a graph. `ops.exp(x)` is a call of the usual overload of `aten.exp`."""

    def __init__(self, fake_mode: Any) -> None:
        self.fake_mode = fake_mode
        self.added: list[fx.Node] = []
        self.origin: fx.Node  # what new nodes stand for
        self.place: fx.Node  # what they go ahead of
        # Of the operator being replaced: where it runs, and the dtype of the parts it computes in.
        self.device: torch.device
        self.dtype: torch.dtype

    def __getattr__(self, name: str) -> Callable[..., Real]:
        def apply(*args: Any, **kwargs: Any) -> Real:
            packet = getattr(aten, name)
            if name in _COMPARISONS and not isinstance(args[1], Real):
                return self.call(packet.Scalar, *args)
            op = packet.Tensor if "Tensor" in packet.overloads() else packet.default
            return self.call(op, *args, **kwargs)

        return apply

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Real:
        as_node = lambda x: x.node if isinstance(x, Real) else x
        args, kwargs = fx.node.map_aggregate((args, kwargs), as_node)
        given, named = example((args, kwargs))
        with self.fake_mode, torch.no_grad():
            return Real(self, self.node(op, args, kwargs, op(*given, **named)))

    def node(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        graph, meta = self.origin.graph, self.origin.meta
        with graph.inserting_before(self.place):
            node = graph.call_function(target, args, kwargs)
        node.meta = {key: meta[key] for key in _INHERITED if key in meta} | {"val": value}
        self.added.append(node)
        return node

    def real(self, x: Any) -> Real:
        """A tensor or a number, in the dtype of the parts."""
        if not isinstance(x, Real):
            return self.scalar_tensor(x, dtype=self.dtype, device=self.device)
        return x if x.example.dtype == self.dtype else self._to_copy(x, dtype=self.dtype)

    def pair(self, x: Any) -> Pair:
        """Any operand, promoted as eager does: what is real gets a zero for its other part."""
        if isinstance(x, (Pair, complex)):
            return Pair(self.real(x.real), self.real(x.imag))
        return Pair(real := self.real(x), self.zeros_like(real))

    def where(self, condition: Real, x: Any, y: Any) -> Real:
        return self.call(aten.where.self, condition, self.real(x), self.real(y))

    def contiguous(self, x: Real, copies: bool = False) -> Real:
        is_already = is_dense(x.example, list(range(x.example.dim()))) and not copies
        return x if is_already else self.clone(x, memory_format=torch.contiguous_format)

    def in_order_of(self, like: Tensor, make: Callable[..., Real], *parts: Real) -> Real:
        """`make(*parts)` is contiguous. Between two permutations, it is laid out as `like`."""
        order = memory_order(like)
        if order == sorted(order):
            return make(*parts)
        made = make(*[self.permute(part, order) for part in parts])
        return self.permute(made, [order.index(axis) for axis in range(like.dim())])

    def interleaved(self, z: fx.Node) -> Real:
        """A complex tensor's memory as real numbers, with a last axis of two."""
        column = self.unsqueeze(Real(self, z), -1)
        return self.call(aten.view.dtype, column, column.example.dtype.to_real())

    def packed(self, z: Pair, like: Tensor) -> Real:
        """A new complex tensor."""

        def pack(*parts: Real) -> Real:
            both = self.contiguous(self.stack(list(parts), -1))
            return self.call(aten.squeeze.dim, self.call(aten.view.dtype, both, like.dtype), -1)

        return self.in_order_of(like, pack, *z)

    def laid_out_like(self, x: Real, like: Tensor) -> Real:
        copy = functools.partial(self.contiguous, copies=True)
        return x if has_strides_of(x.example, like) else self.in_order_of(like, copy, x)


def memory_order(x: Tensor) -> list[int]:
    """Its axes from the outermost."""
    return sorted(range(x.dim()), key=lambda axis: -size_hint(x.stride(axis), 2**40))


def is_dense(x: Tensor, order: list[int] | None = None) -> bool:
    """Whether it is certain to be contiguous with its axes in this order, or else in any."""
    step: Any = 1
    for axis in reversed(memory_order(x) if order is None else order):
        if not statically_known_true((x.size(axis) == 1) | (x.stride(axis) == step)):
            return False
        step = step * x.size(axis)
    return True


def has_strides_of(x: Tensor, like: Tensor) -> bool:
    triples = zip(x.shape, x.stride(), like.stride())
    return all(statically_known_true((size == 1) | (a == b)) for size, a, b in triples)
