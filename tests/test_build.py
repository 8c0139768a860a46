"""Finding and running the C++ compiler."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from subgraph_lower import counters, host_machine
from subgraph_lower.errors import BuildError, InternalError
from subgraph_lower.runtime import cache, compiler, library

ANSWER = 'extern "C" int answer() { return 42; }\n'
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86-64 flags")


@pytest.fixture(autouse=True)
def headers(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SUBGRAPH_LOWER_CXXFLAGS", raising=False)
    counters.reset()
    (tmp_path / "include").mkdir()
    return tmp_path / "include"


@pytest.fixture(params=["g++", "clang++"])
def each_compiler(request, monkeypatch):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("CXX", request.param)


def script(path, text, shell="/bin/sh"):
    path.write_text(f"#!{shell}\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_no_compiler_on_path(headers, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(headers))
    with pytest.raises(BuildError, match=r"No C\+\+ compiler.*apt install g\+\+"):
        library.load_library(ANSWER, headers)
    assert host_machine.cpu().lanes in (4, 8, 16)


@pytest.mark.parametrize(
    "fault", ["absent", "fails", "no output", "junk output", "bad interpreter"]
)
def test_broken_compiler_is_named(fault, headers, tmp_path, monkeypatch):
    path = tmp_path / "my-cxx"
    bodies = {
        "fails": "echo cannot execute cc1plus; exit 1",
        "no output": "exit 0",
        "junk output": 'while [ "$1" != -o ]; do shift; done; echo junk > "$2"',
    }
    if fault in bodies:
        script(path, bodies[fault])
    elif fault == "bad interpreter":
        script(path, "", shell=tmp_path / "nothing")
    monkeypatch.setenv("CXX", str(path))
    with pytest.raises(BuildError, match=r"my-cxx.*Install g\+\+ or clang\+\+") as caught:
        library.load_library(ANSWER, headers)
    assert caught.value.__cause__ is None
    assert cache.size() == 0


def test_killed_compiler_is_not_called_a_bug(headers, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", "kill -9 $$"))
    with pytest.raises(BuildError, match="was killed"):
        library.load_library(ANSWER, headers)


@pytest.mark.parametrize("flags", ["-fno-such-flag", "-DX='open"])
def test_bad_extra_flags_are_named(flags, headers, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", flags)
    with pytest.raises(BuildError, match="SUBGRAPH_LOWER_CXXFLAGS"):
        library.load_library(ANSWER, headers)


@pytest.mark.parametrize(
    "source",
    ["int f() { return missing; }", 'extern "C" int missing(); int f() { return missing(); }'],
)
def test_bad_source_is_our_bug_and_is_saved(source, headers):
    with pytest.raises(InternalError, match=r"(?s)bug in subgraph_lower.*missing") as caught:
        library.load_library(source, headers)
    assert Path(re.search(r"saved as (.*)", str(caught.value))[1]).read_text() == source


def test_awkward_paths(tmp_path, monkeypatch, each_compiler):
    home = tmp_path / "a b 'c' \"d\" $(e) ü 漢"
    (home / "include").mkdir(parents=True)
    (home / "include" / "value.h").write_text("#define VALUE 5\n")
    monkeypatch.setenv("CXX", script(home / "my c++", f'exec {os.environ["CXX"]} "$@"'))
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(home))
    source = '#include "value.h"  // größe\nextern "C" int answer() { return VALUE; }'
    assert library.load_library(source, home / "include").answer() == 5
    assert cache.folder().parent == home


def test_compiler_command_with_arguments(headers, monkeypatch):
    monkeypatch.setenv("CXX", f"env {compiler.find().command[0]} -DVALUE=3")
    assert library.load_library('extern "C" int f() { return VALUE; }', headers).f() == 3


def test_one_run_per_distinct_library_and_runs_overlap(headers, monkeypatch):
    both_running, run = threading.Barrier(2, timeout=60), subprocess.run
    runs = []

    def meet_and_run(command, **options):
        runs.append(command)
        both_running.wait()
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", meet_and_run)
    monkeypatch.setattr(host_machine, "usable_cores", lambda: 2)
    sources = [ANSWER, ANSWER.replace("42", "100"), ANSWER]
    assert [each.answer() for each in library.load_libraries(sources, headers)] == [42, 100, 42]
    assert len(runs) == counters.snapshot()["cache_misses"] == 2
    assert counters.snapshot()["build_seconds"] > 0


def test_arithmetic_is_not_reassociated_or_assumed_to_fit(headers, each_compiler):
    source = """
    extern "C" int grows(int x) { return x + 1 > x; }
    extern "C" int is_zero(float* x) { return x[0] * x[0] - x[1] == 0; }
    """
    loaded = library.load_library(source, headers)
    x = torch.tensor(1.1)
    assert loaded.grows(2**31 - 1) == 0
    assert loaded.is_zero((ctypes.c_float * 2)(x, x * x)) == 1


OPENMP = """
extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();
extern "C" unsigned long pthread_self();

