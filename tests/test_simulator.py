"""The simulator runs right kernels as a GPU does, and names the fault in each wrong one."""

import types

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language

from subgraph_lower.runtime.triton.compile import pointer_type, target_of  # noqa: E402
from subgraph_lower.testing.simulator import grid  # noqa: E402
from subgraph_lower.testing.simulator.launcher import extent, marked_unwritten  # noqa: E402


def compiled(kernel, *tensors, chip="sm_80", warps=4, stages=1, **constants):
    """Every pointer is promised to be aligned."""
    kinds = [pointer_type(x.dtype) for x in tensors] + ["constexpr"] * len(constants)
    hints = {(n,): [["tt.divisibility", 16]] for n in range(len(tensors))}
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds)), constants, hints)
    return triton.compile(
        source,
        target_of(chip),
        {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False},
    )


def run(binary, *tensors, programs=1, orders=grid.ORDERS):
    extents = [extent(f"tensor {n}", x, True) for n, x in enumerate(tensors)]
    addresses = [x.data_ptr() for x in tensors]
    grid.Kernel(binary, __file__).launch(programs, addresses, extents, orders)


def simulate(kernel, *tensors, programs=1, orders=grid.ORDERS, **options):
    run(compiled(kernel, *tensors, **options), *tensors, programs=programs, orders=orders)


def edited(binary, old, new):
    assert old in binary.asm["ptx"]
    asm = {"ptx": binary.asm["ptx"].replace(old, new)}
    return types.SimpleNamespace(asm=asm, metadata=binary.metadata)


@triton.jit
def mirror(x, y, WAITS: tl.constexpr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(x + i, i)
    if WAITS:
        tl.debug_barrier()
    tl.store(y + i, tl.load(x + SIZE - 1 - i))


@pytest.mark.parametrize("warps", [1, 4])
@pytest.mark.parametrize("order", grid.ORDERS, ids=lambda order: order.name)
def test_a_load_of_another_threads_store_needs_a_barrier_in_every_order(order, warps):
    x, y, size = torch.zeros(32 * warps), torch.zeros(32 * warps), 32 * warps
    simulate(mirror, x, y, orders=[order], warps=warps, WAITS=True, SIZE=size)
    assert y.equal(torch.arange(size).flip(0))
    with pytest.raises(AssertionError, match="The kernel mirror has a race on tensor 0") as caught:
        simulate(mirror, x, y, orders=[order], warps=warps, WAITS=False, SIZE=size)
    assert "tl.store(x + i, i)" in str(caught.value) and "tl.load(x + SIZE" in str(caught.value)


def test_orders_that_disagree_are_a_race_too(monkeypatch):
    monkeypatch.setattr("subgraph_lower.testing.simulator.races.History.conflict", lambda *_: None)
    with pytest.raises(AssertionError, match="other values in tensor 1 with high warps"):
        simulate(mirror, torch.zeros(128), torch.zeros(128), WAITS=False, SIZE=128)


@triton.jit
def rotate_in_place(x):
    i = tl.arange(0, 128)
    tl.store(x + i, tl.load(x + (i + 1) % 128))


@triton.jit
def pass_to_next_program(x):
    tl.store(x + tl.program_id(0) + 1, 1.0)
    tl.debug_barrier()
    tl.store(x + 64 + tl.program_id(0), tl.load(x + tl.program_id(0)))


@triton.jit
def store_own_number(x):
    tl.store(x, tl.program_id(0))


@triton.jit
def count_and_look(x):
    i = tl.arange(0, 128)
    tl.atomic_add(x + i % 2, 1.0, sem="relaxed")
    tl.store(x + 128 + i, tl.load(x + i // 64))


@pytest.mark.parametrize("order", grid.ORDERS, ids=lambda order: order.name)
@pytest.mark.parametrize(
    "kernel, programs, words",
    [
        (rotate_in_place, 1, "the store by thread .* after the load by thread"),
        (pass_to_next_program, 2, "of program (0.* of program 1|1.* of program 0)"),
        (store_own_number, 2, "different values|the store by .* after the store"),
        (count_and_look, 1, "the load by .* after the atomic update"),
    ],
)
def test_each_kind_of_race(kernel, programs, words, order):
    with pytest.raises(AssertionError, match=f"a race on tensor 0: .*({words})"):
        simulate(kernel, torch.full((256,), 9.0), programs=programs, orders=[order])


@triton.jit
def fill_and_count(flag, counts, tickets):
    i = tl.arange(0, 128)
    tl.store(flag + i % 2, 7.0)
    ticket = tl.atomic_add(counts + i % 2, 1, sem="relaxed")
    tl.store(tickets + tl.program_id(0) * 128 + i, ticket)


def test_equal_stores_and_atomics_do_not_race():
    flag, counts = torch.zeros(2), torch.zeros(2, dtype=torch.int32)
    simulate(fill_and_count, flag, counts, tickets := counts.new_zeros(192, 2), programs=3)
    assert flag.tolist() == [7, 7] and counts.tolist() == [192, 192]
    assert tickets.sort(0).values.T.tolist() == [list(range(192))] * 2


@triton.jit
def copy(x, y):
    i = tl.arange(0, 512)
    tl.store(y + i, tl.load(x + i))


def test_bad_addresses():
    good, binary = torch.zeros(512), compiled(copy, torch.zeros(1), torch.zeros(1))
    with pytest.raises(AssertionError, match="a misaligned access of 16 bytes"):
        run(binary, torch.zeros(513)[1:], good)
    beyond = torch.ones(512)
    with pytest.raises(AssertionError, match="outside every tensor, at byte 2032 of the 2044 of"):
        run(binary, good, beyond[:511])
    assert beyond[511] == 1
    x, y = extent("x", good, False), extent("y", beyond, False)
    with pytest.raises(AssertionError, match="a write to y, which it should only read"):
        grid.Kernel(binary, __file__).launch(1, [x.start, y.start], [x, y])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_a_read_of_unwritten_memory(dtype):
    x, y = marked_unwritten(torch.empty(512, dtype=dtype)), torch.empty(512, dtype=dtype)
    x[:500] = 1
    with pytest.raises(AssertionError, match=f"unwritten memory, at byte {500 * x.itemsize} of"):
        simulate(copy, x, y)
    x[500:] = 1
    simulate(copy, x, marked_unwritten(y))
    assert y.equal(x)


@triton.jit
def either(x, y, out):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.load(tl.where(i % 3 == 0, x, y) + i))


def test_one_load_may_reach_several_tensors():
    x, y, out = torch.randn(128), torch.randn(128), torch.zeros(128)
    simulate(either, x, y, out)
    assert out.equal(torch.where(torch.arange(128) % 3 == 0, x, y))


@triton.jit
def product(a, b, c, STEPS: tl.constexpr, TOTAL: tl.constexpr):
    """Program n sums over n + 1 steps."""
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), TOTAL)
    for k in range(tl.program_id(0) + 1):
        left = tl.load(a + rows * 32 * STEPS + k * 32 + columns)
        total = tl.dot(left, tl.load(b + (k * 32 + rows) * 32 + columns), total, out_dtype=TOTAL)
    tl.store(c + tl.program_id(0) * 1024 + rows * 32 + columns, total)


