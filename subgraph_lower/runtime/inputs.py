"""The one gate between a graph's inputs and its kernels, which take a pointer for plain memory.

Dynamo's guards do not cover them all. An optimizer's tensors are known by identity alone, and a
backward gets whatever autograd and the user's hooks hand it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import counters, drivers
from ..compat import speed
from ..compat.functorch import has_dual_level, is_batched, is_wrapped
from ..compat.operators import dispatches_to_python
from ..compat.tracing import is_any_autocast_enabled, without_autocast
from ..ir.buffer import span_of

Host = Callable[[list[Any]], Any]

_log = logging.getLogger("subgraph_lower")


class LastInputs:
    """`match` says, in one quick call, whether tensors are like those that last passed.

    It sees their types, dispatch keys, dtypes, devices and layouts, and whether autocast is on.
    """

    def __init__(self) -> None:
        self.match: Callable[..., bool] = lambda *tensors: False

    def remember(self, *tensors: torch.Tensor, fixed: int | None = None) -> None:
        """Any after the first `fixed` may have other sizes and strides next time."""
        same = tensors[:fixed]
        free = [[None] * tensor.dim() for tensor in tensors[len(same) :]]
        self.match = speed.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[*(list(tensor.shape) for tensor in same), *free],
            dynamic_dims_strides=[*(list(tensor.stride()) for tensor in same), *free],
        ).check


class Gate(LastInputs):
    """What a host function turns to when its inputs do not `match`."""

    def __init__(self, name: str, in_aten: Host, is_guarded: bool) -> None:
        super().__init__()
        self.checks_sizes = not is_guarded  # symbolic ones, which `match` leaves open
        self._name, self._in_aten = name, in_aten
        self._diversion = Diversion(f"the {name} graph")

    def detour(self, host: Host, args: list[Any], calls_aten: bool) -> Any:
        """The graph's results, if the host cannot simply go on. Otherwise None."""
        obstacle = next(filter(None, map(_obstacle, args)), None)
        if obstacle is None and not (calls_aten and is_any_autocast_enabled()):
            return None
        with without_autocast():  # the graph holds every cast that it needs
            if obstacle is None:
                return (host(args),)
            self._diversion.report(obstacle)
            return (self._in_aten(args),)

    def checked(
        self,
        tensor: torch.Tensor,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        is_updated: bool = False,
    ) -> torch.Tensor:
        """The tensor, or if it is only read, a plain copy with the strides that kernels expect."""
        # A hook may hand back a saved tensor in another dtype, which eager would promote.
        converts = self._name == "backward" and tensor.is_floating_point()
        fits = tensor.shape == tuple(sizes) and tensor.device == device
        if fits and (converts or tensor.dtype == dtype):
            conforming = conform(tensor.to(dtype), sizes, strides, dtype)
            if conforming is tensor or not is_updated:
                return _with_memory(conforming)
        raise RuntimeError(
            f"a graph was compiled for {dtype} of sizes {tuple(sizes)} and strides "
            f"{tuple(strides)} on {device}, but got {tensor.dtype} of sizes {tuple(tensor.shape)} "
            f"and strides {tensor.stride()} on {tensor.device}. If the tensor's data was replaced, "
            "as by `module.to()`, call torch.compiler.reset()."
        )


class Diversion:
    """Counts the calls that run without kernels, and logs each reason once."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._reported: set[str] = set()

    def report(self, reason: str) -> None:
        counters.add("aten_runs")
        if reason not in self._reported:
            self._reported.add(reason)
            _log.warning("subgraph_lower runs %s in ATen, because %s", self._subject, reason)


def conform(
    tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """`tensor` as plain memory with that layout, copied if it is anything else."""
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return drivers.conform(tensor, sizes, strides, dtype)


def _obstacle(value: Any) -> str | None:
    """Why no copy could stand for an input."""
    if not isinstance(value, torch.Tensor):
        return None
    if is_batched(value):
        return "an input is batched, as under vmap"
    if is_wrapped(value):
        return "an input is wrapped by a function transform"
    if dispatches_to_python(value):
        return f"an input is a {type(value).__name__}"
    if has_dual_level() and forward_ad.unpack_dual(value).tangent is not None:
        return "an input has a tangent for forward-mode differentiation"
    return None


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    span = span_of(tensor.shape, tensor.stride())
    if (
        span
        and (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().size()
    ):
        raise RuntimeError(
            f"the storage of an input of sizes {tuple(tensor.shape)} has been freed or shrunk"
        )
    return tensor
