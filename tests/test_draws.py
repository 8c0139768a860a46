"""Random numbers in the step of a loop: eager's, in eager's order, from inside the kernel."""

import threading

import pytest
import torch
import torch.nn.functional as F
from loop_support import check, python_scan
from scan_support import rand

import subgraph_lower
from subgraph_lower import scan


def assert_draws_as_eager(fn, *calls, tolerance=1e-5, **settings):
    torch._dynamo.reset()
    options = {"strict": True} | settings.pop("options", {})
    compiled = torch.compile(
        fn, backend="subgraph_lower", fullgraph=True, options=options, **settings
    )
    for seed, args in enumerate(calls):
        results = []
        for run in fn, compiled:
            torch.manual_seed(seed)
            torch.randn(seed)  # An odd number leaves half of a pair for the loop.
            results.append((run(*args), torch.randn(3), torch.rand(700)))
        torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def stacked(draw, length=40):
    return lambda x: scan(lambda c, _: (c, draw(c)), x, length=length)[1]


def of_dtype(dtype):
    return lambda x: [
        torch.rand(5, dtype=dtype),
        torch.randn(3, dtype=dtype),
        torch.randn(32, dtype=dtype),
        torch.randn(3, 7, dtype=dtype),
        torch.empty(9, dtype=dtype).uniform_(-2, 3),
        torch.bernoulli(x.to(dtype)),
    ]


DRAWS = {
    "float32": of_dtype(torch.float32),
    "float64": of_dtype(torch.float64),
    "bfloat16": of_dtype(torch.bfloat16),
    "layouts": lambda x: [torch.randn_like(x.T), torch.rand_like(x.T), F.dropout(x.T, 0.3)],
    "integers": lambda x: [
        torch.randint(7, (4,)),
        torch.randint(-5, 2**30, (3,)),
        torch.randint_like(x, 2, 9),
        torch.randint(3, 200, (5,), dtype=torch.uint8),
    ],
    "in place": lambda x: [
        x.clone().bernoulli_(0.3),
        x.clone().normal_(2, 3),
        x.clone().exponential_(2),
        x.clone().cauchy_().atan(),
        x.clone().geometric_(0.2),
        x.clone().log_normal_(0, 0.5),
    ],
    "normal": lambda x: [torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(x[0], x)],
    "multinomial": lambda x: [
        torch.multinomial(x, 1),
        torch.multinomial(x, 3),
        torch.multinomial(x, 20, replacement=True),
        torch.multinomial(x[0], 2, replacement=True),
    ],
}


@pytest.mark.parametrize("kind", DRAWS)
def test_each_distribution_gives_eagers_numbers(kind):
    calls = [(torch.rand(4, 6),) for _ in range(2)]
    assert_draws_as_eager(stacked(DRAWS[kind]), *calls, tolerance=1e-2 if "bf" in kind else 1e-5)


def noisy_walk(x):
    def step(h, now):
        h = F.dropout((h + now).tanh(), 0.25) + 0.1 * torch.randn_like(h)
        return h, h.sum(-1)

    return scan(step, x.new_zeros(x.shape[1:]), x, reverse=True)


def test_dynamic_sizes_on_both_sides_of_a_group_and_of_a_batch():
    shapes = (9, 2, 3), (700, 8, 4), (5, 7, 5), (3, 150, 130)
    assert_draws_as_eager(noisy_walk, *[(torch.randn(x),) for x in shapes], dynamic=True)


def test_gradients_use_the_forwards_numbers():
    def gradient(run):
        torch.manual_seed(0)
        x = torch.randn(70, 60, 40, requires_grad=True)
        return torch.autograd.grad(run(x)[1].square().sum(), x)

    compiled = torch.compile(noisy_walk, backend="subgraph_lower", options={"strict": True})
    torch.testing.assert_close(gradient(compiled), gradient(noisy_walk), rtol=1e-3, atol=1e-3)


def test_branches_and_inner_loops_draw_only_when_they_run():
    def fn(x):
        def step(h, now):
            h = torch.cond(now > 0, lambda: h + torch.randn(3), lambda: h * torch.rand(()))
            more = lambda n, z: (z.abs().sum() > 0.1) & (torch.rand(()) < 0.8)
            shrink = lambda n, z: (n + 1, z * torch.rand(3))
            n, h = torch.while_loop(more, shrink, (torch.tensor(0), h))
            return h + torch.randn(1), n

        return scan(step, torch.zeros(3), x)

    assert_draws_as_eager(fn, (torch.randn(30),), (torch.randn(30),))


