"""Operators that read and set the default generator. As random ones, they keep their place."""

from __future__ import annotations

import torch
from torch import Tensor

from .graph import apart

__all__ = ["generator_state", "rewind_generator"]

_RANDOM = (torch.Tag.nondeterministic_seeded,)


def _state_of(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


@torch.library.custom_op("subgraph_lower::generator_state", mutates_args=(), tags=_RANDOM)
def generator_state(like: Tensor) -> Tensor:
    """Of the generator for that tensor's device."""
    return _state_of(like.device)


@generator_state.register_fake
def _(like: Tensor) -> Tensor:
    with apart():
        size = len(_state_of(like.device))
    return torch.empty(size, dtype=torch.uint8, device="cpu")


@torch.library.custom_op("subgraph_lower::rewind_generator", mutates_args=(), tags=_RANDOM)
def rewind_generator(after: Tensor, state: Tensor) -> Tensor:
    """Returns a copy of `after`, so that what it follows and precedes depends on it."""
    if after.device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(after.device).set_rng_state(state, after.device)
    return after.clone()


rewind_generator.register_fake(lambda after, state: torch.empty_like(after))
