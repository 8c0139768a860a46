"""Loops as people write them. Each takes `x[time, 3, 5]` and `w[5, 5]`."""

import collections
import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import nn

PROGRAMS = {}  # by name: the function, what becomes of its loop, and the same under `enable()`


def program(plain="rolled", enabled="traced once", trains=True):
    def register(function):
        PROGRAMS[function.__name__] = function, plain, enabled, trains
        return function

    return register


def cell(h, now, w):
    return (h @ w + now).tanh()


@program()
def indexed(x, w):
    h, outputs = x.new_zeros(3, 5), []
    for t in range(x.size(0)):
        h = cell(h, x[t], w)
        outputs.append(h)
    return torch.stack(outputs, 1), h


@program()
def iterated(x, w):
    h = x[0]
    for now in x:
        h = cell(h, now, w)
    return h


@program()
def zipped_and_enumerated(x, w):
    h = x[0]
    for t, (now, later) in enumerate(zip(x, x[1:].unbind(0)), 1):
        h = cell(h, now, w) + later / t
    return h


@program()
def backwards_into_a_list(x, w):
    h, outputs = x[-1] * 2, []
    for t in reversed(range(len(x) - 1)):
        h = cell(h, x[t] - x[t + 1], w)
        outputs.insert(0, h)
    return torch.cat(outputs, -1)


@program()
def every_other_row(x, w):
    h, outputs = x[0], []
    for t in range(len(x) - 1, 0, -2):
        h = cell(h, x[t], w)
        outputs.append(h.sum(0))
    return torch.stack(outputs[::-1])


@program()
def written_into_a_tensor(x, w):
    y, h = torch.zeros_like(x), 0
    for t in reversed(range(len(x))):
        y[t] = h = x[t] @ w + 0.5 * h
    return y


@program(trains=False)
def reads_what_it_wrote(x, w):
    y = x.clone()
    for t in range(2, len(x)):
        y[t, 1:] += 0.5 * y[t - 1, :2] - (y[t - 2, 1:] @ w).sin()
    return y


@program(trains=False)
def writes_to_its_argument(x, w):
    for t in range(1, len(x)):
        x[t] = cell(x[t - 1], x[t], w)


@program()
def summed_in_place(x, w):
    total = torch.zeros(3, 5)
    for now in x:
        total += (now @ w).square()
    return total


@program()
def overwrites_its_state(x, w):
    first = level = x[0] * 2
    for now in x:
        level += now @ w
        level = torch.where(level > 1, 0.25 * level, level)
    return level, first


@program()
def two_trips_back(x, w):
    path = [x[0] * 1, x[1] * 1]
    for t in range(2, len(x)):
        path.append(cell(path[-1], x[t], w) - 0.5 * path[t - 2])
    return torch.stack(path), path[-1]


@program()
def swapped_names(x, w):
    a, b = x[0] * 1, x[1] * 1
    for now in x:
        a, b = b, cell(a, now, w) + 0.5 * b
    return a, b


@program()
def state_in_containers(x, w):
    state = {"pair": (x[0], x[1]), "list": [x[2]]}
    for now in x:
        h, c = state["pair"]
        state["pair"] = cell(h, now, w), 0.5 * c + h
        state["list"][0] = state["list"][0] * 0.5 + c
    return state


Pair = collections.namedtuple("Pair", "h c")


@dataclasses.dataclass
class Record:
    pair: Pair


@program()
def state_in_records(x, w):
    state = Record(Pair(x[0], x[1]))
    for now in x:
        state = Record(Pair(cell(state.pair.h, now, w), state.pair.c * 0.5 + state.pair.h))
    return state.pair.h, state.pair.c


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs())


class Neurons(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(3, 5))

    def forward(self, current):
        self.fired = Spike.apply(self.level - 1)
        self.level = 0.5 * self.level + current - self.fired
        return self.fired


NEURONS = Neurons()


