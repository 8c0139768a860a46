"""What stays in a loop, what leaves it, and what is kept for its backward."""

import pytest
import torch
import torch.nn.functional as F
from loop_support import check
from scan_support import affine, rand, sequential_scan

from subgraph_lower import associative_scan
from subgraph_lower.frontend.operators.loops.operators import steps, steps_back

ASSOCIATIVE = {"scans": (associative_scan, sequential_scan)}


def test_only_the_recurrent_product_stays_in_either_loop():
    def fn(scan, x, inward, recurrent, outward):
        def step(h, now):
            h = (now @ inward + h @ (recurrent / recurrent.norm())).tanh()
            return h, (h @ outward).sin()

        return scan(step, x.new_zeros(2, 6), x, dim=1)

    backend = check(fn, (rand(2, 9, 5), rand(5, 6), rand(6, 6), rand(6, 7)))
    assert backend.inside("mm")[0] == [(2, 6)]
    assert backend.inside("mm")[1] == [(2, 6)]
    assert backend.inside("div") == [[], []]


def test_work_that_leaves_the_loop_fixes_no_size():
    def fn(scan, x, w, bias, outward):
        def step(h, now):
            now = F.layer_norm(now, now.shape[1:]).softmax(1)
            h = F.linear(torch.cat([h, now], 1), w, bias).tanh()
            return h, F.linear(h, outward, bias).log_softmax(1)

        return scan(step, x[:, 0], x, dim=1)

    calls = [(rand(b, n, 3), rand(3, 6), rand(3), rand(3, 3)) for b, n in ((5, 7), (4, 9))]
    assert len(check(fn, *calls, dynamic=True).graphs) == 2


def test_gradients_of_shared_vectors_do_not_mix_the_batch():
    def fn(scan, x, gain, bias):
        step = lambda h, now: 2 * [F.layer_norm(h * gain + now, (5,), gain, bias)]
        return scan(step, x[0], x)

    backend = check(fn, (rand(4, 3, 5), rand(5), rand(5)))
    assert all(shape[0] == 3 for shape in backend.inside("sum")[1])


def test_the_gradient_of_a_table_is_one_scatter():
    def fn(scan, ids, table):
        return scan(lambda h, now: 2 * [(h * table[now]).sin()], table[:2], ids)

    backend = check(fn, (torch.randint(50, (6, 2)), rand(50, 3)))
    assert backend.inside("index_put") == [[], []]


def test_dead_carries_and_outputs_are_dropped():
    def fn(scan, x):
        step = lambda state, now: ((state[0] + now, state[1].cos()), (state[0] * now, now.exp()))
        return scan(step, (x[0], x[1]), x)[1][0]

    backend = check(fn, (rand(4, 3).detach(),))
    assert backend.inside("cos") == backend.inside("exp") == [[]]


def test_a_loop_without_carries_disappears():
    fn = lambda scan, x, w: scan(lambda _, now: (None, (now @ w).relu()), None, x)
    assert not check(fn, (rand(4, 2, 3).detach(), rand(3, 3).detach())).loops()


def delta_rule(scan, state, q, k, v, gate, reverse):
    def step(state, now):
        q, k, v, gate = now
        state = state * gate
        state = state + k[:, None] * (v - k @ state) / 16
        return state, q @ state

    return scan(step, state, (q, k, v, gate), reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_large_state_is_kept_by_chunks_and_a_gate_may_be_zero(reverse):
    gates = (torch.rand(37) * (torch.arange(37) % 5 > 0)).double().requires_grad_()
    backend = check(delta_rule, (rand(24, 24), *[rand(37, 24) for _ in "qkv"], gates, reverse))
    assert [loop.target for loop in backend.loops()] == [steps, steps_back]
    assert backend.largest() == 3 * 24 * 24


def test_a_large_and_a_small_carry_with_only_the_last_state_used():
    def fn(scan, x, rate):
        def step(state, now):
            matrix, vector = state
            return ((matrix * rate + vector[:, None] * now).sin(), vector * matrix[0] + now), None

        return scan(step, (x.new_zeros(20, 20), x[0]), x)[0][0]

    check(fn, (rand(20, 20), rand(20)), (rand(33, 20), rand(20)))


def linear_attention(scan, q, k, v, gate, reverse=False):
    leaves = gate.sigmoid()[..., None], torch.einsum("btk,btv->btkv", k, v)
    states = scan(affine, leaves, 1, reverse)[1]
    out = (q[:, :, None] @ states).squeeze(2) + v
    return out, states[:, 0 if reverse else -1] * 2


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_never_stacks_a_large_state_that_is_reduced(reverse):
    # The length is that of the other axes too, and must not be mistaken for them.
    backend = check(
        linear_attention, (*[rand(1, 40, 40) for _ in range(4)], reverse), **ASSOCIATIVE
    )
    assert backend.largest() <= 3 * 40 * 40


@pytest.mark.parametrize(
    "use",
    [lambda s: s.sum(0), lambda s: s[3], lambda s: (s - s[-1]).sum(1), lambda s: s.flip(0).sum(1)],
    ids=["across steps", "a middle state", "the last state at every step", "a flip"],
)
def test_other_uses_of_a_large_state_keep_the_associative_scan(use):
    fn = lambda scan, k, v: use(scan(torch.add, k[..., None] * v[:, None], 0))
    assert not check(fn, (rand(5, 40).detach(), rand(5, 40).detach()), **ASSOCIATIVE).loops()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_combiner_of_small_matrices_is_a_loop(reverse):
    fn = lambda scan, x: scan(lambda p, q: (p.mT @ q.mT).mT, x, 1, reverse)
    backend = check(fn, *[(rand(3, n, 2, 2),) for n in (5, 7, 9)], **ASSOCIATIVE)
    assert len(backend.loops()) == 4


def test_a_pointwise_scan_in_nested_checkpoints():
    checkpoint = lambda f, x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False)
    total = lambda scan, x: checkpoint(lambda x: scan(torch.add, x.sin(), 0), x).tanh()
    check(lambda scan, x: checkpoint(lambda x: total(scan, x), x), (rand(5, 3),), **ASSOCIATIVE)
