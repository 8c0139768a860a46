"""Each back end as functions: plan the nests, print the kernels, and load or save them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import autotune
from .codegen import cpp, triton
from .codegen.source import KernelSource
from .host_machine import usable_cores
from .ir import Nest, Program, arguments_of
from .machine import Machine
from .options import Options
from .runtime import launch, library
from .runtime.triton import compile as triton_compile
from .runtime.triton import launch as triton_launch
from .schedule import cpu, gpu
from .schedule.context import Context

_MOST_UNITS = 8


class Target(NamedTuple):
    """Each function sees only what runs on this target, and each kernel once.

    Only the last two need a compiler. `build` gives what a saved program holds of each kernel.
    """

    slice: Callable[[Program, Options], Program]
    plan: Callable[[Program, Options], Program]
    arrange: Callable[[Sequence[Nest], Machine], Nest]
    emit: Callable[[Sequence[Any]], Mapping[str, KernelSource]]
    load: Callable[[Sequence[Any], Mapping[str, Any], Options], Mapping[str, launch.Launcher]]
    build: Callable[[Sequence[Any], Mapping[str, Any], Options], Mapping[str, dict[str, Any]]]


def _slicer(
    target: str, sliced: Callable[[Context, Nest], Sequence[Any]]
) -> Callable[..., Program]:
    def slice_loops(program: Program, options: Options) -> Program:
        def change(step: Any) -> Sequence[Any]:
            if not (isinstance(step, Nest) and options.target_for(step.device.type) == target):
                return [step]
            return sliced(Context(program, options.machine_for(target), step.device), step)

        return program.with_steps(each for step in program.steps for each in change(step))

    return slice_loops


def _plan_cpp(program: Program, options: Options) -> Program:
    if options.target_for("cpu") != "cpp":
        return program
    return cpu.schedule(
        program, options.machine_for("cpp"), autotune.fastest if options.autotunes else None
    )


def _load_cpp(
    steps: Sequence[Any], sources: Mapping[str, cpp.CppSource], options: Options
) -> dict[str, launch.Launcher]:
    units = _units(sources)
    built = library.load_libraries([*units.values()], cpp.INCLUDE_DIR, options.machine_for("cpp"))
    libraries = dict(zip(units, built))
    launchers = {}
    for step in steps:
        entry = libraries[step.name], sources[step.name].entry
        launchers[step.name] = launch.cpu_launcher(*entry, step.name, *map(len, arguments_of(step)))
    return launchers


def _build_cpp(
    steps: Sequence[Any], sources: Mapping[str, cpp.CppSource], options: Options
) -> dict[str, dict[str, Any]]:
    units = _units(sources)
    built = library.build_libraries([*units.values()], cpp.INCLUDE_DIR, options.machine_for("cpp"))
    binaries = dict(zip(units, built))
    return {
        step.name: {
            "target": "cpp",
            "library": binaries[step.name],
            "entry": sources[step.name].entry,
            **dict(zip(("buffers", "sizes"), map(len, arguments_of(step)))),
        }
        for step in steps
    }


def _units(sources: Mapping[str, cpp.CppSource]) -> Mapping[str, str]:
    return cpp.translation_units(sources.values(), min(usable_cores(), _MOST_UNITS))


@dataclasses.dataclass(frozen=True)
class TritonSource(triton.TritonModule):
    def compile_for(self, architecture: str) -> triton_compile.CompiledKernel:
        """Compiles for a GPU such as "sm_90" or "gfx942", which need not be present."""
        return triton_compile.compile_offline(self.text, self.script, architecture)


def _plan_triton(program: Program, options: Options) -> Program:
    runs_on = lambda device: options.target_for(device.type) == "triton"
    if not any(runs_on(buffer.device) for step in program.steps for buffer in step.writes):
        return program
    return gpu.schedule(program, options.machine_for("triton"), runs_on, options.autotunes)


def _emit_triton(steps: Sequence[Any]) -> dict[str, TritonSource]:
    return {step.name: TritonSource(**vars(triton.emit_triton(step))) for step in steps}


def _load_triton(
    steps: Sequence[Any], sources: Mapping[str, TritonSource], options: Options
) -> dict[str, launch.Launcher]:
    devices = {step.name: step.device for step in steps}
    launchers = {
        name: triton_launch.triton_launcher(
            name, sources[name].text, sources[name].script, device, options.autotunes
        )
        for name, device in devices.items()
    }
    triton_launch.compile_ahead(launchers.values())
    return launchers


def _build_triton(
    steps: Sequence[Any], sources: Mapping[str, TritonSource], options: Options
) -> dict[str, dict[str, Any]]:
    return {
        step.name: {
            "target": "triton",
            "text": sources[step.name].text,
            "script": sources[step.name].script,
            "device": str(step.device),
            "tunes": options.autotunes,
        }
        for step in steps
    }


TARGETS = {
    "cpp": Target(
        _slicer("cpp", lambda context, nest: [cpu.sliced(context, nest)]),
        _plan_cpp,
        cpu.arrange,
        cpp.emit_cpp,
        _load_cpp,
        _build_cpp,
    ),
    "triton": Target(
        _slicer("triton", gpu.sliced),
        _plan_triton,
        gpu.arrange,
        _emit_triton,
        _load_triton,
        _build_triton,
    ),
}
