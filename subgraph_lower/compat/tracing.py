"""Torch's private names for tracing a graph: Dynamo, AOTAutograd, and their stand-in tensors."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._decomp import decompositions
from torch._dispatch.python import (
    enable_python_dispatcher,
    no_python_dispatcher,
    suspend_functionalization,
)
from torch._dynamo import config as dynamo_config
from torch._dynamo import mark_static
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.exc import BackendCompilerFailed, Unsupported
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.source import AttrSource, ConstantSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_compilation_metrics, graph_break_reasons
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.functional_utils import from_fun, has_data_mutation, to_fun
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper as lift
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
    is_fake,
)
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
    disable_functional_mode,
)
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode as innermost_dispatch_mode
from torch.utils._python_dispatch import _pop_mode_temporarily as without_innermost_mode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = [
    "BackendCompilerFailed",
    "ComptimeContext",
    "ConstantSource",
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "FunctionalTensorMode",
    "InstructionTranslator",
    "SerializableCallable",
    "TracingContext",
    "TransformGetItemToIndex",
    "Unsupported",
    "aot_autograd",
    "as_made_by_dynamo",
    "backend_being_traced_for",
    "comptime",
    "detect_fake_mode",
    "disable_functional_mode",
    "dynamo_config",
    "enable_python_dispatcher",
    "forget_key_orders",
    "from_fun",
    "functorch_config",
    "get_compilation_metrics",
    "graph_break_reasons",
    "guard_attribute_instead",
    "has_data_mutation",
    "has_met_python_random",
    "innermost_dispatch_mode",
    "innermost_function_mode",
    "is_any_autocast_enabled",
    "is_exporting",
    "is_fake",
    "is_traceable_wrapper_subclass",
    "keeping_version",
    "lift",
    "mark_sizes_like",
    "mark_static",
    "min_cut_rematerialization_partition",
    "no_python_dispatcher",
    "object_kept_by_dynamo",
    "refusing_side_effects",
    "setting_getter",
    "setup_stacktrace_preservation_hooks",
    "shape_config",
    "side_effects_in",
    "suspend_functionalization",
    "to_fun",
    "tracing",
    "tracing_rnns",
    "unsavable_guard_types",
    "when_dynamo_stops",
    "without_autocast",
    "without_innermost_mode",
]

without_autocast = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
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


def setting_getter(name: str) -> Callable[..., Any] | None:
    """What reads one of the settings that torch keeps in C++, if this torch has it."""
    return getattr(torch._C, name, None)


def object_kept_by_dynamo(number: int) -> Any:
    """A graph names a stream or an event by such a number."""
    return torch._dynamo.graph_bytecode_inputs.get_external_object_by_index(number)


def as_made_by_dynamo(part: Any, whole: Any) -> Any:
    """Lets AOTAutograd see which inputs of a part of Dynamo's graph are weights.

    They have no sources, so it adds no guards on how they overlap. Every call checks that.
    """
    part.meta.update(whole.meta)
    part._param_name_to_source = {}
    for node in part.graph.find_nodes(op="placeholder"):
        node._dynamo_source = None
    return part


def unsavable_guard_types() -> set[str]:
    return set(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)


def guard_attribute_instead(guard: Any, name: str) -> None:
    """For a `guard_filter_fn`: makes one of Dynamo's guards compare an attribute of its object."""
    guard.originating_source = AttrSource(guard.originating_source, name)
    guard.create_fn = GuardBuilder.EQUALS_MATCH
    guard.guard_types = guard.code_list = guard.obj_weakref = guard.guarded_class_weakref = None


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
    patched: AbstractContextManager[Any] = dynamo_config.patch(
        side_effect_replay_policy="error", suppress_errors=False
    )
    return patched


@contextlib.contextmanager
def tracing_rnns() -> Iterator[None]:
    """For a block, Dynamo traces `nn.RNN`, `nn.LSTM` and `nn.GRU`, with a length that can vary.

    It would learn the shapes of their results by running every step, which fixes the length.
    """
    names = "one_layer_rnn", "one_layer_lstm"
    layers = {x: y for x, y in vars(decompositions).items() if x in names}
    vars(decompositions).update({x: _by_first_step(layer) for x, layer in layers.items()})
    try:
        with dynamo_config.patch(allow_rnn=True):
            yield
    finally:
        vars(decompositions).update(layers)


def _by_first_step(layer: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not FakeTensor or get_proxy_mode() is not None:  # Its values matter.
            return layer(x, *args, **kwargs)
        first, state = layer(x.narrow(0, 0, 1), *args, **kwargs)
        return first.repeat(x.size(0), 1, 1), state

    return run


def has_met_python_random() -> bool:
    """Whether the graph that Dynamo has just traced takes numbers from the module `random`."""
    return bool(InstructionTranslator.current_tx().output.random_calls)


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
