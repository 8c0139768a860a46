"""The Triton attention kernels: their values, on a GPU or interpreted, and their binaries."""

import contextlib
import re

import pytest
import torch
from attention_support import OnEveryTarget, block_mask, causal, check, compiled, dense, qkv, randn
from torch.nn.attention.flex_attention import BlockMask
from triton_support import DEVICE

import subgraph_lower
from subgraph_lower.frontend.operators.flex_attention import flex_attention
from subgraph_lower.runtime.triton import compile as triton_compile
from subgraph_lower.runtime.triton import launch as triton_launch
from subgraph_lower.runtime.triton import variants as triton_variants

TENSOR_CORES = {"sm_80": "mma.sync", "sm_90": "wgmma", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


@pytest.fixture(autouse=True)
def default_device():
    with DEVICE if DEVICE.type == "cuda" else contextlib.nullcontext():
        yield
    subgraph_lower.check_faults()


def in_triton(fn, mode="default", **options):
    function = compiled(fn, options={"target": "triton", "mode": mode}, **options)

    def run(*args):
        results = function(*args)
        subgraph_lower.check_faults()
        return results

    return run


def attention_kernels(graph):
    graphs = filter(None, (graph, graph.backward))
    return [k for each in graphs for k in each.kernels if "attention import tiles" in k.source]


def lowered(fn, *args, **options):
    return attention_kernels(subgraph_lower.lower(fn, *args, target="triton", **options))


def launches(kernel):
    return re.findall(r"def attention_(\w+)", kernel.source)


class TestTriton(OnEveryTarget):
    compiled = staticmethod(in_triton)


@pytest.mark.slow
def test_one_module_serves_any_lengths_and_batches():
    """Ragged ends, odd blocks, groups, a broadcast key, holes, empty rows and learned captures."""

    def fn(attend, q, k, v, slope, table, mask):
        mod = lambda s, b, h, i, j: s + slope[h] * (j - i) / 64 + table[(i - j) % 11]
        return attend(q, k, v, mod, mask, enable_gqa=True, return_lse=True)

    run = in_triton(fn, dynamic=True)
    for batches, queries, keys in [(3, 33, 130), (2, 45, 70)]:
        q, k, v = randn(batches, 2, queries, 13), randn(1, 1, keys, 13), randn(1, 1, keys, 21)
        reach = torch.randint(5, 120, (5, 2))
        near = lambda b, h, i, j, r=reach: ((i - j).abs() < r[b, h]) & (j // 56 != 1) & (i > 2)
        mask = block_mask(near, q, k, (28, 56), each=True)
        check(fn, q, k, v, randn(2), randn(11), mask, run=run)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes_strides_and_blocks_of_several_tiles(dtype, monkeypatch):
    def fn(attend, packed, v, bias, gain):
        q, k = packed.permute(2, 0, 3, 1, 4)
        mod = lambda s, b, h, i, j: s * gain[i] + bias[j]
        return attend(q, k, v.mT, mod, mask, scale=0.3)

    monkeypatch.setattr(triton_variants, "_NARROW_REACH", 0)  # so that indices have 64 bits
    packed, v = randn(1, 100, 2, 1, 24, dtype=dtype), randn(1, 1, 10, 100, dtype=dtype)
    mask = block_mask(causal, v.mT, v.mT, 48)
    # The bias would wipe out the scores if they were rounded to bfloat16.
    bias = (500 + torch.randn(100)).to(torch.promote_types(dtype, torch.float32)).requires_grad_()
    check(fn, packed, v, bias, randn(100, dtype=dtype), run=in_triton(fn))


def test_few_queries_share_a_tile_with_their_group():
    def fn(attend, q, k, v, slope):
        mod = lambda s, b, h, i, j: s + slope[h] * (j - i) / 16
        return attend(q, k, v, mod, mask, enable_gqa=True)

    q, k, v = randn(1, 6, 7, 16), randn(1, 2, 40, 16), randn(1, 2, 40, 16)
    mask = block_mask(lambda b, h, i, j: j <= 5 * i, q, k, (4, 16))
    check(fn, q, k, v, randn(6), run=in_triton(fn))


def test_a_gradient_through_the_logsumexp_alone_with_a_negative_scale():
    fn = lambda attend, q, k, v: attend(q, k, v, scale=-0.5, return_lse=True)[1]
    check(fn, *qkv(1, 1, 32, 16), run=in_triton(fn))


def test_decoding_splits_a_long_cache():
    def fn(attend, q, k, v, mask):
        return attend(q, k, v, None, mask, enable_gqa=True, return_lse=True)

    options = {"dtype": torch.float16, "grad": False}
    q, k, v = randn(2, 3, 1, 44, **options), *qkv(2, 1, 650, 44, **options)[:2]
    run = in_triton(fn)
    with subgraph_lower.capture() as graphs:
        for filled in map(torch.tensor, (0, 1, 300, 650)):
            mask = block_mask(lambda b, h, i, j, filled=filled: j < filled, q, k)
            check(fn, q, k, v, mask, run=run)
    (kernel,) = attention_kernels(*graphs)
    assert launches(kernel) == ["without_repeats", "forward_part", "merge"]
    assert "mma.sync" in kernel.compile_for("sm_90").assembly


def test_decoding_with_symbolic_heads_and_a_growing_cache():
    def fn(attend, q, k, v):
        return attend(q, k, v, lambda s, b, h, i, j: s * (h + 1), enable_gqa=True)

    run = in_triton(fn, dynamic=True, mode="max-autotune")
    for heads, keys in [(6, 20), (4, 400)]:
        check(fn, randn(1, heads, 1, 8, grad=False), *qkv(1, 2, keys, 8, grad=False)[:2], run=run)


def test_hand_built_lists_are_followed_and_checked():
    def lists(counts, indices):
        mask = BlockMask.from_kv_blocks(torch.ones(2).int(), torch.eye(2).int(), BLOCK_SIZE=16)
        mask.kv_num_blocks[:], mask.kv_indices[:] = torch.tensor(counts), torch.tensor(indices)
        return mask

    fn = lambda q, mask: flex_attention(q, q, q, None, mask)
    q, run = randn(1, 1, 32, 8), in_triton(fn)
    crossed = block_mask(lambda b, h, i, j: i // 16 != j // 16, q, q)
    got, want = run(q, lists([1, 1], [[1, 9], [0, 9]])), dense(q, q, q, None, crossed)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (got, want)))
    for counts, first in [([1, 1], 2), ([1, 1], -1), ([3, 1], 0), ([-1, 1], 0)]:
        with pytest.raises(IndexError):
            run(q, lists(counts, [[first, 0], [0, 0]]))


@pytest.mark.parametrize("seed", range(2))
def test_a_block_that_is_listed_again_counts_once(seed):
    """In either list, or in both, where it is full."""
    drawn = torch.Generator().manual_seed(seed)
    draw = lambda high, *sizes: torch.randint(high, sizes, generator=drawn, device="cpu").int()
    lists = [each.to(DEVICE) for _ in range(2) for each in (draw(4, 1, 2, 3), draw(3, 1, 2, 3, 3))]
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=16, mask_mod=causal)
    partial, full = (
        ((indices[..., None] == torch.arange(3)) & (torch.arange(3) < counts[..., None])[..., None])
        .any(-2)
        .repeat_interleave(16, -1)
        .repeat_interleave(16, -2)
        for counts, indices in (lists[:2], lists[2:])
    )
    q, keeps = randn(1, 2, 48, 8), full | partial.tril()
    got = in_triton(lambda q: flex_attention(q, q, q, None, mask))(q)
    want = torch.nn.functional.scaled_dot_product_attention(q, q, q, keeps)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(x.square().sum(), q) for x in (got, want))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_card_without_matrix_units_gets_small_tiles_and_the_librarys_products():
    q, k, v = qkv(2, 8, 512, 64, dtype=torch.float16, grad=False)
    (kernel,) = subgraph_lower.lower(flex_attention, q, k, v, machine="t4").kernels
    assert kernel.compile_for("sm_75").spills == 0
    written = lambda q, k, v: (q @ k.mT).softmax(-1) @ v
    lower = lambda machine: subgraph_lower.lower(written, q, k, v, machine=machine)
    assert [len(lower(machine).fallbacks) for machine in ("t4", "a100")] == [2, 0]


