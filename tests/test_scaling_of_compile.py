"""Compiling grows in step with the graph. Work is counted in Python calls and lines of C++."""

import cProfile
import inspect
import pstats
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import subgraph_lower
from subgraph_lower import pipeline
from subgraph_lower.ir.evaluate.program import evaluate
from subgraph_lower.options import Options


def chain(x, n):
    for step in range(n):
        x = x.sin() + step
    return x


def diamonds(x, n):
    """Inlining without sharing would double the formula at each step."""
    for _ in range(n):
        x = x * x.flip(0)
    return x


def normalizations(x, n):
    for _ in range(n):
        x = x - x.amax(1, keepdim=True)
    return x


def layers(x, n):
    for _ in range(n):
        x = x + (x @ x).tanh()
    return x


def siblings(x, n):
    return [(x * step).sum(1) for step in range(n)]


def one_cat(x, n):
    return torch.cat([x * step for step in range(2 * n)]).relu()


def row_updates(x, n):
    y = x.new_zeros(100, 64)
    for step in range(n):
        y[step] = x[step % 64] * step
    return y


SHAPES = [chain, diamonds, normalizations, layers, siblings, one_cat, row_updates]


def graph_of(shape, n):
    function = torch.func.functionalize(lambda x: shape(x, n))
    return make_fx(function, tracing_mode="fake")(torch.empty(64, 64))


def work_for(graph):
    with cProfile.Profile() as profile:
        compiled = pipeline.compile_graph(graph, Options(machine="avx2"))
    lines = sum(len(source.lines) for source in compiled.sources.values())
    return pstats.Stats(profile).total_calls, lines + len(compiled.host.lines)


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    monkeypatch.delenv("SUBGRAPH_LOWER_VERIFY")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.sampled(4)
def test_ten_times_the_graph_is_about_ten_times_the_work(shape, monkeypatch):
    # Adding to a fused body costs its length, up to these caps. Low ones show the growth past them.
    monkeypatch.setattr("subgraph_lower.passes.join._MOST_INSTRUCTIONS", 24)
    monkeypatch.setattr("subgraph_lower.passes.join._MOST_STAGES", 2)
    monkeypatch.setattr(sys.modules["subgraph_lower.passes.inline"], "_MOST_INSTRUCTIONS", 16)
    small, large = graph_of(shape, 10), graph_of(shape, 100)
    work_for(small)  # Fills the caches that all graphs share.
    (calls, lines), (more_calls, more_lines) = work_for(small), work_for(large)
    assert more_calls < 20 * calls  # Quadratic work would be 100 times.
    assert more_lines < 20 * lines


@pytest.mark.parametrize("shape", [chain, pytest.param(diamonds, marks=pytest.mark.slow)])
def test_a_deep_graph_needs_no_deep_recursion(shape):
    graph, limit = graph_of(shape, 400), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 350)
    try:
        compiled = pipeline.compile_graph(graph, Options())
    finally:
        sys.setrecursionlimit(limit)
    x = torch.ones(64, 64)
    torch.testing.assert_close(evaluate(compiled.program, [x]), shape(x, 400))


def test_a_graph_past_the_limit_is_refused_before_any_work(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MAX_NODES", "10")
    monkeypatch.setattr(pipeline, "lower_graph", None)
    with pytest.raises(subgraph_lower.SubgraphLowerError, match=r"16 nodes.* 10\b") as caught:
        torch.compile(lambda x: chain(x, 7), backend="subgraph_lower")(torch.ones(3))
    assert not isinstance(caught.value, subgraph_lower.InternalError)
