"""What the passes know of the processor that they schedule for, and some common ones by name."""

from __future__ import annotations

import dataclasses

KB, MB = 1 << 10, 1 << 20
LINE_BYTES = 64  # of a CPU's cache

# Instruction sets, under the names that Linux gives them.
SSE2 = frozenset({"sse2"})
AVX2 = SSE2 | {"avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AMX = frozenset({"amx_bf16", "amx_int8"})
NEON = frozenset({"asimd"})
# Products of narrow types that add into 32 bits. "mma" stands for a GPU's matrix instructions.
BF16_DOT = frozenset({"avx512_bf16", "bf16", "mma_bf16"})
INT8_DOT = frozenset({"avx512_vnni", "avx_vnni", "asimddp", "i8mm", "mma_int8"})


@dataclasses.dataclass(frozen=True)
class Machine:
    """Plain data, so that any machine can be scheduled for on any other.

    On a GPU, read "warp" for a vector, "multiprocessor" for a thread and "shared memory" for L1.
    """

    name: str
    architecture: str  # "x86_64" or "aarch64", or a GPU's, such as "sm_90" or "gfx942"
    is_gpu: bool
    lanes: int  # float32 values in a vector register
    registers: int  # vector registers that one thread, or one warp, can use
    l1_bytes: int  # for data, of one thread
    l2_bytes: int  # of one thread; on a GPU all share it
    l3_bytes: int  # shared; 0 if there is none
    threads: int
    features: frozenset[str]  # the instruction sets that kernels may use
    has_tuned_library: bool  # torch's matrix products are near the peak here
    # Rough peaks of all threads together.
    bytes_per_second: float
    flops: float  # in float32, counting a multiply-add as two
    flags: tuple[str, ...] = ()  # what makes a C++ compiler choose these instructions

    @property
    def last_cache_bytes(self) -> int:
        return max(self.l2_bytes, self.l3_bytes)

    @property
    def own_cache_bytes(self) -> int:
        """What one thread can keep near, while all the others do the same."""
        return self.l1_bytes + self.l2_bytes // self.threads if self.is_gpu else self.l2_bytes

    @property
    def has_bf16_dot(self) -> bool:
        return bool(self.features & BF16_DOT)

    @property
    def has_int8_dot(self) -> bool:
        return bool(self.features & INT8_DOT)

    @property
    def has_matrix_units(self) -> bool:
        return "mma_f16" in self.features

    @property
    def has_amx(self) -> bool:
        return bool(self.features & AMX)


def cpu(
    name: str,
    features: frozenset[str],
    flags: tuple[str, ...],
    caches: tuple[int, int, int],
    threads: int = 8,
    has_tuned_library: bool = False,
) -> Machine:
    """A processor whose registers and peak rates follow from its instruction sets."""
    lanes = 16 if "avx512f" in features else 8 if "avx2" in features else 4
    is_arm = "asimd" in features
    # Two vector pipes at 3 GHz. Each thread can stream about 12 GB/s, until the bus is full.
    flops = threads * lanes * (4 if is_arm or "fma" in features else 2) * 3e9
    return Machine(
        name,
        "aarch64" if is_arm else "x86_64" if "sse2" in features else "other",
        False,
        lanes,
        32 if is_arm or lanes == 16 else 16,
        *caches,
        threads,
        features,
        has_tuned_library,
        min(threads * 12e9, max(50e9, threads * 4e9)),
        flops,
        flags,
    )


def gpu(
    name: str,
    architecture: str,
    multiprocessors: int,
    caches: tuple[int, int],
    bytes_per_second: float,
    flops: float,
) -> Machine:
    """A card whose warps and matrix instructions follow from its architecture."""
    lanes = 64 if architecture.startswith("gfx9") else 32
    is_old = architecture in ("sm_70", "sm_72", "sm_75")  # Triton leaves their matrix units idle.
    features = frozenset(() if is_old else {"mma_f16", "mma_bf16", "mma_int8"})
    sizes = *caches, 0, multiprocessors
    return Machine(
        name, architecture, True, lanes, 255, *sizes, features, True, bytes_per_second, flops
    )


_V4 = "-march=x86-64-v4"
MACHINES = {
    machine.name: machine
    for machine in (
        cpu("x86-64", SSE2, ("-march=x86-64",), (32 * KB, 256 * KB, 8 * MB)),
        cpu("avx2", AVX2, ("-march=x86-64-v3",), (32 * KB, 512 * KB, 32 * MB)),
        cpu("avx512", AVX512, (_V4,), (32 * KB, 1 * MB, 32 * MB), has_tuned_library=True),
        cpu(
            "zen4",
            AVX512 | {"sse4a", "avx512_bf16", "avx512_vnni"},
            (_V4, "-msse4a", "-mavx512bf16", "-mavx512vnni"),
            (32 * KB, 1 * MB, 32 * MB),
        ),
        cpu(
            "sapphire-rapids",
            AVX512 | AMX | {"avx512_bf16", "avx512_vnni", "avx_vnni"},
            ("-march=sapphirerapids",),
            (48 * KB, 2 * MB, 105 * MB),
            has_tuned_library=True,
        ),
        cpu("neon", NEON, ("-march=armv8-a",), (64 * KB, 1 * MB, 32 * MB)),
        gpu("t4", "sm_75", 40, (64 * KB, 4 * MB), 0.32e12, 8.1e12),
        gpu("a100", "sm_80", 108, (163 * KB, 40 * MB), 2.0e12, 19.5e12),
        gpu("rtx4090", "sm_89", 128, (99 * KB, 72 * MB), 1.0e12, 82e12),
        gpu("h100", "sm_90", 132, (227 * KB, 50 * MB), 3.35e12, 67e12),
        gpu("mi300x", "gfx942", 304, (64 * KB, 32 * MB), 5.3e12, 163e12),
    )
}