@program()
def state_in_a_module(x, w):
    NEURONS.level, record = torch.zeros(3, 5), []
    for now in x:
        record.append(NEURONS(Spike.apply(now) @ w))
    return torch.stack(record), NEURONS.level, NEURONS.fired


@program()
def numbers_from_the_index(x, w):
    h = x[0]
    for t in range(len(x)):
        h = (
            cell(h, x[(7 * t) % len(x)], w) * 0.9**t
            + math.sin(t * 0.1)
            + x[t // 2, t % 3] / (t + 1)
        )
    return h


@program()
def counters(x, w):
    h, time, n = x[0], 0.0, 3
    for now in x:
        h = cell(h, now, w) + time + torch.full((5,), n) / 50
        time, n = time * 0.9 + 0.1, n + 2
    return h * time, n


@program()
def special_ends(x, w):
    for t in range(len(x)):
        h = x[0] if t == 0 else cell(h, x[t], w)  # noqa: F821
        if t < len(x) - 1:
            h = h * 0.5
    return h, t


@program(enabled="rolled")
def special_middle(x, w):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, x[t], w).cos() if t == 10 else cell(h, x[t], w)
    return h


@program(enabled="rolled")
def sampled_now_and_then(x, w):
    h, frames = x[0], []
    for t in range(2 * len(x)):
        h = cell(h, x[t // 2], w)
        if t % 3 == 0:
            frames.append(h)
    return torch.stack(frames)


@program()
def windows(x, w):
    h = x[0]
    for t in range(len(x) - 3):
        h = cell(h, x[t : t + 3].mean(0) + x[t : t + 1].squeeze(0), w)
    return h


@program()
def nested(x, w):
    h, outputs = x[0], []
    for t in range(len(x) // 2):
        for k in range(40):
            h = cell(h, x[t + k // 4], w) * 0.9
        outputs.append(h)
    return torch.stack(outputs)


@program()
def one_loop_after_another(x, w):
    h, below, above = x[0], [], []
    for now in x:
        h = cell(h, now, w)
        below.append(h)
    for now in below:
        h = cell(h, now, w.T)
        above.append(h)
    return torch.stack(above)


@program(enabled="rolled")
def returns_its_list(x, w):
    h, outputs = x[0], []
    for now in x:
        h = cell(h, now, w)
        outputs.append(h)
    return outputs


@program()
def last_of_what_is_not_carried(x, w):
    for t in range(len(x)):
        y = (x[t].square() * (t // (len(x) - 1))).sqrt() @ w  # Its derivative is finite only here.
    return y


@program()
def last_state_is_a_view(x, w):
    h = x[0]
    for now in x:
        h, previous = cell(h.T.contiguous().T, now, w).T.contiguous().T, now
    return h, previous


@program()
def noise(x, w):
    h = x[0]
    for now in x:
        h = F.dropout(cell(h, now, w), 0.25) + 0.1 * torch.randn(3, 1)
    return h, torch.rand(2)


@program()
def batch_norm_statistics(x, w):
    h, mean, variance = x[0], torch.zeros(5), torch.ones(5)
    for now in x:
        h = F.batch_norm(h @ w * 0.1 + now, mean, variance, training=True)
    return h, mean, variance


@program()
def without_gradients_in_part(x, w):
    h = x[0]
    for now in x:
        with torch.no_grad():
            scale = now.abs().mean() + h.abs().mean()
        h = cell(h, now, w) / scale
    return h


@program("unrolled", "unrolled")
def growing_prefix(x, w):
    seen = x[:1]
    for t in range(1, 9):
        seen = torch.cat((seen, cell(seen.mean(0), x[t], w)[None]))
    return seen


@program("unrolled", "unrolled", trains=False)
def reads_far_from_what_it_wrote(x, w):
    y = x[:10].clone()
    for t in range(1, 10):
        y[t] = y[9 - t] @ w
    return y


@program(enabled="rolled")
def leaves_early(x, w):
    h = x[0]
    for t, now in enumerate(x):
        if t * t > 200:
            break
        h = cell(h, now, w)
    return h
