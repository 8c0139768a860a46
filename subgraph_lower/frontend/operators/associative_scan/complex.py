"""Complex numbers in a combiner, as pairs of real tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ....lowering.nodes import aten, packet_of

__all__ = ["evaluate", "join", "pair_up", "split", "supports", "unpair"]


class _Pair(NamedTuple):
    real: Any
    imag: Any


def split(values: Sequence[Any]) -> list[Any]:
    """`values`, with each complex tensor replaced by its real and its imaginary part."""
    parts = []
    for value in values:
        if isinstance(value, Tensor) and value.is_complex():
            order, back = _memory_order(value)
            real = torch.view_as_real(value.resolve_conj().permute(order))
            parts += [real.select(-1, 0).permute(back), real.select(-1, 1).permute(back)]
        else:
            parts.append(value)
    return parts


def join(parts: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `split(like)`."""
    values = pair_up(parts, [tensor.is_complex() for tensor in like])
    for i, tensor in enumerate(like):
        if tensor.is_complex():
            order, back = _memory_order(tensor)
            real = torch.stack([part.permute(order) for part in values[i]], -1)
            values[i] = torch.view_as_complex(real).permute(back)
    return values


def _memory_order(tensor: Tensor) -> tuple[list[int], list[int]]:
    """A permutation and its inverse. Converting in that order needs no copy of complex numbers."""
    order = list(torch.empty_like(tensor).dim_order())
    return order, [order.index(axis) for axis in range(tensor.dim())]


def pair_up(parts: Sequence[Any], is_complex: Sequence[bool]) -> list[Any]:
    rest = iter(parts)
    return [_Pair(next(rest), next(rest)) if flag else next(rest) for flag in is_complex]


def unpair(values: Sequence[Any]) -> list[Any]:
    return [part for value in values for part in (value if isinstance(value, _Pair) else [value])]


def supports(node: Node) -> bool:
    return packet_of(node) in _RULES and node.meta["val"].is_complex()


def evaluate(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> _Pair:
    """What `node` computes, where complex operands are pairs."""
    result = _RULES[packet_of(node)](*args, **kwargs)
    like = next(part for part in unpair(args) if isinstance(part, Tensor))
    dtype = node.meta["val"].dtype.to_real()
    return _Pair(*(_tensor(part, like, dtype) for part in result))


def _tensor(part: Any, like: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(part, Tensor):
        return part.to(dtype)
    return torch.scalar_tensor(part, dtype=dtype, device=like.device)


def _is_complex(value: Any) -> bool:
    return isinstance(value, (_Pair, complex))


def _parts(value: Any) -> _Pair:
    return _Pair(value.real, value.imag) if _is_complex(value) else _Pair(value, 0.0)


def _multiply(x: Any, y: Any) -> _Pair:
    if not _is_complex(y):
        x, y = y, x
    if not _is_complex(x):
        return _Pair(x * _parts(y).real, x * _parts(y).imag)
    return _Pair(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _add(x: Any, y: Any, alpha: Any = 1) -> _Pair:
    x, y = _parts(x), _parts(y if _is_one(alpha) else _multiply(y, alpha))
    return _Pair(x.real + y.real, x.imag + y.imag)


def _subtract(x: Any, y: Any, alpha: Any = 1) -> _Pair:
    x, y = _parts(x), _parts(y if _is_one(alpha) else _multiply(y, alpha))
    return _Pair(x.real - y.real, x.imag - y.imag)


def _is_one(alpha: Any) -> bool:
    return isinstance(alpha, (int, float)) and alpha == 1


def _where(condition: Tensor, x: Any, y: Any) -> _Pair:
    return _Pair(*(torch.where(condition, *parts) for parts in zip(_parts(x), _parts(y))))


_RULES: dict[Any, Callable[..., _Pair]] = {
    aten.add: _add,
    aten.sub: _subtract,
    aten.rsub: lambda x, y, alpha=1: _subtract(y, x, alpha),
    aten.mul: _multiply,
    aten.addcmul: lambda x, y, z, value=1: _add(x, _multiply(y, z), value),
    aten.neg: lambda x: _Pair(-x.real, -x.imag),
    aten._conj: lambda x: _Pair(x.real, -x.imag),
    aten.where: _where,
    aten.clone: lambda x, **_: x,
    aten._to_copy: lambda x, **_: _parts(x),
    aten.zeros_like: lambda x, **_: _Pair(0.0, 0.0),
    aten.ones_like: lambda x, **_: _Pair(1.0, 0.0),
}
