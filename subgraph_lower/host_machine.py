"""The machine that this process runs on. No other module asks the system about it.

Nothing here starts a process, so lowering needs no compiler.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
import mmap
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from . import machine
from .errors import BuildError
from .machine import AMX, AVX2, AVX512, BF16_DOT, INT8_DOT, KB, MB, NEON, SSE2, Machine

ABSENT_GPU = machine.MACHINES["h100"]  # A simulation puts its own chip here.

_KNOWN_FEATURES = AVX512 | AMX | NEON | BF16_DOT | INT8_DOT | {"sse4a"}
_USUAL_CACHES = 32 * KB, 512 * KB, 256 * MB  # The last is generous: kernels then bypass no cache.
# Lines of /proc/cpuinfo that decide what "native" means, on x86-64 and aarch64.
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "model name", "flags"}
_CPU_FIELDS |= {"CPU implementer", "CPU part", "Features"}
_MAC_FEATURES = {
    "asimddp": "hw.optional.arm.FEAT_DotProd",
    "bf16": "hw.optional.arm.FEAT_BF16",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
}
# A value of -march or -mcpu has the features of every pattern that it matches.
_FEATURES_OF_TARGETS = {
    r"x86-64-v3|core-avx2|haswell|broadwell|bdver4|znver\d|\w+lake(-s)?|\w+forest": AVX2,
    r"x86-64-v4|skylake-avx512|znver[4-9]|kn[lm]|\w+rapids(-d)?": AVX512,
    r"(cannon|cascade|cooper|ice|rocket|tiger)lake(-\w+)?": AVX512,
    r"(cascade|cooper|ice|rocket|tiger)lake(-\w+)?|znver[4-9]|\w+rapids(-d)?": {"avx512_vnni"},
    r"cooperlake|znver[4-9]|\w+rapids(-d)?": {"avx512_bf16"},
    r"\w+rapids(-d)?": AMX,
    r"znver\d|bdver\d": {"sse4a"},
    r".*\+dotprod.*|apple-m\d.*|neoverse-.*": {"asimddp"},
    r".*\+bf16.*": {"bf16"},
}
_ARM_TARGETS = re.compile(r"(armv[89]|apple-|neoverse-|cortex-).*")
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_OPENMP = re.compile(r"/lib(gomp|iomp5|omp)\b[^/]*$")
_EXTENSIONS = re.compile(
    r"(avx|sse|fma|bmi|apx|asimd|sve|sme|flagm|i?lrcpc)\w*|ssse3|pni|abm|popcnt|movbe|gfni|xop|tbm"
    r"|atomics|fphp|fcma|frint|sha3"
)
_GENERIC_TARGET = re.compile(r"-march=(x86-64(-v[34])?|armv8-a)")
_PORTABLE = re.compile(r"-DSL_PORTABLE_BYTES=(16|32|64)")  # See native.h.


class Processor(NamedTuple):
    name: str
    features: frozenset[str]
    caches: tuple[int, int, int]
    has_tuned_library: bool
    identity: str  # all that decides what `-march=native` builds
    extensions: frozenset[str] = frozenset()  # more instructions, which such a build may use


def cpu() -> Machine:
    """This processor, as `SUBGRAPH_LOWER_CXXFLAGS` narrows it, with torch's number of threads."""
    found = processor()
    flags = [flag for flag in split_variable("SUBGRAPH_LOWER_CXXFLAGS") if chooses_machine(flag)]
    targets = [flag.partition("=")[2] for flag in flags if flag.startswith(("-march=", "-mcpu="))]
    if not targets:
        flags.insert(0, _native_flag(found))
    is_native = not targets or targets[-1] == "native"
    features = found.features if is_native else _features_of(targets[-1], found)
    features = functools.reduce(_switched, flags, features)  # wherever they stand
    threads = torch.get_num_threads()
    host = machine.cpu(
        "host", features, tuple(flags), found.caches, threads, found.has_tuned_library
    )
    widths = [match[1] for flag in flags if (match := _PORTABLE.fullmatch(flag))]
    return dataclasses.replace(host, lanes=int(widths[-1]) // 4) if widths else host


def gpu() -> Machine:
    """The current GPU. Where no tensor is on one, Triton's kernels are scheduled for an H100."""
    if not torch.cuda.is_initialized():
        return ABSENT_GPU
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    is_amd = bool(torch.version.hip)
    architecture = card.gcnArchName.split(":")[0] if is_amd else f"sm_{card.major}{card.minor}"
    # Not every torch tells the clocks, so the rates are a known card's, scaled to this one's size.
    known = {each.architecture: each for each in machine.MACHINES.values()}
    like = known.get(architecture) or machine.MACHINES["mi300x" if is_amd else "a100"]
    share = card.multi_processor_count / like.threads
    shared = getattr(card, "shared_memory_per_block_optin", 64 * KB)
    return machine.gpu(
        card.name,
        architecture,
        card.multi_processor_count,
        (shared, card.L2_cache_size),
        like.bytes_per_second * share,
        like.flops * share,
    )


def lacks(wanted: Machine) -> list[str]:
    """The instruction sets of a CPU that this processor does not have."""
    return sorted(wanted.features - processor().features)


def instructions_of(built_for: Machine) -> frozenset[str]:
    """What a processor must have, to run kernels that were built here for that CPU."""
    is_generic = built_for.name != "host" or all(map(_GENERIC_TARGET.fullmatch, built_for.flags))
    return built_for.features if is_generic else built_for.features | processor().extensions


def require(wanted: Machine) -> None:
    """Raises `BuildError` where running code for the CPU `wanted` would kill the process."""
    if missing := lacks(wanted):
        is_host = wanted.name == "host"
        chosen = "SUBGRAPH_LOWER_CXXFLAGS" if is_host else f"the option machine={wanted.name!r}"
        raise BuildError(
            f"This processor ({processor().name}) cannot run kernels for {chosen} "
            f"({shlex.join(wanted.flags)}): it has no {', '.join(missing)}. They can still be "
            "lowered, read and evaluated here. To run them, leave that setting out."
        )


def chooses_machine(flag: str) -> bool:
    """Whether a flag of the C++ compiler says which instructions to use."""
    is_about_instructions = flag.startswith("-m") and not flag.startswith(("-mllvm", "-mmacos"))
    return is_about_instructions or bool(_PORTABLE.fullmatch(flag))


def is_macos() -> bool:
    return sys.platform == "darwin"


@functools.cache
def openmp_library() -> str | None:
    """The path of the OpenMP runtime that torch has loaded."""
    paths = [path for path in _loaded_libraries() if _OPENMP.search(path) and os.path.exists(path)]
    # Other packages bundle runtimes too. Torch's is in its own folder, or in one beside it.
    torch_folder = os.path.realpath(os.path.dirname(torch.__file__))
    bundled = [path for path in paths if os.path.realpath(path).startswith(torch_folder)]
    shared = [path for path in paths if not re.search(r"\.(dy)?libs/", path)]
    return next(iter(bundled or shared or paths), None)


def usable_cores() -> int:
    """Those that this process may run on, or as many as its container has time for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = *_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores or 1, *(math.ceil(time / period) for time, period in quotas)])


def memory_bytes() -> int:
    """The machine's, or as much as its container allows."""
    limits = *_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(limit for (limit,) in limits)])


