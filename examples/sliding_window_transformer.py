"""Trains a small transformer with a sliding window and a learned relative bias, on CPU.

Each token is to be predicted from the one a fixed distance before it. The model has no position
embedding, so only the bias can tell it where to look. The last line shows that it found out.

    python examples/sliding_window_transformer.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import subgraph_lower

VOCABULARY, WIDTH, HEADS, WINDOW, LENGTH, BATCH, LAG = 32, 64, 4, 16, 256, 4, 5


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.zeros(HEADS, WINDOW))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, mask: BlockMask) -> Tensor:
        def add_bias(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return score + self.bias[h, (q_idx - kv_idx).clamp(0, WINDOW - 1)]

        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = subgraph_lower.flex_attention(q, k, v, add_bias, mask)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.block = Block()
        self.unembed = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, mask: BlockMask) -> Tensor:
        logits = self.unembed(self.block(self.embed(tokens), mask))
        return F.cross_entropy(logits[:, LAG:].flatten(0, 1), tokens[:, :-LAG].flatten())


def sliding_window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return (q_idx >= kv_idx) & (q_idx - kv_idx < WINDOW)


def main(steps: int = 100) -> list[int]:
    """Returns how far back each head has learnt to look."""
    torch.manual_seed(0)
    model = Model()
    loss_of = torch.compile(model, backend="subgraph_lower", fullgraph=True)
    mask = create_block_mask(sliding_window, None, None, LENGTH, LENGTH, device="cpu")
    others = [p for p in model.parameters() if p is not model.block.bias]
    groups = [{"params": [model.block.bias], "lr": 0.1}, {"params": others, "lr": 3e-3}]
    optimizer = torch.optim.Adam(groups)
    for step in range(1, steps + 1):
        loss = loss_of(torch.randint(VOCABULARY, (BATCH, LENGTH)), mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
    distances = model.block.bias.argmax(1).tolist()
    print(f"the lag is {LAG}; the heads look back by {distances}")
    return distances


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a transformer with a learned bias.")
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
