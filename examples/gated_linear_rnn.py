"""Trains a gated linear RNN to recall the last marked token of a long sequence.

The state follows `h[t] = (1 - z[t]) * h[t - 1] + z[t] * candidate[t]`, where the gate and the
candidate depend on the input alone. That makes the whole recurrence one associative scan.

    python examples/gated_linear_rnn.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subgraph_lower import associative_scan

SYMBOLS = 8  # Tokens below this are noise, and the next as many are their marked twins.


def compose(first: tuple[Tensor, Tensor], then: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Two steps of `h -> keep * h + write` as one."""
    return first[0] * then[0], first[1] * then[0] + then[1]


class GatedLinearRNN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(2 * SYMBOLS, width)
        self.gate_and_candidate = nn.Linear(width, 2 * width)
        self.read_out = nn.Linear(width, SYMBOLS)

    def forward(self, tokens: Tensor) -> Tensor:
        gate, candidate = self.gate_and_candidate(self.embed(tokens)).chunk(2, dim=-1)
        z = torch.sigmoid(gate - 2)  # Starts out remembering.
        _, states = associative_scan(compose, (1 - z, z * candidate), dim=1)
        return self.read_out(states)


def make_batch(rows: int, length: int) -> tuple[Tensor, Tensor]:
    """Tokens, and at each position the symbol that was marked last."""
    symbols = torch.randint(SYMBOLS, (rows, length))
    marked = torch.rand(rows, length) < 0.05
    marked[:, 0] = True
    last_marked = (marked * torch.arange(length)).cummax(1).values
    return symbols + SYMBOLS * marked, symbols.gather(1, last_marked)


def main(steps: int = 100, length: int = 256) -> float:
    """Returns the accuracy on new sequences."""
    torch.manual_seed(0)
    model = GatedLinearRNN(width=32)
    compiled = torch.compile(model, backend="subgraph_lower", fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(steps):
        tokens, targets = make_batch(16, length)
        loss = F.cross_entropy(compiled(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
    tokens, targets = make_batch(16, length)
    accuracy = (compiled(tokens).argmax(-1) == targets).float().mean().item()
    print(f"accuracy {accuracy:.1%}, where guessing gives {1 / SYMBOLS:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a gated linear RNN through one scan.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=256)
    main(**vars(parser.parse_args()))
