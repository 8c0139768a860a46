"""Programs as Triton kernels: their values, and that each way of planning them is exercised."""

import pytest
import torch
import torch.nn.functional as F
from triton_support import DEVICE, check, on_device, plan_of, randn, recurrence

import subgraph_lower


def decays(*shape):
    return 1 - randn(*shape).abs() / 1000, randn(*shape)


def in_float64(function):
    narrowed = lambda y: y.float() if isinstance(y, torch.Tensor) else tuple(map(narrowed, y))
    return lambda *xs: narrowed(function(*[x.double() for x in xs]))


def selective_scan(x, dt, a, b):
    decay, drive = (dt[..., None] * -a.abs()).exp(), x[..., None] * b[:, None]
    return (recurrence(0)(decay, drive)[1] * b[:, None]).sum(-1)


def norm_backward(grad, x):
    return grad - (grad * x).mean(-1, keepdim=True) * x, (grad * x).sum(0)


# Each with words that its plan must contain.
PROGRAMS = {
    "broadcast": (lambda x, b: F.gelu(x + b), [randn(9, 256), randn(256)], "grid"),
    "odd rows": (lambda x, b: x * b, [randn(33, 7), randn(7)], "< 231"),
    "transpose": (lambda a, b: a + b.t(), [randn(70, 40), randn(40, 70)], "32 lanes"),
    "scalar": (lambda x: x.sin() + 1, [randn()], "warps\n  compute"),
    "cat and pad": (lambda x: F.pad(torch.cat([x, -x], 1), (2, 1)), [randn(5, 9)], "grid"),
    "softmax": (lambda x: x.softmax(-1), [randn(9, 100)], "lanes\n"),
    "layer norm": (lambda x: F.layer_norm(x, (768,)), [randn(8, 768)], "  local"),
    "columns": (lambda x: (x - x.mean(0)) / x.std(0), [randn(50, 20)], "lanes\n"),
    "looped rows": (lambda x: x.amax(1), [randn(2, 5000)], "lanes at a time"),
    "split sum": (lambda x: x.sum(), [randn(40001)], "_tile <"),
    "split columns": (lambda x: x.max(0), [randn(3000, 20).round()], "_tile <"),
    "split flags": (lambda x: (x > 3.5).any(), [randn(40001)], "_tile <"),
    "two axes": (lambda x: x.sum((0, 2)), [randn(7, 5, 11)], "lanes\n"),
    "rows and columns": (lambda x: (x.sum(0), x.sum(1)), [randn(9, 5000)], "local _partial"),
    "weight gradient": (norm_backward, [randn(130, 256), randn(130, 256)], "_tile <"),
    "another lane": (lambda x: (y := x.softmax(-1)) + y.flip(-1), [randn(5, 50)], "[5, 50]"),
    "held scan": (recurrence(1), decays(5, 100), "lanes\n"),
    "looped scan": (recurrence(1), decays(2, 5000), "lanes at a time"),
    "reverse scan": (recurrence(1, reverse=True), decays(2, 5000), "descending"),
    "middle scan": (recurrence(1), decays(2, 300, 12), "lanes at a time"),
    "split scan": (recurrence(0), decays(20001), "prefix"),
    "split reverse scan": (recurrence(0, reverse=True), decays(9001, 3), "prefix"),
    "scan of a scan": (lambda x: x.cumsum(0).cummax(0)[0], [randn(20001)], "prefix"),
    "state space": (
        selective_scan,
        [randn(70, 12), randn(70, 12).abs(), randn(12, 4), randn(70, 4)],
        "lanes at a time",
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(16, always=["layer norm", "weight gradient"])
def test_matches_eager(name):
    function, args, words = PROGRAMS[name]
    is_scan = "scan" in name
    reference = in_float64(function) if is_scan else None
    graph = check(function, *args, tolerance=2e-3 if is_scan else 2e-4, reference=reference)
    assert words in plan_of(graph)


def test_half_precision_rounds_to_nearest():
    x = randn(300, dtype=torch.bfloat16)
    check(lambda x, y: (x * y, x.half() + 1, x > y), x, x.flip(0), tolerance=0)


def test_nan_reaches_maxima_and_positions():
    x = randn(4, 70)
    x[1, 69] = x[2, 3] = x[2, 9] = torch.nan
    check(lambda x: (x.amax(1), x.argmin(1), x.relu()), x, tolerance=0)


def test_a_scan_with_a_capture_is_split():
    def function(x, gain):
        return subgraph_lower.associative_scan(lambda a, b: a + b + gain * a * b, x, 0)

    x, gain = randn(9001, 2, dtype=torch.float64) / 100, torch.tensor([0.5, -0.25]).double()
    reference = lambda x, gain: ((1 + gain * x).cumprod(0) - 1) / gain
    assert "prefix" in plan_of(check(function, x, gain, tolerance=1e-9, reference=reference))


def test_a_combiner_may_contain_a_loop():
    def combine(left, right):
        return torch.gcd(left[0], right[0]), left[1] + right[1] + 0 * right[1].exp().digamma()

    function = lambda n, x: subgraph_lower.associative_scan(combine, (n, x), 0)
    args = 720720 // torch.arange(1, 17), randn(16) / 4
    (kernel,) = check(function, *args).kernels
    assert kernel.compile_for("gfx942").registers > 0


def test_long_rows_are_recomputed_and_not_stored():
    graph = check(lambda x: x.softmax(-1), randn(8, 600), dynamic=True)
    assert "lanes at a time" in plan_of(graph) and not plan_of(graph).startswith("local")


@pytest.mark.parametrize("shape", [(2, 3), (17, 33), (3, 2500)])
def test_one_kernel_serves_other_sizes(shape):
    function = lambda x: (x.softmax(-1), x.sum(0), x.flip(1).cumsum(1))
    graph = subgraph_lower.lower(function, on_device(randn(6, 40)), target="triton", dynamic=True)
    x = on_device(randn(*shape))
    torch.testing.assert_close(graph(x), function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [2, 2048, 50001])
def test_split_folds_serve_other_sizes(size):
    function = lambda x: (x.cumsum(0), x.amin())
    graph = subgraph_lower.lower(function, on_device(randn(40000)), target="triton", dynamic=True)
    assert "prefix" in plan_of(graph)
    x = on_device(randn(size))
    torch.testing.assert_close(graph(x), function(x), rtol=1e-3, atol=1e-3)


def test_a_tuned_block_divides_a_size_of_unknown_sign(monkeypatch):
    monkeypatch.setattr("subgraph_lower.schedule.gpu.plan._TUNED_ITERATIONS", 0)
    function = lambda x, y: x[:, y.size(0) :] * x[:, :1]
    (kernel,) = check(function, randn(20, 30), randn(5), dynamic=True, mode="max-autotune").kernels
    assert "sl.floordiv" in kernel.source


def test_a_kernel_need_not_be_given_the_sizes_of_its_buffers():
    check(lambda x: x[1] + 1, randn(6, 40), dynamic=True)


def test_threads_wait_for_each_other_before_they_exchange_values():
    (kernel,) = check(PROGRAMS["another lane"][0], randn(5, 50)).kernels
    _, after = kernel.source.split("tl.debug_barrier()")
    assert "tl.load" in after


def test_a_list_of_updates_is_one_launch():
    def step(params, grads):
        torch._foreach_addcmul_(params, grads, grads, 0.1)

    lists = [[randn(size) + shift for size in (700, 3, 700, 1025, 3)] for shift in (0, 1)]
    (kernel,) = check(step, *lists).kernels
    assert len(kernel.compile_for("sm_90").functions) == 1
    assert kernel.source.count("def ") == 4  # one for each size, and the launch


def test_gather_and_scatter():
    def function(table, ids, rows):
        return table[ids] * 2, table.index_copy(0, ids[:3].remainder(9), rows)

    check(function, randn(9, 20), torch.tensor([4, -1, 0, 4, 2]), randn(3, 20), tolerance=0)


def test_gradients():
    function = lambda a, b: recurrence(1)(a, F.layer_norm(b, (50,)))[1].square().sum()
    args = [x.requires_grad_() for x in on_device(decays(3, 50))]
    compiled = torch.compile(function, backend="subgraph_lower", options={"target": "triton"})
    got, expected = (torch.autograd.grad(f(*args), args) for f in (compiled, function))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def divide_in_scan(x):
    return subgraph_lower.associative_scan(lambda a, b: a + b + 0 * (1 // b), x, 0)


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (lambda i: torch.arange(5, device=DEVICE).cos()[i], [1, 4, 0], [1, 5, 0], IndexError),
        (lambda x: 7 // x, [1, 2, 3], [1, 0, 3], ZeroDivisionError),
        (divide_in_scan, [1, 2, 3], [1, 0, 3], ZeroDivisionError),
    ],
)
def test_a_fault_is_an_exception_and_padding_causes_none(function, good, bad, error):
    graph = check(
        lambda x: function(x), torch.tensor(good), reference=lambda x: function(on_device(x))
    )
    with pytest.raises(error):
        graph(torch.tensor(bad, device=DEVICE))
        subgraph_lower.check_faults()
    graph(torch.tensor(good, device=DEVICE))
    subgraph_lower.check_faults()


@pytest.mark.parametrize(
    ("function", "x", "launches"),
    [
        (lambda x: x.mean(0), randn(3000, 40), 2),
        (lambda x: x.mean().exp() * x.amax(), randn(40001), 2),
        (lambda x: x.square().sum(0).sqrt().flip(0), randn(3000, 40), 2),
    ],
)
def test_small_work_after_a_split_reduction_needs_no_launch(function, x, launches):
    (kernel,) = check(function, x, tolerance=1e-3).kernels
    assert len(kernel.compile_for("sm_90").functions) == launches


def test_a_long_softmax_reads_its_row_twice():
    x = randn(4, 5000)
    x[0, 5], x[1, :3000], x[2] = torch.inf, -torch.inf, -torch.inf
    graph = check(lambda x: x.softmax(-1), x, dynamic=True)
    source = graph.kernels[0].source
    assert source.count("tl.load") == 2 and "evict_last" in source and "evict_first" in source
    written_out = check(lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1), x, dynamic=True)
    assert written_out.kernels[0].source.count("tl.load") == 1


def test_a_divisor_that_a_row_shares_rounds_as_in_eager():
    edges = torch.tensor([0.0, -0.0, 1e-45, 1e-39, 3e38, torch.inf, torch.nan])
    a, b = torch.cat([edges, torch.randn(505)]), torch.cat([edges, torch.randn(57)])[:, None]
    a, b = a.expand(64, -1).contiguous().to(DEVICE), b.to(DEVICE)
    graph = subgraph_lower.lower(torch.div, a, b, target="triton")
    assert ".f64" not in graph.kernels[0].compile_for("sm_89").assembly
    torch.testing.assert_close(graph(a, b), a / b, rtol=0, atol=0, equal_nan=True)
