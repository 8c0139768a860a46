"""Our own matrix products, on whichever processor this is."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import subgraph_lower
from subgraph_lower import host_machine
from subgraph_lower.testing import check

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-13, torch.bfloat16: 1e-2, torch.float16: 2e-3}
SIZES = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 64, 100, 193, 401, 795]
LONG = [(1, 5000, 70), (3, 40, 5000), (5000, 2, 33), (7, 20, 3000)]


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "own")


def in_any_layout(choose, dtype, *shape):
    *batch, rows, columns = shape
    normal = lambda *sizes: torch.randn(*batch, *sizes).to(dtype)
    layouts = [
        lambda: normal(rows, columns),
        lambda: normal(columns, rows).mT,
        lambda: normal(rows, 2 * columns)[..., ::2],
        lambda: normal(1, columns).expand(shape),
    ]
    return choose(layouts)()


def check_products(dtype, count, shapes=()):
    choose, operands = random.Random(dtype.itemsize).choice, []
    for m, n, k in [*shapes, *([choose(SIZES) for _ in range(3)] for _ in range(count))]:
        batch = choose([(), (), (3,)])
        a, b = (in_any_layout(choose, dtype, *batch, *each) for each in [(m, k), (k, n)])
        operands.append((torch.randn(choose([(n,), (m, 1), (), (m, n)])).to(dtype), a, b))
    scaled = lambda c, a, b: (torch.addmm if a.dim() == 2 else torch.baddbmm)(
        c, a, b, alpha=0.5, beta=2
    )
    compiled = torch.compile(
        lambda each: [scaled(*x) for x in each], backend="subgraph_lower", dynamic=False
    )
    for got, (bias, a, b) in zip(compiled(operands), operands):
        want = scaled(bias.double(), a.double(), b.double())
        error = (got - want).abs().max() / max(want.abs().max(), a.size(-1) ** 0.5)
        assert error < TOLERANCE[dtype], (a.shape, b.shape, a.stride(), b.stride(), bias.shape)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.sampled(3, always=["torch.float32", "torch.bfloat16"])
def test_any_sizes_strides_and_bias(dtype):
    check_products(dtype, 8, LONG if dtype == torch.float32 else ())


@pytest.mark.parametrize("machine", ["avx2", "avx512", "neon"])
def test_a_chain_of_narrow_layers_is_one_nest_of_register_tiles(machine):
    chain = lambda x, a, b: ((x @ a).tanh() @ b).softmax(1)
    args = torch.randn(401, 20), torch.randn(20, 50), torch.randn(50, 37)
    graph = subgraph_lower.lower(chain, *args, machine=machine)
    assert "_jam" in graph.kernels[-1].plan and "mm: f32[401" not in graph.ir()
    torch.testing.assert_close(graph.evaluate(*args), chain(*args), rtol=1e-4, atol=1e-4)


def test_packed_weights_lie_in_the_order_of_the_sum():
    layer = torch.nn.Conv2d(64, 64, 3, 2, padding=1, bias=False).requires_grad_(False)
    graph = subgraph_lower.lower(layer, torch.randn(1, 64, 28, 28), freezing=True, machine="avx2")
    source = "\n".join(kernel.source for kernel in graph.kernels)
    channels = re.search(
        r"for \(i64 (i\d) = 0; \1 < 64; \+\+\1\) {\n\s*(?://.*\n\s*)?(.*load<16>.*)", source
    )
    assert "_packed" in channels[2] and f" 16*{channels[1]}" in channels[2]


@pytest.mark.parametrize("machine", ["avx2", "sapphire-rapids"])
@pytest.mark.parametrize("settings", [{"stride": 2}, {"groups": 2}])
def test_a_transposed_result_does_not_cut_a_register_tile(machine, settings):
    layer, x = (
        torch.nn.Conv2d(64, 64, 3, **settings).requires_grad_(False),
        torch.randn(1, 64, 34, 34),
    )
    graph = subgraph_lower.lower(layer, x, freezing=True, machine=machine)
    torch.testing.assert_close(graph.evaluate(x), layer(x), rtol=1e-4, atol=1e-4)


def test_channels_stay_last_between_frozen_convolutions():
    layers = torch.nn.ModuleList(torch.nn.Conv2d(24, 24, n, padding=n // 2) for n in (3, 1, 3))

    def blocks(x):
        for layer in layers:
            x = x + layer(x).relu()
        return x.mean((2, 3))

    with torch.no_grad():
        graph = check(blocks, torch.randn(1, 24, 9, 11), freezing=True, fallbacks=0, rtol=1e-4)
    assert (
        ": f32[1, 24, 9, 11]" not in graph.ir().partition("\n  buffer")[2].partition("program")[0]
    )


def test_an_inverted_bottleneck_stores_its_wide_middle_once():
    conv = lambda *sizes, **more: torch.nn.Sequential(
        torch.nn.Conv2d(*sizes, **more), torch.nn.ReLU()
    )
    block = torch.nn.Sequential(
        conv(16, 96, 1), conv(96, 96, 5, padding=2, groups=96), conv(96, 16, 1)
    )
    x = torch.randn(1, 16, 56, 56)
    graph = subgraph_lower.lower(block.requires_grad_(False), x, freezing=True, machine="avx512")
    assert re.findall(r"\n  buffer \w+: f32\[1, (\d+), \d+, 96\]", graph.ir("fuse")) == ["60"]
    # The depthwise sum takes several pixels at once, which share their loads.
    assert re.search(r"< 5, unrolled\n.*_jam.*unrolled", "".join(k.plan for k in graph.kernels))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(3)
def test_drawn_chains_of_convolutions(seed, monkeypatch):
    """With a cache so small that these images count as large."""
    processor = host_machine.processor()._replace(caches=(2**15, 2**13, 2**25))
    monkeypatch.setattr(host_machine, "processor", lambda: processor)
    choose = random.Random(seed).choice
    rank, thin, wide = choose([1, 2, 2]), choose([1, 3, 9]), choose([5, 24, 40])
    conv, taps = getattr(torch.nn, f"Conv{rank}d"), choose([3, 4, 5, 7]) * (3 - rank) ** 2
    window = taps, choose([1, 1, 2]), choose([1, 2, 3]), choose([1, 1, 2]), choose([1, wide, wide])
    first, middle, last = (
        conv(thin, wide, choose([1, 3])),
        conv(wide, wide, *window),
        conv(wide, 7, 1),
    )
    gate = choose([lambda x: x, lambda x: x * x.mean(-1, keepdim=True).sigmoid()])
    block = lambda x: last(gate(middle(first(x).sigmoid()).tanh()))
    x = torch.randn(
        choose([1, 3]), thin, *(choose([15, 22]) * (3 - rank) ** 3 for _ in range(rank))
    )
    is_frozen, dynamic = seed % 3 != 2, seed % 4 == 3
    with torch.set_grad_enabled(not is_frozen):
        check(block, x, freezing=is_frozen, dynamic=dynamic, fallbacks=0, rtol=1e-4, atol=1e-4)


def test_a_pool_wider_than_its_image_reads_only_the_image():
    pool = lambda x: [f(x, 1280, ceil_mode=True) for f in (F.avg_pool2d, F.max_pool2d)]
    graph = check(pool, torch.randn(2, 20, 7, 6, requires_grad=True), fallbacks=0)
    assert "1280" not in "".join(kernel.plan for kernel in graph.kernels)


@pytest.mark.parametrize(
    ("machine", "rows", "dtype", "options", "why"),
    [
        ("avx2", 300, torch.float32, {}, None),
        ("avx512", 300, torch.float32, {}, "near the processor's peak"),
        ("avx512", 300, torch.float32, {"freezing": True}, None),
        ("avx512", 20, torch.float32, {}, None),
        ("avx512", 300, torch.float32, {"matmul": "own"}, None),
        ("avx2", 300, torch.float32, {"matmul": "aten"}, "matmul='aten'"),
        ("avx2", 2, torch.float32, {}, "too small"),
        ("sapphire-rapids", 300, torch.bfloat16, {}, "instructions for this dtype"),
        ("sapphire-rapids", 300, torch.bfloat16, {"freezing": True}, None),
        ("zen4", 300, torch.bfloat16, {"freezing": True}, "instructions for this dtype"),
        ("h100", 300, torch.float32, {}, "matrix units"),
    ],
)
def test_the_machine_says_when_the_library_runs(monkeypatch, machine, rows, dtype, options, why):
    monkeypatch.delenv("SUBGRAPH_LOWER_MATMUL")
    layer = torch.nn.Linear(512, 512, bias=False, dtype=dtype).requires_grad_(False)
    x = torch.zeros(rows, 512, dtype=dtype)
    graph = subgraph_lower.lower(lambda x: layer(x).relu(), x, machine=machine, **options)
    assert [why in each.reason for each in graph.fallbacks] == [True] * bool(why)


def test_what_fusion_saves_decides_for_the_loops(monkeypatch):
    monkeypatch.delenv("SUBGRAPH_LOWER_MATMUL")
    args = torch.randn(4000, 160), torch.randn(160, 1024)
    nearest = subgraph_lower.lower(lambda x, w: (x @ w).amin(1), *args, machine="avx512")
    kept = subgraph_lower.lower(lambda x, w: x @ w, *args, machine="avx512")
    assert (len(nearest.fallbacks), len(kept.fallbacks)) == (0, 1)
    torch.testing.assert_close(kept.evaluate(*args), args[0] @ args[1])


def test_a_product_of_two_activations_is_not_priced_as_frozen(monkeypatch):
    monkeypatch.delenv("SUBGRAPH_LOWER_MATMUL")
    layer, x = torch.nn.Linear(512, 512).requires_grad_(False), torch.randn(512, 512)
    graph = subgraph_lower.lower(lambda x: layer(x) @ x, x, machine="avx512", freezing=True)
    assert [each.operator for each in graph.fallbacks] == ["aten.mm.default"]


def operators_run_by(function, *args):
    function(*args)
    with torch.profiler.profile() as profile:
        function(*args)
    return {event.name for event in profile.events()}


def test_a_layer_trains_without_atens_products():
    layer, x = torch.nn.Linear(70, 50), torch.randn(3, 11, 70, requires_grad=True)
    compiled = torch.compile(layer, backend="subgraph_lower", dynamic=True)
    step = lambda run: torch.autograd.grad(run(x).square().sum(), [x, *layer.parameters()])
    torch.testing.assert_close(step(compiled), step(layer), rtol=1e-4, atol=1e-4)
    ran = operators_run_by(step, compiled)
    assert ran.isdisjoint({"aten::mm", "aten::addmm"})


@pytest.mark.parametrize("variable, options", [("aten", {}), ("own", {"fallback_ops": ["mm"]})])
def test_a_product_can_be_left_to_aten(monkeypatch, variable, options):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", variable)
    compiled = torch.compile(lambda a: a @ a, backend="subgraph_lower", options=options)
    assert "aten::mm" in operators_run_by(compiled, torch.randn(100, 100))


def test_a_misspelt_choice_is_refused(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "mine")
    with pytest.raises(ValueError, match="auto, own, aten"):
        subgraph_lower.lower(lambda a: a @ a, torch.randn(9, 9))


def test_edge_values_are_eagers():
    def products(bias, a, b):
        empty = a[:, :0] @ b[:0]
        return a @ b, torch.addmm(bias, a, b, beta=0), torch.addmm(b[0], a, b, alpha=0), empty

    a, b = torch.randn(13, 21), torch.randn(21, 19)
    a[2, 3], a[4, 20], b[5, 18] = torch.inf, torch.nan, -torch.inf
    args = torch.full((19,), torch.nan), a, b
    compiled = torch.compile(products, backend="subgraph_lower")
    torch.testing.assert_close(compiled(*args), products(*args), equal_nan=True)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("pixels", [(40,), (6, 7), (2, 4, 5)])
def test_a_convolution_of_single_pixels_is_a_product(pixels, bias, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "aten")
    layer = getattr(torch.nn, f"Conv{len(pixels)}d")(5, 9, 1, bias=bias)
    graph = check(lambda x: layer(x).relu_(), torch.randn(3, 5, *pixels, requires_grad=True))
    assert ["bmm" in each.operator for each in graph.fallbacks] == [True]


@pytest.mark.parametrize("last", ["input", "weight"])
def test_a_convolution_keeps_channels_last(last):
    operands = {"input": torch.randn(2, 5, 6, 7), "weight": torch.randn(9, 5, 1, 1)}
    operands[last] = operands[last].to(memory_format=torch.channels_last)
    compiled = torch.compile(lambda x, w: F.conv2d(x, w), backend="subgraph_lower")
    got, want = compiled(*operands.values()), F.conv2d(*operands.values())
    torch.testing.assert_close(got, want, check_stride=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_batch_that_shares_its_matrix_is_one_product(dynamic, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_MATMUL", "aten")
    linear = lambda x, weight: F.linear(x.transpose(0, 1), weight).relu_()
    x = torch.randn(4, 30, 20, requires_grad=True)
    graph = check(linear, x, torch.randn(9, 20), dynamic=dynamic)
    assert [each.operator for each in graph.fallbacks] == ["aten.mm.default"]
