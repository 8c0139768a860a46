"""Loops in which one trip seems to stand for all, or a stack of copies for a list, and does not."""

import pytest
import torch
from python_loop_programs import cell, indexed
from python_loop_support import agree, inputs
from torch import nn

import subgraph_lower

ONCE = ["traced once"]


@pytest.fixture(autouse=True)
def enabled():
    with subgraph_lower.enable():
        yield


def became(function, trains=False, **settings):
    notes = agree(function, lambda: inputs(12, trains), kernels=False, **settings)
    return [note.became for note in notes]


def scaled_by(number):
    def loop(x, w):
        h = x[0]
        for t in range(len(x)):
            h = 0.9 * h + x[t] * number(t)
        return h

    return loop


@pytest.mark.parametrize(
    "number",
    [lambda t: (-1) ** t, lambda t: t > 3, lambda t: round(t / 3), lambda t: t**0.5 + (t & 1)],
)
def test_any_arithmetic_on_the_index_keeps_the_loop(number):
    assert became(scaled_by(number)) == ONCE


@pytest.mark.parametrize("number", [lambda t: t * 10**18 % 7, lambda t: {"k3": 2}.get(f"k{t}", 1)])
def test_what_only_python_can_make_of_the_index(number):
    became(scaled_by(number))


def test_a_tensor_added_in_place_to_a_number():
    def loop(x, w):
        h = x[0]
        for t in range(len(x)):
            drive = 0.1 * t
            drive += x[t]
            h = cell(h, drive, w)
        return h

    assert became(loop) == ONCE


def test_an_assert_about_the_index_is_checked():
    def loop(x):
        for t in range(12):
            assert t < 10
            x = x.sin()
        return x

    with pytest.raises(AssertionError):
        torch.compile(loop, backend="subgraph_lower")(torch.ones(3))


@pytest.mark.parametrize("items", [lambda: range(20), lambda: dict.fromkeys(range(20))])
def test_an_iterator_that_the_trip_advances(items):
    def loop(x, w):
        h, scales = x[0], iter(items())
        for now in x:
            h = 0.5 * h + now * next(scales)
        return h

    became(loop)


@pytest.mark.parametrize("start", [0, 0.0])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_count_in_a_tensor_whose_value_dynamo_knows(start, in_place):
    def loop(x, w):
        h, count = x[0], torch.tensor(start)
        for now in x:
            h, count = cell(h, now, w), count.add_(1) if in_place else count + 1
        return h * count.item()

    became(loop)


def test_the_last_carry_of_a_scan_from_a_constant_is_no_constant():
    def total(x, w):
        last, _ = subgraph_lower.scan(lambda c, now: (c + now.sum(), None), torch.tensor(0.0), x)
        return w * last.item()

    became(total)


def test_a_known_tensor_as_an_index():
    def loop(x, w):
        h, at = x[0], torch.tensor(0)
        for _ in range(10):
            h, at = cell(h, x[at], w), at + 1
        return h

    became(loop)


def test_the_item_of_a_tensor_that_each_trip_updates():
    def loop(x, w):
        h, steps = x[0], w.sum()
        for now in x:
            steps.add_(1)
            h = 0.5 * h + now * steps.item()
        return h

    became(loop)


def with_list(use, first=lambda x, w: []):
    def loop(x, w):
        h, outputs = x[0], first(x, w)
        for now in x:
            h = cell(h, now, w)
            outputs.append(h)
        return use(h, outputs)

    return loop


@pytest.mark.parametrize("first", [lambda x, w: [w], lambda x, w: [x[0].double()]])
def test_a_list_whose_first_item_is_of_another_type(first):
    def read(h, outputs):
        for t in range(1, len(outputs)):
            h = h + outputs[t]
        return h

    became(with_list(read, first))


def test_single_items_of_a_list_are_tensors_of_their_own():
    ends = lambda h, outputs: (outputs[0], outputs[2], outputs[len(outputs) - 1], h)
    assert became(with_list(ends)) == ONCE
    became(with_list(lambda h, outputs: (outputs[6], outputs[7])))


