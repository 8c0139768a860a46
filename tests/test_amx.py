"""Products with frozen weights on AMX. Elsewhere vectors stand in for the tiles."""

import random

import pytest
import torch
from torch import nn

import subgraph_lower
from subgraph_lower.machine import Machine
from subgraph_lower.schedule.cpu import tiles

HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def with_amx(monkeypatch):
    monkeypatch.setattr(Machine, "has_amx", True)
    with torch.no_grad():
        yield


class Weights(nn.Module):
    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.count = function, len(weights)
        for number, weight in enumerate(weights):
            self.register_buffer(f"weight{number}", weight)

    def forward(self, x):
        return self.function(x, *(getattr(self, f"weight{n}") for n in range(self.count)))


def small(*shape, dtype=HALF):
    """Whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def in_some_layout(draw, x):
    """Transposed, with gaps, or beside NaN that no result may see."""
    kind = draw.choice(["plain", "plain", "transposed", "stepped", "cut"])
    if kind in ("plain", "transposed"):
        return x if kind == "plain" else x.mT.contiguous().mT
    wider = x.new_full((*x.shape[:-1], 2 * x.size(-1)), torch.nan if x.is_floating_point() else 99)
    return (wider[..., ::2] if kind == "stepped" else wider[..., : x.size(-1)]).copy_(x)


def in_autocast(x, w):
    with torch.autocast("cpu", HALF):
        return (x * 2) @ w


# For `k` terms and `n` columns: the function, its weights' shapes, and the input's for `m` rows.
KINDS = {
    "plain": lambda k, n: (lambda x, w: x @ w, [(k, n)], lambda m: (m, k)),
    "biased": lambda k, n: (
        lambda x, w, b: nn.functional.linear(x, w, b).relu(),
        [(n, k), (n,)],
        lambda m: (2, m, k),
    ),
    "layers": lambda k, n: (
        lambda x, a, b, c: ((x @ a).sign() * (x @ b).sign()) @ c,
        [(k, n), (k, n), (n, 24)],
        lambda m: (m, k),
    ),
    "batched": lambda k, n: (torch.bmm, [(3, k, n)], lambda m: (3, m, k)),
    "greatest": lambda k, n: (lambda x, w: (x @ w).amax(-1), [(k, n)], lambda m: (m, k)),
    "transposed": lambda k, n: (lambda x, w: (w @ x.T).T + 1, [(n, k)], lambda m: (m, k)),
    "heads": lambda k, n: (
        lambda x, w: (x.transpose(0, 1).flatten(1) @ w).unflatten(1, (2, n)).movedim(1, 0) * 2,
        [(3 * k, 2 * n)],
        lambda m: (3, m, k),
    ),
    "autocast": lambda k, n: (in_autocast, [(k, n)], lambda m: (m, k)),
    "int8": lambda k, n: (lambda x, w: torch._int_mm(x, w) * 0.5, [(k, n)], lambda m: (m, k)),
}


@pytest.mark.sampled(4, always=["int8"])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_drawn_products(kind, seed):
    draw = random.Random(f"{kind} {seed}")
    sides = [draw.choice([16, 17, 32, 48, 64, 100, 129, 300, 1100]) for _ in range(2)]
    function, shapes, shape_for = KINDS[kind](*sides)
    dtype = {"int8": torch.int8, "autocast": torch.float32}.get(kind, HALF)
    model = Weights(function, *(small(*shape, dtype=dtype) for shape in shapes))
    compiled = torch.compile(model, backend="subgraph_lower", options={"freezing": True})
    with subgraph_lower.capture() as graphs:
        for _ in range(1 + 2 * (seed % 2)):  # Other sizes make the rows dynamic.
            x = small(*shape_for(draw.choice([4, 15, 16, 17, 32, 33, 70, 300])), dtype=dtype)
            got = compiled(in_some_layout(draw, x) if seed % 2 == 0 else x)
            torch.testing.assert_close(got, model(x), rtol=0, atol=0)
    for graph in graphs:
        assert ", dot" in graph.ir() and not graph.fallbacks, graph.ir()


@pytest.fixture
def always_split(monkeypatch):
    monkeypatch.setattr(tiles, "_split_cycles", lambda *_: 1.0)
    monkeypatch.setattr(tiles, "_LEAST_SPLIT_ROWS", 0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["plain", "biased", "batched", "greatest", "transposed", "heads"])
def test_drawn_products_of_float32(kind, seed, always_split):
    draw = random.Random(f"{kind} {seed}")
    depth, columns = (draw.choice([16, 17, 48, 100, 129, 300, 800]) for _ in range(2))
    function, shapes, shape_for = KINDS[kind](depth, columns)
    model = Weights(function, *map(torch.randn, shapes))
    compiled = torch.compile(model, backend="subgraph_lower", options={"freezing": True})
    with subgraph_lower.capture() as graphs:
        for _ in range(1 + 2 * (seed % 2)):
            x = torch.randn(shape_for(draw.choice([4, 16, 17, 33, 49, 225, 500])))
            got = compiled(in_some_layout(draw, x) if seed % 2 == 0 else x)
            torch.testing.assert_close(got, model(x), rtol=1e-5, atol=3e-4)
    assert kind == "transposed" or all(", dot" in graph.ir() for graph in graphs)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(16))
def test_drawn_convolutions(seed, always_split):
    draw = random.Random(seed)
    a, b, c = (draw.choice([16, 24, 40, 64]) for _ in range(3))
    window = lambda: (draw.choice([1, 1, 3]), draw.choice([1, 2]), draw.choice([0, 1]))
    pool = draw.choice([nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((1, None))])
    layers = nn.Conv2d(a, b, *window()), nn.SiLU(), nn.Conv2d(b, c, *window()), pool
    model = nn.Sequential(*layers)
    x = torch.randn(draw.randint(1, 2), a, draw.randint(9, 20), draw.randint(9, 20))
    x = x.to(memory_format=draw.choice([torch.contiguous_format, torch.channels_last]))
    graph = subgraph_lower.lower(model, x, freezing=True)
    assert ", dot" in graph.ir()
    torch.testing.assert_close([graph(x), graph.evaluate(x)], [model(x)] * 2)


def test_float32_keeps_its_accuracy_and_its_extremes():
    model, x = Weights(torch.mm, torch.rand(700, 70)), torch.rand(100, 700)
    graph = subgraph_lower.lower(model, x, freezing=True)
    error = lambda y: (y - x.double() @ model.weight0.double()).norm()
    assert ", dot" in graph.ir() and error(graph(x)) < 4 * error(model(x))
    model.weight0[5, :3] = torch.tensor([torch.inf, torch.nan, torch.finfo().max])
    x[:, 5] = torch.tensor([0.25, -0.5]).repeat(50)
    x[7, 699], x[99, 0], x[50, 5] = -torch.inf, torch.nan, 0
    torch.testing.assert_close(graph(x), model(x), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [HALF, torch.int8, torch.float32])
def test_without_the_instructions_vectors_give_the_same(dtype, monkeypatch, always_split):
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", "-U__AMX_TILE__ -U__AMXTILE__")
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    model, x = Weights(multiply, small(70, 45, dtype=dtype)), small(37, 70, dtype=dtype)
    graph = subgraph_lower.lower(model, x, freezing=True)
    assert ", dot" in graph.ir() and torch.equal(graph(x), model(x))


def test_an_infinity_keeps_to_its_row_or_column():
    model, x = Weights(torch.mm, small(70, 45).abs() + 1), small(37, 70).abs() + 1
    model.weight0[69, 44] = x[36, 69] = x[3, 0] = torch.inf
    exact = (x.float() @ model.weight0.float()).to(HALF)  # oneDNN may give NaN.
    torch.testing.assert_close(subgraph_lower.lower(model, x, freezing=True)(x), exact)


@pytest.mark.parametrize(
    "function, dtype",
    [
        (lambda x, w: x @ w.to(HALF), torch.int8),  # A packed copy would be twice as large.
        (lambda x, w: (x.float() / 3) @ w.float(), HALF),
        (lambda x, w: x.half() @ w, torch.float16),
        (lambda x, w: x[:1] @ w, HALF),
    ],
)
def test_other_products_keep_off_the_tiles(function, dtype):
    model = Weights(function, small(64, 64, dtype=dtype))
    assert ", dot" not in subgraph_lower.lower(model, small(64, 64), freezing=True).ir()


def test_a_library_asks_the_system_for_nothing(tmp_path, monkeypatch):
    monkeypatch.undo()
    model, x = Weights(torch.mm, small(64, 64)), small(64, 64)
    graph = subgraph_lower.lower(model, x, freezing=True, machine="sapphire-rapids")
    graph.save_library(tmp_path, "product")
    assert ", dot" in graph.ir() and not list(tmp_path.rglob("tiles.h"))
