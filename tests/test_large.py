"""Offsets past 2^31, scratch past a stack, memory that runs out, and memory over many calls."""

import mmap
import random
import sys
import threading
from pathlib import Path

import pytest
import torch
from attention_support import dense
from process_support import in_new_process
from random_programs import affine

import subgraph_lower
from subgraph_lower.faults import ScratchExhausted

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's memory")


def compiled(function, **options):
    return torch.compile(function, backend="subgraph_lower", fullgraph=True, **options)


def spread_out(values, strides):
    """A copy with these strides. Only the pages that it touches take memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    pages = mmap.mmap(-1, span * values.itemsize, mmap.MAP_PRIVATE | no_reserve)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    flat = torch.frombuffer(pages, dtype=values.dtype)
    return flat.as_strided(values.shape, strides).detach().copy_(values)


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_past_two_to_the_32(dynamic):
    def function(x, picks):
        column = x[:, 3]  # Its lanes are so far apart that one vector spans 2^31 elements.
        gathered = x[picks, picks % 19]
        return x.sum(0), x.sum(1), x.t().contiguous(), column.cumsum(0), column.exp(), gathered

    values, picks = torch.randn(17, 19), torch.randint(-17, 17, (40,))
    x = spread_out(values, (2**29 + 1, 1))
    got = compiled(function, dynamic=dynamic)(x, picks)
    compiled(lambda x: x.mul_(2).sum(), dynamic=dynamic)(x)
    torch.testing.assert_close((got, x), (function(values, picks), values * 2))


def test_attention_over_rows_that_are_far_apart():
    values = torch.randn(1, 2, 20, 16)
    x = spread_out(values, (0, 16, 2**28, 1))
    got = compiled(lambda x: subgraph_lower.flex_attention(x, x, x))(x)
    torch.testing.assert_close(got, dense(values, values, values))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_more_than_two_to_the_31_elements(dynamic):
    def function(x):
        shifted = x + 1
        return shifted, shifted.sum(), x.argmax(), x.view(2, -1).amax(1)

    count = 2**31 + 1002
    x = torch.zeros(count, dtype=torch.uint8)
    x[5], x[-3] = 4, 9
    shifted, total, where, tops = compiled(function, dynamic=dynamic)(x)
    assert (total.item(), where.item(), tops.tolist()) == (count + 13, count - 3, [4, 9])
    assert torch.equal(shifted.sub_(1), x)


def wide_rows_on_a_small_stack():
    def function(x):
        y = x.sin().softmax(1)
        return y, subgraph_lower.associative_scan(affine, (x.sigmoid(), x), 0)[1], x.var(0)

    cases = [(function, compiled(function), [torch.randn(8, n)]) for n in (12_000, 300_000)]
    attend = subgraph_lower.flex_attention
    cases.append((dense, compiled(attend), [torch.randn(1, 1, 300, 512) for _ in range(3)]))
    results = []
    work = lambda: results.extend(run(*args) for _, run, args in cases)
    work()  # Dynamo needs a deep stack.
    results.clear()
    threading.stack_size(256 << 10)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [eager(*args) for eager, _, args in cases])


@pytest.mark.slow
def test_scratch_does_not_overflow_a_small_stack():
    in_new_process(wide_rows_on_a_small_stack, OMP_STACKSIZE="256K")


def test_a_result_too_large_for_memory_is_an_error():
    function = compiled(lambda x, n: x.sin() + torch.arange(n), dynamic=True)
    x = torch.ones(1)
    function(x, 10)
    with pytest.raises(RuntimeError, match="allocate"):
        function(x, 2**58)
    torch.testing.assert_close(function(x, 7), x.sin() + torch.arange(7))


def test_scratch_too_large_for_memory_is_an_error():
    def normalized_waves(x, n):
        waves = (x[:, None] * torch.arange(n)).sin()
        return (waves - waves.amax(1, keepdim=True)).exp().sum(1)

    function, x = compiled(normalized_waves, dynamic=True), torch.rand(512)
    function(x, 100)
    with pytest.raises(ScratchExhausted, match="not enough memory"):
        function(x, 2**50)
    torch.testing.assert_close(function(x, 7), normalized_waves(x, 7))


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def test_memory_is_steady_over_thousands_of_sizes(request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # On a busy machine, thousands of parallel regions take minutes.
    function = compiled(lambda x: (x * 2).softmax(1) + x.mean(0), dynamic=True)
    sizes, data = random.Random(0), torch.randn(300_000)

    def call(times):
        for _ in range(times):
            rows, columns = sizes.randint(8, 16), sizes.randint(9_000, 18_000)
            function(data[: rows * columns].view(rows, columns).detach())
        return resident_megabytes()

    settled = call(500)
    assert call(2500) < settled + 32  # To leak even a row for each call would take 128 MB.
