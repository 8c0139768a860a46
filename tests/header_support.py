"""Compiling small programs against the C++ headers, for each target that can be had here."""

import ctypes
import os
import platform
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

import subgraph_lower

INCLUDE = Path(subgraph_lower.__file__).parent / "codegen/cpp/include"
COMPILER = shlex.split(os.environ.get("CXX", "g++"))
FLAGS = [
    *("-std=c++17", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-fno-strict-aliasing", "-Wno-psabi", "-iquote", str(INCLUDE)),
]
ON_X86 = platform.machine() in ("x86_64", "AMD64")
NATIVE = "-march=native" if ON_X86 else "-mcpu=native"
# The baseline has no fused multiply-add, so it rounds differently.
BASELINE = "-march=x86-64" if ON_X86 else "-DSL_PORTABLE_BYTES=16"
STORAGE_TYPES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
}

# MAP defines a loop over an expression of a and b, in its Vec form or in its scalar form.
PRELUDE = """
#include "memory.h"
using namespace sl;
#define MAP(name, In, Out, ...) \\
  extern "C" void name(const In* x, const In* y, Out* out, i64 n, bool scalar) { \\
    auto f = [](auto a, auto b) { return __VA_ARGS__; }; \\
    for (i64 i = 0; i < n; i += scalar ? 1 : kLanes) { \\
      if (scalar) store(out + i, f(load(x + i), load(y + i))); \\
      else store(out + i, f(load<kLanes>(x + i, kLanes), load<kLanes>(y + i, kLanes)), kLanes); \\
    } \\
  }
"""


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        pytest.fail(f"exit status {done.returncode}\n{done.stdout}{done.stderr[-4000:]}")


class Library:
    def __init__(self, folder, lines, target):
        source, binary = folder / "harness.cpp", folder / "harness.so"
        source.write_text(PRELUDE + "\n".join(lines))
        run(*COMPILER, *FLAGS, "-O1", target, "-fPIC", "-shared", source, "-o", binary)
        self.loaded = ctypes.CDLL(str(binary))

    def __call__(self, name, x, y=None, dtype=None, scalar=False):
        count = len(x)
        x, y = (torch.cat([t, t.new_zeros(-count % 16)]) for t in (x, x if y is None else y))
        out = torch.empty_like(x, dtype=dtype)
        pointers = [ctypes.c_void_p(t.data_ptr()) for t in (x, y, out)]
        self.loaded[name](*pointers, ctypes.c_int64(len(x)), ctypes.c_bool(scalar))
        return out[:count]


def random_bits(dtype, count, generator):
    raw = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return raw > 127 if dtype == torch.bool else raw.view(dtype)


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    if want.is_floating_point():
        assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())
