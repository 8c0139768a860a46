"""One compiled graph as plain data, and back. Loading needs no compiler, and none of the IR."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import sympy
import torch

from ... import counters
from ...index import spell
from ...ir import Buffer
from ...launches import Config, Launch, Script
from ...pipeline import CompiledGraph
from ...runtime import cuda_graphs, launch, library
from ...runtime.triton import launch as triton_launch
from .container import Unloadable
from .migrations import current_triton_text
from .references import Unsavable, refer_to, refer_to_all, resolve, resolve_all

_RECORDS: dict[str, Any] = {"script": Script, "launch": Launch, "config": Config}


def save_graph(compiled: CompiledGraph) -> dict[str, Any]:
    """Builds the kernels if they are not in the cache, even for a machine that this one is not."""
    if any("triton_kernel_wrapper" in str(each) for each in compiled.host.objects.values()):
        raise Unsavable("subgraph_lower cannot save a graph that launches your own Triton kernel.")
    try:
        in_aten = refer_to(compiled.module)
    except Unsavable:
        in_aten = None
    replays = compiled.options.mode == "reduce-overhead"
    facts = cuda_graphs.recordable(compiled.program) if replays else None
    return {
        "entry": compiled.host.entry,
        "inputs": len(compiled.program.inputs),
        "host": compiled.host.text,
        "objects": refer_to_all(compiled.host.objects),
        "kernels": {name: _plain(kernel) for name, kernel in compiled.built_kernels().items()},
        "in_aten": in_aten,
        "replay": facts and {**facts._asdict(), "device": str(facts.device)},
    }


def load_graph(saved: dict[str, Any], is_guarded: bool) -> launch.Host:
    """Dynamo vouches for the sizes of a forward graph that `is_guarded`."""
    open_library = functools.cache(_library)
    launchers = {}
    for name, kernel in saved["kernels"].items():
        if kernel["target"] == "cpp":
            entry = open_library(kernel["library"]), kernel["entry"]
            launchers[name] = launch.cpu_launcher(*entry, name, kernel["buffers"], kernel["sizes"])
        else:
            script, device = _revived(kernel["script"]), _present(kernel["device"])
            launchers[name] = triton_launch.triton_launcher(
                name, current_triton_text(kernel["text"]), script, device, kernel["tunes"]
            )
    triton_launch.compile_ahead(launchers.values())
    graph = functools.cache(lambda: resolve(saved["in_aten"]))
    in_aten = saved["in_aten"] and (lambda inputs: graph()(*inputs))
    objects = resolve_all(saved["objects"])
    host = launch.load_host(saved["host"], saved["entry"], objects, launchers, in_aten, is_guarded)
    if facts := saved["replay"]:
        facts = cuda_graphs.Recordable(**{**facts, "device": torch.device(facts["device"])})
        return cuda_graphs.Replayer(host, facts, launchers.values())
    return host


def _library(binary: bytes) -> Any:
    try:
        loaded = library.load_binary(binary)
    except OSError as error:
        raise Unloadable(f"This system cannot load the saved kernels: {error}") from None
    counters.add("cache_hits")
    return loaded


def _present(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Unloadable(f"The saved program runs on {device}, which this machine does not have.")
    return device


def _plain(value: Any) -> Any:
    """Launch scripts become tagged lists, with their sizes as Python expressions."""
    if isinstance(value, sympy.Expr):
        return ["size", spell(value), value.is_Symbol]
    if isinstance(value, Buffer):
        dtype = str(value.dtype).removeprefix("torch.")
        return ["buffer", value.name, dtype, str(value.device), _plain(value.span)]
    for tag, record in _RECORDS.items():
        if isinstance(value, record):
            names = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
            return [tag, {name: _plain(getattr(value, name)) for name in names}]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _revived(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_revived, value))
    if not isinstance(value, list):
        return value
    tag, first, *rest = value
    if tag == "size":  # The runtime only spells a size, so a formula can be its own name.
        is_number = first.lstrip("-").isdecimal()
        name = first if rest[0] else f"({first})"
        return sympy.Integer(first) if is_number else sympy.Symbol(name, integer=True)
    if tag == "buffer":
        dtype, device, span = getattr(torch, rest[0]), torch.device(rest[1]), _revived(rest[2])
        return Buffer(first, dtype, device, (span,), (sympy.S.One,))
    return _RECORDS[tag](**{name: _revived(field) for name, field in first.items()})
