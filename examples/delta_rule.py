"""Trains a gated delta-rule layer to recall the value that was last stored under a key.

The state is a matrix that maps keys to values. Each step corrects what it recalls for one key, so
a new value replaces the old one. That step is all that is written here: the kernels for it and for
its gradient are derived.

    python examples/delta_rule.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subgraph_lower import scan

KEYS, VALUES = 8, 8


def step(state: Tensor, now: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    query, key, value, keep, rate = now
    state = state * keep[..., None]
    error = value - (key[..., None] * state).sum(-2)
    state = state + key[..., None] * (rate * error)[..., None, :]
    return state, (query[..., None] * state).sum(-2)


class DeltaRule(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys = nn.Embedding(KEYS, width)
        self.values = nn.Embedding(VALUES, width)
        self.gates = nn.Linear(width, 2)
        self.read_out = nn.Linear(width, VALUES)

    def forward(self, stored: Tensor, values: Tensor, asked: Tensor) -> Tensor:
        key, query = (F.normalize(self.keys(ids), dim=-1) for ids in (stored, asked))
        keep, rate = torch.sigmoid(self.gates(key) + 2).chunk(2, dim=-1)
        empty = key.new_zeros(key.size(0), key.size(2), key.size(2))
        _, recalled = scan(step, empty, (query, key, self.values(values), keep, rate), dim=1)
        return self.read_out(recalled)


def make_batch(rows: int, length: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """At each step a pair to store and a key to ask for. One never stored has the target -100."""
    stored, asked = torch.randint(KEYS, (2, rows, length))
    values = torch.randint(VALUES, (rows, length))
    matches = (asked[:, :, None] == stored[:, None]).tril()
    latest = (matches * torch.arange(length)).amax(-1)
    return (stored, values, asked), torch.where(matches.any(-1), values.gather(1, latest), -100)


def main(steps: int = 100, length: int = 128) -> float:
    """Returns the accuracy on new sequences."""
    torch.manual_seed(0)
    model = DeltaRule(width=32)
    compiled = torch.compile(model, backend="subgraph_lower", fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for number in range(steps):
        inputs, targets = make_batch(8, length)
        loss = F.cross_entropy(compiled(*inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if number % 20 == 0:
            print(f"step {number:3}  loss {loss.item():.3f}")
    inputs, targets = make_batch(8, length)
    accuracy = (compiled(*inputs).argmax(-1) == targets)[targets >= 0].float().mean().item()
    print(f"accuracy {accuracy:.1%}, where guessing gives {1 / VALUES:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a gated delta-rule layer through scan.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=128)
    main(**vars(parser.parse_args()))
