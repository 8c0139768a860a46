"""Temporaries in a workspace, and runs of kernels that are one native call."""

import dataclasses
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_programs import LARGE, RandomProgram
from torch.testing import assert_close

import subgraph_lower
from subgraph_lower.ir.evaluate.program import Run
from subgraph_lower.ir.runs import aligned, lifetimes
from subgraph_lower.ir.verify.program import verify


def turning(x):
    """Each line needs all of the one before, so each is a nest."""
    for _ in range(3):
        x = x.cumsum(0).tanh()[:, 1:]
        x = (x - x.sum(1, keepdim=True).flip(0)).softmax(1) / x.abs().sum()
    return x


def attending(x, index):
    q = x.tanh()
    mixed = subgraph_lower.flex_attention(q, q, q.cos())
    return mixed[:, :, index].sin()


def program_of(graph):
    return graph._runner.compiled.program


def test_temporaries_take_turns():
    graph = subgraph_lower.lower(turning, x := torch.randn(150, 210))
    (run,) = program_of(graph).runs
    assert len(set(run.offsets.values())) < len(run.offsets)
    assert graph.host_source.count("_empty") == 1
    assert re.search(rf"workspace of \S+ \w*B for {len(run.offsets)} temporaries", graph.explain())
    assert_close(graph(x), turning(x))


def test_offsets_hold_at_every_size():
    graph = subgraph_lower.lower(turning, torch.randn(150, 210), dynamic=True)
    program = program_of(graph)
    (run,), lives = program.runs, lifetimes(program.steps)
    for shape in (2, 7), (70, 6), (3, 101):
        at = Run({each.symbol: n for each, n in zip(program.bindings, shape, strict=True)}).size
        starts = {buffer: at(aligned(offset)) for buffer, offset in run.offsets.items()}
        ends = {b: start + at(b.span) * b.dtype.itemsize for b, start in starts.items()}
        assert max(ends.values()) <= at(aligned(run.nbytes))
        assert not any(start % 64 for start in starts.values())
        for a, b in ((a, b) for a in starts for b in starts if a != b):
            assert ends[a] <= starts[b] or ends[b] <= starts[a] or not {*lives[a]} & {*lives[b]}
        assert_close(graph(x := torch.randn(shape)), turning(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_verifier_refuses_a_bad_plan(dynamic):
    program = program_of(subgraph_lower.lower(turning, torch.randn(150, 210), dynamic=dynamic))
    (run,), (result,) = program.runs, program.output_buffers
    plans = {
        "may overlap": run._replace(offsets=dict.fromkeys(run.offsets, run.nbytes * 0)),
        "outside the workspace": run._replace(nbytes=run.nbytes * 0 + 64),
        "needed outside": run._replace(offsets={result: run.nbytes * 0}),
    }
    for message, plan in plans.items():
        with pytest.raises(subgraph_lower.InternalError, match=message):
            verify(dataclasses.replace(program, runs=(plan,)))


def test_kernels_around_attention_are_one_call():
    x, index = torch.randn(1, 2, 70, 16, requires_grad=True), torch.tensor([3, 0, 69])
    graph = subgraph_lower.lower(attending, x, index)
    for each in graph, graph.backward:
        (run,) = program_of(each).runs
        assert len(run.steps) == len(each.kernels) > 2
    got, want = graph(x, index), attending(x, index)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, want)))
    with pytest.raises(IndexError, match=graph.kernels[-1].name):
        graph(x, index + 1)
    with torch.profiler.profile() as profile:
        assert_close(graph(x, index), want)
    assert {k.name for k in graph.kernels} <= {event.name for event in profile.events()}


def test_calls_from_many_threads_have_a_workspace_each():
    compiled, inputs = torch.compile(turning, backend="subgraph_lower"), torch.randn(8, 200, 90)
    alone = [compiled(x) for x in inputs]
    repeats = lambda x, want: all(torch.equal(compiled(x), want) for _ in range(50))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeats, inputs, alone))


@pytest.mark.parametrize(("batch", "is_one_call"), [(4, True), (32, False)])
def test_only_very_large_buffers_are_freed_between_kernels(batch, is_one_call):
    graph = subgraph_lower.lower(attending, torch.randn(batch, 8, 512, 16), torch.arange(512))
    assert any(len(run.steps) == 3 for run in program_of(graph).runs) == is_one_call


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(100, 124))
def test_random_programs_whose_buffers_all_count_as_large(seed, monkeypatch):
    for module in "bundle", "workspace":
        monkeypatch.setattr(sys.modules[f"subgraph_lower.passes.{module}"], "LARGE_BYTES", 8)
    program = RandomProgram(seed, LARGE, length=14)
    got, want = program.inputs(), program.inputs()
    graph = subgraph_lower.lower(program.function(), *got)
    assert_close((graph(*got), got), (program.function()(*want), want))