def test_decoding_is_split_to_fill_the_chip_that_it_is_for():
    q, cache = randn(4, 8, 1, 64, grad=False), randn(4, 8, 8192, 64, grad=False)
    for machine, splits in ("a100", 2 * 108 // 32), ("mi300x", 2 * 304 // 32):
        (kernel,) = subgraph_lower.lower(flex_attention, q, cache, cache, machine=machine).kernels
        assert f"splits={splits}," in kernel.source


@pytest.mark.slow
def test_more_blocks_than_one_tile_of_the_lists_holds():
    fn = lambda attend, q, k, v: attend(q, k, v, None, mask)
    q, k, v = qkv(1, 1, 35, 4)
    mask = block_mask(lambda b, h, i, j: (j == 34 - i) | (i == 33), q, k, 1)
    check(fn, q, k, v, run=in_triton(fn))


def test_repeated_layers_have_one_text():
    layer = lambda x: flex_attention(x, x, x)
    first, second = lowered(lambda x: layer(layer(x)), randn(1, 2, 64, 16, grad=False))
    assert first.source == second.source


def test_indices_widen_for_a_slice_of_a_cache_whose_size_the_kernel_is_not_given(monkeypatch):
    q, cache = randn(2, 1, 5, 16, grad=False), randn(7, 1, 90, 16, grad=False)
    variants = []

    def spy(*args):
        variants.append(triton_variants.variant_for(*args))
        return variants[-1]

    monkeypatch.setattr(triton_launch, "variant_for", spy)
    monkeypatch.setattr(triton_variants, "_NARROW_REACH", cache[:2].numel() - 1)
    fn = lambda attend, q, cache: attend(q, cache[:2], cache[:2])
    check(fn, q, cache, run=in_triton(fn, dynamic=True))
    assert variants[0].is_wide


def test_float32_products_follow_the_matmul_precision():
    source = lambda: lowered(flex_attention, *qkv(1, 1, 16, 16, grad=False))[0].source
    assert "precision='bf16x6'" in source()
    torch.set_float32_matmul_precision("high")
    try:
        assert "precision=None" in source()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_float64_compiles_with_a_narrow_capture():
    q, keeps = randn(1, 1, 16, 16, dtype=torch.float64, grad=False), torch.ones(16).bool()
    mask = block_mask(lambda b, h, i, j: keeps[j], q, q)
    (kernel,) = lowered(lambda q: flex_attention(q, q, q, None, mask), q)
    assert ".f64.f64" in kernel.compile_for("sm_90").assembly


def windowed(dtype, grad):
    q, k, v = qkv(2, 16, 1024, 64, dtype=dtype, grad=grad)
    mask = block_mask(lambda b, h, i, j: (i >= j) & (i - j < 256), q, k)

    def fn(q, k, v, slope):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slope[h] * (j - i), mask)

    return lowered(fn, q, k, v, randn(16, grad=grad))


