"""Scans through the whole backend."""

import runpy
from pathlib import Path

import pytest
import torch
from scan_support import affine, check, rand

import subgraph_lower

EXAMPLES = Path(__file__).parent.parent / "examples"


def compiled_graph(fn, *args):
    with subgraph_lower.capture() as graphs:
        check(fn, args, backend="subgraph_lower")
    (graph,) = graphs
    return graph


@pytest.mark.parametrize(
    ("dim", "reverse", "dtype"), [(1, False, torch.complex128), (2, True, torch.float64)]
)
def test_a_recurrence_trains_in_one_kernel_each_way(dim, reverse, dtype):
    fn = lambda scan, a, b: scan(affine, (a, b), dim, reverse)[1]
    graph = compiled_graph(fn, rand(2, 19, 21, dtype=dtype), rand(2, 19, 21, dtype=dtype))
    for each in (graph, graph.backward):
        assert (len(each.kernels), each.fallbacks) == (1, ())


def test_a_combiner_that_is_not_pointwise_is_listed_as_a_fallback():
    graph = compiled_graph(lambda scan, x: scan(lambda a, b: a * b.sum(), x, 0), torch.rand(3, 2))
    (fallback,) = graph.fallbacks
    assert "aten.sum" in fallback.reason


def test_the_gated_rnn_learns():
    main = runpy.run_path(str(EXAMPLES / "gated_linear_rnn.py"))["main"]
    assert main(steps=40, length=64) > 0.9


def test_the_state_space_layer_saves_one_state():
    main = runpy.run_path(str(EXAMPLES / "selective_state_space.py"))["main"]
    assert main(length=33, channels=24) < 1.25