extern "C" void team(long* ids, int threads, int enabled) {
  #pragma omp parallel num_threads(threads) if(enabled)
  ids[omp_get_thread_num()] = pthread_self();
}
extern "C" int default_team() {
  int size;
  #pragma omp parallel
  if (omp_get_thread_num() == 0) size = omp_get_num_threads();
  return size;
}
extern "C" long loops(int* visits, long n, int threads) {
  long total = 0, members = 0;
  #pragma omp parallel num_threads(threads) reduction(+ : members)
  {
    #pragma omp for
    for (long i = 0; i < n; i++) visits[i]++;
    #pragma omp for schedule(static, 3)
    for (int i = 0; i < n; i++) visits[i]++;
    #pragma omp for schedule(static)
    for (long i = n - 1; i >= 0; i--) visits[i]++;
    #pragma omp for nowait
    for (unsigned i = 0; i < unsigned(n); i++) visits[i]++;
    #pragma omp barrier
    #pragma omp for reduction(+ : total)
    for (long i = 0; i < n; i++) total += visits[i];
    members++;
  }
  return total * 100 + members;
}
"""


def test_openmp_runs_on_torchs_runtime(headers, each_compiler):
    def runtimes():
        return set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", Path("/proc/self/maps").read_text()))

    before = runtimes()
    loaded = library.load_library(OPENMP, headers)
    for enabled, expected in [(1, 3), (0, 1)]:
        ids = (ctypes.c_long * 4)()
        loaded.team(ids, 3, enabled)
        assert len(set(ids) - {0}) == expected
    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(5)
        assert loaded.default_team() == 5
    finally:
        torch.set_num_threads(usual)
    for n, threads in [(0, 2), (1, 3), (2, 3), (17, 1), (100, 3)]:
        visits = (ctypes.c_int * (n + 1))()
        assert loaded.loops(visits, ctypes.c_long(n), threads) == 400 * n + threads
        assert list(visits) == [4] * n + [0]
    assert runtimes() == before


def test_parallel_regions_with_any_number_of_variables(headers, each_compiler):
    counts = [0, 3, 4, 5, 6, 7, 70]
    source = 'extern "C" int omp_get_thread_num();\n'
    for n in counts:
        source += f'extern "C" long f{n}(long x) {{ long result;\n'
        source += "".join(f"double v{i} = x + {i};" for i in range(n))
        source += "\n#pragma omp parallel num_threads(2)\nif (omp_get_thread_num() == 0) result = 0"
        source += "".join(f" + {i} * v{i}" for i in range(n)) + "; return result; }\n"
    loaded = library.load_library(source, headers)
    for n in counts:
        assert loaded[f"f{n}"](ctypes.c_long(9)) == sum(i * (9 + i) for i in range(n))


@on_x86
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-march=x86-64",
        "-march=x86-64-v3",
        "-march=x86-64-v4",
        "-march=sandybridge",
        "-march=skylake",
        "-march=icelake-server",
        "-march=znver2",
        "-mavx2 -march=x86-64",
        "-march=x86-64-v4 -mno-avx512f",
        "-mno-avx",
    ],
)
def test_vector_lanes_agree_with_the_compiler(flags, headers, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", flags)
    source = f"""
    #if defined(__AVX512F__)
    #define LANES 16
    #elif defined(__AVX2__)
    #define LANES 8
    #else
    #define LANES 4
    #endif
    static_assert(LANES == {host_machine.cpu().lanes});
    typedef float Vector __attribute__((vector_size(4 * LANES)));
    void twice(Vector* x) {{ *x += *x; }}
    """
    register = {16: "zmm", 8: "ymm", 4: "xmm"}[host_machine.cpu().lanes]
    assert re.search(f"addps.*%{register}", compiler.assembly(source, headers))


def test_describe(each_compiler):
    facts = compiler.describe()
    assert facts["compiler"] == shutil.which(os.environ["CXX"])
    assert re.search(r"\d+\.\d+", facts["version"])
    assert facts["vector lanes"] == str(host_machine.cpu().lanes)


def test_counters_from_many_threads():
    def count():
        for _ in range(5000):
            counters.add("steps", 2)

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counters.snapshot() == {"steps": 40000}
    counters.reset()
    assert counters.snapshot() == {}
