"""A selective state-space layer, as in Mamba, written as its formula.

The state has shape `[batch, length, channels, order]`, `order` times the size of the input. In
inference it stays in registers. In training it is the only tensor of that size that is saved.

    python examples/selective_state_space.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

from subgraph_lower import associative_scan


def compose(first: tuple[Tensor, Tensor], then: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Two steps of `h -> decay * h + drive` as one."""
    return first[0] * then[0], first[1] * then[0] + then[1]


def layer(x: Tensor, step: Tensor, log_rate: Tensor, write: Tensor, read: Tensor) -> Tensor:
    """x and step are `[B, T, channels]`, log_rate `[channels, order]`, the rest `[B, T, order]`."""
    step = F.softplus(step)[..., None]
    decay = torch.exp(-step * log_rate.exp())
    drive = step * x[..., None] * write[:, :, None]
    _, state = associative_scan(compose, (decay, drive), dim=1)
    return (state * read[:, :, None]).sum(-1)


def make_inputs(batch: int, length: int, channels: int, order: int) -> list[Tensor]:
    wide, narrow = (batch, length, channels), (batch, length, order)
    shapes = [wide, wide, (channels, order), narrow, narrow]
    return [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]


def train_step(fn, inputs: list[Tensor]) -> tuple[list[Tensor], int]:
    """The output and the gradients, and the bytes kept for the backward pass besides the inputs."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = fn(*inputs)
    for tensor in inputs:
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    return [output, *torch.autograd.grad(output.mean(), inputs)], sum(saved.values())


def main(length: int = 512, channels: int = 128, order: int = 16) -> float:
    """Returns what the compiled layer saves for its backward pass, in multiples of the state."""
    torch.manual_seed(0)
    inputs = make_inputs(2, length, channels, order)
    state_bytes = 2 * length * channels * order * 4
    expected, eager_bytes = train_step(layer, inputs)
    actual, compiled_bytes = train_step(torch.compile(layer, backend="subgraph_lower"), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    print("The compiled output and gradients match eager's.")
    print(f"One state takes {state_bytes / 2**20:.1f} MB. Saved for the backward pass:")
    print(f"  eager     {eager_bytes / state_bytes:.2f} states")
    print(f"  compiled  {compiled_bytes / state_bytes:.2f} states")
    return compiled_bytes / state_bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs a selective state-space layer.")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--channels", type=int, default=128)
    parser.add_argument("--order", type=int, default=16)
    main(**vars(parser.parse_args()))
