"""Makes generated code callable: a kernel's entry point, and the host function around it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import linecache
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import cache, memory
from .frozen import Prepared
from .inputs import Gate, Host, conform
from .interrupts import raise_fault

Launcher = Callable[..., None]

_FAULTS = 1 << 16  # `run_kernels` returns the failed kernel's number times this, plus its flags


class _Native(NamedTuple):
    """What is behind a CPU kernel's launcher."""

    library: Any
    entry: Any
    name: str
    arguments: int


def cpu_launcher(library: Any, symbol: str, name: str, buffers: int, sizes: int) -> Launcher:
    """A function of that many tensors and sizes. Packing them beats ctypes' conversions."""
    entry, pack = _entry(library, symbol), struct.Struct(f"{1 + buffers + sizes}q").pack
    launcher: Launcher = _launcher_factory(buffers, sizes)(entry, pack, name)
    launcher.__dict__["native"] = _Native(library, entry, name, buffers + sizes)
    return launcher


def _entry(library: Any, symbol: str) -> Any:
    entry = library[symbol]
    entry.argtypes, entry.restype = (ctypes.c_char_p,), ctypes.c_int
    return entry


def _chain(*launchers: Any) -> Launcher:
    """One call that runs CPU kernels in turn. It takes the addresses and sizes of each."""
    kernels: list[_Native] = [launcher.native for launcher in launchers]
    plan = [len(kernels)]
    for kernel in kernels:
        plan += ctypes.cast(kernel.entry, ctypes.c_void_p).value or 0, kernel.arguments
    entry, threads = _entry(kernels[0].library, "run_kernels"), torch.get_num_threads
    head = struct.pack(f"{len(plan)}q", *plan)
    pack = struct.Struct(f"{len(head)}s{1 + sum(each.arguments for each in kernels)}q").pack

    def launch(*args: int) -> None:
        if faults := entry(pack(head, threads(), *args)):
            number, flags = divmod(faults, _FAULTS)
            raise_fault(flags, kernels[number].name)

    return launch


def _labelled_chain(*launchers: Any) -> Launcher:
    """The same with a call for each kernel, so that the profiler tells them apart."""
    links = [(_labelled(x.native.name, _chain(x)), x.native.arguments) for x in launchers]

    def launch(*args: int) -> None:
        remaining = iter(args)
        for link, count in links:
            link(*itertools.islice(remaining, count))

    return launch


@functools.cache
def _launcher_factory(buffers: int, sizes: int) -> Any:
    names = [f"x{number}" for number in range(buffers + sizes)]
    packed = [f"{name}.data_ptr()" for name in names[:buffers]] + names[buffers:]
    source = f"""
def factory(entry, pack, name):
    def launch({", ".join(names)}):
        if faults := entry(pack(threads(), {", ".join(packed)})):
            raise_fault(faults, name)
    return launch
"""
    namespace: dict[str, Any] = {"threads": torch.get_num_threads, "raise_fault": raise_fault}
    exec(source, namespace)
    return namespace["factory"]


def load_host(
    text: str,
    entry: str,
    objects: Mapping[str, Any],
    launchers: Mapping[str, Launcher],
    in_aten: Host | None = None,
    is_guarded: bool = True,
) -> Host:
    """The host function. Under torch.profiler it hands over to a twin whose kernels have labels.

    `in_aten` runs the graph on inputs that no kernel can read. Dynamo vouches for the sizes of a
    forward graph that `is_guarded`.
    """
    filename = f"<subgraph_lower {entry} {cache.key(text)[:12]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    code = compile(text, filename, "exec")
    gate = Gate(entry, in_aten or _refuse, is_guarded and entry != "backward")
    state = {"_gate": gate, "_prepared": Prepared()}

    def define(kernels: Mapping[str, Launcher], labelled: Host | None) -> Host:
        namespace = {**_HELPERS, **objects, **kernels, **state, "_labelled": labelled}
        namespace["_chain"] = _chain if labelled else _labelled_chain
        exec(code, namespace)
        host: Host = namespace[entry]
        return host

    return define(launchers, define({n: _labelled(n, each) for n, each in launchers.items()}, None))


def _refuse(inputs: list[Any]) -> Any:
    raise RuntimeError("this graph was saved without its operators, so it takes only plain tensors")


def _labelled(name: str, launcher: Launcher) -> Launcher:
    @functools.wraps(launcher)
    def launch(*args: Any, **kwargs: Any) -> None:
        with torch.profiler.record_function(name):
            launcher(*args, **kwargs)

    return launch


def _empty_on(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


# Saved programs use these names, and the methods of `Gate` that host functions call.
_HELPERS = {
    "_empty": memory.empty,
    "_empty_small": memory.empty_small,
    "_empty_large": memory.empty_large,
    "_workspace": memory.workspace,
    "_cached": functools.lru_cache(64),
    "_empty_on": _empty_on,
    "_view": memory.view,
    "_conform": conform,
    "_forward_ad": torch.autograd.forward_ad,
    "_profiler": torch.autograd.profiler,
}
