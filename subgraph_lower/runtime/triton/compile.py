"""Loads generated Triton modules, and compiles their functions. Neither needs a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...errors import BuildError
from ...ir import buffer
from ...ir.dtypes import NAMES
from ...launches import Config, Launch, Script
from .. import cache
from .variants import Variant, variant_for


class _LanguageLock:
    """The interpreter replaces parts of `triton.language` as it runs, and compilers read them."""

    def __init__(self) -> None:
        self._change, self._readers = threading.Condition(), 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._change:
            self._readers += 1
        try:
            yield
        finally:
            with self._change:
                self._readers -= 1
                self._change.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._change:
            self._change.wait_for(lambda: not self._readers)
            yield


LANGUAGE_LOCK = _LanguageLock()
SHARED_KIB = {
    **{"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90": 227},
    **{"sm_100": 227, "sm_103": 227, "sm_120": 99, "gfx90a": 64, "gfx942": 64, "gfx950": 160},
}
_POINTEES = {
    **NAMES,
    **{torch.bool: "u8", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"},
}


@dataclasses.dataclass(frozen=True)
class CompiledFunction:
    """One launch's binary. `spills` is in bytes for each thread, and `shared_memory` in bytes."""

    name: str
    assembly: str = dataclasses.field(repr=False)
    registers: int
    spills: int
    shared_memory: int
    config: Config


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """The binaries of all of a kernel's launches. Each figure is the greatest among them."""

    architecture: str
    functions: tuple[CompiledFunction, ...]

    @property
    def assembly(self) -> str:
        return "\n".join(function.assembly for function in self.functions)

    @property
    def registers(self) -> int:
        return max((function.registers for function in self.functions), default=0)

    @property
    def spills(self) -> int:
        return max((function.spills for function in self.functions), default=0)

    @property
    def shared_memory(self) -> int:
        return max((function.shared_memory for function in self.functions), default=0)


def require_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise BuildError(
            "Kernels for a GPU, and the target 'triton', need Triton 3.6 or later: "
            "pip install 'triton>=3.6'"
        ) from error
    if triton.knobs.runtime.interpret:
        raise BuildError(
            "Unset TRITON_INTERPRET. subgraph_lower uses Triton's interpreter by itself for CPU "
            "tensors when SUBGRAPH_LOWER_TARGET=triton."
        )
    return triton


def load_module(text: str) -> ModuleType:
    """`triton.jit` reads a function's source, so the text goes through a file."""
    require_triton()
    digest = cache.key(text)
    name = f"subgraph_lower_triton_{digest[:24]}"
    with LANGUAGE_LOCK.alone():
        if name not in sys.modules:
            # An import would leave bytecode in the cache, with no checksum and beyond its limit.
            module = ModuleType(name)
            module.__file__ = str(cache.text_file(f"{digest}.py", text))
            exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
            sys.modules[name] = module
        return sys.modules[name]


def pointer_type(dtype: torch.dtype) -> str:
    return f"*{_POINTEES[dtype]}"


def span_of(tensor: torch.Tensor) -> int:
    """The number of elements from the first to the last, gaps included."""
    return buffer.span_of(tensor.shape, tensor.stride())


def constants_for(config: Config, variant: Variant) -> dict[str, Any]:
    language = require_triton().language
    return {**config.constants, "INDEX": language.int64 if variant.is_wide else language.int32}


def argument_types(launch: Launch, variant: Variant) -> list[str]:
    pointers = [pointer_type(buffer.dtype) for buffer in launch.buffers]
    sizes = ["i64" if variant.is_wide else "i32"] * len(launch.sizes)
    return pointers + ["*i32"] * launch.checks + sizes


def build(module: ModuleType, launch: Launch, config: Config, variant: Variant, target: Any) -> Any:
    """Triton's compiled kernel. Triton keeps a cache of these on disk."""
    triton, function = require_triton(), getattr(module, launch.function)
    constants = constants_for(config, variant)
    kinds = argument_types(launch, variant) + ["constexpr"] * len(constants)
    multiples = list(variant.multiples)
    multiples[len(launch.buffers) : len(launch.buffers)] = [False] * launch.checks
    hints = {(n,): [["tt.divisibility", 16]] for n, holds in enumerate(multiples) if holds}
    warps = max(config.warps * 32 // target.warp_size, 1) if config.keeps_threads else config.warps
    options = {"num_warps": warps, "num_stages": config.stages, "enable_fp_fusion": False}
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False  # or libdevice flushes denormals
    signature = dict(zip(function.arg_names, kinds, strict=True))
    with LANGUAGE_LOCK.shared():
        try:
            source = triton.compiler.ASTSource(function, signature, constants, hints)
            return triton.compile(source, target, options)
        except (triton.TritonError, RuntimeError) as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise BuildError(
                f"Triton could not compile {launch.function} in {module.__file__} "
                f"for {target.backend} {target.arch}:\n{cause}"
            ) from error


def compile_offline(text: str, script: Script, architecture: str) -> CompiledKernel:
    """For aligned tensors, with every symbolic size taken to be a modest multiple of 16."""
    target, module = target_of(architecture), load_module(text)
    limit = SHARED_KIB.get(architecture, 64) << 10
    sizes, functions = {size.name: 16 for size in script.sizes}, []
    for launch in script.launches:
        variant = variant_for(launch, [0] * len(launch.buffers), sizes)
        for config in launch.configs:
            binary = build(module, launch, config, variant, target)
            if binary.metadata.shared <= limit:
                break
        assembly, registers, spills = resources_of(binary)
        shared = binary.metadata.shared
        functions.append(
            CompiledFunction(launch.function, assembly, registers, spills, shared, config)
        )
    return CompiledKernel(architecture, tuple(functions))


@functools.cache
def target_of(architecture: str) -> Any:
    target = require_triton().backends.compiler.GPUTarget
    if match := re.fullmatch(r"sm_(\d{2,3})", architecture):
        return target("cuda", int(match[1]), 32)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", architecture):
        return target("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    raise ValueError(f"{architecture!r} is not a GPU architecture such as 'sm_90' or 'gfx942'")


def resources_of(binary: Any) -> tuple[str, int, int]:
    """The assembly, the registers per thread, and the bytes that a thread spills."""
    if "amdgcn" in binary.asm:
        assembly = binary.asm["amdgcn"]
        counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count): +(\d+)", assembly))
        return assembly, int(counts["vgpr_count"]), 4 * int(counts["vgpr_spill_count"])
    # The binary records only its stack, which libdevice's sine also uses for huge arguments.
    assembly = binary.asm["ptx"]
    chip = re.findall(r"\.target +(\w+)", assembly)[0]
    ptxas = require_triton().backends.nvidia.compiler.get_ptxas(binary.metadata.target.arch).path
    fusion = f"--fmad={binary.metadata.enable_fp_fusion}".lower()
    command = [ptxas, "-v", f"--gpu-name={chip}", fusion, "kernel.ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(assembly)
        report = subprocess.run(command, cwd=folder, capture_output=True, check=True)
    spills = sum(map(int, re.findall(rb"(\d+) bytes spill stores", report.stderr)))
    return assembly, int(re.findall(rb"Used (\d+) registers", report.stderr)[0]), spills
