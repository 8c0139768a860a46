"""simd.h and memory.h: the Vec forms against the scalar forms, and both against eager."""

import itertools
import re
import shutil
from pathlib import Path

import pytest
import torch
from header_support import (
    BASELINE,
    COMPILER,
    FLAGS,
    INCLUDE,
    NATIVE,
    ON_X86,
    STORAGE_TYPES,
    Library,
    assert_identical,
    random_bits,
    run,
)

CHECKS = Path(__file__).parent / "harness/simd_checks.cpp"
ALL_TYPES = [
    "-DVALUE_TYPES=bool,i32,i64,f32,f64",
    f"-DSTORAGE_TYPES={','.join(STORAGE_TYPES.values())}",
]
FEW_TYPES = ["-DVALUE_TYPES=i64,f32", "-DSTORAGE_TYPES=bool,bf16,f32,f64"]
FLOATS = ["-DVALUE_TYPES=f32", "-DSTORAGE_TYPES=f16,f64"]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([NATIVE, "-DLANES=1", *ALL_TYPES], id="native"),
        pytest.param([NATIVE, "-DLANES=4", *FEW_TYPES], id="four-registers"),
        pytest.param([BASELINE, "-DLANES=2", *FEW_TYPES], id="baseline"),
        pytest.param(["-DSL_PORTABLE_BYTES=64", "-DLANES=1", *FLOATS], id="widest"),
    ],
)
def test_vectors_agree_with_scalars(options, tmp_path):
    run(*COMPILER, *FLAGS, "-O1", *options, CHECKS, "-o", tmp_path / "checks")
    run(tmp_path / "checks")


def test_vectors_agree_with_scalars_under_clang(tmp_path):
    need("clang++")
    run(
        "clang++", *FLAGS, "-O1", NATIVE, "-DLANES=1", *FEW_TYPES, CHECKS, "-o", tmp_path / "checks"
    )
    run(tmp_path / "checks")


def test_vectors_agree_with_scalars_on_emulated_arm(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    need(compiler, emulator)
    options = ["-O1", "-static", "-DLANES=1", *FEW_TYPES]
    run(compiler, *FLAGS, *options, CHECKS, "-o", tmp_path / "checks")
    run(emulator, tmp_path / "checks")


@pytest.mark.skipif(not ON_X86, reason="needs an x86 compiler")
def test_avx512_assembles(tmp_path):
    options = ["-O1", "-march=skylake-avx512", "-DLANES=1", *FEW_TYPES]
    run(*COMPILER, *FLAGS, *options, "-c", CHECKS, "-o", tmp_path / "checks.o")


def test_no_header_includes_a_system_header():
    found = {x.name: re.findall("#include <(.*)>", x.read_text()) for x in INCLUDE.glob("*.h")}
    assert {name: each for name, each in found.items() if each} == {} and found


CASTS = list(itertools.product(STORAGE_TYPES, repeat=2))
BITCASTS = [(a, b) for a, b in CASTS if a.itemsize == b.itemsize and torch.bool not in (a, b)]
INTEGER_OPERATIONS = {
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floordiv": torch.floor_divide,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}


@pytest.fixture(scope="module", params=[NATIVE, BASELINE])
def library(request, tmp_path_factory):
    lines = []
    for source, result in CASTS:
        a, b = STORAGE_TYPES[source], STORAGE_TYPES[result]
        lines.append(f"MAP(cast_{a}_{b}, {a}, {b}, cast<{b}>(a))")
        if (source, result) in BITCASTS:
            lines.append(f"MAP(bitcast_{a}_{b}, {a}, {b}, bitcast<{b}, {a}>(a))")
    for name, t in itertools.product(INTEGER_OPERATIONS, ["i32", "i64"]):
        lines.append(f"MAP({name}_{t}, {t}, {t}, {name}(a, b))")
    for name in ("maximum", "minimum"):
        lines.append(f"MAP({name}_f32, f32, f32, {name}(a, b))")
    return Library(tmp_path_factory.mktemp("simd"), lines, request.param)


def values_of(dtype):
    if dtype.itemsize == 2:
        return torch.arange(2**16).to(torch.int16).view(dtype)
    values = [random_bits(dtype, 4096, torch.Generator().manual_seed(0))]
    values.append((torch.arange(-1200, 1200) / 4).to(dtype))
    if dtype.is_floating_point:
        for half in (torch.bfloat16, torch.float16):  # Every tie, and the values next to it.
            steps = values_of(half).double()
            ties = ((steps[1:] + steps[:-1]) / 2).to(dtype)
            values += [ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]
        values.append(torch.tensor([65519.9, 65520, 3.4e38, -0.0], dtype=dtype))
    return torch.cat(values)


@pytest.mark.parametrize("source", STORAGE_TYPES, ids=STORAGE_TYPES.values())
def test_casts_match_eager(library, source):
    values = values_of(source)
    for result, scalar in itertools.product(STORAGE_TYPES, (False, True)):
        x = values
        if source.is_floating_point and not result.is_floating_point and result != torch.bool:
            x = x[x.double().abs() < (2.0**63 if result == torch.int64 else 2.0**31)]
        name = f"cast_{STORAGE_TYPES[source]}_{STORAGE_TYPES[result]}"
        assert_identical(library(name, x, dtype=result, scalar=scalar), x.to(result))


def test_bitcasts_match_eager(library):
    for (source, result), scalar in itertools.product(BITCASTS, (False, True)):
        x = values_of(source)
        x = x[x == x]  # Widening may change the payload of a NaN.
        name = f"bitcast_{STORAGE_TYPES[source]}_{STORAGE_TYPES[result]}"
        assert_identical(library(name, x, dtype=result, scalar=scalar), x.view(result))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", INTEGER_OPERATIONS)
def test_integer_operations_match_eager(library, name, dtype):
    lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = [lowest, lowest + 1, highest, -(2**30), 2**30, 2**31 - 1, 31, 32, 63, 64]
    values = torch.tensor([*range(-20, 21), *edges], dtype=dtype)
    a, b = torch.cartesian_prod(values, values).T
    # Eager raises or traps on these divisions. The kernel only has to survive them.
    defined = (b != 0) & ((a != lowest) | (b != -1)) if "div" in name else a == a
    want = INTEGER_OPERATIONS[name](a[defined], b[defined])
    for scalar in (False, True):
        got = library(f"{name}_{STORAGE_TYPES[dtype]}", a, b, scalar=scalar)
        assert_identical(got[defined], want)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extremes_propagate_nan(library, name):
    values = torch.tensor([-torch.inf, -1, 0, 2, torch.inf, torch.nan])
    a, b = torch.cartesian_prod(values, values).T
    for scalar in (False, True):
        assert_identical(library(f"{name}_f32", a, b, scalar=scalar), getattr(torch, name)(a, b))
