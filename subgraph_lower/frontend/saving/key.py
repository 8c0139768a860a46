"""The cache key of a Dynamo graph: all that can change what AOTAutograd and we make of it.

Whatever is not known to be described in full is `Uncacheable`.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ... import host_machine
from ...compat.functorch import is_transforming
from ...compat.operators import OpOverload, OpOverloadPacket, has_effects, is_opaque_to_tracing
from ...compat.tracing import (
    FakeTensor,
    TracingContext,
    functorch_config,
    setting_getter,
    shape_config,
)
from ...ir import leaves
from ...lowering.nodes import is_ordinary, is_plain, origin_of
from ...lowering.registry import POINTWISE
from ...options import Options
from ...runtime import cache
from .fingerprint import Uncacheable, describe, torchs_aliases

_PACKAGE = Path(__file__).parents[2]
_STEER_NOTHING = re.compile(r"SUBGRAPH_LOWER_(CACHE_\w+|POOL_MB|DUMP)")
# Torch takes these from the state of the process when it traces. Not every version has them all.
_TORCH_SETTINGS = """
    is_grad_enabled is_inference_mode_enabled get_default_dtype _get_default_device
    _get_deterministic_algorithms _get_deterministic_algorithms_warn_only _get_cpu_capability
    _get_deterministic_fill_uninitialized_memory is_autocast_cache_enabled _is_fwd_grad_enabled
    _get_mkldnn_enabled _get_nnpack_enabled _get_cudnn_enabled _get_cudnn_deterministic
    _get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled
    _get_cudnn_sdp_enabled _get_overrideable_sdp_enabled _get_sdp_priority_order
    _get_math_sdp_allow_fp16_bf16_reduction _get_cublas_allow_fp16_reduced_precision_reduction
    _get_cublas_allow_bf16_reduced_precision_reduction _is_view_replay_enabled is_anomaly_enabled
