"""Python's own loops: rolled up again, or traced once under `enable()`."""

import contextlib
import inspect
import logging

import pytest
import torch
from python_loop_programs import PROGRAMS, cell, indexed
from python_loop_support import agree, inputs
from random_python_loops import function_of, source_of
from torch import nn
from torch._dynamo.testing import CompileCounter

import subgraph_lower
from subgraph_lower.integrations import dynamo_loops

BOTH_WAYS = pytest.mark.parametrize("is_enabled", [False, True], ids=["rolled", "enabled"])


def way(is_enabled):
    return subgraph_lower.enable() if is_enabled else contextlib.nullcontext()


def compiled(function, **settings):
    return torch.compile(function, backend="subgraph_lower", fullgraph=True, **settings)


@BOTH_WAYS
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_front_end_keeps_the_loop_and_eagers_answer(name, is_enabled):
    function, plain, enabled, trains = PROGRAMS[name]
    with way(is_enabled):
        notes = agree(function, lambda: inputs(22, trains), kernels=False)
    assert {note.became for note in notes} == {enabled if is_enabled else plain}


@pytest.mark.sampled(5)
@BOTH_WAYS
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_give_eagers_answer(name, dynamic, is_enabled):
    function, _, _, trains = PROGRAMS[name]
    with way(is_enabled):
        assert agree(function, lambda: inputs(22, trains), dynamic=dynamic)


@pytest.mark.sampled(24)
@pytest.mark.parametrize("seed", range(120))
def test_random_loops_with_an_irregular_trip(seed):
    print(source_of(seed))
    with way(seed % 2):
        agree(function_of(seed), lambda: inputs(22, seed % 4 < 2), seed % 16 < 1, tolerance=1e-2)


def test_one_graph_serves_every_length():
    with subgraph_lower.enable(), subgraph_lower.capture() as graphs:
        run = compiled(indexed)
        for length in (16, 40, 16_000, 9):
            x, w = inputs(length, trains=False)
            torch.testing.assert_close(run(x, w), indexed(x, w), rtol=1e-3, atol=1e-3)
    assert len(graphs) == 2  # Dynamo's first is for the sizes that it first sees.
    assert len(graphs[1].graph.graph.nodes) < 20


def test_other_backends_are_left_alone():
    counter, lstm = CompileCounter(), nn.LSTM(5, 4)
    with subgraph_lower.enable():
        torch.compile(indexed, backend=counter, fullgraph=True)(*inputs(20))
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(lambda x: lstm(x), backend=counter, fullgraph=True)(inputs(20)[0])
    assert counter.op_count > 60


def test_a_torch_without_what_the_hook_needs_rolls_instead(monkeypatch):
    monkeypatch.delattr(torch._dynamo.side_effects.SideEffects, "mutation")
    assert dynamo_loops.patches() == []
    undo = subgraph_lower.enable()
    monkeypatch.undo()
    with undo:
        assert [x.became for x in agree(indexed, lambda: inputs(20), kernels=False)] == ["rolled"]


def test_a_graph_break_in_the_body_changes_nothing():
    seen = []

    def loop(x, w):
        h = x[0]
        for now in x:
            h = cell(h, now, w)
            seen.append(h.sum().item())
        return h

    x, w = inputs(10, trains=False)
    want, wanted = loop(x, w), [seen.pop(0) for _ in x]
    with subgraph_lower.enable():
        torch.testing.assert_close(torch.compile(loop, backend="subgraph_lower")(x, w), want)
    assert seen == pytest.approx(wanted, abs=1e-4)


@BOTH_WAYS
def test_an_index_out_of_range_raises(is_enabled):
    def loop(x, w):
        h = x[0]
        for t in range(len(x)):
            h = cell(h, x[t + 1], w)
        return h

    with way(is_enabled), pytest.raises(Exception, match=r"out of (bounds|range)"):
        compiled(loop)(*inputs(12, trains=False))


