"""What a loop's rewrites must not take for granted."""

import pytest
import torch
import torch.nn.functional as F
from loop_support import FrontEnd, check, python_scan
from random_loops import OURS, REFERENCE, python_while
from scan_support import rand

from subgraph_lower import scan

WHILE = {"scans": (torch.while_loop, python_while)}


def for_each(function):
    return lambda scan, *xs: scan(lambda _, now: (None, function(*now)), None, xs)[1]


MOVED = {
    "a scalar that promotes": lambda x, s: torch.where(x > 0.5, x, s).softmax(0),
    "a scalar in a comparison": lambda x, s: (x * 0 + s.float() == s).sum(0),
    "a rolled scalar": lambda x, s: s.roll(1).sum(),
    "kept axes": lambda x, s: x.argmin(keepdim=True),
    "a scalar's only axis": lambda x, s: s.softmax(0) + s.cumsum(0) + s.amax(0),
}


@pytest.mark.parametrize("name", MOVED)
def test_work_that_needs_no_carry_gives_each_steps_result(name):
    check(for_each(MOVED[name]), (torch.rand(3, 4, 5), torch.rand(3, dtype=torch.float64)))


TERMS = {
    "float64": (lambda x: (x.round() + 2.0**19).sum().double(), 0),
    "rounded": (lambda x: x.sum(1).bfloat16().float(), 1e-5),
    "float16 products": (lambda x: ((x.half() + 60).T @ (x.half() + 61)).float(), 1e-2),
}


@pytest.mark.parametrize("name", TERMS)
def test_a_total_keeps_its_dtype_and_casts(name):
    (term, tolerance), xs = TERMS[name], torch.rand(50, 4, 4)
    total = lambda scan: scan(lambda t, x: (t + term(x), None), term(xs[0]), xs)[0]
    result = torch.compile(total, backend=FrontEnd(), fullgraph=True)(scan)
    torch.testing.assert_close(result, total(python_scan), rtol=tolerance, atol=0)


def test_a_half_precision_weight_gets_one_product_for_its_gradient():
    def fn(x, w):
        return scan(lambda h, now: 2 * [(h @ w.float() + now).tanh()], x[0], x)[1]

    backend, w = FrontEnd(), rand(3, 3, dtype=torch.bfloat16)
    torch.compile(fn, backend=backend)(torch.rand(4, 2, 3), w).sum().backward()
    assert backend.inside("mm")[1] == [(2, 3)]


@pytest.mark.parametrize("reverse", [False, True])
def test_updates_that_nothing_reads_add_no_nan(reverse):
    def fn(scan, x, w):  # An input reaches an output two steps later.
        step = lambda s, now: (((s[0] @ w + now).tanh(), (s[0] @ w).sin()), s[1] * 2)
        return scan(step, (w[:2] * 2, w[1:] * 2), x, reverse=reverse)[1]

    x = rand(5, 2, 3).detach().index_fill(0, torch.tensor([3, 4]), torch.nan)
    backend = check(fn, ((x.flip(0) if reverse else x).requires_grad_(), rand(3, 3)))
    assert (3, 3) not in backend.inside("mm")[1]


def test_a_carry_that_is_overwritten_adds_no_nan():
    fn = lambda scan, x: scan(lambda _, now: (now.sqrt(), None), x[0], x)[0]
    check(fn, (torch.tensor([1.0, 0.0, 4.0], requires_grad=True),))


def times(loop, count, body, h):
    return loop(lambda n, h: n < count, lambda n, h: (n + 1, body(h)), (count * 0, h))[1]


def test_no_trips_add_no_nan():
    fn = lambda loop, x, rate, n: times(loop, n, lambda h: h + x * rate.sqrt(), x * 1)
    check(fn, (rand(3), (rand() * 0).detach().requires_grad_(), torch.tensor(0)), **WHILE)


def test_a_while_loop_trains_with_the_numbers_that_it_drew():
    def fn(loop, x):
        test = lambda h: (torch.rand(()) < 0.9) & (h.sum() < 1e3)
        return loop(test, lambda h: (F.dropout(h, 0.25) + x,), (x * 1,)), torch.rand(2)

    check(fn, (rand(8),), backend="subgraph_lower", **WHILE)


def test_a_while_loop_in_a_step_trains_for_any_number_of_trips():
    def fn(api, x, w, counts):
        body = lambda z: z + (z * w).cos() / 9
        step = lambda h, now: 2 * [times(api.while_loop, now[1], body, h * now[0])]
        return api.scan(step, x[0], (x, counts))

    call = rand(4, 3), rand(3), torch.tensor([2, 0, 70, 32])
    check(fn, call, backend="subgraph_lower", scans=(OURS, REFERENCE))


