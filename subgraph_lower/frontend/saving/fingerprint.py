"""Describes values as text that is the same in every process, and differs wherever they do."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from ...runtime import cache

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.SymInt),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket),
)
# The key holds these packages' versions, so the name of anything in them says what it does.
_VERSIONED = {"torch", __name__.partition(".")[0], *sys.stdlib_module_names}
# Torch does not cache these, only because nobody has marked them: their subgraphs say it all.
_SELF_CONTAINED = """
    associative_scan autograd_function_apply cond dynamo_bypassing_wrapper foreach_map
    hints_wrapper invoke_subgraph map_impl scan switch tag_activation_checkpoint while_loop
    while_loop_stack_output wrap wrap_with_autocast wrap_with_set_grad_enabled
"""


class Uncacheable(Exception):
    """Says what cannot be described in full."""


def describe(value: Any, nodes: Mapping[fx.Node, str] = {}) -> str:
    """For what a graph holds. A user's function that is still there would be run by tracing."""
    return _Describer(nodes, reads_code=False)(value)


def describe_code(value: Any) -> str:
    """Also a user's function: by its code and all that the code refers to."""
    return _Describer({}, reads_code=True)(value)


class _Describer:
    def __init__(self, nodes: Mapping[fx.Node, str], reads_code: bool) -> None:
        self._nodes, self._reads_code = nodes, reads_code
        self._functions: list[Any] = []

    def __call__(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._nodes[value]
        if isinstance(value, _LITERALS):
            return repr(value)
        if isinstance(value, (list, tuple)):
            return f"{type(value).__name__}({', '.join(map(self, value))})"
        if isinstance(value, (set, frozenset)):
            return f"set({', '.join(sorted(map(self, value)))})"
        if isinstance(value, Mapping):
            return f"dict({', '.join(map(self, value.items()))})"
        if isinstance(value, slice):
            return f"slice {self((value.start, value.stop, value.step))}"
        if isinstance(value, functools.partial):
            return f"partial {self((value.func, value.args, value.keywords))}"
        if isinstance(value, types.CodeType):
            return self((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _higher_order(value)
        if type(value) is torch.Tensor and value.layout == torch.strided:
            return _constant(value)
        if name := _versioned_name(value):
            return name
        if isinstance(value, types.FunctionType) and self._reads_code:
            return self._function(value)
        if self._reads_code and hasattr(value, "_opoverload"):  # from `torch.library.custom_op`
            return self(value._opoverload)
        raise Uncacheable(f"it depends on {getattr(value, '__qualname__', type(value).__name__)}")

    def _function(self, function: types.FunctionType) -> str:
        if function in self._functions:
            return f"function {self._functions.index(function)}"
        self._functions.append(function)
        names = _names_in(function.__code__)
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return self((function.__code__, used, cells, defaults))


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _versioned_name(value: Any) -> str | None:
    if isinstance(value, types.ModuleType):
        home, name = value.__name__, ""
    elif isinstance(value, (type, types.FunctionType)):
        home, name = value.__module__, value.__qualname__
        if isinstance(value, types.FunctionType):  # `functools.wraps` can lend it another's name
            home = value.__globals__.get("__name__", "")
            if "<locals>" in name and not _is_torchs_dispatcher(value):
                return None
            if not _versioned_name(getattr(value, "__wrapped__", torch)):
                return None
            name = f"{value.__module__}.{name}.{value.__name__}"
    elif isinstance(value, types.BuiltinFunctionType):
        is_bound = not isinstance(value.__self__, (type(None), type, types.ModuleType))
        if is_bound and "pybind11" not in repr(value) and "PyCapsule" not in repr(value):
            return None
        home, name = value.__module__ or "", value.__name__
    elif isinstance(value, (types.MethodDescriptorType, types.WrapperDescriptorType)):
        home, name = value.__objclass__.__module__, value.__qualname__
    else:
        return None
    return f"{home}:{name}" if home.partition(".")[0] in _VERSIONED else None


def _is_torchs_dispatcher(function: types.FunctionType) -> bool:
    """As `max_pool2d`, which is a closure with a public name."""
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def _higher_order(operator: Any) -> str:
    name, home = operator.name(), type(operator).__module__.partition(".")[0]
    is_known = operator.cacheable() or name in _SELF_CONTAINED.split() or home != "torch"
    # Triton's wrappers name a kernel by its place in a table of this process.
    if home not in _VERSIONED or not is_known or "triton" in name or "inductor" in name:
        raise Uncacheable(f"it calls the higher-order operator {name}")
    return f"higher_order.{name}"


def _constant(tensor: torch.Tensor) -> str:
    with _disable_current_modes():
        values = repr(tensor.flatten().tolist())
    return f"{tensor.dtype} {tensor.device} {tensor.shape} {tensor.stride()} {cache.key(values)}"
