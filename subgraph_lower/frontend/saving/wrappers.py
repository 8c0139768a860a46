"""AOTAutograd's record of how to call a forward and a backward, which a hit need not trace again.

Torch makes that record only for its own cache. That cache bypasses scans and custom functions,
does not know the backend, and has no checksum and no size bound. So we ask for the record, and
keep it ourselves.
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ... import compat
from ...compat import speed
from ...compat.inductor import OutputCode, without_torchs_key
from ...compat.tracing import FunctionalTensor, functorch_config
from ...runtime.launch import Host
from .references import Unsavable, pickled, unpickled

_SETTINGS = {
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "force_autograd_cache": True,
    "bundled_autograd_cache": True,
    "bypass_autograd_cache_key": True,  # torch then looks under a random key, and misses
    "autograd_cache_normalize_inputs": False,
    "strict_autograd_cache": False,
    "force_non_lazy_backward_lowering": True,
}
_GRAPH_TEXTS = "aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str"


class Slot(OutputCode):  # type: ignore[misc]
    """Stands for the graph of that kind in torch's record."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def prepare_for_serialization(self) -> None:
        raise speed.BypassCache("subgraph_lower keeps this entry in its own cache")


def is_compiling_ahead() -> bool:
    """Whether the backend is being called by `aot_compile`."""
    names = "force_autograd_cache", "bypass_autograd_cache_key"
    return all(getattr(functorch_config, name, False) for name in names)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """AOTAutograd's result then has a record, if each compiled graph was given to `in_slot`."""
    with (
        compat.functorch_settings(_SETTINGS),
        torch.compiler.config.patch(force_disable_caches=False),  # type: ignore[attr-defined]
        without_torchs_key(),
    ):
        yield


def in_slot(host: Any, kind: str) -> Any:
    host.__wrapped__ = Slot(kind)  # Torch unwraps it, and so no call goes through the slot.
    return host


def save_wrappers(function: Any) -> dict[str, Any]:
    serialize = getattr(function, "serialize", None)
    if (record := serialize and serialize()) is None:
        raise Unsavable(
            "AOTAutograd gave no record of the graph to save. Is its cache turned off, by "
            "TORCHINDUCTOR_AUTOGRAD_CACHE or TORCH_COMPILE_FORCE_DISABLE_CACHES?"
        )
    # Only compiled autograd reads the backward's module, and unpickling it means tracing it.
    module, saved_module = record.serialized_bw_module, None
    with contextlib.suppress(Unsavable):
        saved_module = module and pickled(module)
    record = dataclasses.replace(record, serialized_bw_module=None, **dict.fromkeys(_GRAPH_TEXTS))
    return {
        "record": pickled(record, _placeholder),
        "backward_module": saved_module,
        "has_effects": bool(record.runtime_metadata.tokens),
    }


def _placeholder(value: Any) -> str | None:
    if isinstance(value, FunctionalTensor):  # Effects' tokens are left over from tracing.
        return "token"
    return value.kind if isinstance(value, Slot) else None


def load_wrappers(saved: dict[str, Any], hosts: Mapping[str, Host]) -> Callable[..., Any]:
    outputs = {kind: _as_output(host) for kind, host in hosts.items()}
    record = unpickled(saved["record"], {**outputs, "token": None})
    if module := saved["backward_module"]:
        deserialize = lambda: unpickled(module).deserialize()
        record.serialized_bw_module = types.SimpleNamespace(deserialize=deserialize)
    function: Callable[..., Any] = speed.rebuild_wrappers(record)
    return function


def supplying_tokens(host: Host, count: int) -> Host:
    """Torch's record leaves out the wrapper that passes each effect's token, the first inputs."""

    def call(inputs: list[Any]) -> Any:
        missing = count - len(inputs)
        inputs[:0] = [None] * missing
        return list(host(inputs)[missing:])

    return call


def _as_output(host: Any) -> Any:
    """A function, which torch's deep copy of the record leaves alone."""
    function: Any = host if isinstance(host, types.FunctionType) else lambda inputs: host(inputs)
    function._boxed_call, function.post_compile = True, lambda *args: None
    return function
