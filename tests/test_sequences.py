"""Loops with state as kernels: how they are sliced, on both targets, and what ends them."""

import itertools
import os
import re
import signal
import threading

import pytest
import torch
import torch.nn.functional as F

import subgraph_lower
from subgraph_lower import scan
from subgraph_lower.testing import check


def trainable(*shape):
    return (torch.randn(shape) / 2).requires_grad_()


def delta_rule(q, k, v):
    def step(state, now):
        q, k, v = now
        state = state + k[..., None] * (v - (k[..., None, :] @ state)[..., 0, :])[..., None, :] / 9
        return state, (q[..., None, :] @ state)[..., 0, :]

    return scan(step, q.new_zeros(*q.shape[1:], v.size(-1)), (q, k, v))


def recurrent(x, w):
    return scan(lambda h, now: (h := (now + h @ w).tanh(), h.amax(1)), torch.zeros_like(x[0]), x)


def filtered(x):
    def step(state, now):
        count, line = state
        line = torch.cat([now[:, None] + line.mean(1, keepdim=True), line[:, :-1]], 1)
        return (count + 1, line), (count * 2, line[:, -1] / count)

    return scan(step, (torch.ones(()), x.new_zeros(x.size(1), 3)), x, reverse=True)


def centred(x):
    return scan(lambda h, now: (h := h - h.mean() + now, h.sum()), torch.zeros_like(x[0]), x)


PROGRAMS = {
    "matrix state": (delta_rule, lambda: [trainable(37, 2, 1, n) for n in (16, 16, 20)]),
    "weights": (recurrent, lambda: [trainable(6, 8, 40), trainable(40, 40)]),
    "tiny states and a shared counter": (filtered, lambda: [torch.randn(7, 21)]),
    "nothing independent": (centred, lambda: [torch.randn(3, 50_001)]),
}


@pytest.mark.parametrize("target", ["cpp", "triton"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_step_runs_in_one_kernel(name, target):
    function, make = PROGRAMS[name]
    graph = check(function, *make(), targets=[target], rtol=1e-4, atol=1e-4)
    assert sum(", sequential" in kernel.plan for kernel in graph.kernels) == 1
    assert not [each for each in graph.fallbacks if "Python" in each.reason]


@pytest.mark.parametrize("machine", ["avx512", "neon", "h100"])
@pytest.mark.parametrize("name", list(PROGRAMS)[:3])
def test_slices_are_right_on_any_machine(name, machine):
    function, make = PROGRAMS[name]
    args = [each.detach() for each in make()]
    graph = subgraph_lower.lower(function, *args, machine=machine)
    for stage in "slice", "release":
        torch.testing.assert_close(
            graph.evaluate(*args, after=stage), function(*args), rtol=1e-4, atol=1e-4
        )


def test_threads_go_across_heads_and_lanes_across_tiny_states():
    plan = lambda f, *args: "".join(
        k.plan for k in subgraph_lower.lower(f, *args, machine="avx2").kernels
    )
    heads = plan(delta_rule, *torch.zeros(3, 99, 8, 64))
    assert heads.index("threads", heads.index("b0") - 60) < heads.index("sequential")
    tiny = plan(filtered, torch.zeros(99, 64))
    assert "lanes" in tiny[tiny.index("b0") : tiny.index("sequential")]


def test_a_gpu_keeps_the_state_in_registers_whatever_the_length():
    args = [torch.randn(n, 8, 64, requires_grad=True) for n in (200,) * 3]
    graph = subgraph_lower.lower(delta_rule, *args, machine="h100")
    for each in graph, graph.backward:
        built = [f for kernel in each.kernels for f in kernel.compile_for("sm_90").functions]
        assert len(built) <= 3 and not any(function.spills for function in built)
    assert "state_ptr" not in "".join(kernel.source for kernel in graph.kernels)


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_a_while_loop_writes_only_what_it_touches(target):
    def fill(x):
        body = lambda n, x: (n + 1, x.index_put((n[None],), x[n[None] - 1] * 2))
        return torch.while_loop(lambda n, x: n < 6, body, (torch.tensor(1), x))

    graph = check(fill, torch.randn(500, 40), targets=[target], fallbacks=0)
    lines = next(each.plan for each in graph.kernels if "while" in each.plan).splitlines()
    (start,) = [number for number, line in enumerate(lines) if " while " in line]
    depth = lambda line: len(line) - len(line.lstrip())
    trip = list(
        itertools.takewhile(lambda line: depth(line) > depth(lines[start]), lines[start + 1 :])
    )
    assert "index_put" in "".join(trip) and not any(re.search(r"< \d{3}", line) for line in trip)


def test_ctrl_c_stops_a_loop_that_never_ends():
    spin = lambda x: torch.while_loop(lambda x: x.sum() > 0, lambda x: (x.sqrt(),), (x,))
    compiled = torch.compile(spin, backend="subgraph_lower", fullgraph=True)
    compiled(torch.zeros(9))
    # A process that a shell starts in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            compiled(torch.ones(9))
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_bad_index_ends_a_loop_that_would_not():
    chase = lambda table, at: torch.while_loop(
        lambda at: at.sum() >= 0, lambda at: (table[at],), (at,)
    )
    with pytest.raises(IndexError, match="index out of range"):
        torch.compile(chase, backend="subgraph_lower")(torch.tensor([1, 2, 7]), torch.tensor([0]))


def test_a_step_that_needs_the_library_says_where():
    def ranked(x):
        return scan(lambda h, now: (h := now + h.mode().values, F.relu(h)), x[0], x)

    (loop,) = [
        each for each in check(ranked, torch.randn(4, 5)).fallbacks if "Python" in each.reason
    ]
    assert "aten.mode" in loop.reason and "test_sequences.py" in loop.reason and not loop.expected
