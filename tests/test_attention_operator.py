"""`flex_attention` before any kernel: its checks, its eager form and what Dynamo makes of it."""

import pytest
import torch
from attention_support import block_mask, causal, check, dense, qkv, randn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from subgraph_lower.frontend.operators.flex_attention import flex_attention


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


def test_eager_gives_gradients_to_captures_and_through_the_logsumexp():
    q, k, v = randn(2, 4, 21, 8), randn(1, 2, 30, 8), randn(1, 2, 30, 5)
    mask = block_mask(lambda b, h, i, j: (i > j) & (i < 19), q, k, 8)

    def fn(attend, q, k, v, gain, table):
        mod = lambda s, b, h, i, j: s * gain + table[h, i - j]
        return attend(q, k, v, mod, mask, enable_gqa=True, return_lse=True)

    check(fn, q, k, v, randn(), randn(4, 51), run=fn)


def test_eager_differentiates_an_index_into_what_varies():
    def fn(attend, q, k, v, table, gains):
        if attend is flex_attention:
            return attend(q, k, v, lambda s, b, h, i, j: (s * gains)[1] + table[h][j])
        return attend(q, k, v, lambda s, b, h, i, j: s * gains[1] + table[h, j])

    check(fn, *qkv(2, 2, 9, 4), randn(2, 9), randn(2), run=fn)


def test_eager_follows_the_lists_of_a_hand_built_mask():
    q, k, v = qkv(1, 1, 8, 4)
    lists = torch.tensor([1, 1], dtype=torch.int32), torch.tensor([[1, 0], [0, 0]]).int()
    listed = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=4)
    crossed = block_mask(lambda b, h, i, j: i // 4 != j // 4, q, k)
    torch.testing.assert_close(flex_attention(q, k, v, None, listed), dense(q, k, v, None, crossed))


def test_aux_holds_what_was_asked_for():
    q, k, v = qkv(1, 2, 6, 4)
    _, aux = flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, (q @ k.mT / 2).amax(-1))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((2, 5, 4), (2, 5, 4), (2, 5, 4)), r"\[batch, heads, length, dim\].*query is \[2, 5, 4\]"),
        (((1, 2, 5, 4), (1, 2, 5, 3), (1, 2, 5, 3)), r"last dimension.*key is \[1, 2, 5, 3\]"),
        (((1, 2, 5, 4), (1, 2, 5, 4), (1, 2, 6, 4)), r"length.*value is \[1, 2, 6, 4\]"),
        (((3, 2, 5, 4), (2, 2, 5, 4), (2, 2, 5, 4)), "key batch of 1"),
        (((1, 4, 5, 4), (1, 2, 5, 4), (1, 2, 5, 4)), "enable_gqa=True"),
    ],
)
def test_bad_shapes_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        flex_attention(*(torch.zeros(shape) for shape in shapes))


def test_other_bad_arguments_are_named():
    q, k, v = qkv(2, 3, 9, 4)
    with pytest.raises(ValueError, match="multiple of the key heads"):
        flex_attention(q, k[:, :2], v[:, :2], enable_gqa=True)
    with pytest.raises(ValueError, match=r"key is torch\.float64"):
        flex_attention(q, k.double(), v)
    with pytest.raises(ValueError, match="made for 9 queries and 9 keys, but there are 7 queries"):
        flex_attention(q[:, :, :7], k, v, block_mask=block_mask(causal, q, k))
    with pytest.raises(ValueError, match="batch of 2 with 2 heads"):
        flex_attention(q, k, v, block_mask=block_mask(causal, q[:, :2], k, each=True))
    with pytest.raises(TypeError, match="BlockMask"):
        flex_attention(q, k, v, block_mask=torch.ones(9, 9, dtype=torch.bool))
    with pytest.raises(ValueError, match="not both"):
        flex_attention(q, k, v, return_lse=True, return_aux=AuxRequest(lse=True))


def test_a_graph_break_in_a_mod_keeps_the_gradients_of_captures():
    def fn(attend, q, k, v, gain):
        def mod(s, b, h, i, j):
            torch._dynamo.graph_break()
            return s * gain[h]

        return attend(q, k, v, mod)

    check(fn, *qkv(1, 2, 6, 4), randn(2), run=torch.compile(fn, backend="eager"))


def test_a_symbolic_float_in_a_mod_is_explained():
    def fn(q, cap):
        return flex_attention(q, q, q, lambda s, b, h, i, j: s / cap)

    run = torch.compile(fn, backend="eager", fullgraph=True, dynamic=True)
    with pytest.raises(Exception, match="Capture a tensor instead"):
        run(randn(1, 2, 6, 4), 1.5)
