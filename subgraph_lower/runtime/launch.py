"""Makes generated code callable: a kernel's entry point, and the host function around it."""

from __future__ import annotations

import ctypes
import functools
import linecache
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..faults import raise_fault
from . import cache, memory
from .frozen import Prepared
from .inputs import Gate, Host, conform

Launcher = Callable[..., None]


def cpu_launcher(entry: Any, name: str, buffers: int, sizes: int) -> Launcher:
    """A function of that many tensors and sizes. Packing them beats ctypes' conversions."""
    entry.argtypes, entry.restype = (ctypes.c_char_p,), ctypes.c_int
    pack = struct.Struct(f"{1 + buffers + sizes}q").pack
    launcher: Launcher = _launcher_factory(buffers, sizes)(entry, pack, name)
    return launcher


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
        exec(code, namespace)
        host: Host = namespace[entry]
        return host

    return define(launchers, define({n: _labelled(n, each) for n, each in launchers.items()}, None))


def _refuse(inputs: list[Any]) -> Any:
    raise RuntimeError("this graph was saved without its operators, so it takes only plain tensors")


def _labelled(name: str, launcher: Launcher) -> Launcher:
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
    "_empty_on": _empty_on,
    "_view": memory.view,
    "_conform": conform,
    "_forward_ad": torch.autograd.forward_ad,
    "_profiler": torch.autograd.profiler,
}
