"""The launcher of real GPUs, with the simulator in place of the driver."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...launches import Launch, Script
from ...runtime.triton.compile import SHARED_KIB, span_of, target_of
from ...runtime.triton.faults import FaultWord
from ...runtime.triton.launch import GpuLauncher, Loaded
from .grid import IN_STEP, ORDERS, Kernel
from .memory import UNWRITTEN, Tensor, bytes_at

_CPU = torch.device("cpu")


class _Driver:
    """One device, with one stream that never runs behind the host."""

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


@dataclasses.dataclass(frozen=True)
class Simulator:
    """Makes the launchers of one chip."""

    architecture: str

    def __call__(self, name: str, text: str, script: Script) -> SimulatedLauncher:
        return SimulatedLauncher(self.architecture, name, text, script)


class SimulatedLauncher(GpuLauncher):
    """It times nothing, so it takes the first configuration that fits the chip."""

    def __init__(self, architecture: str, name: str, text: str, script: Script) -> None:
        super().__init__(name, text, script, _CPU, tunes=False)
        self._driver, self._target = _Driver(), target_of(architecture)
        self._shared_bytes, self._word = SHARED_KIB[architecture] << 10, FaultWord(name, _CPU)
        self._tensors: list[torch.Tensor] = []  # of the call in progress
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> None:
        with self._lock:
            self._tensors = list(args[: len(self._script.buffers)])
            try:
                super().__call__(*args)
            finally:
                self._tensors = []
                self.raise_earlier_fault()

    def _allocate(self, tensors: list[Any], sizes: Sequence[int]) -> None:
        super()._allocate(tensors, sizes)
        for buffer in set(self._script.workspace).difference(self._script.zeroed):
            marked_unwritten(tensors[self._slots[buffer]])
        self._tensors = tensors

    def _load(self, binary: Any, launch: Launch) -> Loaded | None:
        if binary.metadata.shared > self._shared_bytes:
            return None
        kernel, orders = Kernel(binary, str(self._module.__file__)), list(ORDERS)
        count = len(launch.buffers) + launch.checks + len(launch.sizes)

        def run(programs: int, y: int, z: int, stream: int, *arguments: int) -> None:
            kernel.launch(programs, arguments[:count], self._reachable(launch), orders)
            orders[:] = [IN_STEP]  # Races are found in any order, and this one is the quickest.

        return run, ()

    def _reachable(self, launch: Launch) -> list[Tensor]:
        assert self._word
        tensors = [
            extent(b.name, self._tensors[self._slots[b]], b in launch.writes)
            for b in launch.buffers
        ]
        # Any one of the faults that threads report will do.
        return [*tensors, extent("the fault word", self._word.tensor, True)._replace(may_race=True)]


def extent(name: str, tensor: torch.Tensor, is_written: bool) -> Tensor:
    start, size = tensor.data_ptr(), tensor.element_size()
    return Tensor(
        name, start, start + span_of(tensor) * size * (tensor.numel() > 0), size, is_written
    )


def marked_unwritten(tensor: torch.Tensor) -> torch.Tensor:
    """Fills fresh memory with a pattern, which stays wherever no kernel or library writes."""
    _, start, end, *_ = extent("", tensor, True)
    if end - start >= 4 and start % 4 == 0:
        bytes_at(start, end - end % 4).view(np.uint32)[:] = UNWRITTEN
    return tensor
