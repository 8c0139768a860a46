"""The pool behind large buffers."""

import io
import multiprocessing
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from subgraph_lower.runtime import memory

MB = 2**20
COUNT = MB // 4


@pytest.fixture(autouse=True)
def empty_pool():
    memory.release()
    yield
    memory.release()


def large(count=COUNT, dtype=torch.float32):
    return memory.empty_large((count,), (1,), dtype, count * dtype.itemsize)


def status_bytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def in_child(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("rows", [0, 3, COUNT])
def test_layout(rows):
    for _ in range(2):
        x = memory.empty((rows, 2), (1, rows), torch.int16, rows * 4)
        assert (x.shape, x.stride(), x.dtype) == ((rows, 2), (1, rows), torch.int16)
        assert x.untyped_storage().nbytes() == rows * 4
        del x
    assert memory.pooled_bytes() == (MB if rows == COUNT else 0)


def test_view_offset_is_relative():
    assert memory.view(torch.arange(10)[2:], (3,), (2,), 1).tolist() == [3, 5, 7]


def test_a_recycled_buffer_is_a_new_ordinary_tensor():
    first = large().fill_(7).requires_grad_()
    first.note = "old"
    address = first.data_ptr()
    del first
    second = large(dtype=torch.int32)
    assert (second.data_ptr(), second.dtype) == (address, torch.int32)
    assert (second._version, second._base, second.requires_grad) == (0, None, False)
    assert not hasattr(second, "note")
    saved = io.BytesIO()
    torch.save(second, saved)
    assert saved.tell() < MB + 4096
    assert second.fill_(3).resize_(2 * COUNT)[:COUNT].eq(3).all()


def test_inference_mode_is_that_of_the_request():
    for enabled in [True, False, True]:
        with torch.inference_mode(enabled):
            assert large().is_inference() == enabled
    assert memory.pooled_bytes() == MB


def saved_for_backward(x):
    weight = torch.ones(COUNT, requires_grad=True)
    loss = (x * weight).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def keep(hold, read=lambda held: held):
    def holder(x):
        held = hold(x)
        return lambda: read(held)

    return holder


HOLDERS = {
    "tensor": keep(lambda x: x),
    "view": keep(lambda x: x[5:]),
    "detached": keep(lambda x: x.detach()),
    "storage": keep(lambda x: x.untyped_storage(), lambda s: torch.empty(0).set_(s)),
    "numpy": keep(lambda x: x.numpy(), torch.from_numpy),
    "dlpack": keep(torch.to_dlpack, torch.from_dlpack),
    "copy on write": keep(torch._lazy_clone),
    "autograd": saved_for_backward,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_held_memory_is_never_overwritten(holder):
    large()
    read = HOLDERS[holder](large().fill_(1))
    for _ in range(3):
        large().fill_(2)
    assert read().eq(1).all()


CHANGES = {
    "grown": lambda x: x.resize_(2 * COUNT),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "shared": lambda x: x.share_memory_(),
    "pinned by numpy": lambda x: x.numpy(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_storage_is_not_handed_out(change):
    CHANGES[change](large())
    storage = large().untyped_storage()
    assert (storage.nbytes(), storage.is_shared(), storage.resizable()) == (MB, False, True)
    assert memory.pooled_bytes() == MB


def test_threads_never_share_a_buffer():
    def work(value):
        for step in range(150):
            x = large(COUNT // 4 + step % 3).fill_(value)
            large(COUNT // 4).fill_(-1)
            assert x.min() == value == x.max()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_fork_while_the_pool_is_locked():
    with memory._pool.lock:
        in_child(large)


def test_a_repeating_program_stops_faulting():
    def step():
        kept = [large(COUNT * n).fill_(0) for n in (40, 3, 40)]
        del kept[0]
        large(COUNT * 36).fill_(0)

    step()
    step()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 16


def test_memory_is_steady_over_changing_sizes():
    sizes = random.Random(0)
    before = status_bytes("VmRSS")
    for _ in range(2000):
        large(sizes.randrange(COUNT // 4, COUNT))[::1024] = 1
        assert memory.pooled_bytes() <= 65 * MB
    assert status_bytes("VmRSS") - before < 128 * MB


def test_idle_blocks_go_before_the_pool_grows():
    for megabytes in (200, 201, 202):
        large(COUNT * megabytes)
        assert memory.pooled_bytes() <= megabytes * MB


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(memory._pool, "limit", 3 * MB)
    held = [large() for _ in range(5)]
    assert len({x.data_ptr() for x in held}) == 5
    assert memory.pooled_bytes() == 3 * MB


def test_long_lived_results_give_up_their_place(monkeypatch):
    monkeypatch.setattr(memory._pool, "limit", 2 * MB)
    held = large(2 * COUNT)
    for _ in range(3000):
        large()
    assert memory.pooled_bytes() == MB < held.nbytes


def test_out_of_memory_is_an_error_and_idle_blocks_are_given_up_first():
    def exhaust():
        large(COUNT * 60)
        bound = status_bytes("VmSize") + 20 * MB
        resource.setrlimit(resource.RLIMIT_AS, (bound, bound))
        large(COUNT * 61)
        with pytest.raises(RuntimeError, match="allocate memory"):
            large(COUNT * 10**6)
        large()

    in_child(exhaust)
