"""Checks a graph's inputs, since kernels would run past the end of one that is not as expected.

Dynamo's guards do not cover them all: an optimizer's tensors are known by identity alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir.control import conform

_guards: Any = torch._C._dynamo.guards  # type: ignore[attr-defined]


class LastInputs:
    """`match` says, in one quick call, whether tensors are laid out as those that last passed."""

    def __init__(self) -> None:
        self.match: Callable[..., bool] = lambda *tensors: False

    def remember(self, *tensors: torch.Tensor) -> None:
        static = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
        self.match = _guards.TensorGuards(*tensors, **static).check


def checked_input(
    tensor: torch.Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    is_updated: bool = False,
) -> torch.Tensor:
    """The tensor, or if only its strides differ and it is only read, a copy."""
    if (tensor.shape, tensor.dtype, tensor.device) == (tuple(sizes), dtype, device):
        conforming = conform(tensor, sizes, strides, dtype)
        if conforming is tensor or not is_updated:
            return conforming
    raise RuntimeError(
        f"a graph was compiled for {dtype} of sizes {tuple(sizes)} and strides {tuple(strides)} on "
        f"{device}, but got {tensor.dtype} of sizes {tuple(tensor.shape)} and strides "
        f"{tensor.stride()} on {tensor.device}. If the tensor's data was replaced, as by "
        "`module.to()`, call torch.compiler.reset()."
    )
