"""Finds the C++ compiler, chooses its flags and runs it.

Everything that goes into a cache key is found without starting a process.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from subgraph_lower import host_machine
from subgraph_lower.errors import BuildError, InternalError, SubgraphLowerError
from subgraph_lower.machine import Machine
from subgraph_lower.runtime import cache

__all__ = ["TRIVIAL_SOURCE", "Compiler", "Rejected", "assembly", "code_flags", "describe", "find"]

TRIVIAL_SOURCE = 'extern "C" int probe() { return 0; }\n'
_OPENMP_BRIDGE = Path(__file__).parent / "include" / "clang_openmp.h"
_OLDEST = {"GCC": 11, "clang": 13}
_ASK_MACROS = ["-dM", "-E", "-x", "c++", "-"]
_CODE_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fno-tree-vectorize",  # With it GCC carries loads between trips, and spills a register tile.
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
    "-Wno-psabi",
)
_LOADING_FLAGS = "-fno-semantic-interposition", "-fPIC", "-pipe"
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
        """The error for a failed build: ours if the compiler is recent and builds a trivial one."""
        try:
            self.require_recent()
            self.build(TRIVIAL_SOURCE, include_dir)
        except Rejected as probe_failure:
            return self.broken(str(probe_failure))
        return self.bug(source, str(failure))

    def require_recent(self) -> None:
        """Asks the preprocessor, since a compiler's name and banner may be another's."""
        macros = dict(re.findall(r"#define (\w+) (\d+)$", self._run(_ASK_MACROS), re.MULTILINE))
        family, macro = (
            ("clang", "__clang_major__") if "__clang__" in macros else ("GCC", "__GNUC__")
        )
        if macro in macros and int(macros[macro]) < _OLDEST[family]:
            oldest = " or ".join(f"{name} {version}" for name, version in _OLDEST.items())
            raise BuildError(
                f"The C++ compiler {shlex.join(self.command)} is {family} {macros[macro]}, and "
                f"subgraph_lower needs at least {oldest}. {_install_advice()}"
            )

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
            f"{_install_advice()}\n{detail}"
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


def code_flags(machine: Machine) -> list[str]:
    """Those that decide what a kernel computes, and with which instructions."""
    # Without the preference, clang splits each vector in two.
    wide = ["-mprefer-vector-width=512"] if "avx512f" in machine.features else []
    return [*_CODE_FLAGS, *wide, *machine.flags]


def find(machine: Machine | None = None) -> Compiler:
    """The compiler that `CXX` names, or else a usual one, set up for `machine` or the host."""
    machine = machine or host_machine.cpu()
    command = _find_command()
    is_clang = any("clang" in Path(word).resolve().name for word in command)
    given = host_machine.split_variable("SUBGRAPH_LOWER_CXXFLAGS")
    extra = [flag for flag in given if not host_machine.chooses_machine(flag)]
    flags = [*_LOADING_FLAGS, *code_flags(machine)]
    if host_machine.is_macos():
        return _for_macos(command, flags, extra)
    # The default libraries are slow to link and include the compiler's own OpenMP runtime, whose
    # threads would compete with torch's. Only g++'s sanitizers need them.
    link_flags = [host_machine.openmp_library() or "-lgomp", "-lm", "-lc", "-lgcc"]
    if is_clang or not any(flag.startswith("-fsanitize") for flag in extra):
        link_flags.append("-nodefaultlibs")
    return Compiler(command, (*flags, "-fopenmp", *extra), tuple(link_flags))


def _for_macos(command: tuple[str, ...], flags: list[str], extra: list[str]) -> Compiler:
    """Apple's driver refuses -fopenmp and ships no runtime, but its compiler knows the pragmas.

    Torch's runtime is not named to the linker, since its install name may be a path on the machine
    that built it. Its functions are looked up when a kernel is loaded.
    """
    flags.remove("-fno-semantic-interposition")  # Mach-O has none.
    if openmp := host_machine.openmp_library():
        ctypes.CDLL(openmp, os.RTLD_NOLOAD | os.RTLD_GLOBAL)  # lets that lookup see it
        flags += ["-Xpreprocessor", "-fopenmp"]
    return Compiler(command, (*flags, *extra), ("-Wl,-undefined,dynamic_lookup",))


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
        compiler.require_recent()
        version = compiler._run(["--version"]).partition("\n")[0]
    except Rejected as failure:
        raise compiler.broken(str(failure)) from None
    return {
        "compiler": shlex.join(compiler.command),
        "version": version,
        "flags": shlex.join(compiler.flags),
        "openmp": host_machine.openmp_library() or "none is loaded",
        "cpu": host_machine.processor().name,
        "cpu features": " ".join(sorted(host_machine.processor().features)),
        "vector lanes": str(host_machine.cpu().lanes),
    }


def _find_command() -> tuple[str, ...]:
    named = os.environ.get("CXX", "").strip()
    if not named:
        for name in ("clang++", "c++") if host_machine.is_macos() else ("g++", "clang++", "c++"):
            if path := shutil.which(name):
                return (path,)
        raise BuildError(f"No C++ compiler is on PATH, and CXX is not set. {_install_advice()}")
    # CXX is either one path, which may hold spaces, or a command such as "ccache g++".
    program, *arguments = [named] if shutil.which(named) else host_machine.split_variable("CXX")
    if path := shutil.which(program):
        return (os.path.abspath(path), *arguments)
    raise BuildError(f"CXX names {named!r}, which is not an executable file. {_install_advice()}")


def _file_identity(path: str) -> str:
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def _install_advice() -> str:
    how = "Install g++ or clang++ (`apt install g++`, `dnf install gcc-c++` or "
    how += "`conda install cxx-compiler`)"
    if host_machine.is_macos():
        how = "Install Apple's clang (`xcode-select --install`)"
    return f"{how}, and unset CXX or set it to that compiler's path."
