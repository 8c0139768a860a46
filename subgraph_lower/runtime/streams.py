"""Enters the streams that `with stream:` names in the user's code. Dynamo numbers them."""

from __future__ import annotations

from typing import Any

import torch


def enter_stream(number: int) -> None:
    _stream(number).__enter__()


def leave_stream(number: int, joins: bool) -> None:
    """With `joins`, later work on the outer stream waits for this one's. The host never waits."""
    stream = _stream(number)
    stream.__exit__(None, None, None)
    if joins and stream.device.type != "cpu":
        torch.accelerator.current_stream(stream.device).wait_stream(stream)


def use_on_current_stream(*tensors: torch.Tensor) -> None:
    """Keeps the allocator from handing these out again while this stream may still read them."""
    for tensor in tensors:
        if not tensor.is_cpu:
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))


def _stream(number: int) -> Any:
    return torch._dynamo.graph_bytecode_inputs.get_external_object_by_index(number)