def assert_is_fast(function, architecture):
    assert TENSOR_CORES[architecture] in function.assembly
    assert function.shared_memory <= triton_compile.SHARED_KIB[architecture] << 10
    assert re.search(r"cp\.async\.cg|ld\.global[.\w]*\.v4|_load_dwordx4", function.assembly)


def test_a_plain_forward_pass_does_not_spill_and_keeps_no_denormal_weights():
    q, k, v = qkv(2, 16, 1024, 64, dtype=torch.bfloat16, grad=False)
    mask = block_mask(causal, q, k)
    (kernel,) = lowered(lambda q, k, v: flex_attention(q, k, v, None, mask), q, k, v)
    built = kernel.compile_for("sm_90")
    assert built.spills == 0
    assert set(re.findall(r"ex2\.[\w.]+", built.assembly)) == {"ex2.approx.ftz.f32"}


def test_training_compiles_for_sm_90_without_spills():
    kernels = windowed(torch.bfloat16, grad=True)
    functions = {f.name: f for k in kernels for f in k.compile_for("sm_90").functions}
    for name in ("forward", "query_gradients", "key_gradients"):
        assert_is_fast(functions[f"attention_{name}"], "sm_90")
    assert not any(function.spills for function in functions.values())
    uses_atomics = lambda f: re.search(r"\b(atom|red)\.global", f.assembly)
    assert [n for n, f in functions.items() if uses_atomics(f)] == ["attention_query_gradients"]


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("sm_80", torch.float32), ("sm_100", torch.bfloat16), ("gfx942", torch.float16)],
)
@pytest.mark.sampled(1)
def test_other_chips_use_their_tensor_cores(architecture, dtype):
    (kernel,) = windowed(dtype, grad=False)
    assert_is_fast(kernel.compile_for(architecture).functions[-1], architecture)