def product_of(dtype):
    a, b = (torch.randint(-4, 5, shape).to(dtype) for shape in ((32, 160), (160, 32)))
    total = {torch.int8: tl.int32, torch.float64: tl.float64}.get(dtype, tl.float32)
    c = torch.zeros(5, 32, 32, dtype=torch.float64)
    return compiled(product, a, b, c, stages=3, STEPS=5, TOTAL=total), a, b, c


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
def test_pipelined_products_on_tensor_cores(dtype):
    binary, a, b, c = product_of(dtype)
    assert all(word in binary.asm["ptx"] for word in ("mma.sync", "cp.async", "ldmatrix"))
    run(binary, a, b, c, programs=5)
    assert c.equal(torch.stack([a[:, :k].double() @ b[:k].double() for k in range(32, 161, 32)]))


@triton.jit
def wide_product(a, b, c, DEPTH: tl.constexpr, TURNS: tl.constexpr):
    rows, columns, k = tl.arange(0, 128)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, DEPTH)
    left = a + (k[None, :] * 128 + rows if TURNS else rows * DEPTH + k[None, :])
    right = b + (k[:, None] * 32 + columns if TURNS else columns * DEPTH + k[:, None])
    tl.store(c + rows * 32 + columns, tl.dot(tl.load(left), tl.load(right)))


@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize(
    "dtype, depth, warps", [(torch.half, 16, 4), (torch.bfloat16, 64, 8), (torch.float32, 16, 4)]
)
def test_hoppers_products_from_swizzled_shared_memory(dtype, depth, warps, turns):
    a, b = (torch.randint(-4, 5, (n, depth)).to(dtype) for n in (128, 32))
    tensors = *(x.T.contiguous() if turns else x for x in (a, b)), torch.zeros(128, 32)
    binary = compiled(wide_product, *tensors, chip="sm_90", warps=warps, DEPTH=depth, TURNS=turns)
    assert "wgmma" in binary.asm["ptx"]
    run(binary, *tensors)
    assert tensors[2].equal(a.float() @ b.float().T)


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("bar.sync", "// ", "shared memory"),
        ("cp.async.wait_group", "// ", "unwritten memory, at byte .* of shared memory"),
        (
            "bar.sync",
            "mov.u32 %t1, %tid.x; setp.eq.u32 %t2, %t1, 5; @%t2 ret; bar.sync",
            "only some",
        ),
    ],
)
def test_faults_in_shared_memory_and_barriers(old, new, words):
    binary, *tensors = product_of(torch.float16)
    with pytest.raises(AssertionError, match=words):
        run(edited(binary, old, new), *tensors, programs=5)


@pytest.mark.parametrize(
    "new", ["frob.b32 %r1, %r1;", "add.sat.s32 %r1, %r1, 1;", "mov.u32 %r1, %smid;"]
)
def test_an_unknown_instruction_is_an_error_even_where_nothing_reaches_it(new):
    x = torch.zeros(512)
    with pytest.raises(
        NotImplementedError, match=f"lacks an instruction of the kernel copy(.|\n)*{new[:-1]}"
    ):
        run(edited(compiled(copy, x, x), "ret;", f"ret; {new}"), x, x.clone())
