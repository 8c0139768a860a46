"""Equal layers are compiled once."""

import pytest
import torch
from python_loop_support import agree
from random_layers import RandomLayers
from torch import nn

import subgraph_lower
from subgraph_lower.frontend.layers import borders


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(borders, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(borders, "_FEWEST_NODES", 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def stack(depth):
    return nn.Sequential(*[Block() for _ in range(depth)])


@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(80))
def test_random_layers_with_an_odd_one(seed):
    model = RandomLayers(seed)
    print(model.source)
    with torch.set_grad_enabled(model.trains):
        agree(model, model.inputs, kernels=seed % 10 == 0, tolerance=3e-2, dynamic=seed % 7 == 0)


def test_deeper_models_compile_no_more_graphs():
    counts = []
    for depth in 10, 20:
        torch.compiler.reset()
        model, x = stack(depth), torch.randn(5, 8)
        with subgraph_lower.capture() as graphs:
            got = torch.compile(model, backend="subgraph_lower")(x).square().sum()
        gradients = lambda loss, model=model: torch.autograd.grad(loss, [*model.parameters()])
        want = gradients(model(x).square().sum())
        torch.testing.assert_close(gradients(got), want, rtol=1e-3, atol=1e-3)
        counts.append(sum(len(graph.graph.graph.nodes) for graph in graphs))
    assert counts[0] == counts[1]


@torch.no_grad()
def test_each_frozen_layer_keeps_its_own_weights_in_the_cache_too(monkeypatch, tmp_path):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_GRAPHS", "1")
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path))
    model, options = stack(9), {"freezing": True, "matmul": "own"}
    subgraph_lower.counters.reset()
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="subgraph_lower", options=options)
        for rows in 5, 7, 9:
            model[rows - 1].up.weight.data.neg_()
            x = torch.randn(rows, 8)
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    totals = subgraph_lower.counters.snapshot()
    # The first layer and all the others, for 5 rows and for any number.
    assert totals["graph_cache_hits"] == totals["graph_cache_misses"] == totals["graphs"] == 4


def with_detached_statistics(x, *weights):
    norms = []
    for w in weights:
        x = x + (x @ w).tanh()
        norms.append((0 * x).square().sum().sqrt())  # Its derivative is infinite.
    return x, torch.stack(norms).detach()


def with_a_known_index(x, *weights):
    at = torch.tensor(2)
    for w in weights:
        x = x + (x @ w).tanh() * w[at]
    return x


@pytest.mark.parametrize("model", [with_detached_statistics, with_a_known_index])
def test_what_a_graph_of_its_own_could_not_know(model):
    make = lambda: (torch.randn(4, 6), *[torch.randn(6, 6, requires_grad=True) for _ in range(10)])
    agree(model, make, kernels=False)
