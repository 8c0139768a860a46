"""`scan` as users call it, and torch's own loops."""

import pytest
import torch
from loop_support import FrontEnd, check, python_scan
from scan_support import rand
from torch._dynamo.exc import BackendCompilerFailed
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan as torchs_scan
from torch.utils.checkpoint import checkpoint

from subgraph_lower import scan


def cell(scan, x, h, w, **options):
    return scan(lambda h, now: 2 * [(now + h @ w).tanh()], h, x, **options)


@pytest.mark.parametrize("backend", ["none", "eager", "aot_eager", None])
def test_every_way_to_run_it_agrees(backend):
    fn = lambda scan, *args: cell(scan, *args, dim=1, reverse=True)
    check(fn, (rand(2, 3, 4), rand(2, 4), rand(4, 4)), backend=backend)


def test_one_graph_serves_all_lengths_and_batches():
    calls = [(rand(n, batch, 4), rand(batch, 4), rand(4, 4)) for n, batch in ((5, 3), (2, 7))]
    assert len(check(cell, *calls, dynamic=True).graphs) == 2


def test_pytrees_with_none_integers_and_no_inputs():
    def fn(scan, x, length):
        def step(state, _):
            count = state["count"] + 1
            return {"x": state["x"].sin() * count, "count": count, "spare": None}, (None, x, count)

        last, ys = scan(step, {"count": torch.tensor(0), "spare": None, "x": x}, length=length)
        return last["x"], last["count"], ys

    check(fn, (rand(3), 4), (rand(3), 6))


@pytest.mark.parametrize("backend", [None, "subgraph_lower"])
def test_no_steps_at_all(backend):
    x, h, w = rand(0, 2, 4), rand(2, 4), rand(4, 4)
    last, ys = (torch.compile(cell, backend=backend) if backend else cell)(scan, x, h, w)
    assert ys.shape == x.shape and last.equal(h) and last.data_ptr() != h.data_ptr()
    grads = torch.autograd.grad(last.sum() + ys.sum(), (h, w))
    torch.testing.assert_close(grads, (torch.ones_like(h), torch.zeros_like(w)))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0.5).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs())


def writes_to_a_copy(h, x, w):
    h = h.clone()
    h[0] += x[1] * w[0, 0]
    return h.sin(), h


def nested(h, x, w):
    inner = lambda total, row: (total.cos() + row, total * x)
    return scan(inner, h, w)


STEPS = {
    "an autograd.Function": lambda h, x, w: (h * w[0] - Spike.apply(h), Spike.apply(h + x)),
    "attributes of captures": lambda h, x, w: ((h @ w.T + x @ w).tanh(), h[None].mT),
    "a write to a copy": writes_to_a_copy,
    "another scan": nested,
    "a branch": lambda h, x, w: (torch.cond(x[0] > 0.5, lambda: h * w[0], lambda: h + x), h),
    "a lookup": lambda h, x, w: (h.sin() + w[(x[:1] * 3).long()][0], w[(h.abs() % 3).long()]),
    "random numbers": lambda h, x, w: (h * torch.rand_like(x) + w[0], torch.randn(2) * x[0]),
    "the library": lambda h, x, w: (torch.linalg.solve(w + 3 * torch.eye(3), h + x), h.sort()[0]),
    "complex numbers": lambda h, x, w: ((torch.complex(h, x) * w[0]).exp().real / 4, h),
    "its inputs as outputs": lambda h, x, w: (x, (h, x, w, x)),
    "no gradient": lambda h, x, w: ((h * x).detach() + w[0], h.detach()),
}


@pytest.mark.parametrize("name", STEPS)
def test_what_a_step_may_hold(name):
    fn = lambda scan, h, x, w: scan(lambda h, now: STEPS[name](h, now, w), h, x)
    check(fn, (rand(3), rand(4, 3), rand(3, 3)))


def test_an_unused_output_adds_no_nan():
    fn = lambda scan, x: scan(lambda h, now: (h + now, (h * 0).sqrt()), x[0], x)[0]
    check(fn, (rand(4, 3),))


def test_a_float_that_changes_compiles_once_more():
    fn = lambda scan, x, rate: scan(lambda h, now: 2 * [h + rate * (now - h).sin()], x[0], x)
    backend = check(fn, *[(rand(4, 3), rate) for rate in (0.1, 0.2, 0.3, 0.4)])
    assert len(backend.graphs) == 4


