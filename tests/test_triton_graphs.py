"""`mode="reduce-overhead"`, on a GPU if there is one and otherwise against the stand-in."""

import copy
import threading

import pytest
import torch
from stand_in_gpu import stand_in
from triton_support import DEVICE, for_fake_gpu, on_device, randn

from subgraph_lower.runtime import cuda_graphs


@pytest.fixture(autouse=True)
def replays(monkeypatch, tmp_path):
    """The recording of each replay so far."""
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, tmp_path)
    seen, replay = [], cuda_graphs._Recording.replay
    spy = lambda recording, inputs: seen.append(recording) or replay(recording, inputs)
    monkeypatch.setattr(cuda_graphs._Recording, "replay", spy)
    return seen


def compiled(function, **settings):
    options = {"target": "triton", "mode": "reduce-overhead"}
    return torch.compile(function, backend="subgraph_lower", options=options, **settings)


def batches(count, *shape):
    return [on_device(randn(*shape) + n) for n in range(count)]


def test_results_stay_the_users_and_inputs_may_move(replays):
    function = lambda x, w: (x @ w).tanh()
    ours, (w, other), xs = compiled(function), batches(2, 8, 8), batches(6, 4, 8)
    weights = [w] * 4 + [other] * 2
    held = [ours(*each) for each in zip(xs, weights)]
    torch.testing.assert_close(held, [function(*each) for each in zip(xs, weights)])
    assert len(replays) == 5 and len(set(replays)) == 2  # once more, when the weight moved
    assert [list(each._places) for each in (replays[0], replays[-1])] == [[0], [0, 1]]


def test_a_weight_that_has_moved_once_is_soon_used_in_place_again(replays):
    ours, (w, other), xs = compiled(torch.mul), batches(2, 8), batches(14, 8)
    for x, weight in zip(xs, [w] * 2 + [other] * 11 + [w]):
        assert torch.equal(ours(x, weight), x * weight)
    assert [list(each._places) for each in dict.fromkeys(replays)] == [[0], [0, 1], [0], [0, 1]]


def observed(x, on):
    state = (x.new_zeros(1) for _ in range(3))
    observe = torch.ops.aten._fused_moving_avg_obs_fq_helper_functional
    return observe(x, on, on, *state, on.int(), 0.1, 0, 255, 0)[0]


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (observed, "waits for the GPU"),
        (lambda x, on: torch.zeros(3, layout=torch.sparse_coo, device=x.device), "waits for"),
        (lambda x, on: x.histc(), "tagged as unsafe"),
    ],
)
def test_calls_that_cannot_be_recorded_are_declined(function, why, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "_GPU", "cpu")
    monkeypatch.setattr(torch.ops.aten.histc.default, "_tags", [torch.Tag.cudagraph_unsafe])
    specs = ((4,), torch.float32, "cpu"), ((1,), torch.int64, "cpu")
    graph = for_fake_gpu(lambda x, on: (function(x, on), -x), *specs)
    assert cuda_graphs.recordable(graph.program) is None and why in caplog.text


def test_an_input_that_stays_is_read_afresh_and_one_that_moves_is_updated(replays):
    def step(state, gain):
        state.mul_(gain)

    ours, gain, states = compiled(step), on_device(torch.ones(5)), batches(4, 5, 2)
    expected = [state.clone() for state in states]
    for state, want in zip(states, expected):
        gain += 1
        ours(state[:, 1], gain)
        step(want[:, 1], gain)
    torch.testing.assert_close(states, expected)
    assert len(replays) == 3


def test_results_alias_what_they_do_in_eager(replays):
    def function(x, row):
        y = x + row
        return y, y[1:], x[2:]

    ours = compiled(function)
    for x, row in zip(batches(3, 4, 3), batches(3, 3)):
        y, tail, part = got = ours(x, row.expand(4, 3))
        torch.testing.assert_close(got, function(x, row))
        assert (tail.data_ptr(), part.data_ptr()) == (y[1:].data_ptr(), x[2:].data_ptr())
    assert len(replays) == 2


def test_training_with_several_forwards_before_a_backward(replays):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    twin = copy.deepcopy(model.to(DEVICE))
    for run, module in (compiled(model), model), (twin, twin):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            sum(run(x).square().mean() for x in batches(3, 4, 8)).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(replays) == 2 * 5


def test_batched_and_negated_gradients_are_not_replayed(replays):
    ours, x = compiled(torch.sin), on_device(randn(3)).requires_grad_()
    eye = on_device(torch.eye(3))
    (batched,) = torch.autograd.grad(ours(x), x, eye, is_grads_batched=True)
    torch.testing.assert_close(batched, x.cos().diag())
    for seed in eye[0], eye[0], eye[0], torch._neg_view(eye[0]):
        torch.testing.assert_close(torch.autograd.grad(ours(x), x, seed)[0], x.cos() * seed)
    assert len(replays) == 4 + 2


def test_each_size_has_a_graph_up_to_a_limit(replays, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_RECORDINGS", 2)
    ours, x = compiled(torch.neg, dynamic=True), on_device(randn(64))
    for part in [x[:5].clone(), x[:6].clone(), x[:7].clone()] * 3:
        assert torch.equal(ours(part), -part)
    assert len(replays) == 4 and len(set(replays)) == 2


def test_each_replay_draws_new_numbers(replays):
    function, x = lambda x: x + torch.rand_like(x), on_device(randn(9))
    draws = []
    for each in compiled(function), function:
        torch.manual_seed(0)
        draws.append([each(x) for _ in range(3)])
    torch.testing.assert_close(*draws)
    assert len(replays) == 2


def test_a_fault_in_a_replay_is_raised_by_a_later_call(replays):
    ours, table = compiled(lambda table, i: table[i]), on_device(randn(5))
    good, bad = on_device((torch.tensor([1, 2]), torch.tensor([1, 9])))
    for index in (good, good, bad):
        ours(table, index).sum().item()
    with pytest.raises(IndexError, match="earlier run"):
        ours(table, good)
    assert torch.equal(ours(table, good), table[good]) and len(replays) == 3


def test_threads_take_turns(replays):
    ours, xs, got = compiled(torch.neg), batches(6, 7), {}
    ours(xs[0]), ours(xs[1])
    work = lambda n: got.update({n: ours(xs[n])})
    threads = [threading.Thread(target=work, args=(n,)) for n in range(6)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    torch.testing.assert_close(got, {n: -x for n, x in enumerate(xs)})
    assert len(replays) == 7


def test_a_graph_that_needs_the_host_says_so_and_launches(replays, caplog):
    function = lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,))
    ours = compiled(function, fullgraph=True)
    for x in batches(3, 4):
        assert torch.equal(ours(x), -x if x.sum() > 0 else x.abs())
    assert not replays and "not replayed as a CUDA graph" in caplog.text


def test_a_failed_recording_leaves_the_function_working(replays, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graphs._cuda, "graph", refuse)
    monkeypatch.setattr(cuda_graphs._cuda, "set_stream", (restored := []).append)
    ours, x = compiled(lambda x: x.add_(1)), on_device(torch.zeros(3))
    for _ in range(4):
        ours(x)
    assert x.tolist() == [4] * 3 and not replays
    assert caplog.text.count("could not be recorded") == 1
    assert restored == [cuda_graphs._cuda.current_stream(DEVICE)]
