"""Steps on a large grid: blocked in time where that is right, and with no copy of the state."""

import dataclasses
import random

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


def interior(state, pulse, has_source=True, has_wall=False):
    u = state[0].clone()
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, 2:]) / 3
    if has_source:
        u[249, 7] += pulse
    if has_wall:
        u[0] = u[1]
    return (u, state[1]), u


def walled(state, pulse):
    return interior(state, pulse, has_source=False, has_wall=True)


def source_and_wall(state, pulse):
    """The wall's formula holds the source's too, so one element is at two distances."""
    return interior(state, pulse, has_wall=True)


def far_wall(state, pulse):
    u = interior(state, pulse)[1].clone()
    u[0] = u[300]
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


BLOCKED = wave, periodic, interior, walled, staggered


@pytest.mark.parametrize(
    "step", [*BLOCKED, centred, mirrored, total, seen_everywhere, far_wall, source_and_wall]
)
@pytest.mark.sampled(4)
def test_a_grid_is_blocked_in_time_if_rows_need_only_their_neighbours(step, monkeypatch):
    monkeypatch.setattr(Options, "machine_for", lambda self, target: TWO_THREADS)
    first = torch.randn(501, 40).double(), torch.randn(501, 40).double()
    if step is staggered:
        first = first[0], first[1][1:].clone(), torch.zeros(()).double()
    fn, pulses = lambda first, pulses: scan(step, first, pulses), torch.rand(37).double()
    graph = lower(fn, first, pulses)
    assert ("_block <" in graph.ir("slice")) == (step in BLOCKED)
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


class DrawnStencil:
    """A step of random shifts, borders and writes, whose states may change places."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        choose = self.choose = self.random.choice
        self.shape = choose([777, 1024, 1031]), *choose([(32,), (37,), (5, 7)])
        self.count, self.length = choose([1, 2, 2, 3]), choose([1, 8, 21, 33, 70])
        self.updates = [self._update() for _ in range(choose([1, 1, 2]))]
        self.kept = [self.count, *self.random.sample(range(self.count), self.count - 1)]
        self.random.shuffle(self.kept)
        self.outputs = self.random.sample(OUTPUTS, choose([0, 1, 3]))
        self.reverse, self.trains = choose([False, True]), seed % 8 == 7

    def _update(self):
        far = self.choose([-2, -1, -1, 1, 1])
        update = self.choose(NEAR if self.random.random() < 0.85 else ANYWHERE)
        return update, far, self.choose([0, 1, self.shape[0] // 2, -2, -1])

    def arguments(self):
        shapes = [(self.length,), *[self.shape] * (self.count + 1)]
        return [torch.randn(x, dtype=torch.float64, requires_grad=self.trains) for x in shapes]

    def __call__(self, pulses, medium, *first):
        def step(state, pulse):
            *grids, time = state
            u = grids[0]
            for n, (update, far, row) in enumerate(self.updates):
                other = grids[n % len(grids) - 1]
                u = (
                    update(u, far, row) + other.roll(1, -1) * medium.tanh() + (pulse * time).sin()
                ) / 2
            grids = [*grids, u]
            return (*[grids[n] for n in self.kept], time + 0.1), [y(u) for y in self.outputs]

        last, ys = scan(step, (*first, pulses.new_zeros(())), pulses, reverse=self.reverse)
        return [*last, *ys]


def padded(mode):
    def shifted(u, far, row):
        rows = F.pad(u.movedim(0, -1), (2, 2), mode)
        return rows[..., 2 + far :][..., : len(u)].movedim(-1, 0)

    return shifted


def written(where, value):
    def update(u, far, row):
        new = u.clone()
        new[where(row)] = value(u, far, row)
        return new

    return update


def between_rows(u, far, row):
    flux = (u[1:] - u[:-1]).tanh()
    return u + F.pad(flux[1:] - flux[:-1], [0, 0] * (u.dim() - 1) + [1, 1]) / 4


def by_position(u, far, row):
    return u.roll(far, 0) * torch.arange(len(u)).double().cos().view(-1, *[1] * (u.dim() - 1))


NEAR = [
    padded("constant"),
    between_rows,
    by_position,
    lambda u, far, row: u.roll(far, 0),
    lambda u, far, row: u.roll((far, 1), (0, 1)) - u / 2,
    written(lambda row: slice(1, -1), lambda u, far, row: (u[2:] + u[:-2]) / 2),
    written(lambda row: (row, 3), lambda u, far, row: 1.0),
    written(lambda row: (slice(None), 0), lambda u, far, row: u[:, -1].roll(far, 0)),
    written(lambda row: slice(250, 400), lambda u, far, row: u[250 + far : 400 + far]),
]
ANYWHERE = [
    *map(padded, ["circular", "reflect"]),
    lambda u, far, row: u.flip(0),
    lambda u, far, row: u.roll(40 * far, 0),
    lambda u, far, row: u - u[row, 2] / 2,
    lambda u, far, row: u - u.mean(0),
    lambda u, far, row: torch.cat([u[:1], u[1:] - u[:-1] / 2]),
    written(lambda row: row, lambda u, far, row: u[row + far]),
    written(lambda row: slice(0, 500, 2), lambda u, far, row: u[1:501:2]),
]
OUTPUTS = [
    lambda u: u[-1],
    lambda u: u[260, 4],
    lambda u: u[:, 2],
    lambda u: u[3:-5, :2] * u[4:-4, 1:3],
    lambda u: u[0] - u[-1],
    lambda u: u[:, :3].transpose(0, 1),
]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(2)
def test_drawn_stencils(seed, monkeypatch):
    drawn = DrawnStencil(seed)
    threads, last_cache = drawn.choose([(1, 1 << 19), (2, 1 << 30), (3, 1 << 30), (2, 1 << 30)])
    machine = dataclasses.replace(
        TWO_THREADS, threads=threads, l3_bytes=last_cache, l2_bytes=min(last_cache, 1 << 20)
    )
    monkeypatch.setattr(Options, "machine_for", lambda self, target: machine)
    testing.check(drawn.__call__, *drawn.arguments())


def test_a_branch_gives_a_large_state():
    def step(u, pulse):
        inner = lambda u: scan(lambda v, _: (v.roll(1, 0) + v.roll(1, 1) / 9, None), u, length=2)[0]
        return torch.cond(pulse > 0, inner, lambda u: inner(-u), (u,)), None

    testing.check(lambda u, pulses: scan(step, u, pulses)[0], torch.randn(30, 30), torch.randn(9))
