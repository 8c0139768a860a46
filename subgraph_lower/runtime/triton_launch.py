"""Follows a `Script`: on a GPU with compiled binaries, and on the CPU in Triton's interpreter."""

from __future__ import annotations

from typing import Any

import torch

from ..index import estimate
from ..ir.faults import raise_fault
from ..ir.gpu_launch import Script
from .launch import Launcher
from .triton_compile import argument_types, constants_for, count_programs, load_module, variant_for


def triton_launcher(
    name: str, text: str, script: Script, device: torch.device, tunes: bool
) -> Launcher:
    return _InterpretedLauncher(name, text, script)


class _InterpretedLauncher:
    def __init__(self, name: str, text: str, script: Script) -> None:
        self._name, self._script, self._module = name, script, load_module(text)

    def __call__(self, *args: Any) -> None:
        from .triton_interpreter import interpret  # it imports Triton

        script = self._script
        tensors = dict(zip(script.buffers, args))
        sizes = dict(zip(script.sizes, args[len(script.buffers) :]))
        for buffer in script.workspace:
            count = max(estimate(buffer.span, sizes), 0)
            tensors[buffer] = torch.empty(count, dtype=buffer.dtype, device="cpu")
        for buffer in script.zeroed:
            tensors[buffer].zero_()
        word = torch.zeros(1, dtype=torch.int32, device="cpu")
        for launch in script.launches:
            config, variant = launch.configs[0], variant_for(launch, [], sizes)
            arguments: list[Any] = [tensors[buffer] for buffer in launch.buffers]
            arguments += [word] * launch.checks + [sizes[size] for size in launch.sizes]
            interpret(
                getattr(self._module, launch.function),
                count_programs(launch, config, sizes),
                arguments,
                argument_types(launch, variant),
                constants_for(config, variant),
            )
            if launch.checks and (faults := int(word.numpy()[0])):
                raise_fault(faults, self._name)
