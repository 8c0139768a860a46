"""Finds the C++ compiler, chooses its flags and runs it.

Everything that goes into a cache key is found without starting a process.
"""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from subgraph_lower import host_machine
from subgraph_lower.errors import BuildError, InternalError, SubgraphLowerError
from subgraph_lower.machine import Machine
from subgraph_lower.runtime import cache

__all__ = ["TRIVIAL_SOURCE", "Compiler", "Rejected", "assembly", "describe", "find"]

TRIVIAL_SOURCE = 'extern "C" int probe() { return 0; }\n'
_OPENMP_BRIDGE = Path(__file__).parent / "include" / "clang_openmp.h"
_INSTALL_ADVICE = (
    "Install g++ or clang++ (`apt install g++`, `dnf install gcc-c++` or "
    "`conda install cxx-compiler`), and unset CXX or set it to that compiler's path."
)
_CODE_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-semantic-interposition",
    "-fPIC",
    "-pipe",
    "-Wno-psabi",
)
_OUT_OF_RESOURCES = re.compile(
    "Killed|Terminated|No space left|quota exceeded|out of memory|memory exhausted"
)


class Rejected(Exception):
    """A build failed, and it is not yet known whether the source or the compiler is at fault."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]

    def identity(self) -> str:
        """A digest of all that decides the machine code, besides the source and its headers."""
        programs = [shutil.which(word) for word in self.command]
        return cache.key(
            *(_file_identity(program) for program in programs if program),
            *self.command[1:],
            *self.flags,
            *map(os.path.basename, self.link_flags),
            host_machine.processor().identity,
            *platform.libc_ver(),
            _OPENMP_BRIDGE.read_bytes(),
        )

    def build(self, source: str, include_dir: Path) -> bytes:
        """The shared library that `source` compiles to."""
        linking = ("-include", str(_OPENMP_BRIDGE), "-shared", *self.link_flags)
        return self._compile(source, include_dir, linking)

    def blame(self, source: str, include_dir: Path, failure: Rejected) -> SubgraphLowerError:
        """The error for a failed build: ours if the compiler can build a trivial library."""
        try:
            self.build(TRIVIAL_SOURCE, include_dir)
        except Rejected as probe_failure:
            return self.broken(str(probe_failure))
        return self.bug(source, str(failure))

    def bug(self, source: str, detail: str) -> InternalError:
        saved = cache.folder() / f"rejected-{cache.key(source)}.cpp"
        saved.write_text(source, encoding="utf-8", errors="backslashreplace")
        return InternalError(
            f"The C++ that subgraph_lower generated does not build with {self.command[0]}. This is "
            f"a bug in subgraph_lower: please report it with the source, saved as {saved}\n"
            f"{detail}"
        )

    def broken(self, detail: str) -> BuildError:
        extra = os.environ.get("SUBGRAPH_LOWER_CXXFLAGS")
        flags = f" with SUBGRAPH_LOWER_CXXFLAGS={extra!r}" if extra else ""
        return BuildError(
            f"The C++ compiler {shlex.join(self.command)} does not work{flags}. "
            f"{_INSTALL_ADVICE}\n{detail}"
        )

    def _compile(self, source: str, include_dir: Path, last_flags: tuple[str, ...]) -> bytes:
        # Not in the cache, which may be full or be deleted meanwhile.
        with tempfile.TemporaryDirectory(prefix="subgraph_lower-build-") as scratch:
            output = Path(scratch, "output")
            arguments = [f"-I{include_dir}", "-o", str(output), "-x", "c++", "-", "-x", "none"]
            self._run([*arguments, *self.flags, *last_flags], source)
            try:
                return output.read_bytes()
            except FileNotFoundError:
                raise Rejected("It reported success, but wrote no output.") from None

    def _run(self, arguments: list[str], source: str = "") -> str:
        try:
            result = subprocess.run(
                [*self.command, *arguments],
                input=source.encode(errors="backslashreplace"),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "LC_ALL": "C"},
            )
        except OSError as error:
            raise self.broken(str(error)) from None
        printed = result.stdout.decode(errors="replace")
        if result.returncode == 0:
            return printed
        detail = f"Exit status {result.returncode}.\n{printed[:4000]}".rstrip()
        if result.returncode < 0 or _OUT_OF_RESOURCES.search(printed):
            raise BuildError(
                f"The C++ compiler {shlex.join(self.command)} was killed, or ran out of memory or "
                f"disk space. {detail}"
            )
        raise Rejected(detail)


def find(machine: Machine | None = None) -> Compiler:
    """The compiler that `CXX` names, or else a usual one, set up for `machine` or the host."""
    machine = machine or host_machine.cpu()
    command = _find_command()
    is_clang = any("clang" in Path(word).resolve().name for word in command)
    given = host_machine.split_variable("SUBGRAPH_LOWER_CXXFLAGS")
    extra = [flag for flag in given if not host_machine.chooses_machine(flag)]
    # Without the preference, clang splits each vector in two.
    wide = ["-mprefer-vector-width=512"] if "avx512f" in machine.features else []
    flags = [*_CODE_FLAGS, *wide, *machine.flags]
    if sys.platform == "darwin":
        flags += ["-Xpreprocessor", "-fopenmp"]
        return Compiler(command, (*flags, *extra), ("-undefined", "dynamic_lookup"))
    # The default libraries are slow to link and include the compiler's own OpenMP runtime, whose
    # threads would compete with torch's. Only g++'s sanitizers need them.
    link_flags = [_loaded_openmp(), "-lm", "-lc", "-lgcc"]
    if is_clang or not any(flag.startswith("-fsanitize") for flag in extra):
        link_flags.append("-nodefaultlibs")
    return Compiler(command, (*flags, "-fopenmp", *extra), tuple(link_flags))


def assembly(source: str, include_dir: Path, machine: Machine | None = None) -> str:
    """The assembly that `source` compiles to, under the flags of a real build."""
    compiler = find(machine)
    try:
        listing = compiler._compile(source, include_dir, ("-S", "-fno-asynchronous-unwind-tables"))
    except Rejected as failure:
        raise compiler.blame(source, include_dir, failure) from None
    return listing.decode(errors="replace")


def describe() -> dict[str, str]:
    """Facts about the compiler and the CPU, for people. Raises `BuildError` without a compiler."""
    compiler = find()
    try:
        version = compiler._run(["--version"]).partition("\n")[0]
    except Rejected as failure:
        raise compiler.broken(str(failure)) from None
    return {
        "compiler": shlex.join(compiler.command),
        "version": version,
        "flags": shlex.join(compiler.flags),
        "openmp": _loaded_openmp(),
        "cpu": host_machine.processor().name,
        "cpu features": " ".join(sorted(host_machine.processor().features)),
        "vector lanes": str(host_machine.cpu().lanes),
    }


def _find_command() -> tuple[str, ...]:
    named = os.environ.get("CXX", "").strip()
    if not named:
        for name in ("g++", "clang++", "c++"):
            if path := shutil.which(name):
                return (path,)
        raise BuildError(f"No C++ compiler is on PATH, and CXX is not set. {_INSTALL_ADVICE}")
    # CXX is either one path, which may hold spaces, or a command such as "ccache g++".
    program, *arguments = [named] if shutil.which(named) else host_machine.split_variable("CXX")
    if path := shutil.which(program):
        return (os.path.abspath(path), *arguments)
    raise BuildError(f"CXX names {named!r}, which is not an executable file. {_INSTALL_ADVICE}")


def _file_identity(path: str) -> str:
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


@functools.cache
def _loaded_openmp() -> str:
    """The linker argument for the OpenMP runtime that torch has loaded."""
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        maps = ""
    paths = re.findall(r" (/.*/lib(?:gomp|iomp5|omp)\b[^/\n]*)$", maps, re.MULTILINE)
    paths = [path for path in paths if os.path.exists(path)]
    # Other packages bundle runtimes too. Torch's is in its own folder, or in one beside it.
    torch_folder = os.path.realpath(os.path.dirname(torch.__file__))
    bundled = [path for path in paths if path.startswith(torch_folder)]
    shared = [path for path in paths if ".libs" not in path]
    return (bundled or shared or paths or ["-lgomp"])[0]