def test_an_error_in_a_step_is_raised():
    fn = lambda x: scan(lambda h, now: (torch.linalg.cholesky(h + now), None), x[0], x)[0]
    compiled = torch.compile(fn, backend="subgraph_lower", fullgraph=True)
    with pytest.raises(RuntimeError, match="positive-definite"):
        compiled(torch.eye(2) * torch.tensor([1, 1, -9, 1])[:, None, None])
    fn = lambda x: scan(lambda h, now: (h, now.max()), x.sum(), x)[1]
    with pytest.raises(RuntimeError, match="Expected reduction dim"):
        torch.compile(fn, backend="subgraph_lower", fullgraph=True)(torch.ones(3, 0))


def test_inference_stacks_no_wide_state():
    def fn(x, inward, outward):
        step = lambda h, now: ((h + now @ inward).tanh(), h @ outward)
        return scan(step, x.new_zeros(4, 256), x)[1]

    backend, x = FrontEnd(), torch.rand(50, 4, 2)
    torch._dynamo.mark_dynamic(x, 0)
    torch.compile(fn, backend=backend, fullgraph=True)(x, torch.rand(2, 256), torch.rand(256, 2))
    assert backend.largest() == 4 * 256


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_captured_float_is_an_operand_of_arithmetic_and_otherwise_a_constant(fullgraph):
    def fn(scan, x, rate, slope):
        step = lambda h, now: (F.leaky_relu(h * (1 - rate) - now, slope), h.float().sum() * rate)
        return scan(step, x[0], x)

    calls = [(rand(4, 3).detach(), *floats) for floats in ((0.1, 0.5), (0.2, 0.5), (0.3, 0.25))]
    backend = check(fn, *calls, dynamic=True, fullgraph=fullgraph)
    assert len(backend.graphs) == 2 and backend.inside("_local_scalar_dense") == [[], []]


def test_a_batch_norm_in_a_step_updates_its_statistics():
    def fn(scan, x, norm):
        return scan(lambda h, now: 2 * [norm(h + now).sin()], norm(x[0]), x)[1]

    x, backend, outcomes = rand(4, 5, 3), FrontEnd(), []
    for run, loop in (torch.compile(fn, backend=backend, fullgraph=True), scan), (fn, python_scan):
        ys = run(loop, x, norm := torch.nn.BatchNorm1d(3).double())
        outcomes.append((ys, torch.autograd.grad(ys.sum(), (x, norm.weight)), norm.state_dict()))
    torch.testing.assert_close(*outcomes)
    assert backend.loops()


def swaps(h, i, j):
    h = h.clone()
    row = h[i]  # a view, which sees the writes below and passes its own on
    h[i], h[j] = h[j] * 2, row
    row[1].mul_(3)
    h[j, i] += 1
    return h


PICKS = {
    "reads": lambda h, i, j: h[i] + h[:, j] * h[..., i, None] + h[None, j, [0, 2, 1]] + h[i, j],
    "a computed index": lambda h, i, j: h * h[h[0].argmax()][-1 - i],
    "writes through views": swaps,
}


@pytest.mark.parametrize("name", PICKS)
def test_an_index_with_no_axes(name):
    def fn(scan, h, indices):
        return scan(lambda h, now: 2 * [PICKS[name](h, now[0], now[1]).sin()], h, indices)

    assert check(fn, (rand(3, 3), torch.tensor([[0, 1], [2, 2], [1, 0]]))).loops()


def test_gradients_with_conjugates_and_masks():
    def fn(scan, x, w, mask):
        step = lambda h, now: (h @ w + now.index_put((mask,), x.sum()), h.abs())
        return scan(step, w[:2], x)[1]

    check(fn, (rand(3, 2, 3), rand(3, 3, dtype=torch.complex128), torch.tensor([True, False])))


def inverted(z):
    return torch.linalg.inv(z) @ torch.ones(3, 3).tril()


def twice(loop, step, z):
    return loop(lambda k, z: k < 2, lambda k, z: (k + 1, step(z)), (torch.tensor(0), z))[1]


def branched(z):
    return torch.cond(z.sum() >= 0, inverted, lambda z: z * 2, (z,))


CHECKED = {
    "torch's loop": lambda api, z: twice(api.while_loop, inverted, z),
    "our loop": lambda api, z: twice(api.while_rows, inverted, z),
    "a branch": lambda api, z: branched(z),
    "a branch in a step": lambda api, z: api.scan(lambda c, _: (branched(c), None), z, length=2)[0],
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("place", CHECKED)
def test_a_factorisation_in_a_subgraph_is_right_and_raises_when_it_fails(place, trains):
    fast = torch.compile(lambda z: CHECKED[place](OURS, z), backend="subgraph_lower")
    z = (torch.eye(3) + 0.1).requires_grad_(trains)
    results = fast(z), CHECKED[place](REFERENCE, z)
    torch.testing.assert_close(*results)
    if trains:
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), z) for y in results])
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros(3, 3, requires_grad=trains))
