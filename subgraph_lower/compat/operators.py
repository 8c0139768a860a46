"""Torch's private names for operators, and for what the dispatcher does with them."""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops.scan import scan as torch_scan
from torch._higher_order_ops.scan import scan_autograd
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing

__all__ = [
    "NATIVE_FUNCTIONS",
    "NATIVE_METHODS",
    "NATIVE_MODULES",
    "SCAN_CUTS_CONSTANT_CARRIES",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "is_opaque_to_tracing",
    "outside_tracing",
    "torch_scan",
]

_C: Any = torch._C
_RUN_BY_TRACING = "CompositeImplicitAutograd", "Functionalize", "AutocastCPU", "AutocastCUDA"

# What `torch` and `torch.Tensor` take their operators from, and other modules that hold some.
NATIVE_FUNCTIONS, NATIVE_METHODS = _C._VariableFunctions, _C.TensorBase
NATIVE_MODULES = _C._nn, torch._VF
# Whether torch's `scan` passes no gradient along a carry whose first value needs none.
SCAN_CUTS_CONSTANT_CARRIES = "requires_grad_" not in scan_autograd.__code__.co_names


def is_opaque_to_tracing(op: Any) -> bool:
    """Whether tracing without gradients records a custom operator's call, and runs none of it."""
    has_kernel = lambda key: op.has_kernel_for_dispatch_key(getattr(_C.DispatchKey, key))
    rules = torch._library.simple_registry.singleton.find(op._name).torch_dispatch_rules._data
    if any(map(has_kernel, _RUN_BY_TRACING)) or FunctionalTensorMode in rules:
        return False
    # The kernel that `custom_op` gives autograd only passes the call on. Another may do anything.
    is_generated = torch._library.custom_ops._maybe_get_opdef(op) is not None
    return is_generated or not any(map(has_kernel, ("Autograd", "AutogradCPU", "AutogradCUDA")))
