"""Each way of running a nest on the CPU, at sizes that call for it."""

import platform
import re

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from subgraph_lower import associative_scan, lower
from subgraph_lower.machine import Machine
from subgraph_lower.testing import check

randn = torch.randn


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def plan_of(graph):
    return "\n".join(kernel.plan for kernel in graph.kernels)


def rolling_hash(left, right):
    """Exact, and forgets nothing: any carry out of order shows."""
    return left[0] * right[0] % 8191, (left[1] * right[0] + right[1]) % 8191


@pytest.mark.parametrize(
    ("shape", "dim", "expected"),
    [
        ((5, 300, 131), 1, "i2 < 131, "),
        ((301, 2003), 0, "i1_tile < 2003 by"),
        ((40_009,), 0, "for 1 <= part"),
        ((20_011, 9), 0, "for 1 <= part"),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.sampled(8)
def test_scans_keep_their_order(threads, shape, dim, expected, reverse):
    scan = lambda a, b: associative_scan(rolling_hash, (a, b), dim, reverse=reverse)[1]
    operands = torch.randint(1, 8191, (2, *shape), dtype=torch.int32).unbind()
    assert expected in plan_of(check(scan, *operands))


def test_a_contiguous_scan_runs_along_the_lanes(threads):
    assert "i1 < 1003, " in plan_of(check(lambda x: x.cumsum(1), randn(97, 1003)))


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((200_003,), 0),
        ((3, 70_001), 1),
        ((3001, 67), 1),
        ((3001, 67), 0),
        ((9, 20_011), 0),
        ((40_001, 3), 1),
        ((40_001, 3), 0),
        ((17, 33, 301), (0, 2)),
        ((17, 301, 33), 1),
    ],
)
@pytest.mark.sampled(10)
def test_reductions_over_any_axes(threads, shape, dims):
    def reduce(x):
        dim = dims if isinstance(dims, int) else None
        return x.sum(dims), x.amin(dims), x.argmax(dim), x.min(dim or 0).values

    assert ", threads" in plan_of(check(reduce, torch.randint(-99, 99, shape).float()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_float32_sums_do_not_drift(dynamic):
    flat, tall = torch.full((3_000_001,), 0.1), torch.full((300_001, 16), 0.1)
    total = lambda flat, tall: (flat.sum(), tall.sum(0))
    results = torch.compile(total, backend="subgraph_lower", dynamic=dynamic)(flat, tall)
    for result, exact in zip(results, total(flat.double(), tall.double())):
        torch.testing.assert_close(result.double(), exact, rtol=5e-6, atol=0)


def test_operands_that_disagree_on_the_inner_axis_are_tiled(threads):
    plan = plan_of(check(lambda a, b: a + b.t(), randn(301, 517), randn(517, 301)))
    assert "i0_tile" in plan and "i1_tile" in plan


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool], ids=str
)
@pytest.mark.sampled(8, always=["torch.float32", "torch.bfloat16"])
def test_a_transposed_operand_is_transposed_in_registers(threads, dynamic, dtype):
    a, b = (randn(shape).relu().to(dtype) for shape in [(2, 301, 43), (2, 43, 301)])
    graph = check(lambda a, b: (a * b.mT, b * a.mT), a, b, dynamic=dynamic)
    assert "transposed in registers" in plan_of(graph)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_borders_are_cut_off_so_that_rows_need_no_gather(mode):
    program = lambda x: (torch.nn.functional.pad(x, (2, 3, 1, 1), mode), x.roll(5, -1))
    assert "gather" not in check(program, randn(4, 30, 61)).kernels[0].source


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_an_image_of_few_channels_is_read_in_whole_rows_between_its_borders(mode):
    def difference(x):
        x = torch.nn.functional.pad(x, (1, 1, 0, 0), mode)
        return x[..., 2:] - x[..., :-2]

    image = randn(2, 3, 20, 61).contiguous(memory_format=torch.channels_last)
    lengths = re.findall(r"< (\d+), \d+ lanes", plan_of(check(difference, image)))
    assert max(map(int, lengths)) >= 58 * 3


def test_a_last_step_is_not_repeated_where_that_would_update_twice():
    def in_place(x):
        x.add_(1)

    fresh, updating = check(lambda x: x + 1, randn(1003)), check(in_place, randn(1003))
    assert "i0_next" in fresh.kernels[0].source and "i0_next" not in updating.kernels[0].source


