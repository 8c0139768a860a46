"""Torch's private names that serve only speed. Where one is missing, a slower way takes over."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo  # AOTAutograd cannot be imported before it

NAMES: list[str] = []  # all that were asked for, as "module:attribute"

_GUARDS = "torch._C:_dynamo.guards."
_AOT = "torch._functorch._aot_autograd."


def optional(name: str, otherwise: Any = None) -> Any:
    NAMES.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


# Buffers, without the dispatcher.


def _empty(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cpu")


def _view(base: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int = 0) -> Any:
    return base.new_empty(0).set_(
        base.untyped_storage(), base.storage_offset() + offset, size, stride
    )


empty_on_cpu: Callable[..., torch.Tensor] = optional(_GUARDS + "_empty_strided_cpu", _empty)
# Its offset is added to the tensor's own, and autograd does not take the result for a view.
view: Callable[..., torch.Tensor] = optional(_GUARDS + "_reinterpret_tensor", _view)
# How many tensors use the storage with this handle. Without it there is no pool.
storage_use_count = optional("torch._C:_storage_Use_Count")


# Checks of a call's arguments.


class _NeverMatches:
    def __init__(self, *tensors: torch.Tensor, **layouts: Any) -> None:
        self.check = lambda *tensors: False


TensorGuards = optional(_GUARDS + "TensorGuards", _NeverMatches)
# Of tensors in one storage, those that may share an element with another.
overlapping = optional(_GUARDS + "compute_overlapping_tensors", lambda tensors, symbolic: tensors)


# Direct calls.

increment_version = optional("torch._C:_increment_version", torch.autograd.graph.increment_version)
set_grad_enabled = optional("torch._C:_set_grad_enabled", torch.set_grad_enabled)
is_deterministic = optional(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
# Without it, there always seem to be hooks, which leaves the work to AOTAutograd's wrappers.
saved_tensor_hooks = optional("torch._C:_autograd._top_saved_tensors_default_hooks", bool)
# Given a graph's output and a set of its axes, it has the next graph compiled for any sizes there.
pass_on_dynamic_axes = (
    optional(_AOT + "runtime_wrappers:mark_dynamo_propagated_dynamic_indices")
    or optional(_AOT + "runtime_wrappers:maybe_mark_dynamic_helper")
    or (lambda tensor, axes: None)
)
# The class of all that AOTAutograd keeps to rebuild its wrappers.
WrapperRecord = optional(_AOT + "aot_autograd_result:GenericAOTAutogradResult")


# Cached graphs. Without any of these, each graph is compiled afresh.

rebuild_wrappers = optional(_AOT + "aot_autograd_result:deserialize_bundled_cache_entry")
BypassCache = optional(_AOT + "autograd_cache:BypassAOTAutogradCache")
bundle_folder = optional(_AOT + "autograd_cache:AOTAutogradCache._get_tmp_dir_for_key")
add_to_bundle = optional("torch.compiler._cache:CacheArtifactManager.record_artifact")
# The floats that Dynamo must take for constants, and how to have it start again with those.
ConstantFloats = optional("torch._dynamo.symbolic_convert:TensorifyState")
RestartForFloats = optional("torch._dynamo.exc:TensorifyScalarRestartAnalysis")
can_cache_graphs = all(
    (rebuild_wrappers, BypassCache, bundle_folder, add_to_bundle, ConstantFloats, RestartForFloats)
)
