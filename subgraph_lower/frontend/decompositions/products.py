"""Decompositions into matrix products that run faster than the operator as it was traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...lowering.nodes import aten, is_plain

_MANY_ROWS = 256  # so many that fetching the matrix for each batch costs little
_FEWEST_PIXELS = 32  # with fewer, each image of a batch would fetch the weights for little work


def product_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        aten.bmm.default: _batch_as_rows,
        aten.convolution.default: _convolution,
        aten.convolution_backward.default: _convolution_backward,
    }


def _batch_as_rows(a: Tensor, b: Tensor) -> Any:
    """`linear` of a transposed input is traced as many small products with one matrix."""
    if not (is_plain(a) and is_plain(b) and a.dim() == b.dim() == 3):
        return NotImplemented
    facts = b.stride(0) == 0, a.size(0) > 1, a.size(0) == b.size(0)
    if not all(map(statically_known_true, facts)) or statically_known_true(a.size(1) >= _MANY_ROWS):
        return NotImplemented
    return aten._unsafe_view(a.flatten(0, 1) @ b[0], [*a.shape[:2], b.size(2)])


def _is_product(x: Tensor, weight: Tensor, window: Sequence[Any]) -> bool:
    """Sizes that are symbolic are left alone, since asking about them would add guards."""
    if not (is_plain(x) and is_plain(weight)):
        return False
    stride, padding, _, transposed, _, groups = window
    numbers = *x.shape, *x.stride(), *weight.shape, *weight.stride(), *stride, *padding, groups
    return (
        all(isinstance(each, int) for each in numbers)
        and x.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and (transposed, groups) == (False, 1)
        and {*weight.shape[2:], *stride} == {1}
        and not any(padding)
        and x.dim() == weight.dim()
        and x.size(1) == weight.size(1) > 1
        and x.numel() * weight.numel() > 0
        and x.shape[2:].numel() >= _FEWEST_PIXELS
        # Channels last, in either operand, would be the result's format too.
        and x.is_contiguous()
        and weight.stride() == (weight.size(1), *weight.shape[2:], 1)
    )


def _for_each_image(matrix: Tensor, images: Tensor, bias: Tensor | None = None) -> Tensor:
    batch, _, *pixels = images.shape
    operands = matrix.expand(batch, -1, -1), images.flatten(2)
    result = torch.bmm(*operands) if bias is None else torch.baddbmm(bias[:, None], *operands)
    dense: Tensor = aten._unsafe_view(result, [batch, len(matrix), *pixels])  # so it is no view
    return dense


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Any:
    """For a window of one pixel, oneDNN would reorder all three tensors into fresh pages."""
    if not _is_product(x, weight, window):
        return NotImplemented
    if bias is not None and (bias.dtype, bias.shape) != (x.dtype, weight.shape[:1]):
        return NotImplemented
    return _for_each_image(weight.flatten(1), x, bias)


def _convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any
) -> Any:
    """The other two gradients sum over the batch, which oneDNN does as fast as a product."""
    *window, (wants_x, *others) = rest
    if not (wants_x and _is_product(x, weight, window)):
        return NotImplemented
    remaining = grad, x, weight, bias_sizes, *window, [False, *others]
    gradients = aten.convolution_backward(*remaining)[1:] if any(others) else (None, None)
    return _for_each_image(weight.flatten(1).T, grad), *gradients