"""
_PRECISIONS = [(b, op) for b in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
# `aot_compile` sets these, and they decide only how AOTAutograd caches.
_ABOUT_CACHING = "autograd_cache", "force_non_lazy_backward_lowering"


def key_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    context = TracingContext.try_get()
    if context is None or context.fakify_first_call or is_transforming():
        raise Uncacheable("it is not an ordinary call from Dynamo")
    if next(module.parameters(), None) is not None or next(module.buffers(), None) is not None:
        raise Uncacheable("the graph owns tensors")
    examples = [
        node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
    ]
    graphs = [(name, each) for name, each in module.named_modules()]
    nodes = [
        node for _, each in graphs if isinstance(each, fx.GraphModule) for node in each.graph.nodes
    ]
    parts = [
        _package_digest(),
        describe(_settings(options)),
        *_inputs(inputs, examples),
        *(text for name, graph in graphs for text in (name, *_nodes(graph))),
        *_custom_operators(nodes),
        *torchs_aliases({node.target for node in nodes}),
    ]
    return "subgraph_lower-" + cache.key("\n".join(parts))


@functools.cache
def _package_digest() -> str:
    """A version number would miss the changes between two releases."""
    paths = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".h"))
    return cache.key(*(path.read_bytes() for path in paths))


def _settings(options: Options) -> dict[str, Any]:
    machines = [options.machine_for(target) for target in ("cpp", "triton")]
    names = _TORCH_SETTINGS.split()
    read = {name: getter() for name in names if (getter := setting_getter(name))}
    precision = setting_getter("_get_fp32_precision_getter") or (lambda *_: None)
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    functorch = functorch_config.get_config_copy().items()
    shapes = shape_config.get_config_copy(), dataclasses.asdict(_shape_env().settings)  # type: ignore[attr-defined]
    if machines[0].name != "host":  # It is for another processor, so this one does not matter.
        read.pop("_get_cpu_capability", None)
    return {
        "versions": (str(torch.__version__), torch.version.git_version, sys.version_info[:2]),
        "options": dataclasses.asdict(options),
        "machines": [dataclasses.asdict(machine) for machine in machines],
        "processor": machines[0].name == "host" and host_machine.processor().identity,
        "environment": sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith("SUBGRAPH_LOWER_") and not _STEER_NOTHING.fullmatch(name) and value
        ),
        "torch": read,
        "precisions": [precision(*each) for each in _PRECISIONS],
        "autocast": {device: torch.get_autocast_dtype(device) for device in devices},
        "tag": torch.compiler.config.cache_key_tag,
        "functorch": {k: v for k, v in functorch if not any(w in k for w in _ABOUT_CACHING)},
        "shapes": shapes,
        "assumed": other_guards(),
    }


def other_guards() -> list[str]:
    """Those on floats, say. Guards on integer sizes are stored with an entry, and checked."""
    guards = _shape_env().guards
    is_of_sizes = lambda guard: all(symbol.is_integer for symbol in guard.expr.free_symbols)
    return [str(guard.expr) for guard in guards if not is_of_sizes(guard)]


def _shape_env() -> Any:
    return getattr(TracingContext.get().fake_mode, "shape_env", None)


def _inputs(inputs: Sequence[Any], examples: Sequence[Any]) -> Iterator[str]:
    storages: dict[torch.UntypedStorage, int] = {}
    for given, example in zip(inputs, examples, strict=True):
        if is_ordinary(given) and is_plain(given):
            if type(example) is not FakeTensor:
                raise Uncacheable("an input has no stand-in")
            storage = given.untyped_storage()
            # AOTAutograd may trace views of one storage as views of all of it.
            extent = storage in storages and storage.nbytes()
            shares = storages.setdefault(storage, len(storages)), extent
            kind = type(given).__name__, given.is_leaf, given._is_view(), given.is_inference()
            gradient = given.is_leaf and getattr(given, "grad_dtype", None)
            yield f"{_layout(example)} {kind} {shares} {gradient}"
            sizes = (*example.shape, *example.stride(), example.storage_offset())
        elif isinstance(given, (torch.SymInt, int)):
            yield str(given)
            sizes = (given,)
        else:
            raise Uncacheable(f"an input is a {type(given).__name__}, or is not plain memory")
        if any(isinstance(n, torch.SymInt) and not isinstance(n.node.hint, int) for n in sizes):
            raise Uncacheable("the size of an input is unbacked")


def _layout(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    strides = (value.stride(), value.storage_offset()) if is_plain(value) else value.layout
    return f"{value.dtype} {value.device} {value.shape} {strides} {value.requires_grad}"


def _nodes(module: torch.nn.Module) -> Iterator[str]:
    if not isinstance(module, fx.GraphModule):
        raise Uncacheable(f"the graph calls a {type(module).__name__}")
    # Dynamo leaves functions here for tracing to call, such as a checkpoint's `context_fn`.
    yield describe({name: value for name, value in module.meta.items() if callable(value)})
    numbers = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}
    for node in module.graph.nodes:
        target = None if node.op == "placeholder" else node.target
        if node.op == "get_attr":
            value = functools.reduce(getattr, node.target.split("."), module)
            target = node.target if isinstance(value, fx.GraphModule) else value
        is_weight = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        notes = [node.meta.get(name) for name in ("custom", "recompute", "autograd_backward")]
        facts = target, node.args, node.kwargs, notes, is_weight
        yield f"{node.op} {describe(facts, numbers)} {origin_of(node).function}"


def _custom_operators(graph: Sequence[fx.Node]) -> Iterator[str]:
    """Their names stay the same while their authors edit them, so compiling must run no part."""
    nodes = [node for node in graph if _is_custom(node.target)]
    if nodes and _differentiates(graph):
        raise Uncacheable(f"tracing may run the derivative of {nodes[0].target}")
    for node in nodes:
        yield from map(_layout, leaves(node.meta.get("example_value")))
    targets: list[Any] = [node.target for node in nodes]
    for target in dict.fromkeys(targets):
        is_packet = isinstance(target, OpOverloadPacket)
        for op in [getattr(target, name) for name in target.overloads()] if is_packet else [target]:
            if op in POINTWISE or not is_opaque_to_tracing(op):
                raise Uncacheable(f"compiling runs the rule or the body of {op}")
            yield f"{op._schema} {op.tags} {has_effects(op)}"


def _differentiates(nodes: Sequence[fx.Node]) -> bool:
    made = (node.meta.get("example_value") for node in nodes if node.op != "placeholder")
    return any(getattr(each, "requires_grad", False) for value in made for each in leaves(value))


def _is_custom(target: Any) -> bool:
    is_operator = isinstance(target, (OpOverload, OpOverloadPacket))
    return is_operator and str(target).partition(".")[0] not in ("aten", "prims", _PACKAGE.name)
