"""`vmap`, `grad` and their kin keep a loop, and agree with the same transform of a Python loop."""

import pytest
import torch
from loop_support import check
from scan_support import rand
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap


def cell(scan, w, x, **options):
    """The matrix state never depends on `x`, and no output reads the last update of either."""

    def step(state, now):
        h, m, count = state
        return ((h @ m + now).tanh(), (m @ w).sin(), count + 1), h * count

    return scan(step, (w.new_ones(3), w.cos(), torch.tensor(1)), x, **options)


def loss(scan, **options):
    return lambda w, x: cell(scan, w, x, **options)[1].square().sum()


def rolled_out(scan, w, x):
    force = grad(lambda q: (q @ w).sin().sum())
    return scan(lambda q, now: (q + force(q) * now, None), x[0], x)[0].sum()


def late(scan, w, x):
    """The result meets `w` only through another carry."""
    return scan(lambda s, now: ((s[1] * now, s[0] + w[0]), None), (x[0], x[1]), x)[0][0].sum()


TRANSFORMS = {
    "vmap": lambda s, w, x: vmap(lambda x: cell(s, w, x))(x),
    "vmap along other axes": lambda s, w, x: vmap(
        lambda x: cell(s, w, x.T, dim=1, reverse=True)[1].view(-1), 1
    )(x),
    "vmap twice": lambda s, w, x: vmap(vmap(loss(s), (None, 0)), (0, None))(w * x[0, :2, None], x),
    "grad": lambda s, w, x: grad(loss(s, reverse=True), (0, 1))(w, x[0]),
    "each sample's grad": lambda s, w, x: vmap(grad(loss(s)), (None, 0))(w, x),
    "grad of vmap": lambda s, w, x: grad(lambda w: vmap(loss(s), (None, 0))(w, x).sum())(w),
    "jacrev": lambda s, w, x: jacrev(lambda w: cell(s, w, x[0])[0][0])(w),
    "jacfwd": lambda s, w, x: jacfwd(lambda w: cell(s, w, x[0])[0][0])(w),
    "jvp": lambda s, w, x: jvp(lambda x: cell(s, w, x)[1], (x[0].sin(),), (x[1].cos(),)),
    "hessian": lambda s, w, x: hessian(loss(s))(w, x[0]),
    "grad in the step too": lambda s, w, x: vmap(grad(lambda x: rolled_out(s, w, x)))(x),
    "through another carry": lambda s, w, x: grad(lambda w: late(s, w, x[0]))(w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sampled(3)
def test_a_transform_keeps_the_loop_and_can_be_trained_on(name):
    assert check(TRANSFORMS[name], (rand(3, 3), rand(2, 4, 3))).loops()


def test_one_graph_gives_each_samples_gradient_at_all_lengths():
    calls = [(rand(3, 3).detach(), rand(2, n, 3).detach()) for n in (4, 5, 7)]
    assert len(check(TRANSFORMS["each sample's grad"], *calls).graphs) == 2


def test_an_unread_update_adds_no_nan_under_grad():
    step = lambda w: lambda h, now: ((h * w + now).sin(), h)
    fn = lambda scan, w, x: grad(lambda w: scan(step(w), x[0], x)[1].sum())(w)
    check(fn, (rand(3).detach(), torch.cat((rand(3, 3), rand(1, 3) * torch.nan)).detach()))


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_gradient_in_a_step_when_nothing_is_trained(has_grad):
    def fn(scan, w, x):
        return rolled_out(scan, w, x), grad(lambda x: rolled_out(scan, w, x))(x)

    with torch.set_grad_enabled(has_grad):
        check(fn, (rand(3, 3).detach(), rand(4, 3).detach()))


def test_a_tangent_passes_through_no_grad():
    def step(h, now):
        with torch.no_grad():
            h = h * now
        return h.sin(), None

    fn = lambda scan, x: jvp(lambda x: scan(step, x[0], x)[0], (x,), (x.cos(),))
    check(fn, (rand(4, 3).detach(),))


def test_noise_under_transforms():
    def noisy(scan, x):
        return scan(lambda h, now: (h * torch.rand(3) + now, None), x[0], x)[0].sum()

    batched = lambda scan, x: vmap(lambda x: noisy(scan, x), randomness="different")(x)
    assert check(batched, (rand(2, 4, 3),)).loops()
    check(lambda scan, x: grad(lambda x: noisy(scan, x))(x), (rand(4, 3),))


def test_a_missing_tangent_meets_no_infinite_slope():
    """The time never has one, the first state gets one at once, and the second a step later."""

    def step(state, now):
        first, second, time = state
        return (first.sqrt() + now * now * (1 + time.sqrt()), second.sqrt() + first, time + 1), time

    def fn(scan, x):
        def run(x):
            last, times = scan(step, (torch.zeros_like(x[0]), x.new_zeros(3), x.new_zeros(())), x)
            return *last, times

        return jvp(run, (x,), (x.cos(),))

    assert check(fn, (rand(4, 3).detach(),)).loops()
