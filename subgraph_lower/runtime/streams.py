"""Enters the streams that `with stream:` names in the user's code. Dynamo numbers them."""

from __future__ import annotations

import torch

from ..compat.tracing import object_kept_by_dynamo


def enter_stream(number: int) -> None:
    object_kept_by_dynamo(number).__enter__()


def leave_stream(number: int, joins: bool) -> None:
    """With `joins`, later work on the outer stream waits for this one's. The host never waits."""
    stream = object_kept_by_dynamo(number)
    stream.__exit__(None, None, None)
    if joins and stream.device.type != "cpu":
        torch.accelerator.current_stream(stream.device).wait_stream(stream)


def use_on_current_stream(*tensors: torch.Tensor) -> None:
    """Keeps the allocator from handing these out again while this stream may still read them."""
    for tensor in tensors:
        if not tensor.is_cpu:
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))