@pytest.mark.parametrize("trains", [False, True])
def test_a_list_sees_what_is_done_to_its_last_item(trains):
    def change(h, outputs):
        h.register_hook(lambda grad: 0.5 * grad) if trains else h.data.mul_(2)
        return torch.stack(outputs)

    became(with_list(change), trains)


def test_images_are_joined_in_their_own_layout():
    def loop(x, w):
        h, outputs = x.new_ones(2, 3, 4, 5).to(memory_format=torch.channels_last), []
        for now in x:
            h = 0.5 * h + now.sum()
            outputs.append(h)
        return torch.cat(outputs)

    assert became(loop) == ONCE


def test_work_on_a_stack_sees_what_later_trips_did_to_its_items():
    def loop(x, w):
        h, outputs = x.new_ones(64, 5), []
        for now in x:
            h.mul_(0.5)
            h = h + now[0]
            outputs.append(h)
        return (torch.stack(outputs) * w[0]).sum(-1)

    became(loop)


def test_a_state_that_is_detached_needs_no_gradient():
    def loop(x, w):
        h = x[0]
        for now in x:
            h, mask = cell(h, now, w).detach(), (now > 0).float()
        return h, mask, 2 * w

    assert became(loop, trains=True) == ONCE


def test_a_first_state_that_is_only_read_detached_gets_no_gradient():
    def loop(x, w):
        h, norm = x[0], x[1]
        for t in range(len(x)):
            h = cell(h, x[t] + norm.detach(), w)
            norm = (h * h * (t // 11)).sqrt()  # Its derivative is finite only in the last trip.
        return h, norm

    assert became(loop, trains=True) == ONCE


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_gradient_through_a_loop_within_the_graph():
    def penalty(x, w):
        return torch.autograd.grad(indexed(x, w)[0].sum(), w, create_graph=True)[0].square()

    assert set(became(penalty, trains=True)) == {"unrolled"}


def windows(x, w):
    h = x[0]
    for t in range(3, len(x)):
        h = cell(h, x[t - 3 : t].mean(0), w)
    return h


def chunks(x, w):
    y, h = torch.zeros_like(x), x[:2]
    for n in range(len(x) // 2):
        y[2 * n : 2 * (n + 1)] = h = cell(h, x[2 * n : 2 * n + 2], w)
    return y


@pytest.mark.parametrize("make", [lambda: windows, lambda: chunks, lambda: nn.GRU(5, 4)])
@torch.no_grad()
def test_one_graph_serves_every_length(make):
    loop = make()
    run = (lambda x, w: loop(x)) if isinstance(loop, nn.Module) else loop
    compiled = torch.compile(run, backend="subgraph_lower", fullgraph=True)
    with subgraph_lower.capture() as graphs:
        for length in 21, 41, 2001:
            x, w = inputs(length, trains=False)
            torch._dynamo.mark_dynamic(x, 0)
            torch.testing.assert_close(compiled(x, w), run(x, w), rtol=1e-3, atol=1e-3)
    assert len(graphs) == 1


def test_slices_that_are_cut_short_at_the_end():
    def loop(x, w):
        h = x[0]
        for t in range(len(x)):
            h = cell(h, x[t : t + 3].mean(0), w)
        return h

    assert "traced once" not in became(loop, dynamic=True)


@pytest.mark.parametrize("by_index", [False, True])
def test_an_item_that_a_second_loop_skips_gets_no_gradient(by_index):
    def twice(x, w):
        h, roots = w, []
        for now in x:
            h = (h * w + now).tanh()
            roots.append((h * now).sqrt())
        if by_index:
            for t in range(8, 20):
                h = (h * roots[t]).sin()
        else:
            for root, _ in zip(reversed(roots), range(12)):
                h = (h * root).sin()
        return h

    def make():
        x = (torch.rand(20, 3) + 1) * (torch.arange(20) != 5)[:, None]
        return x.requires_grad_(), torch.ones(3, requires_grad=True)

    with subgraph_lower.enable():
        assert agree(twice, make, kernels=False)
