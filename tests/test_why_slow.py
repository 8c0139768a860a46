"""What the reports say of memory, of graph breaks, and of what bounds a kernel."""

import re
import textwrap

import attention_support
import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch.utils.checkpoint import checkpoint

import subgraph_lower
from subgraph_lower import host_machine, lower
from subgraph_lower.report import limits, memory
from subgraph_lower.report.profile import KernelTime
from subgraph_lower.report.schedules import explain_schedules


def layer(x, first, second):
    hidden = x @ first
    active = hidden.sin() * 2
    return active @ second


@pytest.fixture
def args():
    return [torch.randn(shape, requires_grad=True) for shape in [(10, 20), (20, 300), (300, 5)]]


def test_what_is_saved_is_what_autograd_is_handed(args):
    graph, packed = lower(layer, *args), {}
    keep = lambda x: packed.setdefault(x.untyped_storage().data_ptr(), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (keep(x), x)[1], lambda x: x):
        graph(*args)
    saved = memory.saved_for_backward(graph._runner)
    sizes = sorted(each.untyped_storage().nbytes() for each in packed.values())
    assert sorted(each.nbytes for each in saved) == sizes
    assert [each.role for each in saved].count("input") == 3
    assert re.search(r"f32\[10, 300\] +12 kB +test_why_slow.py:\d+: hidden = x @", graph.explain())


def test_a_checkpoint_shows_as_recomputed_and_not_saved(args):
    graph = lower(lambda *args: checkpoint(layer, *args, use_reentrant=False), *args)
    assert "saves 0 B for the backward" in graph.explain()
    again = [origin.operator for origin in memory.recomputed(graph._runner.backward)]
    assert again == ["aten.mm.default", "aten.sin.default", "aten.mul.Tensor"]
    assert re.search(r"recomputes +at\n  mm +test_why_slow.py:\d+", graph.explain())


def test_the_peak_counts_only_what_is_live_at_once():
    def chain(x, wide, narrow, square):
        big = x @ wide
        small = big @ narrow
        return small @ square @ square

    shapes = (10, 4), (4, 1000), (1000, 8), (8, 8)
    graph = lower(chain, *map(torch.randn, shapes), fallback_ops=["mm"])
    peak = memory.peak(graph._runner)
    assert [each.nbytes for each in peak.live] == [40000, 320]
    assert [each.origin.code for each in peak.live] == ["big = x @ wide", "small = big @ narrow"]
    assert "peak of 40.3 kB, in mm" in graph.explain()


def test_a_backward_starts_with_what_was_saved_and_an_update_in_place_takes_nothing(args):
    graph = lower(lambda x: x.mode().values.sin(), args[0])
    assert "saved" in {each.role for each in memory.peak(graph._runner.backward).live}
    assert memory.peak(lower(lambda x: x.add_(1), torch.ones(9), dynamic=True)._runner) is None


def in_a_loop(x):
    for _ in range(2):
        x = x + 1
        print("looping")
    return x


def broken(x):
    print("before any operator")
    x = x.sin()
    if x.sum() > 0:
        x = x + 1
    return x


def test_capture_lists_each_break_once_with_its_line():
    with subgraph_lower.capture() as graphs:
        for function in broken, in_a_loop:
            torch.compile(function, backend="subgraph_lower")(torch.ones(3))
    torch.compile(lambda x: print(x), backend="eager")(torch.ones(3))  # not in the block
    lines = [each.source.split(": ", 1)[1] for each in graphs.breaks]
    assert lines == ['print("before any operator")', "if x.sum() > 0:", 'print("looping")']
    reasons = [each.reason for each in graphs.breaks]
    assert "print" in reasons[0] and "value of a tensor" in reasons[1] and "print" in reasons[2]
    assert "if x.sum() > 0:" in graphs[0].explain() and "graph break" not in graphs[1].explain()


def test_lower_names_the_break_that_stops_it():
    with pytest.raises(Unsupported, match=r'graph break: .*print.*\n.*py:\d+: print\("looping"\)'):
        lower(in_a_loop, torch.ones(3))


@pytest.mark.parametrize(
    ("seconds", "bound", "share"),
    [
        ((1, 0.8, 0.1), "memory", 0.8),
        ((1, 0.3, 0.6), "arithmetic", 0.6),
        ((9, 0.9, 0), "latency", 0.1),
    ],
)
def test_the_nearer_limit_bounds_a_kernel(seconds, bound, share):
    timed = KernelTime("k", 1, seconds[0], 100, *seconds[1:])
    assert (timed.bound_by, timed.share_of_limit) == (bound, pytest.approx(share))


def test_limits_follow_the_work_and_the_blocks_that_a_mask_lists(monkeypatch):
    monkeypatch.setattr(limits, "copy_rates", lambda now: lambda device, nbytes: 1000)
    timed = lambda function, *args: lower(function, *args).profile(runs=1).kernels[-1]
    x = torch.randn(1000)
    light, heavy = timed(torch.neg, x), timed(lambda x: x.erf().exp().log1p(), x)
    assert light.memory_seconds == heavy.memory_seconds == 8
    assert 0 < 10 * light.arithmetic_seconds < heavy.arithmetic_seconds
    q = torch.randn(1, 1, 512, 16)
    masks = [
        attention_support.block_mask(keeps, q, q)
        for keeps in (
            lambda b, h, i, j: i // 128 == j // 128,
            lambda b, h, i, j: i // 256 == j // 256,
        )
    ]
    attend = lambda q, mask: subgraph_lower.flex_attention(q, q, q, block_mask=mask)
    narrow, wide = (timed(attend, q, mask).arithmetic_seconds for mask in masks)
    assert wide == pytest.approx(2 * narrow)


@pytest.mark.parametrize(
    ("function", "shapes", "operations"),
    [
        (torch.neg, [(3000, 1001)], 3000 * 1001),
        (lambda x: x.sum(0), [(30_001, 100)], 30_001 * 100),
        (lambda x, w: (x[:, None] * w).sum(-1), [(301, 200), (203, 200)], 301 * 203 * 200),
    ],
)
def test_threads_and_ragged_tiles_add_no_operations(function, shapes, operations):
    (timed,) = lower(function, *map(torch.randn, shapes)).profile(runs=1).kernels
    expected = limits.arithmetic_seconds(operations, host_machine.cpu())
    assert timed.arithmetic_seconds == pytest.approx(expected, rel=0.15)


def test_the_schedule_shows_the_tree_and_the_candidates_that_lost():
    graph = lower(lambda x: x.softmax(-1), torch.randn(300, 500), machine="avx2")
    text = explain_schedules(graph._runner.compiled)
    assert textwrap.indent(graph.kernels[0].plan, "  ") in text
    ratios = [float(each) for each in re.findall(r"([\d.]+) times as long", text)]
    assert text.count("chosen") == graph.kernels[0].nests and ratios and min(ratios) >= 1


def test_explain_says_which_product_ran_and_why(monkeypatch):
    function, args = lambda x, w: (x @ w).relu(), (torch.randn(64, 96), torch.randn(96, 128))
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")
    own = lower(function, *args, machine="avx2")
    row = rf"\n  mm +test_why_slow.py:\d+ +{own.kernels[-1].name} .* next best .* times as long"
    assert re.search(row, own.explain())
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "aten")
    assert re.search(r"\n  mm +test_why_slow.py:\d+ .*library", lower(function, *args).explain())
