"""Where a compiled graph meets the rest of torch: unusual tensors, hooks, modes and effects."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import subgraph_lower
from subgraph_lower import counters
from subgraph_lower.ir.evaluate.program import evaluate
from subgraph_lower.options import parse_options
from subgraph_lower.pipeline import compile_graph
from subgraph_lower.runtime import inputs, streams


def compiled(function, **more):
    return torch.compile(function, backend="subgraph_lower", fullgraph=True, **more)


def trainable(*shape):
    return torch.randn(shape, requires_grad=True)


def wave(x):
    return x.sin() * 2


def aten_runs():
    return counters.snapshot().get("aten_runs", 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_gradient_may_follow_an_ordinary_one(dynamic):
    x, fast, ones = trainable(8), compiled(wave, dynamic=dynamic), torch.ones(8)
    unusual = torch._neg_view(ones), torch._efficientzerotensor(8), ones[:1].expand(8)
    for odd, scale in zip(unusual, (-2, 0, 2)):
        assert_close(torch.autograd.grad(fast(x), x, ones), (2 * x.cos(),))
        assert_close(torch.autograd.grad(fast(x), x, odd), (scale * x.cos(),))
    before = aten_runs()
    for vectorize in (False, True):
        jacobian = lambda f: torch.autograd.functional.jacobian(f, x, vectorize=vectorize)  # noqa: B023
        assert_close(jacobian(fast), jacobian(wave))
    assert aten_runs() == before + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_ordinary_call_is_not_looked_at_twice(dynamic, monkeypatch):
    fast = compiled(lambda x, w: wave(x) * w, dynamic=dynamic)
    fast(trainable(4, 3), trainable(3)).sum().backward()
    monkeypatch.delattr(inputs.Gate, "detour")
    x = trainable(9 if dynamic else 4, 3)
    fast(x, torch.ones(3, requires_grad=True)).backward(torch.ones_like(x))
    assert_close(x.grad, 2 * x.cos())


def test_zero_tensors_inside_a_graph():
    inner = lambda m: (m + m.diagonal().sum() * torch.eye(2)).exp().mean()
    hessian, m = torch.func.jacfwd(torch.func.jacfwd(inner)), torch.randn(2, 2) / 4
    assert_close(compiled(hessian)(m), hessian(m))


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_a_hook_returns_is_converted_or_refused(dynamic):
    x, fast = torch.arange(8.0, requires_grad=True), compiled(wave, dynamic=dynamic)

    def gradient(pack):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            return torch.autograd.grad(fast(x).sum(), x)[0]

    with_gaps = lambda t: t.repeat_interleave(2)[::2]
    for pack in (
        torch.clone,
        torch.Tensor.bfloat16,
        torch.Tensor.to_sparse,
        with_gaps,
        torch.clone,
    ):
        assert_close(gradient(pack), 2 * x.cos())
    with pytest.raises(RuntimeError, match=r"but got torch.float32 of sizes \(4,\)"):
        gradient(lambda t: t[:4].clone())


def test_a_backward_ignores_the_autocast_around_it():
    layer, x, w = lambda x, w: (x @ w).tanh(), trainable(8, 8), trainable(8, 8)
    fast, wanted = compiled(layer, options={"fallback_ops": ["mm"]}), layer(x, w).sum()
    wanted = torch.autograd.grad(wanted, (x, w))
    for enabled in (False, True, True, False):
        y = fast(x, w).sum()
        with torch.autocast("cpu", enabled=enabled):
            assert_close(torch.autograd.grad(y, (x, w)), wanted)


def test_a_forward_mode_tangent_is_kept():
    x, tangent, fast = torch.randn(8), torch.randn(8), compiled(wave)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(fast(x)).tangent is None
        result = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, tangent)))
        assert_close(tuple(result), (wave(x), 2 * x.cos() * tangent))


def test_jagged_arguments_train():
    fast = compiled(wave)
    for ends in ([0, 3, 4, 9], [0, 2, 11]):
        rows = trainable(ends[-1], 4)
        y = fast(torch.nested.nested_tensor_from_jagged(rows, torch.tensor(ends))).values()
        assert_close((y, *torch.autograd.grad(y.sum(), rows)), (wave(rows), 2 * rows.cos()))


def test_training_through_checked_linear_algebra():
    def solve(a):
        a = a @ a.T + torch.eye(3)
        return torch.linalg.inv(a) + torch.linalg.solve(a, a.sin()) + torch.linalg.cholesky(a)

    a = trainable(3, 3)
    assert_close(*(torch.autograd.grad(f(a).sum(), a) for f in (compiled(solve), solve)))
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(torch.linalg.inv)(torch.zeros(3, 3, requires_grad=True))


def shift(target, source):
    target.copy_(source * 2)
    return source + 1


@pytest.mark.parametrize("first", [0, 1])
def test_arguments_may_overlap_differently_in_every_call(first):
    cuts = [
        lambda line: (line[:8].clone(), line[8:16].clone()),
        lambda line: (line[1:9], line[:8]),
        lambda line: (line[3:11], line[2:10]),
        lambda line: (line[:8], line[4:12]),
        lambda line: (line[:8], line[8:16]),
    ]
    fast = compiled(shift)
    for cut in cuts[first:] + cuts:
        ours, theirs = cut(torch.arange(16.0)), cut(torch.arange(16.0))
        assert_close((fast(*ours), ours), (shift(*theirs), theirs))


def test_columns_of_one_buffer_still_run_on_kernels():
    fast, before = compiled(shift), aten_runs()
    for layer in torch.randn(3, 4, 16):
        assert_close(fast(layer[:, :8], layer[:, 8:]), layer[:, :8] / 2 + 1)
    assert aten_runs() == before


@pytest.mark.parametrize(
    "read",
    [
        lambda x, power: x * (power + 1).rsqrt(),
        lambda x, power: x * power.flip(0).view(3, 3).sum(0).repeat(3),
        lambda x, power: x * power.clone(),
        lambda x, power: checkpoint(torch.mul, x, power + 1, use_reentrant=False),
    ],
)
def test_the_backward_sees_a_buffer_as_it_was_read(read):
    def step(x, power):
        y = read(x, power).tanh()
        power.lerp_(x.detach().square().mean(0), 0.5)
        return y

    x = trainable(4, 9)
    gradient = lambda f: torch.autograd.grad(f(x, torch.linspace(0, 1, 9)).sum(), x)
    assert_close(gradient(compiled(step)), gradient(step))


@pytest.mark.parametrize("trains", [False, True])
def test_results_are_as_many_objects_as_in_eager(trains):
    def views(x):
        y = x * 2
        return y, y[:], y.detach(), y, y.view(4), y[1:], y[1:]

    def facts(results):
        first = [[id(each) for each in results].index(id(y)) for y in results]
        return first, [(y.requires_grad, y.data_ptr() - results[0].data_ptr()) for y in results]

    x = torch.randn(4, requires_grad=trains)
    assert facts(compiled(views)(x)) == facts(views(x))


def unused_draws(x):
    torch.rand(3).sin(), F.dropout(x * 2), torch.empty(3).normal_()
    kept = checkpoint(lambda x: (torch.rand(2), F.dropout(x))[1], x, use_reentrant=False)
    noisy = lambda x: (torch.rand(3), x * torch.rand(4))[1]
    return kept * torch.rand(4) + torch.cond(x.sum() > -99, noisy, torch.clone, (x.detach(),))


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * torch.rand(4)

    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.randn_like(gradient)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("function", [unused_draws, lambda x: NoisyGradient.apply(x)])
def test_every_draw_is_made_once_and_in_its_pass(function, trains):
    def numbers(run):
        torch.manual_seed(1)
        y = run(x := torch.ones(4, requires_grad=trains))
        return y, torch.rand(1), trains and torch.autograd.grad(y.sum(), x), torch.rand(1)

    assert_close(numbers(compiled(function)), numbers(function))


def test_deterministic_algorithms_turn_timing_off_and_fill_empty_memory():
    options = parse_options(mode="max-autotune")
    torch.use_deterministic_algorithms(True)
    try:
        assert not options.autotunes
        assert compiled(lambda x: torch.empty_like(x) + x)(torch.ones(4)).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)
    assert options.autotunes


def test_deterministic_algorithms_keep_attention_from_atomics():
    def attend(x, w):
        return subgraph_lower.flex_attention(x, x, x, lambda s, b, h, i, j: s + w[h])

    torch.use_deterministic_algorithms(True)
    try:
        graph = subgraph_lower.lower(attend, trainable(1, 2, 8, 16), trainable(2), machine="h100")
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["atomics" in each.reason for each in graph.backward.fallbacks] == [True]


def test_work_runs_on_the_stream_that_it_is_annotated_with(monkeypatch):
    events = []

    class Stream:
        device = torch.device("cpu")
        __enter__ = lambda self: events.append("enter")
        __exit__ = lambda self, *_: events.append("leave")

    def on_a_side_stream(x):
        y = x.sin()
        with torch.fx.traceback.annotate({"stream": 1}):
            y = y.cos()
        return y.exp()

    monkeypatch.setattr(streams, "object_kept_by_dynamo", {1: Stream()}.get)
    launcher = lambda name, run: lambda *args: events.append(name.split("_")[-1]) or run(*args)
    with subgraph_lower.capture() as graphs:
        assert_close(compiled(on_a_side_stream)(x := torch.randn(4)), x.sin().cos().exp())
    graph = graphs[0]._runner.compiled
    events.clear()
    graph.load({name: launcher(name, run) for name, run in graph.launchers.items()})([x])
    assert events == ["sin", "enter", "cos", "leave", "exp"]


def test_a_buffer_is_marked_as_used_by_each_other_stream_that_reads_it(monkeypatch):
    def on_a_side_stream(x, w):
        y = x.sin()
        with torch.fx.traceback.annotate({"stream": 1}):
            z = (y[1:] * w).cos()
        return z.exp() + y[:-1]

    with subgraph_lower.capture() as graphs:
        monkeypatch.setattr(
            streams, "object_kept_by_dynamo", lambda _: mock.MagicMock(device=torch.device("cpu"))
        )
        compiled(on_a_side_stream)(torch.randn(4), torch.randn(3))
    steps = graphs[0]._runner.compiled.program.steps
    marks = [s for s in steps if getattr(s, "target", None) is streams.use_on_current_stream]
    assert [[buffer.name for buffer in each.reads] for each in marks] == [["sin", "w"], ["cos"]]
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: "side")
    streams.use_on_current_stream(on_a_gpu := mock.Mock(is_cpu=False))
    on_a_gpu.record_stream.assert_called_once_with("side")


def test_a_users_triton_kernel_is_launched_between_ours():
    pytest.importorskip("triton")
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    class Doubling:  # launched as a Triton kernel is, which would need a GPU
        arg_names = ("source", "target")
        __getitem__ = lambda self, grid: lambda source, target: target.copy_(source * 2)

    table = wrap.kernel_side_table
    ids = {
        "kernel_idx": table.add_kernel(Doubling()),
        "constant_args_idx": table.add_constant_args({}),
    }

    def around(x):
        tensors = {"source": x.sin(), "target": torch.zeros_like(x)}
        launch = {"grid": [(1, 1, 1)], "tma_descriptor_metadata": {}, "kwargs": tensors}
        results = wrap.triton_kernel_wrapper_functional(
            **ids, **launch, tensors_to_clone=["target"]
        )
        return (results["target"] + 1,)

    graph = make_fx(around, tracing_mode="fake")(x := torch.randn(8))
    lowered = compile_graph(graph, parse_options())
    assert_close(lowered.load()([x]), (wave(x) + 1,))
    assert_close(evaluate(lowered.program, [x]), (wave(x) + 1,))
