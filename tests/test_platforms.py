"""macOS through a stand-in and a cross-build, and true messages where the package cannot work."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import attention_support
import pytest
import torch
from process_support import run
from test_portability import every_dtype

import subgraph_lower
from subgraph_lower import BuildError, host_machine
from subgraph_lower.cli.doctor import doctor
from subgraph_lower.codegen.cpp import INCLUDE_DIR
from subgraph_lower.runtime import compiler
from subgraph_lower.testing import check

# The functions of libSystem that the package calls, as an M2 answers them.
LIBSYSTEM = r"""
#include <stdlib.h>
#include <string.h>
static int answer(const void* value, size_t size, void* out, size_t* room) {
  return memcpy(out, value, *room = size), 0;
}
extern "C" int sysctlbyname(const char* name, void* out, size_t* room, void*, size_t) {
  const struct { const char* name; int value; } known[] = {
      {"hw.optional.arm.FEAT_DotProd", 1}, {"hw.optional.arm.FEAT_BF16", 1},
      {"hw.perflevel0.l1dcachesize", 131072}, {"hw.perflevel0.l2cachesize", 16777216},
      {"hw.perflevel0.cpusperl2", 4}};
  for (auto& each : known)
    if (!strcmp(name, each.name)) return answer(&each.value, sizeof(int), out, room);
  return strcmp(name, "machdep.cpu.brand_string") ? -1 : answer("Apple M2", 9, out, room);
}
extern "C" unsigned _dyld_image_count() { return 3; }
extern "C" const char* _dyld_get_image_name(unsigned n) {
  return n ? getenv(n == 1 ? "OTHER_OPENMP" : "TORCH_OPENMP") : "/usr/lib/libSystem.B.dylib";
}
"""
# Beside standard C, libSystem has these.
IN_LIBSYSTEM = "memset_pattern16 chkstk_darwin stack_chk_fail stack_chk_guard dyld_stub_binder"


def tool(name):
    """Debian names LLVM's programs with their version."""
    found = shutil.which(name) or next(iter(sorted(Path("/usr/bin").glob(f"{name}-[0-9]*"))), None)
    return str(found or pytest.skip(f"{name} is not installed"))


def forget_the_host():
    host_machine.processor.cache_clear()
    host_machine.openmp_library.cache_clear()


@pytest.fixture
def mac(monkeypatch, tmp_path):
    if host_machine.is_macos():
        pytest.skip("this is a real one")
    (source := tmp_path / "system.cpp").write_text(LIBSYSTEM)
    run(tool("g++"), "-shared", "-fPIC", source, "-o", tmp_path / "system.so")
    ctypes.CDLL(str(tmp_path / "system.so"), os.RTLD_GLOBAL)
    (other := tmp_path / "sklearn" / ".dylibs").mkdir(parents=True)
    (other / "libomp.dylib").touch()
    monkeypatch.setenv("OTHER_OPENMP", str(other / "libomp.dylib"))
    monkeypatch.setenv("TORCH_OPENMP", host_machine.openmp_library())
    monkeypatch.setattr(host_machine, "is_macos", lambda: True)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.delenv("SUBGRAPH_LOWER_CXXFLAGS", raising=False)
    forget_the_host()
    yield
    forget_the_host()


def test_a_mac_is_read_without_proc(mac):
    host = host_machine.cpu()
    assert host_machine.processor().name == "Apple M2"
    assert (host.architecture, host.lanes, host.registers) == ("aarch64", 4, 32)
    assert (host.l1_bytes, host.last_cache_bytes, host.has_bf16_dot) == (2**17, 2**24, True)
    assert host_machine.openmp_library() == os.environ["TORCH_OPENMP"]


def test_kernels_cross_build_for_a_mac_with_its_flags(mac, monkeypatch, tmp_path):
    # Only what stands in for Apple's SDK is added to the flags that a Mac would use.
    cross = f"--target=arm64-apple-macos12 -nostdlib -fuse-ld=lld --ld-path={tool('ld64.lld')}"
    monkeypatch.setenv("CXX", f"{tool('clang++')} {cross} -mlinker-version=600")
    x, wide = torch.empty(37, 203), torch.empty(37, 203, dtype=torch.int64)
    args = x, x.half(), x.bfloat16(), wide.to(torch.int8), wide, wide[0].clone()
    qkv = attention_support.qkv(1, 2, 150, 24, dtype=torch.bfloat16)
    attention = subgraph_lower.lower(subgraph_lower.flex_attention, *qkv)
    wanted = set()
    for graph in subgraph_lower.lower(every_dtype, *args), attention:
        for kernel in graph.kernels:
            (built := tmp_path / "kernel").write_bytes(
                compiler.find().build(kernel.source, INCLUDE_DIR)
            )
            assert built.read_bytes()[:8].hex() == "cffaedfe0c000001"  # Mach-O, for arm64
            assert f"T _{kernel.name}" in run(tool("llvm-nm"), "-g", built)
            wanted |= {name.lstrip("_") for name in run(tool("llvm-nm"), "-u", built).split()}
    assert "kmpc_fork_call" in wanted
    rest = {name for name in wanted if not name.startswith("kmpc_")} - set(IN_LIBSYSTEM.split())
    assert not [name for name in rest if not hasattr(ctypes.CDLL("libm.so.6"), name)]


def test_a_mac_without_a_compiler_is_pointed_to_xcode(mac, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="xcode-select --install"):
        compiler.find()


def test_windows_is_pointed_to_wsl():
    program = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; "
    program += "import runpy; runpy.run_module('subgraph_lower')"
    done = subprocess.run([sys.executable, "-c", program, "doctor"], capture_output=True, text=True)
    assert "wsl --install" in done.stderr.splitlines()[-1]


def test_an_old_compiler_is_not_called_our_bug(monkeypatch, tmp_path, capsys):
    (old := tmp_path / "g++").write_text(
        '#!/bin/sh\ncase "$*" in *-dM*) echo "#define __GNUC__ 10";; *) exit 1;; esac\n'
    )
    old.chmod(0o755)
    monkeypatch.setenv("CXX", str(old))
    with pytest.raises(BuildError, match="is GCC 10, and subgraph_lower needs at least GCC 11"):
        check(torch.neg, torch.ones(3), targets=["cpp"])
    assert doctor() == 1
    assert "needs at least GCC 11 or clang 13" in capsys.readouterr().out