def selective_scan(u, delta, a, b, c):
    decay = torch.einsum("bld,dn->bldn", delta, a).exp()
    drive = (delta * u).unsqueeze(-1) * b.unsqueeze(2)
    state, states = u.new_zeros(2, 16, 16), []
    for t in range(u.size(1)):
        state = decay[:, t] * state + drive[:, t]
        states.append(state)
    return (torch.stack(states, 1) * c.unsqueeze(2)).sum(-1)


@BOTH_WAYS
def test_work_on_whole_sequences_moves_into_the_loop(is_enabled):
    def make():
        u, b, c = (torch.randn(2, 16, 16) for _ in range(3))
        return u, torch.rand(2, 16, 16), -torch.rand(16, 16), b, c

    with way(is_enabled):
        agree(selective_scan, lambda: [x.requires_grad_() for x in make()], kernels=False)
        graph = subgraph_lower.lower(selective_scan, *make()).graph
    values = [node.meta.get("val") for node in graph.graph.nodes]
    assert max(x.numel() for x in values if isinstance(x, torch.Tensor)) == 2 * 16 * 16


def test_explain_names_each_loop_by_its_line():
    def loops(x, w):
        h = x[0]
        for now in x:
            h = cell(h, now, w)
        for _ in range(3):
            h = h.sin()
        return h

    line = inspect.getsourcelines(loops)[1]
    rows = [row.split() for row in subgraph_lower.lower(loops, *inputs(12)).explain().splitlines()]
    assert [f"test_python_loops.py:{line + 2}", "12", "rolled"] in rows
    assert f"test_python_loops.py:{line + 4} 3 unrolled it is too short to gain".split() in rows


def test_a_long_loop_that_stays_unrolled_warns_once(caplog):
    def prefixes(x, w):
        total = w.sum()
        for t in range(1, len(x)):
            total = total + x[:t].sum()
        return total

    layers = nn.Sequential(*[nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(33)])
    with caplog.at_level(logging.WARNING, "subgraph_lower"):
        agree(prefixes, lambda: inputs(34, trains=False), kernels=False)
        agree(lambda x, w: layers(x).detach(), lambda: inputs(2, trains=False), kernels=False)
    (message,) = caplog.messages
    assert f":{inspect.getsourcelines(prefixes)[1] + 2} " in message and "shapes change" in message


@BOTH_WAYS
@pytest.mark.parametrize(("side", "became"), [(8, {"rolled", "traced once"}), (64, {"unrolled"})])
def test_a_few_large_trips_stay_apart(side, became, is_enabled):
    def automaton(x, w):
        for _ in range(9):
            x = x + torch.conv2d(x, w, padding=1).tanh()
        return x

    make = lambda: (torch.randn(1, 32, side, side), torch.randn(32, 32, 3, 3) / 50)
    with way(is_enabled):
        (note,) = agree(automaton, make, kernels=False)
    assert note.became in became


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "projected": lambda: nn.LSTM(5, 6, 2, bias=False, proj_size=4),
    "gru": lambda: nn.GRU(5, 6, 2, bidirectional=True, dropout=0.3),
    "tanh": lambda: nn.RNN(5, 6),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu", batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_modules_train_on_data_that_needs_no_gradient(kind):
    module = RECURRENT[kind]()
    make = lambda: (torch.randn(7, 3, 5), *module.parameters())
    with subgraph_lower.enable():
        notes = agree(lambda x, *weights: module(x), make, kernels=kind == "gru")
    assert [note.became for note in notes] == ["recurrent layers"]


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_packed_sequences_stay_right(kind):
    module = RECURRENT[kind]().eval()

    def run(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x * 2, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(module(packed)[0])[0].sin()

    x = torch.randn(7, 3, 5)
    with subgraph_lower.enable():
        ours = torch.compile(run, backend="subgraph_lower")
        for lengths in torch.tensor([[7, 2, 4], [3, 7, 3]]):
            torch.testing.assert_close(ours(x, lengths), run(x, lengths))
