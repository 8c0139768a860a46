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
from . import limits
from .kernels import kernels_of, launches
from .runner import Runner, copies
from .text import byte_size, table

_NEAR_LIMIT = 0.25


@dataclasses.dataclass(frozen=True)
class KernelTime:
    """Totals over all launches of one kernel, in one run of the graph."""

    name: str
    launches: int
    seconds: float
    bytes_moved: int
    memory_seconds: float  # what a plain copy of that many bytes takes
    arithmetic_seconds: float  # what its operations take at the machine's peak, roughly

    @property
    def gb_per_second(self) -> float:
        return self.bytes_moved / self.seconds / 1e9 if self.seconds else 0.0  # it ran only once

    @property
    def share_of_limit(self) -> float:
        """Near 1, only moving fewer bytes or computing less can make the kernel faster."""
        limit = max(self.memory_seconds, self.arithmetic_seconds)
        return limit / self.seconds if limit < self.seconds else 1.0

    @property
    def bound_by(self) -> str:
        """The nearer limit, "memory" or "arithmetic", or "latency" if it is far from both."""
        if self.share_of_limit < _NEAR_LIMIT:
            return "latency"
        return "memory" if self.memory_seconds >= self.arithmetic_seconds else "arithmetic"


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """Medians over the runs. `seconds` is for the whole graph, with its calls of ATen."""

    kernels: tuple[KernelTime, ...]
    seconds: float

    def __repr__(self) -> str:
        rows = [
            (
                k.name,
                k.launches,
                _ms(k.seconds),
                byte_size(k.bytes_moved),
                f"{k.gb_per_second:.1f}",
                f"{k.share_of_limit:.0%}",
                k.bound_by,
            )
            for k in self.kernels
        ]
        rest = max(self.seconds - sum(kernel.seconds for kernel in self.kernels), 0)
        totals = {"ATen and the host": rest, "all": self.seconds}
        footer = [(name, "", _ms(seconds), *[""] * 4) for name, seconds in totals.items()]
        header = "kernel", "launches", "ms", "moves", "GB/s", "of limit", "bound by"
        return table(header, [*rows, *footer], right=range(1, 6))


def profile(runner: Runner, runs: int) -> Profile:
    if runs < 1:
        raise ValueError(f"runs must be at least 1, not {runs}")
    compiled = runner.compiled
    steps = {step.name: (step, program) for step, program in launches(compiled)}
    operations: dict[str, int] = {}
    gpus = list({step.device for step, _ in steps.values() if step.device.type == "cuda"})
    history: list[dict[str, list[float]]] = []  # for each run and kernel, each launch's seconds

    def now() -> float:
        for device in gpus:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def timed(name: str, launcher: Launcher) -> Launcher:
        def launch(*args: Any) -> None:
            if name not in operations:
                operations[name] = limits.operations(*steps[name], args)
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
    described, copy_rate = {k.name: k for k in kernels_of(compiled)}, limits.copy_rates(now)
    kernels = []
    for name, times in history[0].items():  # the first run only warms up
        kernel, count = described[name], len(times)
        seconds = statistics.median(sum(run[name]) for run in history[1:])
        moved, machine = kernel.bytes_moved, compiled.options.machine_for(kernel.target)
        memory = count * moved / copy_rate(steps[name][0].device, moved)
        arithmetic = limits.arithmetic_seconds(count * operations[name], machine)
        kernels.append(KernelTime(name, count, seconds, count * moved, memory, arithmetic))
    return Profile(tuple(kernels), statistics.median(totals[1:]))


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.3f}"