def test_a_while_loop_leaves_the_generator_where_it_stopped():
    def fn(x, level):
        walk = lambda n, x: (n + 1, x + torch.rand_like(x))
        return torch.while_loop(lambda n, x: x.amin() < level, walk, (torch.tensor(0), x))

    assert_draws_as_eager(fn, *[(torch.zeros(50), torch.tensor(n)) for n in (-1.0, 3.0, 300.0)])


def test_the_generators_state_is_eagers_to_the_byte():
    fn, states = stacked(lambda x: torch.rand(39), length=32), []
    for run in fn, torch.compile(fn, backend="subgraph_lower"):
        torch.manual_seed(3)
        run(torch.zeros(()))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_bad_probabilities_raise():
    fn = stacked(lambda x: torch.multinomial(x, 1))
    compiled = torch.compile(fn, backend="subgraph_lower", options={"strict": True})
    for bad in torch.tensor([1.0, -1.0]), torch.zeros(2), torch.tensor([1.0, torch.nan]):
        with pytest.raises(RuntimeError, match="invalid probabilities"):
            compiled(bad)


def test_threads_get_different_numbers():
    fn = lambda x: scan(lambda c, _: (c + torch.rand(64), None), x, length=50_000)[0]
    compiled, results = torch.compile(fn, backend="subgraph_lower"), []
    compiled(torch.zeros(64))
    work = lambda: results.extend(tuple(compiled(torch.zeros(64)).tolist()) for _ in range(5))
    threads = [threading.Thread(target=work) for _ in range(3)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert len(set(results)) == 15


def test_memory_does_not_grow_with_the_steps():
    fn = lambda x: scan(lambda c, _: (c + torch.randn_like(c), None), x, length=10**7)[0]
    program = subgraph_lower.lower(fn, torch.zeros(100))._compiled.program
    trees = [step.tree for step in program.steps if hasattr(step, "tree")]
    assert max(b.numel for tree in trees for b in tree.all_locals + tree.buffers) < 10**5


def test_draws_follow_eagers_memory_and_not_the_traced_one():
    def draw(x):
        normals = torch.normal(x.T, 1.0), torch.normal(0.0, x.T), torch.normal(x.T, x.T)
        slices = x.clone()[:, :4].normal_(), x.clone().T[::2].uniform_()
        parts = torch.rand_like((x.T * 2j).contiguous().imag)
        return normals, slices, parts, x[0].expand(3, 7).multinomial(1)

    assert_draws_as_eager(stacked(draw, 3), (torch.rand(5, 7),))


def test_masks_are_eagers_in_a_loop_and_outside():
    def draw(x):
        in_place = F.dropout(x.T * 2, 0.5, inplace=True), (x.T * 2).bernoulli_(0.3)
        return in_place, F.alpha_dropout(x.T, 0.3, True), F.dropout(x, 1.0)

    assert_draws_as_eager(lambda x: (draw(x), stacked(draw, 3)(x)), (torch.rand(5, 7),))


def test_a_dynamic_range_of_integers():
    fn = lambda x: scan(lambda c, _: (c + x[torch.randint(len(x), (3,))], None), x[:3], length=9)[0]
    assert_draws_as_eager(fn, (torch.randn(11),), (torch.randn(300),), dynamic=True)


def test_no_steps_draw_nothing_in_python():
    before = torch.get_rng_state()
    stacked(torch.randn_like, 0)(torch.zeros(3))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(1)
def test_the_gradient_of_a_branch_uses_the_forwards_numbers(dynamic):
    def fn(scan, x, w):
        def step(h, now):
            dropped = lambda h: (F.dropout(h @ w, 0.3).sin(), h.argmax())
            shaken = lambda h: (h * torch.randn(h.size(1)), torch.randint(9, ()))
            if scan is python_scan:
                return (dropped if now.sum() > 0 else shaken)(h + now)
            return torch.cond(now.sum() > 0, dropped, shaken, (h + now,))

        return scan(step, x[0], x)

    args = rand(7, 3, 5), rand(5, 5)
    check(fn, args, dynamic=dynamic)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.sampled(1)
def test_a_loop_whose_results_are_not_used_still_draws(trains):
    def fn(x):
        scan(lambda h, now: (h * torch.rand(3) + now, None), x[0], x)
        scan(lambda h, now: (h + torch.poisson(now.detach()), None), x[0], x)
        subgraph_lower.while_loop(lambda h: h.sum() < 9, lambda h: h + torch.rand(3), x[0])
        return x * torch.rand(3)

    x = torch.rand(4, 3, requires_grad=trains)
    assert_draws_as_eager(fn, (x,), options={"strict": False})
