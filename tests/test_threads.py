"""Compiled functions under Python threads, forks, and any number of OpenMP threads."""

import ctypes
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from attention_support import block_mask, causal, compiled, dense
from header_support import INCLUDE
from process_support import in_new_process
from random_programs import LARGE, RandomProgram, affine

import subgraph_lower
from subgraph_lower.runtime.library import load_library
from subgraph_lower.schedule.cpu import plan


def every_way_of_sharing(x):
    """Rows on their own, partial sums for each chunk, and one scan that threads split."""
    flat = x.flatten()
    scanned = subgraph_lower.associative_scan(affine, (flat.sigmoid(), flat), 0)[1]
    return x.softmax(1), x.sin().sum(0), x.t().argmax(), scanned


def rows(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(301, 517, dtype=torch.float64, generator=generator)


def attention_step():
    """A function that checks a training step of one head, which threads must share."""
    q, k, v = (torch.randn(1, 1, 600, 16, requires_grad=True) for _ in range(3))
    mask = block_mask(causal, q, k)
    attend = compiled(subgraph_lower.flex_attention)
    step = lambda f: torch.autograd.grad(f(q, k, v, None, mask).square().sum(), (q, k, v))
    want = step(dense)
    return lambda: torch.testing.assert_close(step(attend), want, rtol=1e-4, atol=1e-4)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_many_threads_call_one_function_and_keep_their_results():
    function, attention = compiled(every_way_of_sharing), attention_step()
    function(rows(0))
    attention()
    together = threading.Barrier(6)

    def work(seed):
        x = rows(seed)
        together.wait()
        attention()
        return [function(x) for _ in range(4)]

    with ThreadPoolExecutor(6) as pool:
        for seed, results in enumerate(list(pool.map(work, range(6)))):
            torch.testing.assert_close(results, [every_way_of_sharing(rows(seed))] * 4)


def test_threads_make_the_first_call_together():
    function = compiled(lambda x: (x.cos() * 3).sum(1))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(function, map(rows, range(4))))
    torch.testing.assert_close(results, [(rows(seed).cos() * 3).sum(1) for seed in range(4)])


def test_a_view_or_a_saved_tensor_outlives_later_calls():
    function = compiled(lambda x: x.exp().tanh())
    x = rows(0).requires_grad_()
    corner = function(x)[:2, :2]
    for seed in range(1, 4):
        function(rows(seed).requires_grad_()).sum().backward()
    want = x.exp().tanh()[:2, :2]
    torch.testing.assert_close(corner, want)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (corner, want)))


@pytest.mark.parametrize("at_compile_time", [1, 8])
def test_the_thread_count_changes_after_compiling(at_compile_time, set_threads):
    set_threads(at_compile_time)
    x = rows(0)
    with subgraph_lower.capture() as graphs:  # Dynamo would compile again for each count.
        compiled(every_way_of_sharing)(x)
    want = every_way_of_sharing(x)
    for count in (1, 2, 3, 7):
        set_threads(count)
        torch.testing.assert_close(tuple(graphs[0](x)), want)


def ask_for_seven_threads():
    torch.set_num_threads(7)
    torch.testing.assert_close(
        compiled(every_way_of_sharing)(rows(0)), every_way_of_sharing(rows(0))
    )
    attention_step()()


def test_openmp_grants_fewer_threads():
    in_new_process(ask_for_seven_threads, OMP_THREAD_LIMIT=2)


NESTED = """
static int count_alone(int enabled) {
  int visits[8] = {}, count = 0;
  #pragma omp parallel for if(enabled)
  for (int i = 0; i < 8; i++) visits[i]++;
  for (int each : visits) count += each;
  return count;
}
extern "C" void nested(int* counts, int enabled) {
  #pragma omp parallel for num_threads(2)
  for (int i = 0; i < 2; i++) counts[i] = count_alone(enabled);
}
"""


@pytest.mark.parametrize("cxx", ["g++", "clang++"])
def test_a_region_inside_another_runs_all_of_its_loop(cxx, monkeypatch, tmp_path):
    if not shutil.which(cxx):
        pytest.skip(f"{cxx} is not installed")
    monkeypatch.setenv("CXX", cxx)
    for enabled in (0, 1):
        counts = (ctypes.c_int * 2)()
        load_library(NESTED, tmp_path).nested(counts, enabled)
        assert list(counts) == [8, 8]


HELD_UP = """
#include "chunks.h"
extern "C" int sched_yield();
// The first chunk waits for all the others, and counts how many it saw end.
extern "C" int held_up(int* runs, int chunks, int threads, int* seen) {
  int ended = 0;
  return sl::parallel(chunks, threads, [&](sl::i64 chunk) {
    for (int turn = 0; chunk == 0 && *seen < chunks - 1 && turn < 20000000; ++turn)
      *seen = __atomic_load_n(&ended, __ATOMIC_ACQUIRE), sched_yield();
    __atomic_add_fetch(runs + chunk, 1, __ATOMIC_RELAXED);
    __atomic_add_fetch(&ended, 1, __ATOMIC_RELEASE);
    return 1 << chunk % 3;
  });
}
"""


@pytest.mark.parametrize("threads", [2, 5])
def test_other_threads_take_the_chunks_of_one_that_is_held_up(threads, set_threads):
    set_threads(threads)
    held_up = load_library(HELD_UP, INCLUDE).held_up
    for chunks in (threads, threads + 1, 37):
        runs, seen = (ctypes.c_int * chunks)(), ctypes.c_int()
        assert held_up(runs, chunks, threads, ctypes.byref(seen)) == (7 if chunks > 2 else 3)
        assert list(runs) == [1] * chunks and seen.value == chunks - 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(24))
def test_random_programs_in_many_chunks_repeat_exactly(seed, set_threads, monkeypatch):
    monkeypatch.setattr(plan, "_CHUNKING_SHARE", 1e6)
    monkeypatch.setattr(plan, "WORK_PER_THREAD", 64)
    set_threads(random.Random(seed).choice([2, 3, 5]))
    program = RandomProgram(seed, LARGE)
    graph = subgraph_lower.lower(program.function(), *program.inputs(), dynamic=seed % 4 == 0)
    first, want = graph(*program.inputs()), program.function()(*program.inputs())
    torch.testing.assert_close(first, want, msg=lambda text: f"{text}\n{program.source}")
    for _ in range(10):
        torch.testing.assert_close(graph(*program.inputs()), first, rtol=0, atol=0)


class Rows(torch.utils.data.Dataset):
    def __init__(self, *transforms):
        self.transforms = transforms

    def __len__(self):
        return 4

    def __getitem__(self, seed):
        return [transform(rows(seed)) for transform in self.transforms]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_run_and_compile(set_threads):
    set_threads(2)
    fresh = lambda x: x.tanh().mean(0)
    used = compiled(every_way_of_sharing)
    used(rows(0))  # A child that touches the OpenMP threads started here would hang.
    loader = torch.utils.data.DataLoader(
        Rows(used, compiled(fresh)),
        None,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=300,
    )
    torch.testing.assert_close(
        list(loader), [Rows(every_way_of_sharing, fresh)[seed] for seed in range(4)]
    )
