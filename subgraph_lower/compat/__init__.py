"""Torch's private names, by purpose, and what differs between its versions.

A difference is found by feature, never by version number.

    operators   operators, and what the dispatcher does with them
    tracing     Dynamo, AOTAutograd and their stand-in tensors
    functorch   the levels of `torch.func`'s transforms
    inductor    the interfaces and settings that AOTAutograd keeps in Inductor's package
    speed       names that serve only speed, each with a slower way for a torch that lacks it
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo  # AOTAutograd cannot be imported before it
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import _disable_current_modes

__all__ = [
    "angle_sees_negative_zero",
    "aten_operators",
    "block_sizes",
    "factorises_the_transpose",
    "flash_logarithms_are_natural",
    "functorch_settings",
    "group_norm_is_traced_contiguous",
]


def aten_operators(names: Iterable[str]) -> dict[str, Any]:
    """The overload packet for each of the names that this torch has."""
    return {name: getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)}


def functorch_settings(settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Applies, for a block, those of AOTAutograd's settings that this torch has."""
    known = {name: value for name, value in settings.items() if hasattr(functorch_config, name)}
    patched: AbstractContextManager[Any] = functorch_config.patch(known)
    return patched


def block_sizes(block_mask: Sequence[Any]) -> tuple[Any, Any]:
    """Of queries and of keys, from `BlockMask.as_tuple()`, which has grown in the middle."""
    return block_mask[-3], block_mask[-2]


def flash_logarithms_are_natural() -> bool:
    """Whether `flex_attention` converts from base 2 only for back ends other than FLASH."""
    inner = (x for x in flex_attention.__code__.co_consts if isinstance(x, types.CodeType))
    return any("stats_are_log2" in code.co_varnames for code in inner)


@functools.cache
def angle_sees_negative_zero() -> bool:
    with _disable_current_modes():
        return bool(torch.tensor(-0.0, device="cpu").angle())


@functools.cache
def group_norm_is_traced_contiguous() -> bool:
    """Eager on the CPU keeps channels last."""
    with _disable_current_modes(), FakeTensorMode(), enable_python_dispatcher():
        x = torch.empty(2, 4, 3, 3, device="cpu", memory_format=torch.channels_last)
        return bool(torch.native_group_norm(x, None, None, 2, 4, 9, 2, 1e-5)[0].is_contiguous())


@functools.cache
def factorises_the_transpose(op: Any) -> bool:
    """Whether `solve`, `det` or `slogdet` does for a contiguous matrix. Its gradient expects so."""
    with _disable_current_modes():
        matrix = torch.tensor([[1.0, 2.0], [0.0, 1.0]], dtype=torch.float32, device="cpu")
        operands = [matrix] * sum(str(each.type) == "Tensor" for each in op._schema.arguments)
        pivots = next(each for each in op(*operands) if each.dtype == torch.int32)
        return bool(pivots[0] == 2)
