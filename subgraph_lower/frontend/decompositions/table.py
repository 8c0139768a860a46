"""Which operators AOTAutograd splits into simpler ones before we see the graph.

Tracing a decomposition takes longer than lowering a rule, and can lose eager's strides and
errors, so the common operators have rules. Random operators are never split: their numbers for a
seed would change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import compat
from ...compat.operators import get_decompositions, suggest_memory_format
from ...ir.dtypes import HALVES
from ...lowering.nodes import aten
from ...lowering.registry import LOOPS, POINTWISE
from .eager_strides import stride_corrections
from .foreach import foreach_decompositions
from .linear_algebra import linear_algebra_decompositions
from .pool_indices import pooling_decompositions
from .products import product_decompositions

# The operators whose decompositions in torch agree with eager. A name that this version of torch
# lacks is skipped. `_log_softmax` and its backward are split so that the partitioner sees it is
# cheaper to recompute than to save.
_FROM_TORCH = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _chunk_cat
    _euclidean_dist _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data
    _unsafe_masked_index _unsafe_masked_index_put_accumulate _weight_norm_interface addr
    affine_grid_generator aminmax batch_norm_backward binary_cross_entropy_backward
    binary_cross_entropy_with_logits block_diag count_nonzero detach diag_embed diagonal_backward
    dist empty_like glu glu_backward huber_loss huber_loss_backward im2col lift linalg_cross
    linspace log_sigmoid_backward logspace mse_loss mse_loss_backward multi_margin_loss
    multilabel_margin_loss_forward nansum new_empty new_full new_ones new_zeros
    nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward norm pixel_shuffle
    pixel_unshuffle renorm rot90 rrelu_with_noise_backward select_backward slice_backward
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward take trace
    tril_indices triu_indices unsafe_split_with_sizes vdot
"""
_COPIED_VIEWS = """
    alias as_strided detach diagonal expand narrow permute select slice split split_with_sizes
    squeeze t transpose unbind unfold unsqueeze view
"""

_NORMS = [
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
]

Decomposition = Callable[..., Any]


def decompositions(keeps_whole: Callable[[str], bool] = lambda _: False) -> dict[Any, Any]:
    """An operator that has a rule is decomposed only where it was traced wrongly or wastefully."""
    table = {op: how for op, how in _table().items() if op not in POINTWISE and op not in LOOPS}
    if hasattr(torch.ops.prims, "fma"):  # Dynamo defines it when it first traces an `addcmul_`
        table[torch.ops.prims.fma.default] = lambda a, b, c: a * b + c
    table |= stride_corrections() | product_decompositions() | pooling_decompositions()
    table |= linear_algebra_decompositions()
    table = {op: how for op, how in table.items() if not keeps_whole(str(op))}
    return table | {
        op: functools.partial(_with_wide_statistics, op, table.get(op)) for op in _NORMS
    }


def _with_wide_statistics(norm: Any, otherwise: Any, x: torch.Tensor, *args: Any) -> Any:
    """With float32 weights the CPU's statistics are float32, but are traced in the dtype of `x`."""
    is_mixed = any(getattr(each, "dtype", None) == torch.float32 for each in args)
    if x.device.type != "cpu" or x.dtype not in HALVES or not is_mixed:
        return otherwise(x, *args) if otherwise else NotImplemented
    result, *statistics = norm(x.float(), *args)
    return result.to(x.dtype), *statistics


@functools.cache
def _table() -> dict[Any, Decomposition]:
    packets = list(compat.aten_operators(_FROM_TORCH.split()).values())
    table = {op: how for op, how in get_decompositions(packets).items() if _is_functional(op)}
    table.update(_copied_views())
    table.update(foreach_decompositions())
    table[aten._weight_norm_interface_backward.default] = _weight_norm_backward
    table[aten.channel_shuffle.default] = _channel_shuffle
    return table


def _is_functional(op: Any) -> bool:
    return not op._schema.is_mutable


def _copied_views() -> Iterator[tuple[Any, Decomposition]]:
    for name in _COPIED_VIEWS.split():
        packet = getattr(aten, f"{name}_copy")
        for op in filter(_is_functional, (getattr(packet, each) for each in packet.overloads())):
            if view := getattr(getattr(aten, name), op._overloadname, None):
                yield op, functools.partial(_copy_of, view)


def _copy_of(view: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if view is aten.view.default:
        view = aten.reshape.default  # a copy can take any shape, whatever the strides
    copy = lambda tensor: tensor.clone(memory_format=torch.contiguous_format)
    result = view(x, *args, **kwargs)
    return copy(result) if isinstance(result, torch.Tensor) else list(map(copy, result))


def _channel_shuffle(x: torch.Tensor, groups: int) -> torch.Tensor:
    shuffled = x.unflatten(1, (groups, x.size(1) // groups)).transpose(1, 2).flatten(1, 2)
    return shuffled.clone(memory_format=suggest_memory_format(x))


def _weight_norm_backward(
    grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    others = [each for each in range(v.dim()) if each != dim]
    unit = v / norms
    along = (grad * unit).sum(others, keepdim=True) if others else grad * unit
    return (g / norms * (grad - unit * along)).to(v.dtype), along.to(g.dtype)
