"""Prices a product or a convolution twice: in our loops, and in the library that torch has.

Our loops fuse with their neighbours and keep frozen weights packed. A library costs no compiling,
and may use instructions that the loops do not. Prices are in cycles of one thread.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

from ..index import estimate
from ..ir import Buffer, LibraryCall, Nest, Origin, Program
from ..machine import Machine
from ..options import Options
from .dots import NARROW, dot_in

_WORTH_COMPILING = 1 << 20  # multiplications: fewer take about as long as any call does
_LIBRARY_TILE = 8  # a shorter side leaves a convolution's or a dot instruction's lanes idle
_REPACKING = 0.4  # for each element, in a call of BLAS
_NEAR_BYTES, _FAR_BYTES = 32, 4  # stored and loaded again in a cycle: in the cache, and past it


class LibraryChoice:
    """Lowering offers each call, and `reconsider` prices the rest again after fusion."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._fused: list[LibraryCall] = []
        self._reasons: dict[Origin, str] = {}

    def __call__(self, call: LibraryCall) -> str | None:
        """The reason, if the library wins however well the loops fuse."""
        if reason := self._reasons.get(call.origin):
            return reason
        options = self._options
        suits_amx = options.freezing and call.tensors[0].dtype in NARROW and not call.is_convolution
        uses_amx = suits_amx and options.machine_for("cpp").has_amx
        if not (reason := self._reason(call, call.fusable, options.freezing, uses_amx)):
            self._fused.append(call)
        return reason

    def reconsider(self, fused: Program) -> bool:
        """Whether more calls win, now that it is known what fusion saves and what is frozen."""
        nests = [step for step in fused.all_steps() if isinstance(step, Nest)]
        used = {buffer.name for step in fused.all_steps() for buffer in step.reads + step.writes}
        stored = used - {buffer.name for nest in nests for buffer in nest.locals}
        frozen = {
            stage.body.origin(product.reduce)
            for stage in (stage for nest in nests for stage in nest.stages)
            for product in (() if fused.frozen.isdisjoint(stage.reads) else stage.products)
        }
        machine = self._options.machine_for("cpp")
        on_amx = {
            stage.body.origin(found.reduce)
            for nest in nests
            for stage in nest.stages
            if (found := dot_in(stage, nest, fused, machine)) and not found.is_split
        }
        before = len(self._reasons)
        for call in self._fused:
            saved = [buffer for buffer in call.fusable if buffer.name not in stored]
            if reason := self._reason(call, saved, call.origin in frozen, call.origin in on_amx):
                self._reasons[call.origin] = reason
        return len(self._reasons) > before

    def _reason(
        self, call: LibraryCall, saved: Collection[Buffer], is_frozen: bool, uses_amx: bool
    ) -> str | None:
        options, device = self._options, call.tensors[0].buffer.device.type
        what = "a convolution" if call.is_convolution else "a matrix product"
        if options.matmul == "own" and device == "cpu":
            return None
        if options.matmul == "aten":
            return f"{what}, which matmul='aten' leaves to the library"
        if options.target_for(device) != "cpp":
            return f"{what}, which the GPU's library runs on its matrix units"
        if uses_amx:
            return None
        count = sum(estimate(loop.iterations, call.hints) for loop in call.loops)
        machine, dtype = options.machine_for("cpp"), call.tensors[0].dtype
        if count < _WORTH_COMPILING and not options.freezing:
            return f"{what}, which the library runs: it is too small to repay compiling"
        at_peak = count * max(dtype.itemsize // 4, 1) / (2 * machine.lanes)
        own = at_peak / (0.95 if is_frozen else 0.6 if call.is_convolution else 0.8)
        saved = () if call.is_convolution else saved  # its loops store copies in their place
        sizes = [estimate(each.numel, call.hints) * each.dtype.itemsize for each in saved]
        traffic = sum(n / (_NEAR_BYTES if n <= machine.l2_bytes else _FAR_BYTES) for n in sizes)
        if own <= _in_library(call, machine, at_peak) + traffic:
            return None
        why = "it is near the processor's peak, and the weights are not frozen"
        if _has_dot(machine, dtype):
            why = "it has the processor's instructions for this dtype"
        return f"{what}, which the library runs: {why}"


def _in_library(call: LibraryCall, machine: Machine, at_peak: float) -> float:
    """`at_peak` is the time of its multiply-adds on the vector pipes."""
    dtype = call.tensors[0].dtype
    if call.is_convolution or _has_dot(machine, dtype):
        of_peak = 0.9 * (2 if _has_dot(machine, dtype) else 1)
        return at_peak / of_peak / min(_shortest_side(call) / _LIBRARY_TILE, 1)
    of_peak = 0.2 if dtype.itemsize < 4 else 0.95 if machine.has_tuned_library else 0.6
    return at_peak / of_peak + _REPACKING * sum(estimate(x.numel, call.hints) for x in call.tensors)


def _has_dot(machine: Machine, dtype: torch.dtype) -> bool:
    dots = {torch.bfloat16: machine.has_bf16_dot, torch.int8: machine.has_int8_dot}
    return dots.get(dtype, False)


def _shortest_side(call: LibraryCall) -> int:
    """Of a product's rows, columns and terms. For a convolution, the channels in a group."""
    if call.is_convolution:
        weight = call.tensors[2 if "backward" in call.origin.operator else 1]
        return max(estimate(weight.sizes[1], call.hints), 1)
    sides = [
        math.prod(estimate(size, call.hints) for variable, size in loop.axes if variable in axes)
        for loop in call.loops
        for product in loop.products
        for axes in (product.rows, product.columns, product.summed)
    ]
    return max(min(sides), 1)
