"""Teaches a small LSTM the sound of a distortion pedal, and makes it ready for a C program.

It writes the weights to `pedal.pt`, and a second of notes to `dry.raw`. docs/deploying.md goes on
from there, with `pedal.c`.

    python examples/pedal.py
"""

import argparse
from array import array
from pathlib import Path

import torch
from torch import Tensor, nn

from subgraph_lower import scan

RATE, BLOCK, WIDTH = 16_000, 64, 16


class Pedal(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.out = nn.LSTMCell(1, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, sound: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`sound` is `[time, track]`, and `state` is `[2, track, WIDTH]`."""

        def step(pair: tuple[Tensor, Tensor], now: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
            pair = self.cell(now[:, None], pair)
            return pair, self.out(pair[0])[:, 0] + now

        pair, played = scan(step, (state[0], state[1]), sound)
        return played, torch.stack(pair)


def notes(length: int, tracks: int) -> Tensor:
    pitch, loudness = 80 + 600 * torch.rand(tracks), torch.rand(tracks)
    return loudness * torch.sin(2 * torch.pi * pitch * torch.arange(length)[:, None] / RATE)


def real_pedal(sound: Tensor) -> Tensor:
    """It clips, and then a filter takes the edge off."""
    clipped = nn.functional.pad(torch.tanh(4 * sound).T[:, None], (7, 0))
    return nn.functional.conv1d(clipped, 0.3 * 0.6 ** torch.arange(8).flip(0)[None, None])[:, 0].T


def deployed() -> tuple:
    """What `python -m subgraph_lower library` saves: a function, and example arguments."""
    model = Pedal()
    model.load_state_dict(torch.load("pedal.pt"))

    def play(block: Tensor, state: Tensor) -> Tensor:
        played, after = model(block[:, None], state[:, None])
        state.copy_(after[:, 0])  # in place, so that the next block goes on from here
        return played[:, 0]

    return play, torch.zeros(BLOCK), torch.zeros(2, WIDTH)


def main(steps: int) -> None:
    torch.manual_seed(0)
    model = Pedal()
    compiled = torch.compile(model, backend="subgraph_lower", fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(steps + 1):
        sound = notes(200, 16)
        played, _ = compiled(sound, torch.zeros(2, 16, WIDTH))
        wanted = real_pedal(sound)
        loss = (played - wanted).square().sum() / wanted.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step:4}: the error has {loss.item():.2%} of the signal's energy")
    torch.save(model.state_dict(), "pedal.pt")
    Path("dry.raw").write_bytes(array("f", notes(RATE // 10, 10).T.flatten().tolist()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args().steps)
