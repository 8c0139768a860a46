"""`lower`, `capture`, and what a lowered graph tells."""

import logging

import pytest
import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

import subgraph_lower
from subgraph_lower import BuildError, associative_scan, capture, counters, flex_attention, lower


def block(x, weight):
    hidden = x @ weight
    return {"probabilities": hidden.relu().softmax(-1)}


def wave(x):
    return x.sin() * 2


@pytest.fixture
def args():
    return torch.randn(40, 32), torch.randn(32, 48, requires_grad=True)


def test_every_stage_is_there_without_a_compiler(args, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    graph = lower(block, *args)
    assert torch.ops.aten.relu.default in [node.target for node in graph.graph.graph.nodes]
    assert graph.stages[0] == "lower" and graph.ir() == graph.ir(after=graph.stages[-1])
    assert "nest" not in graph.ir(after="lower") and "nest" in graph.ir(after="fuse")
    (kernel,), (fallback,) = graph.kernels, graph.fallbacks
    assert kernel.name in kernel.source and kernel.name in graph.host_source
    assert "hidden.relu().softmax(-1)" in kernel.source and "block" in kernel.name
    assert (kernel.target, kernel.nests) == ("cpp", 1) and "lanes" in kernel.plan
    assert kernel.operators == ("aten.relu.default", "aten._softmax.default")
    assert kernel.ir.splitlines()[0] in graph.ir()
    assert fallback.operator == "aten.mm.default" and fallback.expected
    assert fallback.source.startswith("test_inspect.py:") and fallback.source.endswith("x @ weight")
    assert graph.backward.kernels and graph.backward.backward is None

    got, want = graph.evaluate(*args)["probabilities"], block(*args)["probabilities"]
    torch.testing.assert_close(got, want)
    gradient = lambda y: torch.autograd.grad(y.square().sum(), args[1])
    torch.testing.assert_close(gradient(got), gradient(want))
    with pytest.raises(BuildError, match="/no/such/compiler"):
        graph(*args)


def test_a_call_runs_the_kernels_under_their_names(args):
    graph = lower(block, *args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        got = graph(*args)
    torch.testing.assert_close(got, block(*args))
    assert graph.kernels[0].name in {event.name for event in profiler.events()}
    assert graph.kernels[0].name in graph.kernels[0].assembly()


def test_lowering_changes_nothing():
    def step(x):
        calls.append(1)
        return norm(x.add_(1)) + torch.rand_like(x)

    calls, norm, x = [], torch.nn.BatchNorm1d(3), torch.zeros(4, 3)
    state = torch.get_rng_state()
    lower(step, x)
    assert not x.any() and x._version == 0 and not norm.num_batches_tracked and not calls
    assert torch.equal(state, torch.get_rng_state())


def test_lowering_is_apart_from_torch_compile():
    compiled = torch.compile(wave, backend="eager")
    compiled(torch.ones(3))
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in range(2, 6):
            assert f"f32[{size}]" in lower(wave, torch.ones(size)).ir()
    assert len(_debug_get_cache_entry_list(wave.__code__)) == 1


def test_source_is_the_same_each_time(args):
    first, second = lower(block, *args), lower(block, *args)
    assert first.kernels[0].source == second.kernels[0].source and first.ir() == second.ir()


def test_only_a_dynamic_graph_takes_other_sizes():
    x = torch.randn(9)
    torch.testing.assert_close(lower(wave, torch.ones(5), dynamic=True).evaluate(x), wave(x))
    static = lower(wave, torch.ones(5))
    with pytest.raises(ValueError, match="need another graph"):
        static(x)
    torch.testing.assert_close(static.evaluate(x[:5]), wave(x[:5]))


def test_misuse_is_explained():
    x = torch.ones(3)
    with pytest.raises(TypeError, match="a function or a module"):
        lower(x)
    assert not lower(lambda x: x, x).kernels
    with pytest.raises(Exception, match=r"subgraph_lower\.capture"):
        lower(lambda x: x + 1 if x.sum() > 0 else x, x)
    graph = lower(wave, x)
    with pytest.raises(ValueError, match=r"no stage 'fusion'.*fuse"):
        graph.ir(after="fusion")
    with pytest.raises(ValueError, match="target='triton'"):
        graph.kernels[0].compile_for("sm_90")
    with pytest.raises(ValueError, match="compile_for"):
        lower(wave, x, target="triton").kernels[0].assembly()
    with pytest.raises(ValueError, match="at least 1"):
        graph.profile(runs=0)


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda x: x + x[0], 2 * 6000),
        (lambda x: x[:3].exp(), 2 * 300),
        (lambda x: x.softmax(-1).sum(-1), 6000 + 60),
    ],
)
def test_bytes_moved_counts_what_is_touched(function, elements):
    assert lower(function, torch.ones(60, 100)).kernels[0].bytes_moved == 4 * elements


