"""Whether a product or a convolution is left to the library that torch was built with.

Our loops fuse with their neighbours and keep frozen weights packed. A library costs no compiling,
and may use instructions that the loops do not.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...errors import SubgraphLowerError
from ...index import estimate, product
from ...ir import View
from ...machine import Machine
from ..nodes import aten
from ..site import Site

_WORTH_COMPILING = 1 << 20  # multiplications: fewer take about as long as any call does
_FEW = 64  # rows, columns or terms, with which a library spends its time on moving data
_FEW_CHANNELS = 4  # in a group of a convolution; likewise
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
_WITH_ADDEND = aten.addmm.default, aten.baddbmm.default, aten.addmv.default, aten.addbmm.default


class _Shape(NamedTuple):
    multiplications: int
    shortest: int  # of the rows, the columns and the terms of a sum
    is_convolution: bool = False


def runs_in_library(site: Site, operands: Sequence[Any]) -> str | None:
    """The reason, if it is."""
    choice = os.environ.get("SUBGRAPH_LOWER_MATMUL") or "auto"
    if choice not in ("auto", "own", "aten"):
        raise SubgraphLowerError(f"SUBGRAPH_LOWER_MATMUL must be auto, own or aten, not {choice!r}")
    options = site.program.options
    if site.program.is_step or _is_thin(site, operands):
        return None
    what = "a convolution" if site.node.target in _CONVOLUTIONS else "a matrix product"
    target = options.target_for(site.result.buffer.device.type)
    if choice == "own" and site.result.buffer.device.type == "cpu":
        return None
    if choice == "aten":
        return f"{what}, which SUBGRAPH_LOWER_MATMUL leaves to the library"
    if target != "cpp":
        return f"{what}, which the GPU's library runs on its matrix units"
    dtype = next(each.dtype for each in operands if isinstance(each, View))
    why = _library_wins(
        options.machine_for(target), _shape(site, operands), dtype, options.freezing
    )
    return why and f"{what}, which the library runs: {why}"


def _library_wins(
    machine: Machine, shape: _Shape, dtype: torch.dtype, is_frozen: bool
) -> str | None:
    is_narrow = shape.shortest <= (_FEW_CHANNELS if shape.is_convolution else _FEW)
    has_dot = {torch.bfloat16: machine.has_bf16_dot, torch.int8: machine.has_int8_dot}.get(dtype)
    if shape.multiplications < _WORTH_COMPILING and not is_frozen:
        return "it is too small to repay compiling"
    if has_dot and shape.shortest > _FEW_CHANNELS:
        return "it has the processor's instructions for this dtype"
    if is_frozen or is_narrow or (dtype.itemsize < 4 and not shape.is_convolution):
        return None
    if machine.has_tuned_library or shape.is_convolution:
        return "it is near the processor's peak, and the weights are not frozen"
    return None


def _shape(site: Site, operands: Sequence[Any]) -> _Shape:
    sizes = lambda view: [estimate(size, site.program.sizes.hints) for size in view.sizes]
    views = [each for each in operands if isinstance(each, View)]
    if site.node.target in _CONVOLUTIONS:
        is_forward = site.node.target is aten.convolution.default
        image, weight = (site.result, views[1]) if is_forward else (views[0], views[2])
        return _Shape(
            math.prod(sizes(image)) * math.prod(sizes(weight)[1:]), sizes(weight)[1], True
        )
    has_addend = site.node.target in _WITH_ADDEND
    depth, result = sizes(views[has_addend])[-1], sizes(site.result)
    return _Shape(math.prod(result) * depth, min([depth, *result[-2:]]))


def _is_thin(site: Site, operands: Sequence[Any]) -> bool:
    """A matrix-vector or outer product is bound by memory, so fusing it beats the library."""
    if site.node.target in (aten.mv.default, aten.dot.default):
        return True
    if site.node.target not in (aten.mm.default, aten.bmm.default):
        return False
    (a, b), (*batch, rows, columns) = operands, site.result.sizes
    # One product with a stored matrix, as in a layer's weights, is what the library is tuned for.
    is_ours = lambda matrix: product(batch) != 1 or matrix.buffer in site.program.looped
    return a.sizes[-1] == 1 or (columns == 1 and is_ours(a)) or (rows == 1 and is_ours(b))
