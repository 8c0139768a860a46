"""Describes values as text that is the same in every process, and differs wherever they do."""

from __future__ import annotations

import enum
import functools
import operator
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from ...compat import operators
from ...runtime import cache

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.SymInt),
    *(operators.OpOverload, operators.OpOverloadPacket),
)
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_ARITHMETIC = [f"__{side}{name.strip('_')}__" for name in operator.__all__ for side in ("", "r")]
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
    inner = functools.partial(describe, nodes=nodes)
    if isinstance(value, fx.Node):
        return nodes[value]
    if isinstance(value, _LITERALS):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__}({', '.join(map(inner, value))})"
    if isinstance(value, (set, frozenset)):
        return f"set({', '.join(sorted(map(inner, value)))})"
    if isinstance(value, Mapping):
        return f"dict({', '.join(map(inner, value.items()))})"
    if isinstance(value, slice):
        return f"slice {inner((value.start, value.stop, value.step))}"
    if isinstance(value, functools.partial):
        return f"partial {inner((value.func, value.args, value.keywords))}"
    if isinstance(value, operators.HigherOrderOperator):
        return _higher_order(value)
    if type(value) is torch.Tensor and value.layout == torch.strided:
        return _constant(value)
    if name := _versioned_name(value):
        return name
    raise Uncacheable(f"it depends on {getattr(value, '__qualname__', type(value).__name__)}")


def torchs_aliases(called: Collection[Any]) -> Iterator[str]:
    """Those of torch's operators that have another's name. None may be a user's function.

    Dynamo records a call of torch's Python, and only tracing runs what that goes on to call.
    """
    modules = [torch.nn.functional, torch.functional, torch.linalg, torch.special, torch.fft]
    homes = [vars(module) for module in (*modules, *operators.NATIVE_MODULES)]
    homes += [each.__globals__ for each in called if isinstance(each, types.FunctionType)]
    spaces = {home["__name__"]: home for home in homes if home["__name__"].startswith("torch.")}
    # These two also hold much that is no operator, such as `torch.load`, which people do replace.
    functions = {*dir(operators.NATIVE_FUNCTIONS), *torch.functional.__all__}
    spaces["torch"] = {name: x for name, x in vars(torch).items() if name in functions}
    methods = {*functions, *dir(operators.NATIVE_METHODS), *_ARITHMETIC, *called}
    spaces["Tensor"] = {name: x for name, x in vars(torch.Tensor).items() if name in methods}
    for space, values in sorted(spaces.items()):
        for name, value in values.items():
            if callable(value) and not isinstance(value, type):
                if not _is_versioned(value):
                    raise Uncacheable(f"{space}.{name} has been replaced")
                if (own := getattr(value, "__name__", name)) != name:
                    yield f"{space}.{name} is {own}"


def _is_versioned(function: Any) -> bool:
    if isinstance(function, _NATIVE):
        return True
    if isinstance(function, types.FunctionType):  # `functools.wraps` can lend it another's name
        home = function.__globals__.get("__name__", "").partition(".")[0]
        return home in _VERSIONED and (
            not hasattr(function, "__wrapped__") or _only_wraps(function)
        )
    if hasattr(function, "cache_info"):
        return _is_versioned(function.__wrapped__)
    return type(function).__module__.partition(".")[0] in ("torch", "types", "typing")


def _only_wraps(function: Any) -> bool:
    """As torch's own wrappers do. One from `torch.no_grad()` or `autocast` also holds a mode."""
    held = (cell.cell_contents for cell in function.__closure__ or ())
    plain = types.FunctionType, type, *_NATIVE, *_LITERALS
    return all(isinstance(each, plain) for each in held) and _is_versioned(function.__wrapped__)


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


def _higher_order(op: Any) -> str:
    name, home = op.name(), type(op).__module__.partition(".")[0]
    is_known = op.cacheable() or name in _SELF_CONTAINED.split() or home != "torch"
    # Triton's wrappers name a kernel by its place in a table of this process.
    if home not in _VERSIONED or not is_known or "triton" in name or "inductor" in name:
        raise Uncacheable(f"it calls the higher-order operator {name}")
    return f"higher_order.{name}"


def _constant(tensor: torch.Tensor) -> str:
    with operators.outside_tracing():
        values = repr(tensor.flatten().tolist())
    return f"{tensor.dtype} {tensor.device} {tensor.shape} {tensor.stride()} {cache.key(values)}"
