"""Which operators may run for all steps at once, under `vmap`, and give what each step would."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .... import compat
from ....compat import functorch
from ....compat.operators import OpOverload, has_kernel_for
from ....compat.tracing import ConstantSource, FakeTensorMode, enable_python_dispatcher
from ....ir import leaves
from ....lowering.nodes import aten, example, packet_of, size_hint
from ....lowering.registry import POINTWISE
from .graph import apart, is_random

__all__ = ["can_batch", "for_all_steps", "rearranges"]


def _packets(names: str) -> set[Any]:
    return set(compat.aten_operators(names.split()).values())


_RESHAPES = {aten.view.default, aten._unsafe_view.default}  # They run as `reshape`.
_VIEWS = _packets("""
    alias diagonal expand permute select slice split split_with_sizes squeeze t transpose unbind
    unfold unsqueeze
""")
_LOOKUPS = _packets("embedding gather index index_select")
_ALONG_AXES = _packets("""
    _fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_slogdet _linalg_solve_ex _log_softmax _softmax
    _softmax_backward_data addmm all amax amin any argmax argmin baddbmm bmm cat constant_pad_nd
    convolution cumprod cumsum flip linalg_cholesky_ex linalg_inv_ex linalg_vector_norm logsumexp
    max mean min mm native_group_norm native_layer_norm prod repeat select_scatter slice_scatter
    sort stack sum topk tril triu var var_mean
""")
_RULES = "FuncTorchBatched", "FuncTorchBatchedDecomposition"  # Without one, `vmap` unrolls.
_tried: dict[str, bool] = {}


def rearranges(node: fx.Node) -> bool:
    """Whether it is a view that only picks, repeats or reorders elements."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return source.target in _RESHAPES or packet_of(source) in _VIEWS


def can_batch(node: fx.Node, varying: Container[fx.Node], is_counted: bool) -> bool:
    """`is_counted` says that only running the program tells the number of steps."""
    if node.target is operator.getitem or node.target in _RESHAPES:
        return True
    batched = [source for source in node.all_input_nodes if source in varying]
    if not isinstance(node.target, OpOverload) or not _is_known(node, batched):
        return False
    name = node.target.name()
    if not any(has_kernel_for(name, x) for x in _RULES):
        return False
    describe = lambda source: (source in batched, _kind(example(source)))
    case = repr((name, is_counted, fx.map_arg((node.args, dict(node.kwargs)), describe)))
    if batched and case not in _tried:
        _tried[case] = _gives_the_same_types(node, batched, is_counted)
    return not batched or _tried[case]


def for_all_steps(step: Callable[..., list[Any]], stacks: Sequence[Tensor]) -> list[Any]:
    """`vmap` along the first axis. Torch's own would first load rules that are not needed."""
    length = stacks[0].size(0)
    results = functorch.vmap_where_batched(step, (0,) * len(stacks), length, "error")(*stacks)
    stacked = lambda y, axis: y.expand(length, *y.shape) if axis is None else y.movedim(axis, 0)
    return list(pytree.tree_map(lambda y, axis: y if axis == 0 else stacked(y, axis), *results))


def _is_known(node: fx.Node, batched: list[fx.Node]) -> bool:
    """Stacked, a scalar has an axis. It promotes otherwise, and `dim=0` would mean the steps."""
    values, packet = example(batched), packet_of(node)
    if not all(isinstance(each, Tensor) for each in values) or is_random(node):
        return False
    if any(isinstance(size, int) and size == 0 for each in values for size in each.shape):
        return False
    has_axes = all(each.dim() for each in values)
    dtypes = {x.dtype for x in example(node.all_input_nodes) if isinstance(x, Tensor)}
    if node.target in POINTWISE or packet in (aten.clone, aten._to_copy):
        inexact = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
        return has_axes or (len(inexact) <= 1 and len(dtypes - inexact - {torch.bool}) <= 1)
    if packet in _LOOKUPS:
        return dtypes.isdisjoint((torch.bool, torch.uint8)) and (has_axes or packet is aten.index)
    if packet in (aten.alias, aten.expand, aten.unsqueeze):
        return True
    return has_axes and (packet in _VIEWS or packet in _ALONG_AXES)


def _kind(value: Any) -> Any:
    """All that a rule of `vmap` looks at."""
    if not isinstance(value, Tensor):
        return type(value).__name__
    return str(value.dtype), [min(size_hint(size), 2) for size in value.shape]


def _gives_the_same_types(node: fx.Node, batched: list[fx.Node], is_counted: bool) -> bool:
    """It must also leave the number of steps open, which the rule of `cat`, for one, does not."""
    sizes = ShapeEnv()
    symbol = sizes.create_symbol(97, ConstantSource("length"), DimDynamic.DYNAMIC)
    length = sizes.create_symintnode(symbol, hint=97)
    if is_counted:
        length = sizes.create_unbacked_symint()
        with apart():
            torch._check(length >= 0)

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
        return list(leaves(node.target(*args, **kwargs)))  # type: ignore[operator]

    with apart(), FakeTensorMode(shape_env=sizes), enable_python_dispatcher():
        try:
            stacks = for_all_steps(run, [stand_in(source, length) for source in batched])
        except (RuntimeError, ValueError, IndexError):
            return False
    found = [(x.dtype, *map(size_hint, x.shape[1:])) for x in stacks]
    wanted = [(x.dtype, *map(size_hint, x.shape)) for x in leaves(example(node))]
    return found == wanted and bool(sizes.replace(symbol).is_Symbol)
