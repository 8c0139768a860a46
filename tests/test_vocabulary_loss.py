"""A loss over a vocabulary, trained a piece of the rows at a time."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import subgraph_lower
from subgraph_lower.frontend.rewrites import vocabulary_loss

WORDS, WIDTH = 37, 5


@pytest.fixture
def pieces(monkeypatch):
    """Small losses are cut too. The list gets an item for each that is."""
    monkeypatch.setattr(vocabulary_loss, "_LEAST_ROWS", 1)
    monkeypatch.setattr(vocabulary_loss, "_LEAST_BYTES", 0)
    calls, apply = [], vocabulary_loss._InPieces.apply
    monkeypatch.setattr(vocabulary_loss._InPieces, "apply", lambda *x: calls.append(1) or apply(*x))
    return calls


def operands(dtype=torch.float32, wanted=(True, True, True)):
    shapes = (3, 8, WIDTH), (WORDS, WIDTH), (WORDS,)
    floats = [torch.randn(x, dtype=dtype, requires_grad=y) for x, y in zip(shapes, wanted)]
    return *floats, torch.randint(WORDS, (3, 8))


def agree(function, args):
    def run(function):
        loss = function(*(each.clone() for each in args))
        leaves = [each for each in args if each.requires_grad]
        return loss, torch.autograd.grad(loss.sum() * -3, leaves, allow_unused=True)

    compiled = torch.compile(function, backend="subgraph_lower")
    torch.testing.assert_close(run(compiled), run(function), equal_nan=True)


LAYERS = F.linear, lambda x, w, b: F.linear(x, w), lambda x, w, b: x @ w.T
ARRANGEMENTS = (
    lambda z, y: (z.view(-1, z.size(-1)), y.flatten()),
    lambda z, y: (z[..., :-1, :].contiguous().view(-1, WORDS), y[:, 1:].flatten()),
    lambda z, y: (z[:, 1:].to(z.dtype).flatten(0, 1), y[:, 1:].flatten()),
    lambda z, y: (z.reshape(1, 24, WORDS)[0], y.flatten()),
)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(16))
def test_drawn_losses(seed, pieces):
    draw = random.Random(seed)
    layer, arrange = draw.choice(LAYERS), ARRANGEMENTS[seed % len(ARRANGEMENTS)]
    settings = {
        "reduction": draw.choice(["mean", "sum"]),
        "ignore_index": draw.choice([-100, 3]),
        "label_smoothing": draw.choice([0.0, 0.1]),
    }
    wanted = draw.choice([(True, True, True), (True, False, False), (False, True, True)])
    x, w, b, y = operands(draw.choice([torch.float32, torch.float64]), wanted)
    y[torch.rand(y.shape) < draw.choice([0, 0.5, 0.9, 1])] = settings["ignore_index"]
    loss = lambda x, w, b, y: F.cross_entropy(*arrange(layer(x, w, b), y), **settings)
    agree(loss, (x, w, b, y))
    assert pieces


def plain(z, y, **settings):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **settings)


def changed_in_between(x, w, b, y):
    z = F.linear(x, w.detach(), b)
    x.mul_(2)
    return plain(z, y)


def without_gradients_in_between(x, w, b, y):
    z = F.linear(x, w, b)
    with torch.no_grad():
        loss = plain(z, y)
    return loss * b.sum()


LOOK_ALIKES = {
    "some words": lambda x, w, b, y: plain(F.linear(x, w, b)[..., :20], y % 20),
    "other rows": lambda x, w, b, y: F.cross_entropy(
        F.linear(x, w).view(WORDS, 24), y[0, :1].expand(WORDS) % 24
    ),
    "used twice": lambda x, w, b, y: plain(z := F.linear(x, w, b), y) + z.square().mean(),
    "each row": lambda x, w, b, y: plain(F.linear(x, w, b), y, reduction="none"),
    "weighted": lambda x, w, b, y: plain(F.linear(x, w), y, weight=b.detach().abs()),
    "widened": lambda x, w, b, y: plain(F.linear(x, w, b).to(torch.float64), y),
    "changed": changed_in_between,
    "no gradients": without_gradients_in_between,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name, pieces):
    agree(LOOK_ALIKES[name], operands())
    assert not pieces


def test_a_bad_word_raises(pieces):
    x, w, b, y = operands()
    y[2, 7] = WORDS
    with pytest.raises(IndexError):
        torch.compile(lambda: plain(F.linear(x, w, b), y), backend="subgraph_lower")()
    assert pieces


def test_neither_the_logits_nor_the_pieces_gradients_pile_up():
    x, w = torch.zeros(2048, 256, requires_grad=True), torch.zeros(16000, 256, requires_grad=True)
    y = torch.zeros(2048, dtype=torch.int64)
    graph = subgraph_lower.lower(lambda x, w: F.cross_entropy(x @ w.T, y), x, w, machine="avx512")
    assert "[2048, 16000]" not in graph.ir() and "512, 16000]" not in graph.backward.ir()
    live, most = set(), 0
    for line in graph.ir().splitlines():
        if made := re.search(r"(\w+): f32\[16000, 256\]", line):
            live.add(made[1])
        elif line.lstrip().startswith("release"):
            live -= set(re.findall(r"\w+", line))
        most = max(most, len(live))
    assert most == 3  # the total, a piece's gradient and the next total
