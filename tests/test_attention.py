"""The fused attention kernels, against a dense float64 reference."""

import random

import pytest
import torch
from attention_support import (
    OnEveryTarget,
    block_mask,
    causal,
    check,
    compiled,
    dense,
    qkv,
    randn,
    values_and_gradients,
)
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from subgraph_lower.frontend.operators.flex_attention import flex_attention


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_one_kernel_serves_any_lengths_batches_and_threads():
    """Ragged ends, odd blocks, groups, a broadcast key, holes, empty rows and learned captures."""

    def fn(attend, q, k, v, slope, table, mask):
        mod = lambda s, b, h, i, j: s + slope[h] * (j - i) / 64 + table[(i - j) % 11]
        return attend(q, k, v, mod, mask, enable_gqa=True, return_lse=True)

    run, rng = compiled(fn, dynamic=True), random.Random(0)
    for queries, keys in [(150, 333), (301, 90), (65, 700), (97, 97 + 48)]:
        batches, reach = rng.randint(2, 3) + 2 * (keys > 400), torch.randint(5, 300, (8, 6))
        q, k, v = randn(batches, 6, queries, 13), randn(1, 2, keys, 13), randn(1, 2, keys, 21)
        near = lambda b, h, i, j, r=reach: ((i - j).abs() < r[b, h]) & (j // 40 != 1) & (i > 2)
        mask = block_mask(near, q, k, (24, 40), each=True)
        torch.set_num_threads(rng.choice([1, 3, 5]))
        check(fn, q, k, v, randn(6), randn(11), mask, run=run)


@pytest.mark.slow
def test_results_are_the_same_from_run_to_run():
    def fn(attend, q, k, v, gain, bias):
        return attend(q, k, v, lambda s, b, h, i, j: 2 * torch.tanh(s * gain) + bias[i, j])

    torch.set_num_threads(3)
    args, run = (*qkv(1, 2, 200, 16), randn(), randn(200, 200)), compiled(fn)
    first = check(fn, *args, run=run)
    for _ in range(3):
        again = values_and_gradients(run, flex_attention, args)
        assert all(map(torch.equal, first, again))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes_and_strides(dtype):
    mask = create_block_mask(causal, None, None, 70, 70, "cpu", 32)

    def fn(attend, packed, v, bias):
        q, k = packed.permute(2, 0, 3, 1, 4)
        return attend(q, k, v.mT, lambda s, b, h, i, j: s + bias[j], mask, scale=0.3)

    # The bias would wipe out the scores if they were rounded to bfloat16.
    bias = (500 + torch.randn(70)).to(torch.promote_types(dtype, torch.float32)).requires_grad_()
    check(fn, randn(2, 70, 2, 3, 24, dtype=dtype), randn(2, 3, 10, 70, dtype=dtype), bias)


def test_decoding_splits_a_long_cache_over_threads():
    def fn(attend, q, k, v, mask):
        return attend(q, k, v, None, mask, enable_gqa=True, return_lse=True)

    options = {"dtype": torch.float16, "grad": False}
    q, k, v = randn(1, 6, 1, 44, **options), *qkv(1, 1, 2100, 44, **options)[:2]
    torch.set_num_threads(4)
    run = compiled(fn)
    for filled in map(torch.tensor, (0, 1, 1000, 2100)):
        mask = block_mask(lambda b, h, i, j, filled=filled: j < filled, q, k)
        check(fn, q, k, v, mask, run=run)


def test_hand_built_lists_are_followed_and_checked():
    def lists(counts, indices):
        counts, indices = torch.tensor([[counts]]).int(), torch.tensor([[indices]]).int()
        return BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=20, compute_q_blocks=False)

    q, run = randn(1, 2, 40, 8, grad=False), compiled(lambda q, m: flex_attention(q, q, q, None, m))
    crossed = block_mask(lambda b, h, i, j: i // 20 != j // 20, q, q)
    got = run(q, lists([1, 1], [[1, 9], [0, 9]]))
    torch.testing.assert_close(got, dense(q, q, q, None, crossed))
    for counts, first in [([1, 1], 2), ([1, 1], -1), ([3, 1], 0)]:
        with pytest.raises(IndexError):
            run(q, lists(counts, [[first, 0], [0, 0]]))


@pytest.mark.parametrize("register_bytes", [16, 64])
@pytest.mark.sampled(1)
def test_other_register_widths_with_bfloat16_dot_products(register_bytes, monkeypatch):
    flags = f"-DSL_PORTABLE_BYTES={register_bytes} -DSL_EMULATE_BF16_DOT"
    monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", flags)
    q, k, v = qkv(1, 2, 190, 40, dtype=torch.bfloat16, grad=register_bytes == 16)
    mask = block_mask(lambda b, h, i, j: (i >= j) & (j // 64 != 1), q, k, 96)
    check(lambda attend, q, k, v: attend(q, k, v, None, mask), q, k, v)


class TestCpp(OnEveryTarget):
    compiled = staticmethod(compiled)
