"""Why an operator is left to ATen, and whether a user should expect that."""

from __future__ import annotations

import re
from typing import Any

import torch

from ..compat.operators import HigherOrderOperator, OpOverload
from ..ir import leaves
from ..ir.dtypes import NAMES
from ..options import Options
from .nodes import Unsupported, is_plain, is_view

RANDOM = "it is random, and ATen gives eager's numbers for a seed"
IN_PYTHON = "the loop runs in Python, since "
_FAMILIES = {
    "a matrix product, which a library routine runs": (
        r"_?(int_|scaled_|grouped_|weight_int\dpack_)?b?mm(_for_cpu)?|addb?mm|baddbmm|addmv|_trilinear"
    ),
    "a convolution, which ATen's library runs near peak speed": r".*conv(olution|_|\dd).*",
    "a fused library kernel": (
        r"_scaled_dot.*|_flash.*|_efficient.*|_?(mkldnn|cudnn|miopen).*|_fused_.*|_thnn_fused.*"
        r"|hash_tensor|_native_multi_head_attention|_transformer_encoder.*"
    ),
    "it samples at positions that depend on the data": (
        r"grid_sampler_\dd|fractional_max_pool\dd|_upsample_.*_aa"
    ),
    "only complex64 and complex128 are fused, as pairs of reals": r"complex|polar",
    "it sorts or searches": (
        r"(arg)?sort|topk|kthvalue|(nan)?median|mode|_?unique.*|searchsorted|bucketize|_?hist.*|isin"
    ),
    "the size of its result depends on the data": (
        r"nonzero.*|masked_select|masked_scatter.*|bincount|repeat_interleave"
    ),
    "a scatter that accumulates": (
        r"scatter_(add|reduce)|index_(add|reduce)|put|_?embedding_(bag|dense).*|.*pool.*_backward"
        r"|_?upsample.*_backward|grid_sampler.*_backward|col2im|_?segment_reduce.*"
        r"|scatter|unfold_backward|max_unpool\dd|multi.*_margin_loss_backward|embedding_renorm"
    ),
    "linear algebra": (
        r"_?linalg_.*|cholesky.*|lu_unpack|triangular_solve|geqrf|ormqr|_fft_.*|_[cp]dist.*"
    ),
    "a loss with a dynamic program": r"_ctc_loss.*",
}
_BOOKKEEPING = re.compile(
    r"(new_)?empty.*|resize.*|_local_scalar_dense|sym_.*|_assert.*|_make_dep_token|is_.*"
)


def missing_rule(target: Any) -> Unsupported | None:
    """The reason for an operator that has no rule. None if it does no work on tensors."""
    if isinstance(target, HigherOrderOperator):
        return Unsupported("a higher-order operator that runs as torch defines it", expected=True)
    if not isinstance(target, OpOverload):
        return None
    name = target._schema.name.partition("::")[2]
    if target.namespace not in ("aten", "prims"):
        return Unsupported("a custom operator with no rule", expected=True)
    if is_view(target) or _BOOKKEEPING.fullmatch(name):
        return None
    if torch.Tag.nondeterministic_seeded in target.tags and "attention" not in name:
        return Unsupported(RANDOM, expected=True)
    for reason, pattern in _FAMILIES.items():
        if re.fullmatch(pattern, name):
            return Unsupported(reason, expected=True)
    return Unsupported("it has no rule")


def require_supported(
    operands: Any, results: Any, options: Options, moves_scalars: bool = False
) -> None:
    """Raises unless one kernel can read and write all these example tensors."""
    tensors = [each for each in leaves((results, operands)) if isinstance(each, torch.Tensor)]
    for tensor in tensors:
        if not is_plain(tensor):
            raise Unsupported("a tensor is sparse, nested, quantized or conjugated", expected=True)
        if tensor.dtype not in NAMES:
            raise Unsupported(f"kernels do not compute in {tensor.dtype}", expected=True)
        is_movable = moves_scalars and tensor.dim() == 0 and tensor.device.type == "cpu"
        if tensor.device != tensors[0].device and not is_movable:
            raise Unsupported("its tensors are on different devices", expected=True)
    if tensors and options.target_for(tensors[0].device.type) is None:
        raise Unsupported(f"no back end runs on {tensors[0].device.type}", expected=True)
