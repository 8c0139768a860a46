"""Attention nodes as IR, run by the reference evaluator: which mods fuse, and what they mean."""

import pytest
import torch
from attention_support import block_mask, causal, check, dense, qkv, randn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.attention.flex_attention import flex_attention as torch_flex_attention

from subgraph_lower import FallbackError
from subgraph_lower.frontend.decompositions.table import decompositions
from subgraph_lower.frontend.operators.flex_attention import flex_attention
from subgraph_lower.ir import Call
from subgraph_lower.ir.attention import Attention
from subgraph_lower.ir.evaluate.program import evaluate
from subgraph_lower.ir.printer import format_step
from subgraph_lower.ir.verify.program import verify
from subgraph_lower.lowering import lower_graph
from subgraph_lower.options import Options
from subgraph_lower.pipeline import compile_graph


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


def evaluated(fn, steps):
    """`fn`, lowered and then evaluated. The steps of its programs are appended to `steps`."""

    def lower(module, _):
        program = lower_graph(module, Options())
        verify(program)
        steps.extend(program.steps)
        return make_boxed_func(lambda *args: evaluate(program, args))

    backend = aot_autograd(fw_compiler=lower, decompositions=decompositions())
    return torch.compile(fn, backend=backend, fullgraph=True)


def reasons(steps):
    return [step.reason for step in steps if isinstance(step, Call) and step.reason]


def test_gradients_of_captures_follow_indexing_and_views():
    q, k, v = randn(2, 4, 9, 4), randn(1, 2, 12, 4), randn(1, 2, 12, 3)
    mask, group = block_mask(causal, q, k, 4), torch.randint(3, (12,))

    def fn(attend, q, k, v, gain, table, line, flat, gate):
        def mod(s, b, h, i, j):
            pair = line[group[j]]
            s = (
                s * gain
                + table[h, i - j]
                + table[h, i - j]
                + table.t()[j, h] * flat.view(4, 9)[h, i]
            )
            s = s + (table[h, j] if attend is dense else table[h][j])  # dense gets whole grids
            s = s + line.transpose(0, 1).select(0, 1)[group[j]] * i
            return torch.where(gate[h] > 0, s * pair[..., 0] + pair[..., -1], s)

        return attend(q, k, v, mod, mask, enable_gqa=True, return_lse=True)

    steps, captures = [], (randn(), randn(4, 21), randn(3, 2), randn(36), randn(4))
    check(fn, q, k, v, *captures, run=evaluated(fn, steps))
    assert not reasons(steps)


def test_float64_keeps_its_precision_through_the_logsumexp():
    def fn(attend, q, k, v):
        return attend(q, k, v, lambda s, b, h, i, j: s + 0.1 * s * s, return_lse=True)

    check(fn, *qkv(1, 2, 9, 4, dtype=torch.float64), run=evaluated(fn, []))


@pytest.mark.parametrize("attend", [flex_attention, torch_flex_attention])
def test_the_logsumexp_does_not_depend_on_kernel_options(attend):
    q = randn(1, 2, 9, 4, grad=False)
    fn = lambda q: attend(q, q, q, return_lse=True, kernel_options={"BACKEND": "FLASH"})
    torch.testing.assert_close(evaluated(fn, [])(q), dense(q, q, q, return_lse=True))


ON_ROWS = [
    lambda s, a, b, w: s - (a - b).square().sum(-1),
    lambda s, a, b, w: s * ((a - b) * w).norm(dim=-1) + (a * b).amax(-1) - a.mean(-1) * w.sum(),
    lambda s, a, b, w: torch.where((a > b).all(-1), s, (a[..., :2] * b[..., 1:]).sum(-1)),
    lambda s, a, b, w: s + torch.stack([a[..., 0], s], -1).tanh().sum(-1) + b.flip(-1)[..., 0],
]


@pytest.mark.parametrize("formula", ON_ROWS)
def test_a_mod_computes_on_short_rows_of_captures(formula):
    def fn(attend, q, k, v, place, other, weight):
        return attend(q, k, v, lambda s, b, h, i, j: formula(s, place[i], other[j], weight))

    steps = []
    check(fn, *qkv(1, 2, 10, 4), randn(10, 3), randn(10, 3), randn(3), run=evaluated(fn, steps))
    assert not reasons(steps)


def test_a_mask_reduces_over_a_row():
    q, near, steps = randn(1, 1, 12, 4), torch.randint(12, (12, 3)), []
    ends = torch.tensor([0, 11])
    mask = block_mask(
        lambda b, h, i, j: (near[i] == j[..., None]).any(-1) | (j == ends[0]), q, q, 4
    )
    fn = lambda attend, q: attend(q, q, q, None, mask)
    check(fn, q, run=evaluated(fn, steps))
    assert not reasons(steps)


def test_a_mod_that_is_not_pointwise_runs_unfused_with_its_reason():
    q, k, v = qkv(1, 2, 10, 4)
    mask = block_mask(lambda b, h, i, j: i > j, q, k, 4)

    def fn(attend, q, k, v, place, gain):
        mod = lambda s, b, h, i, j: s * gain - (place[i] - place[j]).square().sum(-1)
        return attend(q, k, v, mod, mask, return_lse=True)

    steps = []
    check(fn, q, k, v, randn(10, 33), randn(), run=evaluated(fn, steps))
    assert len(reasons(steps)) == 2
    assert all("score_mod" in why and "aten.sub" in why for why in reasons(steps))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("attend", [flex_attention, torch_flex_attention])
def test_a_mod_that_dynamo_cannot_trace_is_reported(attend):
    q, w = randn(1, 2, 8, 4, grad=False), torch.randn(3, 2)
    fn = lambda q: attend(q, q, q, lambda s, b, h, i, j: s + w[:, h].sum())
    with pytest.raises(FallbackError, match="flex_attention: Dynamo could not trace"):
        torch.compile(fn, backend="subgraph_lower", options={"strict": True})(q)


def test_the_advice_for_such_a_mod_is_fused():
    def fn(attend, q, w):
        return attend(q, q, q, lambda s, b, h, i, j: s * w.T[h].sum(-1))

    steps = []
    check(fn, randn(1, 2, 8, 4), randn(3, 2), run=evaluated(fn, steps))
    assert not reasons(steps)


def test_the_printed_step_shows_blocks_and_mods():
    q, slope, steps = randn(1, 2, 8, 4, grad=False), torch.randn(2), []
    mask = block_mask(causal, q, q, 4)
    mod = lambda s, b, h, i, j: s + slope[h] * (j - i)
    evaluated(lambda q: flex_attention(q, q, q, mod, mask), steps)(q)
    (step,) = (step for step in steps if isinstance(step, Attention))
    text = format_step(step)
    assert "blocks 4 x 4" in text and "q_idx - kv_idx" in text
    assert not step.score.having("check"), "an index that is always in range needs no check"
    assert step.logsumexp is None


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(1)
def test_create_block_mask_stores_nothing_of_length_squared(dynamic):
    length, largest = 1000, []

    def plan(module, _):
        program = compile_graph(module, Options()).program
        largest.extend(program.estimate(b.numel) for step in program.steps for b in step.writes)
        return make_boxed_func(module)

    def make(document):
        mod = lambda b, h, i, j: (document[b, i] == document[b, j]) & (i >= j)
        return create_block_mask(mod, 2, None, document.size(1), document.size(1), "cpu")

    backend = aot_autograd(fw_compiler=plan, decompositions=decompositions())
    torch.compile(make, backend=backend, fullgraph=True, dynamic=dynamic)(torch.zeros(2, length))
    assert max(largest) < length * length / 32