def test_operands_and_results_may_change_afterwards():
    def fn(scan, x, w):
        state = x[0].detach().clone()
        last, ys = cell(scan, x, state, w)
        return ys.mul_(2), last

    check(fn, (rand(4, 2, 3), rand(3, 3)))

    def stream(x, state, w):
        last, ys = cell(scan, x, state, w)
        state.copy_(last.detach())
        return ys

    x, state, w = rand(4, 2, 3), rand(2, 3).detach(), rand(3, 3)
    expected = torch.autograd.grad(cell(python_scan, x, state.clone(), w)[1].sum(), w)
    result = torch.compile(stream, backend="subgraph_lower", fullgraph=True)(x, state, w)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), w), expected)


def test_a_checkpoint_keeps_the_random_numbers_of_its_loop():
    noisy = lambda scan, x: scan(lambda h, now: 2 * [h * torch.rand_like(h) + now], x[0], x)[
        1
    ].sin()
    check(lambda scan, x: checkpoint(noisy, scan, x, use_reentrant=False), (rand(4, 3),))


def test_autocast_keeps_the_dtype_of_the_carry():
    def fn(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return scan(lambda h, now: 2 * [(now @ w + h @ w).tanh()], x[0], x)

    x, w = rand(4, 2, 3, dtype=torch.float32), rand(3, 3, dtype=torch.float32)
    results = [run(x, w) for run in (torch.compile(fn, backend=FrontEnd(), fullgraph=True), fn)]
    assert [each.dtype for each in results[0]] == [torch.float32, torch.bfloat16]
    grads = [torch.autograd.grad(ys.sum(), w) for _, ys in results]
    torch.testing.assert_close(*grads, rtol=0.05, atol=0.05)


def test_a_step_that_dynamo_cannot_trace_runs_in_python():
    def fn(scan, x):
        return scan(lambda h, now: (h + now if now[0] > 0.5 else h * now, h), x[0], x)

    assert not check(fn, (rand(4, 3),), fullgraph=False).loops()


def test_under_vmap_and_grad():
    x, h, w = rand(5, 4, 2, 3), rand(2, 3), rand(3, 3)
    gradient = lambda scan: torch.vmap(torch.func.grad(lambda x: cell(scan, x, h, w)[1].sum()))
    torch.testing.assert_close(gradient(scan)(x), gradient(python_scan)(x))


ones, keep = torch.ones(3), lambda h, x: (h, x)
MISTAKES = {
    r"init\['b'\]\[1\] has shape \[3\], but step returned shape \[2\]": (
        lambda h, x: ({"b": (h["b"][0], h["b"][1][:2])}, x),
        {"b": (ones, ones)},
        ones,
    ),
    "init has dtype torch.int64, but step returned dtype torch.float32": (
        lambda h, x: (h + x, x),
        torch.tensor(0),
        ones,
    ),
    "init has 2 items, but step returned 1": (lambda h, x: (h[:1], x), (ones, ones), ones),
    "must return a pair": (lambda h, x: h, ones, ones),
    "init must be a tensor or None, not float": (keep, 0.0, ones),
    r"xs\[1\] along dim 0 is 2, but that of xs\[0\] is 3": (keep, ones, (ones, ones[:2])),
    "length must be given": (keep, ones, None),
    "must not change its arguments": (lambda h, x: (h.add_(x), x), ones.clone(), ones),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    step, init, xs = MISTAKES[message]
    run = lambda: scan(step, init, xs)
    with pytest.raises(ValueError, match=message):
        run()
    torch._dynamo.reset()
    with pytest.raises((ValueError, BackendCompilerFailed), match=message):
        torch.compile(run, backend="subgraph_lower")()


def test_torchs_scan_and_map_become_our_loops():
    def fn(scan, x, w):
        step = lambda h, now: ((h @ w + now).tanh(), h.clone())
        return map_rows(lambda row: (row * w[0]).exp(), scan(step, x[0].clone(), x)[1])

    assert check(fn, (rand(4, 2, 3), rand(3, 3)), scans=(torchs_scan, python_scan)).loops()


def python_while(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return carried


def test_while_loop_trains_from_a_constant_start_and_with_no_trips():
    def fn(loop, x, w, trips):
        start = torch.tensor(0)
        body = lambda n, x, total: (n + 1, (x @ w).tanh(), total + w[0] * n)
        _, x, total = loop(lambda n, *_: trips > n, body, (start, x, torch.zeros_like(w[0])))
        return x + total

    calls = [(rand(2, 3), rand(3, 3), torch.tensor(trips)) for trips in (3, 0, 1)]
    check(fn, *calls, scans=(torch.while_loop, python_while), backend="subgraph_lower")