def is_in_c_library(symbol: str) -> bool:
    """Whether libm or libc, on which that depends, defines it."""
    for name in "libm.so.6", "libm.dylib", "libc.so":
        with contextlib.suppress(OSError):
            return hasattr(ctypes.CDLL(name), symbol)
    return False


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group around this process that sets a limit.

    In version 2 of control groups, the one controller has no name.
    """
    with contextlib.suppress(OSError):
        for _, names, own in (line.split(":", 2) for line in _OWN_GROUPS.read_text().splitlines()):
            group = Path(own.lstrip("/"))
            for each in (group, *group.parents) if controller in names.split(",") else ():
                with contextlib.suppress(OSError):
                    texts = [(_GROUPS / controller / each / name).read_text() for name in files]
                    if all(map(str.isdecimal, words := " ".join(texts).split())) and words:
                        yield list(map(int, words))


def split_variable(name: str) -> list[str]:
    text = os.environ.get(name, "")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BuildError(f"{name}={text!r} cannot be split into words: {error}.") from None


@functools.cache
def processor() -> Processor:
    with contextlib.suppress(OSError):
        return _on_macos() if is_macos() else _on_linux()
    return _as_torch_knows_it()


def _native_flag(found: Processor) -> str:
    if "sse2" in found.features:
        return "-march=native"
    if is_macos():  # Apple's clang does not know "native" on every chip.
        return "-mcpu=apple-m1" + "".join(f"+{f}" for f in ("bf16", "i8mm") if f in found.features)
    return "-mcpu=native"


def _features_of(target: str, found: Processor) -> frozenset[str]:
    base = NEON if _ARM_TARGETS.fullmatch(target) else found.features & (SSE2 | NEON)
    matches = (more for name, more in _FEATURES_OF_TARGETS.items() if re.fullmatch(name, target))
    return base.union(*matches)


def _switched(features: frozenset[str], flag: str) -> frozenset[str]:
    """The effect of a flag such as -mavx2 or -mno-avx512f, which implies others."""
    named = {f for f in _KNOWN_FEATURES if re.sub("^-m(no)?|-", "", flag) == f.replace("_", "")}
    if not flag.startswith("-mno-"):
        implied = {"avx", "avx2", "avx512f"} if flag.startswith("-mavx512") else set()
        return features | named | implied
    stem = {"-mno-avx": "avx|fma|f16c", "-mno-avx2": "avx[25_]", "-mno-avx512f": "avx512"}.get(flag)
    return frozenset(f for f in features - named if not (stem and re.match(stem, f)))


def _on_linux() -> Processor:
    info = {"machine": platform.machine()}
    with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            field, _, value = (part.strip() for part in line.partition(":"))
            if not field:
                break  # The first processor stands for all.
            if field in _CPU_FIELDS:
                info[field] = value
    sizes = {}
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((index / f).read_text().strip() for f in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) * KB
    l1, l2, l3 = _USUAL_CACHES
    flags = (info.get("flags") or info.get("Features", "")).split()
    return Processor(
        info.get("model name", info["machine"]),
        _KNOWN_FEATURES.intersection(flags),
        (sizes.get(1, l1), sizes.get(2, l2), sizes.get(3, 0 if 2 in sizes else l3)),
        info.get("vendor_id") == "GenuineIntel" and torch.backends.mkl.is_available(),
        repr(info),
        frozenset(filter(_EXTENSIONS.fullmatch, flags)),
    )


def _on_macos() -> Processor:
    def number(name: str) -> int:
        return int.from_bytes(_sysctl(name), "little")

    name = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    if platform.machine() != "arm64":
        raise OSError("not Apple silicon")
    features = NEON | {feature for feature, key in _MAC_FEATURES.items() if number(key)}
    # The fast cores share an L2, which is also the last cache that the system tells of.
    l1 = number("hw.perflevel0.l1dcachesize") or 128 * KB
    shared = number("hw.perflevel0.l2cachesize") or 12 * MB
    caches = l1, shared // (number("hw.perflevel0.cpusperl2") or 4), shared
    # Accelerate has matrix units that no kernel of ours can reach.
    return Processor(name, features, caches, True, f"{name} {sorted(features)}")


def _sysctl(name: str) -> bytes:
    """Empty if the system does not know the name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _loaded_libraries() -> list[str]:
    if is_macos():
        system = ctypes.CDLL(None)
        system._dyld_get_image_name.restype = ctypes.c_char_p
        names = map(system._dyld_get_image_name, range(system._dyld_image_count()))
        return [os.fsdecode(name) for name in names if name]
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return []
    return re.findall(r" (/.*)$", maps, re.MULTILINE)


def _as_torch_knows_it() -> Processor:
    kind = platform.machine().lower()
    base = {"x86_64": SSE2, "amd64": SSE2, "aarch64": NEON, "arm64": NEON}.get(kind, frozenset())
    capability = torch.backends.cpu.get_cpu_capability()
    features = {"AVX512": AVX512, "AVX2": AVX2}.get(capability, base)
    # The full features are unknown, so kernels are shared with no other host.
    return Processor(kind, features, _USUAL_CACHES, False, f"{kind} {platform.node()}")
