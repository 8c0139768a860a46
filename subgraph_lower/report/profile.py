"""Times each kernel in its place in the graph, so that caches are as warm as in real use."""

from __future__ import annotations

import collections
import dataclasses
import statistics
import time
from typing import Any

import torch

from ..frontend.fallbacks import nodes_of
from ..lowering.nodes import mutates
from ..runtime.launch import Launcher
from .kernels import kernels_of, launches
from .runner import Runner, copies
from .text import byte_size, table


@dataclasses.dataclass(frozen=True)
class KernelTime:
    """Totals over all launches of one kernel, in one run of the graph."""

    name: str
    launches: int
    seconds: float
    bytes_moved: int

    @property
    def gb_per_second(self) -> float:
        return self.bytes_moved / self.seconds / 1e9


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """Medians over the runs. `seconds` is for the whole graph, with its calls of ATen."""

    kernels: tuple[KernelTime, ...]
    seconds: float

    def __repr__(self) -> str:
        rows = [
            (k.name, k.launches, _ms(k.seconds), byte_size(k.bytes_moved), f"{k.gb_per_second:.1f}")
            for k in self.kernels
        ]
        rest = max(self.seconds - sum(kernel.seconds for kernel in self.kernels), 0)
        totals = {"ATen and the host": rest, "all": self.seconds}
        footer = [(name, "", _ms(seconds), "", "") for name, seconds in totals.items()]
        header = "kernel", "launches", "ms", "moves", "GB/s"
        return table(header, [*rows, *footer], right=range(1, 5))


def profile(runner: Runner, runs: int) -> Profile:
    if runs < 1:
        raise ValueError(f"runs must be at least 1, not {runs}")
    compiled = runner.compiled
    gpus = list({step.device for step, _ in launches(compiled) if step.device.type == "cuda"})
    history: list[dict[str, list[float]]] = []  # for each run and kernel, each launch's seconds

    def now() -> float:
        for device in gpus:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def timed(name: str, launcher: Launcher) -> Launcher:
        def launch(*args: Any) -> None:
            start = now()
            launcher(*args)
            history[-1][name].append(now() - start)

        return launch

    host = compiled.load({name: timed(name, each) for name, each in compiled.launchers.items()})
    totals = []
    with torch.no_grad(), torch.random.fork_rng(gpus):
        inputs = runner.example_inputs()
        changes_inputs = any(mutates(node.target) for node in nodes_of(compiled.module))
        for _ in range(1 + runs):
            history.append(collections.defaultdict(list))
            given = copies(inputs) if changes_inputs else list(inputs)
            start = now()
            host(given)
            totals.append(now() - start)
    moved = {kernel.name: kernel.bytes_moved for kernel in kernels_of(compiled)}
    median = lambda name: statistics.median(sum(run[name]) for run in history[1:])
    kernels = [
        KernelTime(name, len(times), median(name), len(times) * moved[name])
        for name, times in history[0].items()  # the first run only warms up
    ]
    return Profile(tuple(kernels), statistics.median(totals[1:]))


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.3f}"
