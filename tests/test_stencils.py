"""Steps on a large grid: blocked in time where that is right, and with no copy of the state."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from subgraph_lower import lower, scan, testing
from subgraph_lower.host_machine import cpu
from subgraph_lower.options import Options

TWO_THREADS = dataclasses.replace(cpu(), threads=2, l2_bytes=1 << 20)


def wave(state, pulse):
    now, before = state
    p = F.pad(now, (1, 1, 1, 1))
    after = (
        2 * now - before + (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * now) / 5
    )
    return (after + pulse, now), (after[2], after[250, 3], after[:, 5])


def periodic(state, pulse):
    u, v = state
    u = (u + u.roll(1, 0) + u.roll(-2, 0) + v.roll(1, 1)) / 4
    return (u, (v + u.roll(1, 0) * pulse).sin()), None


def interior(state, pulse):
    u = state[0].clone()
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, 2:]) / 3
    u[249, 7] += pulse
    u[0] = u[1]
    return (u, state[1]), u


def staggered(state, pulse):
    e, h, time = state
    h = h + (e[1:] - e[:-1].roll(1, 1)) / 2
    return (e + F.pad(h[1:] - h[:-1], (0, 0, 1, 1)) / 2 + time.sin(), h, time + pulse), time


def centred(state, pulse):
    u = state[0]
    return (u.roll(1, 0) - u.mean() * pulse, state[1]), None


def mirrored(state, pulse):
    return (state[0].flip(0) + state[1].roll(1, 0) * pulse, state[0]), None


def total(state, pulse):
    return (state[0].roll(1, 0) + state[1], state[1] * pulse), state[0].sum()


def seen_everywhere(state, pulse):
    return ((state[0].roll(1, 0) + state[0][7] * pulse) / 2, state[1]), None


@pytest.mark.parametrize(
    "step", [wave, periodic, interior, staggered, centred, mirrored, total, seen_everywhere]
)
@pytest.mark.sampled(4)
def test_a_grid_is_blocked_in_time_if_rows_need_only_their_neighbours(step, monkeypatch):
    monkeypatch.setattr(Options, "machine_for", lambda self, target: TWO_THREADS)
    first = torch.randn(501, 40).double(), torch.randn(501, 40).double()
    if step is staggered:
        first = first[0], first[1][1:].clone(), torch.zeros(()).double()
    fn, pulses = lambda first, pulses: scan(step, first, pulses), torch.rand(37).double()
    graph = lower(fn, first, pulses)
    assert ("_block <" in graph.ir("slice")) == (step in (wave, periodic, interior, staggered))
    torch.testing.assert_close(graph(first, pulses), fn(first, pulses))


def test_the_states_of_a_wave_exchange_their_memory():
    fn = lambda a, b, pulses: scan(wave, (a, b), pulses)
    args = torch.randn(260, 20), torch.randn(260, 20), torch.rand(8)
    graph = lower(fn, *args)
    assert graph.ir().count("carry ") == 2
    torch.testing.assert_close([graph(*args), graph.evaluate(*args)], [fn(*args)] * 2)


@pytest.mark.slow
def test_training_keeps_its_states_between_blocks(monkeypatch):
    monkeypatch.setattr(Options, "machine_for", lambda self, target: TWO_THREADS)
    fn = lambda a, pulses: scan(wave, (a, a / 2), pulses)[1][0]
    testing.check(fn, torch.randn(300, 60).double().requires_grad_(), torch.rand(70).double())
