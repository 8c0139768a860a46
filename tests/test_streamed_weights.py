"""Products of few rows with frozen weights, which are bound by reading those."""

import random
import re

import pytest
import torch
from torch import nn

import subgraph_lower
from subgraph_lower.schedule.cpu import caching, profile, walks
from subgraph_lower.testing import check


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def main_kernel(model, *shape):
    graph = subgraph_lower.lower(model, torch.randn(shape), freezing=True, machine="zen4")
    return graph.kernels[0]


def drawn_layer(choose):
    """A function and its input's shape."""
    terms, columns = choose([48, 67, 130, 257]), choose([16, 50, 96, 131, 320])
    kind = choose(["linear", "linear", "batched", "quantized", "convolution", "convolution"])
    rows = choose([2, 7, 13, 25, 49])
    if kind == "linear":
        return nn.Linear(terms, columns), (choose([1, 2]), rows, terms)
    if kind == "batched":
        weight = nn.Parameter(torch.randn(3, terms, columns) / 8)
        return lambda x: x @ weight, (3, rows, terms)
    if kind == "quantized":
        weight = nn.Parameter(torch.randint(-9, 9, (columns, terms), dtype=torch.int8), False)
        return lambda x: x @ weight.to(x.dtype).T / 64, (rows, terms)
    groups, channels = choose([1, 1, 2]), choose([6, 20, 66])
    window = choose([1, 3, (2, 5)]), choose([1, 2]), choose([0, 1]), 1, groups
    layer = nn.Conv2d(channels, columns * groups, *window)
    return layer, (choose([1, 2]), channels, choose([5, 7]), choose([6, 9]))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(60))
def test_drawn_layers(seed, monkeypatch):
    """With weights of any size counted as large, and slabs of a few terms."""
    choose = random.Random(seed).choice
    for module in profile, caching:
        monkeypatch.setattr(module, "STREAMED_WEIGHT_BYTES", 0)
    monkeypatch.setattr(walks, "_SLAB_BYTES", choose([1024, 2048]))
    monkeypatch.setattr(walks, "_MOST_SLAB_ROWS", 1000)
    layer, shape = drawn_layer(choose)
    after = choose([torch.tanh, lambda y: y, lambda y: y.softmax(-1), lambda y: y.sum(0) + y])
    settings = {"matmul": "own", "dynamic": seed % 5 == 0, "rtol": 1e-4, "atol": 1e-4}
    targets = ["cpp", "evaluator"]
    check(lambda x: after(layer(x)), torch.randn(shape), freezing=True, targets=targets, **settings)


def test_all_rows_take_a_slab_and_threads_divide_the_weight():
    plan = main_kernel(nn.Linear(1024, 1024), 49, 1024).plan
    assert re.search(r"i1_tile < 1024 .*distributed\n(.*\n)+.*i2_slab.*\n(.*\n)*.*i0_jam", plan)
    assert "i0_tile" not in plan


def test_one_row_fetches_its_weight_ahead_and_has_lanes_after_it():
    kernel = main_kernel(nn.Sequential(nn.Linear(576, 1536), nn.SiLU()), 1, 576)
    assert "prefetch_weights" in kernel.source
    assert re.search(r"lanes.*\n\s*compute silu", kernel.plan)
