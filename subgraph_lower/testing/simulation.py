"""Puts the simulator behind Triton's kernels for CPU tensors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from .. import host_machine
from ..machine import KB, MACHINES, Machine, gpu
from ..options import choose
from ..runtime import launch
from ..runtime.triton.compile import SHARED_KIB, require_triton
from ..runtime.triton.launch import CpuTensorLauncher

_DEFAULT_ARCHITECTURE = "sm_80"
_ARCHITECTURES = "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90"
_CPU_ALLOCATORS = "_empty", "_empty_small", "_empty_large"  # as host functions call them


@contextlib.contextmanager
def simulated_gpu(architecture: str = _DEFAULT_ARCHITECTURE) -> Iterator[None]:
    """Gives CPU tensors the kernels of a GPU, and executes the PTX that Triton compiles for it.

    A race, a misaligned access, an address outside every tensor or a read of unwritten memory
    raises an AssertionError that names the kernel and your line. An instruction that the simulator
    lacks raises NotImplementedError.

    It holds for all threads. Entering and leaving call `torch.compiler.reset()`, or a function that
    was compiled on one side would keep its kernels on the other.
    """
    with simulating(architecture), mock.patch.dict(os.environ, SUBGRAPH_LOWER_TARGET="triton"):
        torch.compiler.reset()
        try:
            yield
        finally:
            torch.compiler.reset()


@contextlib.contextmanager
def simulating(architecture: str | None = None) -> Iterator[None]:
    """What is lowered for Triton is scheduled for that chip, and simulated when it is called.

    By default it is the chip that is being simulated already, if one is.
    """
    if architecture is None:
        architecture = getattr(CpuTensorLauncher.simulator, "architecture", _DEFAULT_ARCHITECTURE)
    choose("simulated architecture", architecture, _ARCHITECTURES)
    require_triton()
    from .simulator.launcher import Simulator, marked_unwritten  # It needs numpy.

    def marking(allocate: Any) -> Callable[..., torch.Tensor]:
        return lambda *layout: marked_unwritten(allocate(*layout))

    allocators = {name: marking(launch._HELPERS[name]) for name in _CPU_ALLOCATORS}
    with (
        mock.patch.object(host_machine, "ABSENT_GPU", _machine(architecture)),
        mock.patch.object(CpuTensorLauncher, "simulator", Simulator(architecture)),
        mock.patch.dict(launch._HELPERS, allocators),
    ):
        yield


def _machine(architecture: str) -> Machine:
    """The named machine of that architecture, or else an A100 with its shared memory."""
    named = {machine.architecture: machine for machine in MACHINES.values()}
    like = MACHINES["a100"]
    caches, rates = (
        (SHARED_KIB[architecture] * KB, like.l2_bytes),
        (like.bytes_per_second, like.flops),
    )
    return named.get(architecture) or gpu(architecture, architecture, like.threads, caches, *rates)
