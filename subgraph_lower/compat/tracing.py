"""Torch's private names for tracing a graph: Dynamo, AOTAutograd, and their stand-in tensors."""

from __future__ import annotations

import copy
import inspect
import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import _config as shape_config

__all__ = [
    "FakeTensor",
    "FunctionalTensor",
    "SerializableCallable",
    "TracingContext",
    "aot_autograd",
    "backend_being_traced_for",
    "detect_fake_mode",
    "forget_key_orders",
    "functorch_config",
    "innermost_function_mode",
    "is_exporting",
    "keeping_version",
    "mark_sizes_like",
    "min_cut_rematerialization_partition",
    "refusing_side_effects",
    "shape_config",
    "side_effects_in",
    "tracing",
    "unsavable_guard_types",
    "when_dynamo_stops",
    "without_autocast",
]

without_autocast = torch._C._DisableAutocast
keeping_version = torch.autograd._unsafe_preserve_version_counter
innermost_function_mode: Callable[[], Any] = torch.overrides._get_current_function_mode

# Where Dynamo's debugging wrapper, `torch.compile` and DDP's optimizer keep the backend.
_INNER_BACKEND = (
    *("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"),
    *("compiler_fn", "__self__", "backend_compile_fn"),
)


def is_exporting() -> bool:
    """Where torch has this flag, Dynamo may take its function for true under `torch.compile`."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def unsavable_guard_types() -> set[str]:
    return set(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)


def forget_key_orders(is_dropped: Callable[[str], Any]) -> None:
    """For a `guard_filter_fn`: of the dictionaries whose order is guarded, drops some by name.

    Torch saves that list unfiltered, and before 2.16 cannot load its own pytree registry from it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(manager := frame.f_locals.get("self"), CheckFunctionManager):
            sources = manager.output_graph.guard_on_key_order
            sources -= {source for source in sources if is_dropped(source.name)}
            return


def backend_being_traced_for() -> Any:
    """The function or object that will get the graph that Dynamo is now making."""
    backend = InstructionTranslator.current_tx().output.compiler_fn
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "aot_compile_fullgraph":  # It calls the backend afterwards.
            backend = frame.f_locals.get("backend")
    while inner := next(filter(None, (getattr(backend, n, None) for n in _INNER_BACKEND)), None):
        backend = inner
    return backend


def when_dynamo_stops(hook: Callable[[], Any]) -> None:
    """Calls it once the frame is traced, or given up, or about to be traced again."""
    InstructionTranslator.current_tx().output.add_cleanup_hook(hook)


def refusing_side_effects() -> AbstractContextManager[Any]:
    """For a block, Dynamo refuses a function that changes Python objects which outlive it."""
    patched: AbstractContextManager[Any] = torch._dynamo.config.patch(
        side_effect_replay_policy="error", suppress_errors=False, allow_rnn=True
    )
    return patched


def side_effects_in(error: Exception) -> str | None:
    """What was changed, if that is why Dynamo refused."""
    found = re.search(r"certain side effects happened.*?: \[(.*)\]", str(error))
    return found[1] if found else None


def mark_sizes_like(tensor: torch.Tensor, model: torch.Tensor, all_dynamic: bool) -> None:
    """Passes on what `mark_dynamic` and `mark_static` have said of another tensor's sizes."""
    marks = {k: copy.copy(v) for k, v in vars(model).items() if re.search("dynamo|specialize", k)}
    marks.pop("_dynamo_static_input_type", None)  # which makes a weight of it
    vars(tensor).update(marks)
    for dim in range(tensor.dim()) if all_dynamic else ():
        if dim not in marks.get("_dynamo_static_indices", ()):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
