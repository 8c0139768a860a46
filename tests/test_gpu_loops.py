"""Loops with state on a GPU: enough programs, products on tensor cores, and partial sums."""

import random

import pytest
import torch

import subgraph_lower
from subgraph_lower import scan
from subgraph_lower.ir import KernelStep
from subgraph_lower.testing import check


def trainable(*shape, scale=0.5, dtype=torch.float32):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_()


def delta_rule(q, k, v, gate):
    def step(state, now):
        q, k, v, gate = (each.float() for each in now)
        state = state * gate[..., None, None]
        state = state + k[..., None] * (v - (k[..., None] * state).sum(-2))[..., None, :] / 9
        return state, (q[..., None] * state).sum(-2)

    return scan(step, torch.zeros(*q.shape[1:], v.size(-1)), (q, k, v, gate))[1]


def heads(steps, count, keys, values, dtype=torch.float32):
    sizes = [keys], [keys], [values], []
    return [trainable(steps, count, *each, dtype=dtype) for each in sizes]


def elman(x, w):
    return scan(lambda h, now: (h := (now + h @ w).tanh(), h), torch.zeros_like(x[0]), x)[1]


def cell(batch, width, dtype=torch.float32):
    return trainable(3, batch, width, dtype=dtype), trainable(width, width, scale=0.1, dtype=dtype)


def lstm(x, w):
    def step(state, now):
        i, f, g, o = (now + state[0] @ w).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return (h := o.sigmoid() * c.tanh(), c), h

    return scan(step, (x.new_zeros(x.size(1), len(w)), x.new_zeros(x.size(1), len(w))), x)[1]


def chunks(q, k, v):
    step = lambda state, now: (state / 2 + now[1].mT @ now[2], now[0] @ state)
    return scan(step, q.new_ones(q.size(-1), v.size(-1)), (q, k, v))[1]


def plan_of(graph):
    return "".join(kernel.plan for kernel in graph.kernels)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("function", "make", "has_dot"),
    [
        (delta_rule, lambda: heads(2, 32, 128, 128), False),
        (delta_rule, lambda: heads(2, 64, 64, 64, torch.bfloat16), False),
        (elman, lambda: cell(256, 128), True),
        (elman, lambda: cell(4096, 64), True),
        (elman, lambda: cell(2304, 256), True),
        (elman, lambda: cell(256, 128, torch.bfloat16), True),
        (lstm, lambda: (trainable(2, 256, 256), trainable(64, 256)), True),
        (
            lambda x: scan(lambda h, x: (h := (h + x).sin(), h), x[0], x)[1],
            lambda: [trainable(2, 2000)],
            False,
        ),
    ],
)
def test_a_loop_fills_the_chip_without_spills(function, make, has_dot):
    graph = subgraph_lower.lower(function, *make(), machine="h100")
    for each in graph, graph.backward:
        steps = [step for step in each._compiled.program.steps if isinstance(step, KernelStep)]
        (grid,) = [nest for step in steps for nest in step.nests if nest.is_sequential]
        (kernel,) = [kernel for kernel in each.kernels if "sequential" in kernel.plan]
        built = kernel.compile_for("sm_90")
        assert grid.programs >= 132 and built.spills == 0 and built.shared_memory <= 227 << 10
        assert any("mma" in function.assembly for function in built.functions) == has_dot


PRODUCTS = {
    "one row": (elman, lambda: cell(1, 32)),
    "ragged": (elman, lambda: cell(3, 40)),
    "bfloat16": (elman, lambda: cell(2, 64, torch.bfloat16)),
    "gates": (lstm, lambda: (trainable(3, 2, 128), trainable(32, 128, scale=0.1))),
    "a matrix state": (chunks, lambda: [trainable(3, 16, n) for n in (40, 40, 8)]),
    "in blocks": (chunks, lambda: [trainable(2, 300, n, scale=0.1) for n in (70, 70, 9)]),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("target", ["triton", "simulated"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_in_a_step_keeps_its_accuracy(name, target):
    function, make = PRODUCTS[name]
    assert ", dot" in plan_of(check(function, *make(), targets=[target]))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_loop_is_cut_across_its_sums(dtype):
    graph = check(delta_rule, *heads(5, 1, 16, 16, dtype), targets=["simulated"])
    assert "_parts" in plan_of(graph.backward)


LINEAR = ["a + b", "b - a", "-a", "a * b", "a / (b * b + 1)", "torch.where(b > 0, a, b)"]
LINEAR += ["torch.addcmul(b, a, b)", "a + a.sum()", "a + a.flip(0)", "a.double().float()"]
OTHERS = ["a * a", "b / (a * a + 1)", "a.abs()", "torch.where(a > 0, a, b)", "a + a.amax()"]


@pytest.mark.parametrize("seed", range(12))
def test_only_what_is_linear_in_a_sum_is_computed_in_parts(seed):
    draw = random.Random(seed)
    formulas = draw.sample(LINEAR, 3) + draw.sample(OTHERS, seed % 3 == 0)
    draw.shuffle(formulas)
    links = [eval(f"lambda a, b: {each}") for each in formulas]

    def step(carry, now):
        state, total = carry
        state = (state + state.roll(1, 0) * now[:, None]).tanh()
        a = state.sum(1)
        for link in links:
            a = link(a, now)
        return (state, total / 2 + a), a

    function = lambda state, total, x: scan(step, (state, total), x)
    args = torch.randn(12, 32), torch.randn(12), torch.randn(3, 12)
    graph = check(function, *args, targets=["evaluator"], machine="h100", atol=1e-4)
    assert ("_parts" in graph.ir()) == (seed % 3 != 0), formulas


def put_in_a_step(x, i, v):
    return scan(lambda s, v: (s := (s / 2).index_put((i,), v), s.sum(0)), x, torch.stack([v, -v]))


ROWS = (5, 40), (70,), (70, 40)
SCATTERS = {
    "rows": (lambda x, i, v: x.index_put((i,), v), *ROWS),
    "columns": (lambda x, i, v: x.index_copy(1, i, v), (6, 5), (300,), (6, 300)),
    "each row its own": (lambda x, i, v: x.scatter(1, i, v), (6, 5), (6, 70), (6, 70)),
    "indices of two dims": (lambda x, i, v: x.index_put((i.T,), v), (5,), (30, 9), (9, 30)),
    "pairs": (lambda x, i, v: x.index_put((i, i.flip(0)), v), (5, 5), (600,), (600,)),
    "an index that folds": (lambda x, i, v: x.index_put((torch.zeros_like(i),), v), *ROWS),
    "a target of one row": (lambda x, i, v: x[:1].index_put((i // 5,), v), *ROWS),
    "in a step": (put_in_a_step, (5, 8), (70,), (70, 8)),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_in_deterministic_mode_a_scatter_keeps_the_last_value(name):
    function, target, indices, values = SCATTERS[name]
    args = torch.randn(target), torch.randint(5, indices), torch.randn(values)
    torch.use_deterministic_algorithms(True)
    try:
        graph = check(function, *args, targets=["simulated"], fallbacks=0)
        torch.testing.assert_close(graph.evaluate(*args), function(*args))
    finally:
        torch.use_deterministic_algorithms(False)
    assert "atomically" in graph.ir()
