"""Torch's private names for operators, and for what the dispatcher does with them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._decomp import get_decompositions
from torch._higher_order_ops.associative_scan import associative_scan as torch_associative_scan
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.effects import _EffectType as EffectType
from torch._higher_order_ops.effects import has_effects, with_effects
from torch._higher_order_ops.flex_attention import sdpa_dense
from torch._higher_order_ops.scan import scan as torch_scan
from torch._higher_order_ops.scan import scan_autograd
from torch._higher_order_ops.utils import autograd_not_implemented, redirect_to_mode
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    elementwise_dtypes,
    is_contiguous_or_false,
    suggest_memory_format,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing

__all__ = [
    "ELEMENTWISE_TYPE_PROMOTION_KIND",
    "HIGHER_ORDER_OPERATORS",
    "NATIVE_FUNCTIONS",
    "NATIVE_LAYERS",
    "NATIVE_METHODS",
    "NATIVE_MODULES",
    "SCAN_CUTS_CONSTANT_CARRIES",
    "DispatchKey",
    "EffectType",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "associative_scan_op",
    "autograd_not_implemented",
    "dispatches_to_python",
    "effects_kept_in_subgraphs",
    "elementwise_dtypes",
    "get_decompositions",
    "has_effects",
    "has_kernel",
    "has_kernel_for",
    "has_storage",
    "is_contiguous_or_false",
    "is_opaque_to_tracing",
    "outside_tracing",
    "redirect_to_mode",
    "registered_names",
    "sdpa_dense",
    "suggest_memory_format",
    "torch_associative_scan",
    "torch_scan",
    "with_effects",
    "without_tokens",
]

_C: Any = torch._C
_RUN_BY_TRACING = (
    *("CompositeImplicitAutograd", "Functionalize", "AutocastCPU", "AutocastCUDA"),
    *("FuncTorchBatched", "FuncTorchBatchedDecomposition"),
)
_CONTROL_FLOW = "cond", "map_impl", "switch", "while_loop", "while_loop_stack_output"

# What `torch` and `torch.Tensor` take their operators from, and other modules that hold some.
NATIVE_FUNCTIONS, NATIVE_METHODS = _C._VariableFunctions, _C.TensorBase
NATIVE_LAYERS = _C._nn
NATIVE_MODULES = NATIVE_LAYERS, torch._VF
HIGHER_ORDER_OPERATORS = torch._ops._higher_order_ops
# Whether torch's `scan` passes no gradient along a carry whose first value needs none.
SCAN_CUTS_CONSTANT_CARRIES = "requires_grad_" not in scan_autograd.__code__.co_names

registered_names, has_storage = _C._dispatch_get_all_op_names, _C._has_storage
has_kernel, has_kernel_for = _C._dispatch_has_kernel, _C._dispatch_has_kernel_for_dispatch_key


def dispatches_to_python(tensor: torch.Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(DispatchKey.Python))


def without_tokens() -> Any:
    """Has tracing record an operator with an effect, such as a factorisation's check, as it is.

    The token that would order it cannot leave a loop's body or a branch. Torch then drops the
    operator as dead code, or fails on the token that the subgraph left behind.
    """
    return mock.patch("torch._higher_order_ops.effects.has_effects", lambda op, *args: False)


@contextlib.contextmanager
def effects_kept_in_subgraphs() -> Iterator[None]:
    """Traces the subgraphs of torch's branches and loops `without_tokens`, in the backward too."""

    def functionalize(original: Any, *args: Any, **kwargs: Any) -> Any:
        with without_tokens():
            return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in HIGHER_ORDER_OPERATORS.keys() & _CONTROL_FLOW:
            rules = HIGHER_ORDER_OPERATORS[name].python_key_table
            original = rules[FunctionalTensorMode]
            rules[FunctionalTensorMode] = functools.partial(functionalize, original)
            stack.callback(rules.__setitem__, FunctionalTensorMode, original)
        yield


def is_opaque_to_tracing(op: Any) -> bool:
    """Whether tracing without gradients records a custom operator's call, and runs none of it."""
    handles = lambda key: op.has_kernel_for_dispatch_key(getattr(DispatchKey, key))
    rules = torch._library.simple_registry.singleton.find(op._name).torch_dispatch_rules._data
    if any(map(handles, _RUN_BY_TRACING)) or FunctionalTensorMode in rules:
        return False
    # The kernel that `custom_op` gives autograd only passes the call on. Another may do anything.
    is_generated = torch._library.custom_ops._maybe_get_opdef(op) is not None
    return is_generated or not any(map(handles, ("Autograd", "AutogradCPU", "AutogradCUDA")))
