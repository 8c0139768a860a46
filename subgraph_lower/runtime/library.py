"""From C++ source to a loaded library, through the cache."""

from __future__ import annotations

import ctypes
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from subgraph_lower import counters, host_machine
from subgraph_lower.machine import Machine
from subgraph_lower.runtime import cache, compiler, interrupts

__all__ = ["build_libraries", "load_binary", "load_libraries", "load_library"]

Found = TypeVar("Found")

_loaded: dict[Path, ctypes.CDLL] = {}


def load_library(source: str, include_dir: Path, machine: Machine | None = None) -> ctypes.CDLL:
    """Compiles `source`, or finds it in the cache, and loads it.

    Raises `BuildError` if there is no working compiler, and `InternalError` if a working one
    rejects the source.
    """
    return load_libraries([source], include_dir, machine)[0]


def load_libraries(
    sources: Sequence[str], include_dir: Path, machine: Machine | None = None
) -> list[ctypes.CDLL]:
    """`load_library` for each source, with the missing ones built in parallel."""
    if not sources:
        return []
    machine = machine or host_machine.cpu()
    host_machine.require(machine)
    return _from_cache(sources, include_dir, machine, _lookup, _build_and_load)


def build_libraries(sources: Sequence[str], include_dir: Path, machine: Machine) -> list[bytes]:
    """The binaries, which need not be able to run here."""
    return _from_cache(sources, include_dir, machine, cache.read, _build_and_keep)


def _from_cache(
    sources: Sequence[str],
    include_dir: Path,
    machine: Machine,
    lookup: Callable[[str], Found | None],
    make: Callable[[compiler.Compiler, str, Path, str], Found],
) -> list[Found]:
    cxx = compiler.find(machine)
    context = cache.key(cxx.identity(), _headers_digest(include_dir))
    names = {source: f"{cache.key(context, source)}.so" for source in sources}
    found = {source: library for source, name in names.items() if (library := lookup(name))}
    # The longest first, so that no core is left with a long one at the end.
    missing = sorted((source for source in names if source not in found), key=len, reverse=True)

    def build(source: str) -> Found:
        with cache.exclusive(names[source]):
            return lookup(names[source]) or make(cxx, source, include_dir, names[source])

    if len(missing) > 1:
        with ThreadPoolExecutor(host_machine.usable_cores()) as pool:
            found.update(zip(missing, pool.map(build, missing)))
    elif missing:
        found[missing[0]] = build(missing[0])
    return [found[source] for source in sources]


def _headers_digest(include_dir: Path) -> str:
    parts: list[str | bytes] = []
    for path in sorted(include_dir.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            parts += [str(path.relative_to(include_dir)), path.read_bytes()]
    return cache.key(*parts)


def _lookup(name: str) -> ctypes.CDLL | None:
    path = cache.folder() / name
    if path not in _loaded:
        binary = cache.read(name)
        if binary is None:
            return None
        try:
            _loaded[path] = load_binary(binary)
        except OSError:  # It was built where the system's libraries differ.
            return None
    counters.add("cache_hits")
    return _loaded[path]


def _build(cxx: compiler.Compiler, source: str, include_dir: Path) -> bytes:
    counters.add("cache_misses")
    start = time.perf_counter()
    try:
        return cxx.build(source, include_dir)
    except compiler.Rejected as failure:
        raise cxx.blame(source, include_dir, failure) from None
    finally:
        counters.add("build_seconds", time.perf_counter() - start)


def _build_and_keep(cxx: compiler.Compiler, source: str, include_dir: Path, name: str) -> bytes:
    cache.write(name, binary := _build(cxx, source, include_dir))
    return binary


def _build_and_load(
    cxx: compiler.Compiler, source: str, include_dir: Path, name: str
) -> ctypes.CDLL:
    binary = _build(cxx, source, include_dir)
    try:
        library = load_binary(binary)
    except OSError as error:
        raise _blame_for_loading(cxx, source, include_dir, error) from None
    _loaded[cache.write(name, binary)] = library
    return library


def _blame_for_loading(
    cxx: compiler.Compiler, source: str, include_dir: Path, error: OSError
) -> Exception:
    try:
        load_binary(cxx.build(compiler.TRIVIAL_SOURCE, include_dir))
    except (compiler.Rejected, OSError):
        return cxx.broken(f"What it builds cannot be loaded: {error}")
    return cxx.bug(source, str(error))


def load_binary(binary: bytes) -> ctypes.CDLL:
    """Loads a nameless copy: if a file is cut short while it is mapped, the process dies."""
    try:
        return _load_from(cache.folder(), binary)
    except OSError:  # The cache may be full, or on a file system that forbids running code.
        return _load_from(None, binary)


def _load_from(folder: Path | None, binary: bytes) -> ctypes.CDLL:
    # The loader takes two files of one name for the same library, so name it by its content.
    prefix = f".kernels-{cache.key(binary)[:16]}-"
    with tempfile.NamedTemporaryFile(prefix=prefix, suffix=".so", dir=folder) as copy:
        copy.write(binary)
        copy.flush()
        return interrupts.connect(ctypes.CDLL(copy.name))