@pytest.mark.sampled(1)
def test_many_independent_nests_share_one_parallel_region(threads):
    def step(params, grads):
        torch._foreach_add_(params, grads, alpha=-0.1)
        return torch._foreach_mul(params, params[0].sum())

    lists = [[randn(size) for size in [4000, 7, 3001, 1] * 15] for _ in range(2)]
    assert "side by side" in plan_of(check(step, *lists, kernels=1))


@pytest.mark.parametrize("columns", [1024, 1021])
def test_results_too_large_for_the_cache_bypass_it(threads, columns, monkeypatch):
    monkeypatch.setattr(Machine, "last_cache_bytes", 1 << 20)
    graph = check(lambda x: (x.softmax(1), x.double() + 1, x > 0), randn(300, columns))
    source = graph.kernels[0].source
    assert "prefetch" in source and ("store_streaming" in source) == (
        columns == 1024
    )  # whole lines


def test_a_small_strided_operand_is_packed_once():
    distance = lambda a, b: (a[:, None, 0] - b[:, 0]) * (a[:, None, 2] - b[:, 2])
    source = check(distance, randn(200, 3), randn(301, 3)).kernels[0].source
    assert "load_strided" not in source.split("SL_OUTLINE")[-1]


def test_a_row_too_long_for_the_stack_goes_to_the_heap():
    graph = check(lambda x: x.softmax(1), randn(64, 20_001), nests=1)
    assert "sl::Arena" in graph.kernels[0].source


def test_one_kernel_serves_every_size():
    def program(x):
        return (x - x.mean(1, keepdim=True)).cumsum(0), x.sum(0), x.t().reshape(-1).flip(0)

    compiled = torch.compile(program, backend="subgraph_lower", dynamic=True)
    compiled(randn(5, 7, dtype=torch.float64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in (2, 3), (700, 301), (3, 9001), (9001, 2):
            x = randn(shape, dtype=torch.float64)
            torch.testing.assert_close(compiled(x), program(x))


@pytest.mark.parametrize("size", [5, 100_003])
def test_faults_become_exceptions_and_dead_lanes_raise_none(size):
    look_up = torch.compile(lambda t, i, d: t[i] // d, backend="subgraph_lower")
    table, ones = torch.arange(9), torch.ones(size, dtype=torch.int64)
    bad = ones.clone()
    bad[-1] = 9
    with pytest.raises(IndexError, match="index out of range"):
        look_up(table, bad, ones)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        look_up(table, ones, bad % 9)
    assert torch.equal(look_up(table, ones, ones), ones)


def test_a_block_mask_of_computed_documents_whose_last_block_is_short():
    def blocks(tokens):
        document = (tokens == 0).cumsum(1)
        same = lambda b, h, i, j: document[b, i] == document[b, j]
        mask = create_block_mask(same, 2, None, 160, 160, "cpu")
        return mask.kv_num_blocks, mask.full_kv_num_blocks

    tokens = torch.randint(70, (2, 160))
    fast = torch.compile(blocks, backend="subgraph_lower")
    torch.testing.assert_close(fast(tokens), blocks(tokens))


@pytest.mark.parametrize("width", [9, 17, 24, 25, 31])
def test_a_short_row_is_one_pass_that_touches_nothing_past_its_end(width):
    def fill(out, x):
        out[:, :width] = x[:, :width].softmax(1) + x[:, :width].amax(0)

    x = randn(700, 32)
    x[:, width:] = torch.nan
    check(fill, torch.zeros(700, 32), x)


def test_a_stage_does_not_turn_short_rows_for_the_later_ones_to_turn_back():
    plan = plan_of(lower(lambda x: x.softmax(1), randn(6000, 17), machine="avx2"))
    assert plan.count("i1 < 17, 32 lanes") == 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
@pytest.mark.parametrize("rows", [(300, 200), (200, 300), (7, 768)])
def test_a_tile_of_dot_products_loads_each_operand_once_and_spills_nothing(rows):
    dots = lambda x, w: (x[:, None] * w).sum(-1)
    (kernel,) = lower(dots, *(randn(n, 1000) for n in rows), machine="avx2").kernels
    products = [line for line in kernel.assembly().splitlines() if "vfmadd" in line]
    assert len(products) >= 12 and not any("(" in line for line in products)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 135, 70), torch.float32), ((131, 129), torch.float64), ((1, 250, 77), torch.bfloat16)],
)
def test_a_small_transposition_does_its_arithmetic_in_the_same_pass(shape, dtype):
    scaled = lambda x: (x * 0.5).relu().mT.contiguous()
    x = torch.randn(shape).to(dtype)
    graph = lower(scaled, x)
    assert "transposed in registers" in graph.ir() and "local" not in graph.ir()
    assert torch.equal(graph(x), scaled(x))
