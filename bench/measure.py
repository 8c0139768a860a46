"""Clocks, peak memory and the machine's limits, for every benchmark in this folder."""

import ctypes
import statistics
import time
from pathlib import Path

import torch

from subgraph_lower.codegen.cpp import INCLUDE_DIR
from subgraph_lower.runtime import memory
from subgraph_lower.runtime.library import load_library

PEAK_SOURCE = """
#include "simd.h"
extern "C" double multiply_adds(int threads, int steps, float factor) {
  using V = sl::Vec<float, sl::kLanes>;
  constexpr int kSums = sl::kRegisters * 3 / 4;
  double count = 0;
#pragma omp parallel num_threads(threads) reduction(+ : count)
  {
    V sums[kSums];
    SL_UNROLL for (int k = 0; k < kSums; ++k) sums[k] = factor + k;
    for (int step = 0; step < steps; ++step) {
      SL_UNROLL for (int k = 0; k < kSums; ++k) sums[k] = sl::fma(sums[k], V(factor), V(factor));
    }
    SL_UNROLL for (int k = 1; k < kSums; ++k) sums[0] = sums[0] + sums[k];
    if (sl::reduce_add(sums[0]) > 0) count += double(steps) * kSums * sl::kLanes;
  }
  return count;
}
"""


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def best_seconds(run, repeats=9):
    run()
    return min(seconds(run) for _ in range(repeats))


def race(runs, rounds, turn_seconds):
    """The median seconds of one call, for each of `runs`. Taking turns shares out any drift."""
    times = {who: [] for who in runs}
    for _ in range(rounds):
        for who, run in runs.items():
            turn = [seconds(run)]
            if turn[0] < 2 * turn_seconds:  # So short that the last runner's cache state shows.
                turn = [seconds(run) for _ in range(int(turn_seconds / turn[0]) + 1)]
            times[who].append(statistics.fmean(turn))
    return {who: statistics.median(each) for who, each in times.items()}


def peak_flops():
    """Float32 FLOP/s of a loop of nothing but multiply-adds, on every thread."""
    function = load_library(PEAK_SOURCE, INCLUDE_DIR).multiply_adds
    function.restype = ctypes.c_double
    run = lambda: function(torch.get_num_threads(), 5_000_000, ctypes.c_float(0.5))
    return 2 * run() / best_seconds(run, 20)


def peak_bandwidth(nbytes):
    """The most bytes/s that a plain pass over `nbytes` moves, in whichever cache they fit."""
    data = torch.ones(max(nbytes // 24, 1) * 6)
    source, copy = data.chunk(2)
    a, b, total = data.chunk(3)
    passes = [
        (1, data.sum),
        (1, lambda: copy.copy_(source)),
        (1, lambda: torch.add(a, b, out=total)),
        (2, data.neg_),
    ]
    return max(trips * data.nbytes / best_seconds(run, 4) for trips, run in passes)


def peak_bytes(run):
    """How far one call raises the resident set, its results included. Needs Linux and glibc."""
    memory.release()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
    before = _status_bytes("VmRSS")
    run()
    return _status_bytes("VmHWM") - before


def _status_bytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024
