"""Operators that read and set the default generator. As random ones, they keep their place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, fx

from ..associative_scan.autograd import outside_checkpoints
from .graph import apart, is_alias, is_random
from .step import is_in_a_step

__all__ = ["drop_marks", "generator_state", "keep_if_random", "rewind_generator", "undoing_draws"]

_RANDOM = (torch.Tag.nondeterministic_seeded,)


def _state_of(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _restore(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def undoing_draws(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Leaves the generators of the CPU, and of these tensors' devices, as it found them."""
    devices = {torch.device("cpu"), *(x.device for x in tensors if not x.is_meta)}
    with apart():
        states = {device: _state_of(device) for device in devices}
    yield
    with apart():
        for device, state in states.items():
            _restore(device, state)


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
    _restore(after.device, state)
    return after.clone()


rewind_generator.register_fake(lambda after, state: torch.empty_like(after))


@torch.library.custom_op("subgraph_lower::drawn", mutates_args=(), tags=_RANDOM)
def drawn(result: Tensor) -> None:
    """Marks a result of a loop that draws. torch would drop the loop if nothing else used it."""


drawn.register_fake(lambda result: None)


def keep_if_random(results: Sequence[Tensor], nodes: Iterable[fx.Node]) -> None:
    """Takes a loop's results, and the nodes of its step."""
    if results and not is_in_a_step() and any(map(is_random, nodes)):
        with outside_checkpoints():
            drawn(results[0].detach())


def drop_marks(module: fx.GraphModule) -> None:
    """Once torch has done with the graph, since a mark would make its result seem needed."""
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.subgraph_lower.drawn.default
    ):
        unused = [node]
        for each in unused:  # The list grows.
            sources = each.all_input_nodes
            module.graph.erase_node(each)
            unused += [x for x in sources if not x.users and is_alias(x)]
