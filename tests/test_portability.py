"""Generated kernels give eager's results at each vector width, under each compiler, and on Arm."""

import os
import shutil
from pathlib import Path

import attention_support
import pytest
import torch
from emulators import ARM_COMPILER, ARM_EMULATOR, HARNESS, EmulatedArm, EmulatedAvx512, stand_in
from header_support import FLAGS, ON_X86, STORAGE_TYPES
from process_support import in_new_process, run
from random_programs import LARGE, SMALL, RandomProgram, affine
from test_matmul import check_products
from test_simd_headers import ALL_TYPES, FEW_TYPES

import subgraph_lower
from subgraph_lower import host_machine
from subgraph_lower.codegen.cpp import INCLUDE_DIR
from subgraph_lower.runtime import compiler


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def every_dtype(x, half, brain, small, wide, picks):
    """What random programs, which are all floating point, leave out."""
    return (
        torch.nn.functional.gelu(x).log_softmax(1) + x.abs().log1p() * x.cos(),
        (half.float() * 3).half(),
        brain.float().sum(0),
        (x * 2).bfloat16(),
        torch.where(x > 0, small * 3 >> 1, small // 7),
        (wide * wide % 1001).cumsum(1),
        x.argmax(1),
        (x > 2).any(0),
        x.t()[picks] + 1,
        subgraph_lower.associative_scan(affine, (x.sigmoid(), x), 1)[1],
    )


def check_every_dtype():
    x, wide = torch.randn(37, 203), torch.randint(-(2**40), 2**40, (37, 203))
    args = x, x.half(), x.bfloat16(), wide.to(torch.int8), wide, torch.randint(-203, 203, (50,))
    function = attention_support.compiled(every_dtype)
    torch.testing.assert_close(function(*args), every_dtype(*args))
    with pytest.raises(IndexError):
        function(*args[:-1], args[-1] + 2**33)


def run_every_operation():
    """On edge values and a ragged row, for an emulator to compare its own results with."""
    unary = "neg abs sign floor ceil round trunc sqrt rsqrt exp exp2 expm1 log log2 log1p erf erfc"
    unary += " sin cos tan asin acos atan sinh cosh tanh asinh sigmoid lgamma isnan isinf"
    binary = "add sub mul div floor_divide remainder fmod maximum minimum lt eq copysign atan2"
    folds = "sum prod amax amin argmax argmin cumsum any"
    dtypes = [dtype for dtype in STORAGE_TYPES if dtype != torch.bool]
    edges = torch.tensor([0.0, -0.0, 1e-30, 88.5, -104, 3e4, torch.inf, -torch.inf, torch.nan])

    def everything(x, y):
        return [
            *(getattr(torch, name)(x) for name in unary.split()),
            *(getattr(torch, name)(x, y) for name in binary.split()),
            *(getattr(torch, name)(y, dim) for name in folds.split() for dim in (0, 1)),
            *(y.abs().to(dtype) for dtype in dtypes),
            *(x.flip(1), x[:, ::2] + 1, x[:, ::3] + 1, x.t().contiguous(), y.abs() ** 1.7),
        ]

    for dtype in dtypes:
        x, y = torch.randn(5, 83) * 4, (torch.rand(5, 83) + 1) * torch.randn(5, 83).sign()
        if dtype.is_floating_point:
            x[0, : len(edges)] = edges
        y = y if dtype.is_signed else y.abs()
        torch.compiler.reset()
        attention_support.compiled(everything)(x.to(dtype), y.to(dtype))


def check_random_programs(seeds):
    for seed in seeds:
        dtype = torch.float32 if seed % 3 else torch.float64
        program = RandomProgram(seed, SMALL if seed % 2 else LARGE, dtype=dtype)
        function, inputs, expected = program.function(), program.inputs(), program.inputs()
        graph = subgraph_lower.lower(function, *program.inputs(), dynamic=seed % 5 == 0)
        torch.testing.assert_close(
            (graph(*inputs), inputs),
            (function(*expected), expected),
            **dict.fromkeys(("rtol", "atol"), 1e-3 if seed % 3 else 1e-9),
            msg=lambda text, program=program: f"{text}\n{program.source}",
        )


def check_attention(dtypes=(torch.float32, torch.bfloat16)):
    for dtype in dtypes:
        q, k, v = attention_support.qkv(1, 2, 150, 24, dtype=dtype)
        mask = attention_support.block_mask(attention_support.causal, q, k)

        def layer(attend, q, k, v, slope, mask=mask):
            return attend(q, k, v, lambda s, b, h, i, j: s.tanh() + slope[h] * (j - i), mask)

        attention_support.check(layer, q, k, v, torch.rand(2, requires_grad=True))


def check_everything():
    check_every_dtype()
    check_random_programs(range(100, 110))
    check_attention()


def check_everything_and_products():
    check_everything()
    for dtype in torch.float32, torch.float64, torch.bfloat16:
        check_products(dtype, 30)


CHECKS = [
    pytest.param(check_every_dtype, id="quick"),
    pytest.param(check_everything, id="thorough", marks=pytest.mark.slow),
]
# The flags, the CPU feature that running needs, and the float32 lanes that result.
WIDTHS = {
    "baseline": ("-march=x86-64", "sse2", 4),
    "avx2": ("-march=x86-64-v3", "avx2", 8),
    "avx512": ("-march=x86-64-v4", "avx512vl", 16),
    "avx512-bf16": ("-march=cooperlake", "avx512_bf16", 16),
    "portable-512": ("-DSL_PORTABLE_BYTES=64", None, 16),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("cxx", ["g++", "clang++"])
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.sampled(5)
def test_each_width_and_compiler(width, cxx, check, monkeypatch):
    need(cxx)
    flags, feature, lanes = WIDTHS[width]
    if feature and feature not in host_machine.processor().features:
        pytest.skip(f"this CPU has no {feature}")
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", flags)
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")
    assert host_machine.cpu().lanes == lanes
    check()
    check_products(torch.float32, 2)


@pytest.mark.slow
@pytest.mark.skipif(not ON_X86, reason="needs an x86 compiler")
@pytest.mark.parametrize("cxx", ["g++", "clang++"])
@pytest.mark.parametrize("width", ["avx512", "avx512-bf16"])
def test_avx512_kernels_build_on_any_x86(width, cxx, monkeypatch):
    need(cxx)
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", WIDTHS[width][0])
    x, wide = torch.empty(37, 203), torch.empty(37, 203, dtype=torch.int64)
    args = x, x.half(), x.bfloat16(), wide.to(torch.int8), wide, wide[0].clone()
    qkv = attention_support.qkv(1, 2, 150, 24, dtype=torch.bfloat16)
    attention = subgraph_lower.lower(subgraph_lower.flex_attention, *qkv)
    for graph in (subgraph_lower.lower(every_dtype, *args), attention, attention.backward):
        for kernel in graph.kernels:
            assert compiler.find().build(kernel.source, INCLUDE_DIR).startswith(b"\x7fELF")
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")
    (product,) = subgraph_lower.lower(lambda a: a @ a.T, x).kernels
    assert compiler.find().build(product.source, INCLUDE_DIR).startswith(b"\x7fELF")


@pytest.mark.slow
def test_under_the_address_and_undefined_behaviour_sanitizers():
    need("g++")
    names = "libasan.so", "libstdc++.so"  # The first must find the second's `throw` at start-up.
    runtimes = [run("g++", f"-print-file-name={name}").strip() for name in names]
    if not all(Path(each).is_absolute() for each in runtimes):
        pytest.skip("g++ has no libasan")
    in_new_process(
        check_everything_and_products,
        timeout=3000,
        SUBGRAPH_LOWER_MATMUL="own",
        CXX="g++",
        SUBGRAPH_LOWER_CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -O1",
        SUBGRAPH_LOWER_POOL_MB=0,
        LD_PRELOAD=":".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python keeps its memory to the end.
    )


@pytest.mark.parametrize("check", CHECKS)
def test_on_emulated_arm(check, tmp_path, monkeypatch):
    need(ARM_COMPILER, ARM_EMULATOR)
    arm = EmulatedArm(tmp_path)
    monkeypatch.setenv("CXX", ARM_COMPILER)
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", "-march=armv8-a")
    stand_in(arm, monkeypatch)
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")
    check()
    check_products(torch.float32, 2)
    assert arm.launches


@pytest.mark.slow
@pytest.mark.parametrize("cxx", ["g++", "clang++"])
def test_on_emulated_avx512(cxx, tmp_path, monkeypatch):
    need(cxx, "bochs", "xorriso", "cpio")
    if not (linux := os.environ.get("VMLINUZ")):
        pytest.skip("VMLINUZ does not name a Linux kernel to boot")
    bochs = EmulatedAvx512(tmp_path)
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", bochs.FLAGS)
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "aten")
    stand_in(bochs, monkeypatch)
    check_everything()
    run_every_operation()
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")
    check_products(torch.float32, 3)
    for lanes, types in (1, ALL_TYPES), (2, FEW_TYPES):
        flags = *FLAGS, "-O1", "-march=skylake-avx512", f"-DLANES={lanes}", *types
        run(cxx, *flags, HARNESS / "simd_checks.cpp", "-static", "-o", tmp_path / f"checks{lanes}")
        bochs.add_program(tmp_path / f"checks{lanes}")
    printed = bochs.boot(linux, timeout=1500)
    assert "FAILED" not in printed and f"ran {len(bochs.launches)}" in printed, printed
