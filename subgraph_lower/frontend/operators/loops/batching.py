"""Which operators `vmap` can run for all steps at once, without fixing how many there are."""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ....lowering.nodes import aten, example, packet_of, size_hint
from .graph import apart

__all__ = ["can_batch"]

_RULES = "FuncTorchBatched", "FuncTorchBatchedDecomposition"  # Without one, `vmap` unrolls.
_tried: dict[Any, bool] = {}


def can_batch(node: fx.Node, varying: Container[fx.Node]) -> bool:
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return target is operator.getitem
    if packet_of(node) in (aten.view, aten._unsafe_view):  # They run as `reshape`.
        return True
    if packet_of(node) in (aten.as_strided, aten.as_strided_scatter):
        return False
    if not any(torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), x) for x in _RULES):
        return False
    batched = [source for source in node.all_input_nodes if source in varying]
    if not all(isinstance(example(source), Tensor) for source in batched):
        return False
    if not batched:
        return True
    case = target, *[source in varying for source in node.all_input_nodes]
    if case not in _tried:
        _tried[case] = _leaves_length_open(node, batched)
    return _tried[case]


def _leaves_length_open(node: fx.Node, batched: list[fx.Node]) -> bool:
    """Some rules, such as that of `cat`, make every size a constant. Only trying tells which."""
    sizes = ShapeEnv()
    symbol = sizes.create_symbol(97, ConstantSource("length"), DimDynamic.DYNAMIC)
    length = sizes.create_symintnode(symbol, hint=97)

    def stand_in(source: fx.Node, *leading: Any) -> Any:
        value = example(source)
        if not isinstance(value, Tensor):
            return value if isinstance(value, (int, float)) else size_hint(value)
        shape = [*leading, *map(size_hint, value.shape)]
        return torch.empty(shape, dtype=value.dtype, device=value.device)

    def run(*rows: Tensor) -> Any:
        known = dict(zip(batched, rows))
        given = lambda source: known[source] if source in known else stand_in(source)
        args, kwargs = fx.map_arg((node.args, node.kwargs), given)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with apart(), FakeTensorMode(shape_env=sizes), enable_python_dispatcher():
        try:
            torch.vmap(run)(*[stand_in(source, length) for source in batched])
        except RuntimeError:
            return False
    return bool(sizes.replace(symbol).is_Symbol)