def test_explain_says_what_each_subgraph_became():
    def model(q, matrices):
        attended = flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score.tanh())
        sums = associative_scan(lambda a, b: a + b, attended, dim=2)
        products = associative_scan(lambda a, b: a * b.sum(), matrices, dim=0)
        return torch.cond(sums.sum() > 0, torch.sin, torch.cos, (products,)).mode().values

    graph = lower(model, torch.randn(1, 1, 32, 16), torch.randn(2, 3, 3))
    rows = [" ".join(row.split()) for row in graph.explain().splitlines()]
    has_row = lambda start, end: any(r.startswith(start) and end in r for r in rows)
    assert rows[0].startswith("inference graph of model:")
    assert has_row("score_mod of flex_attention test_inspect.py:", "code inside attention")
    assert has_row("combine_fn of associative_scan", "code inside k")
    assert has_row("combine_fn of associative_scan", "the generic algorithm")
    assert has_row("true branch of cond", "a program the host calls")
    assert has_row("associative_scan", "not pointwise (strict refuses this)")
    assert has_row("mode test_inspect.py:", "it sorts")
    assert [each.operator for each in graph.fallbacks if not each.expected] == ["associative_scan"]


def test_profile_times_each_kernel_on_copies(args):
    graph = lower(block, *args)
    for each in (graph, graph.backward):
        profile, (kernel,) = each.profile(runs=1), each.kernels
        (timed,) = profile.kernels
        assert (timed.name, timed.launches, timed.bytes_moved) == (
            kernel.name,
            1,
            kernel.bytes_moved,
        )
        assert 0 < timed.seconds < profile.seconds and timed.gb_per_second > 0
        assert kernel.name in str(profile) and "GB/s" in str(profile)
    x = torch.zeros(5)
    lower(lambda x: x.add_(1), x).profile(runs=2)
    assert not x.any()


def test_capture_sees_each_graph_across_a_break():
    @torch.compile(backend="subgraph_lower")
    def broken(x):
        y = wave(x)
        torch._dynamo.graph_break()
        return y.detach().exp()

    x = torch.randn(5, requires_grad=True)
    with capture() as graphs, capture() as inner:
        torch.testing.assert_close(broken(x), wave(x).exp())
    broken(torch.ones(5, 2)[:0])
    first, second = graphs
    assert len(inner) == 2 and first.backward and not second.backward
    assert second.kernels[0].operators == ("aten.exp.default",) and second.profile(runs=1).kernels
    torch.testing.assert_close(second(x)[0], x.exp())
    for wrong in (x[:4], x.double(), 3):
        with pytest.raises(ValueError, match=r"lowered for \w+: f32\[5\]"):
            second(wrong)
    with pytest.raises(TypeError, match="got 2 arguments"):
        second(x, x)


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (wave, 1),
        (lambda x: x[:5].sin(), 3),  # which would read past the end
        (lambda x: x.sin() if len(x) < 20 else x.cos(), 21),
        (lambda x: x.sin() if len(x) % 2 else x.cos(), 8),
    ],
)
def test_a_captured_graph_refuses_sizes_that_its_guards_exclude(function, size):
    with capture() as graphs:
        torch.compile(function, backend="subgraph_lower", dynamic=True)(torch.ones(9))
    x = torch.randn(11)
    torch.testing.assert_close(graphs[0](11, x)[0], function(x))
    with pytest.raises(ValueError, match="but got the sizes"):
        graphs[0](size, torch.ones(size))


def test_a_backward_that_was_lowered_early_can_run_twice():
    x = torch.randn(5, requires_grad=True)
    with capture():
        total = torch.compile(lambda x: x.sum().exp().sin(), backend="subgraph_lower")(x)
    torch.testing.assert_close(*[torch.autograd.grad(total, x, retain_graph=True) for _ in "12"])


def test_work_is_counted_and_logged(args, caplog):
    counters.reset()
    with caplog.at_level(logging.DEBUG, "subgraph_lower"):
        torch.compile(block, backend=subgraph_lower.backend)(*args)
    totals = counters.snapshot()
    assert (totals["graphs"], totals["kernels"], totals["fallbacks"]) == (1, 1, 1)
    assert totals["lower_seconds"] > 0
    assert totals.get("cache_hits", 0) + totals.get("cache_misses", 0) == 1
    assert "kernels=1, fallbacks=1" in caplog.text and "not fused: aten.mm" in caplog.text
