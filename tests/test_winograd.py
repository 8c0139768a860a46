"""Frozen 3×3 convolutions in Winograd's form."""

import copy
import random

import pytest
import torch
from torch import nn

import subgraph_lower
from subgraph_lower.lowering.rules import winograd

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def lowered(model, x, **settings):
    graph = subgraph_lower.lower(model.eval(), x, freezing=True, **settings)
    assert "transformed" in graph.ir()
    return graph


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(12))
def test_drawn_convolutions(seed, monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    draw = random.Random(seed)
    a, b, c = (draw.choice([1, 3, 16, 20, 33]) for _ in range(3))
    padding, dtype = (
        (draw.randint(0, 3), draw.randint(0, 2)),
        draw.choice([torch.float, torch.double]),
    )
    layers = nn.Conv2d(a, b, 3, 1, padding, bias=seed % 2), nn.ReLU(), nn.Conv2d(b, c, 3, 1, 1)
    model = nn.Sequential(*layers).to(dtype)
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    compiled = torch.compile(model, backend="subgraph_lower", options={"freezing": True})
    for _ in range(1 + 2 * (seed % 4 == 0)):  # Other sizes make them dynamic.
        x = torch.randn(draw.randint(1, 3), a, draw.randint(3, 12), draw.randint(3, 12))
        x = x.to(dtype, memory_format=layout)
        torch.testing.assert_close(compiled(x), model(x))


def test_its_error_is_near_the_plain_sums_and_a_nan_keeps_to_its_windows():
    model, x = nn.Conv2d(64, 32, 3, padding=1), torch.randn(1, 64, 14, 14).relu()
    graph, exact = lowered(model, x), copy.deepcopy(model).double()(x.double())
    assert (graph(x) - exact).norm() < 2 * (model(x) - exact).norm()
    x[0, 5, 4, 7] = torch.nan
    assert torch.equal(graph(x).isnan(), model(x).isnan())


@pytest.mark.parametrize(
    "settings", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"dtype": torch.bfloat16}]
)
def test_other_convolutions_are_plain_sums(settings):
    model = nn.Conv2d(64, 64, 3, **settings).eval()
    x = torch.randn(1, 64, 34, 34, dtype=model.weight.dtype)
    assert "transformed" not in subgraph_lower.lower(model, x, freezing=True).ir()
