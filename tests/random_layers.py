"""Random deep models whose layers look alike, with one that differs in some drawn way."""

import random

import torch
import torch.nn.functional as F

WIDTH = 6
# `h` is the stream, `w`, `b` and `stat` are the layer's own, `shared` and `seen` are everyone's.
LINES = [
    "h = h + (F.layer_norm(h, [WIDTH]) @ w).tanh() * scale",
    "h = h * (b * shared).sigmoid()",
    "h = h + F.dropout(h.sin(), 0.25)",
    "h, older = h + older.cos(), h",
    "h = h.T.contiguous().T + b",
    "h = torch.cat([h, h * b], 1)[:, 3 : 3 + WIDTH]",
    "h = (h * 0.5).relu_() - h.detach()",
    "h = h.cos(); h += b",
    "stat.add_(h.detach().mean(0)); h = h + stat.sin()",
    "seen.mul_(0.5); h = h + seen",
    "kept.append(h[:, :2])",
    "kept.append((h @ w).to(torch.bfloat16))",
    "total = total + h.square().mean() / len(h)",
    "with torch.no_grad(): gate = h.sigmoid()\n        h = h * gate",
    "with torch.autocast('cpu'): h = h + (h.round() @ w.round()).float() / 8",
    "for now in h.sin().repeat(3, 1)[:9]: b = (b + now * w[0]).tanh()\n        h = h + b",
    "h = torch.utils.checkpoint.checkpoint(torch.mm, h.sin(), w, use_reentrant=False)",
]
ODDITIES = [
    "pass",
    "scale = 0.25",
    "w = w.T",
    "w = w.detach()",
    "h = h.detach()",
    "b = shared",
    "w = weights[0]",
    "stat = stats[0]",
    "older = h",
    "torch.set_grad_enabled(False)",
]
SOURCE = """
def model(x, weights, biases, stats, seen):
    h, older, shared, kept, total = x * 2, x, x.mean(0).cos(), [], x.sum()
    for n, (w, b, stat) in enumerate(zip(weights, biases, stats)):
        scale = 0.5
        if n == {odd}:
            {oddity}
        {first}
        h = h + (h @ w + b).sin() * scale
        {lines}
        h = h - 0.125
    torch.set_grad_enabled({trains})
    return h, older * 1, total, kept
"""


class RandomLayers:
    def __init__(self, seed):
        draw = random.Random(seed)
        self.depth, self.trains = draw.randint(9, 12), draw.random() < 0.6
        self._transposed = draw.randrange(2 * self.depth)  # the weight that lies by columns, if any
        self.source = SOURCE.format(
            odd=draw.choice([0, 1, self.depth - 1, self.depth - 1, draw.randrange(self.depth)]),
            oddity=draw.choice(ODDITIES),
            first=draw.choice(["pass", "pass", "pass", "h += b"]),
            lines="\n        ".join(draw.sample(LINES, 3)),
            trains=self.trains,
        )
        scope = {"torch": torch, "F": F, "WIDTH": WIDTH}
        exec(self.source, scope)
        self.function = scope["model"]

    def inputs(self):
        weights = [torch.randn(WIDTH, WIDTH) / 4 for _ in range(self.depth)]
        weights = [w.T if n == self._transposed else w for n, w in enumerate(weights)]
        biases, stats = ([torch.randn(WIDTH) for _ in weights] for _ in range(2))
        for each in weights + biases:
            each.requires_grad_(self.trains)
        return torch.randn(4, WIDTH), *weights, *biases, *stats, torch.randn(WIDTH)

    def __call__(self, x, *rest):
        n = self.depth
        return self.function(x, rest[:n], rest[n : 2 * n], rest[2 * n : -1], rest[-1])
