"""Times a nest's leading candidates on the CPU, for `mode="max-autotune"`."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import host_machine
from .codegen import cpp
from .compat.operators import outside_tracing
from .ir import Buffer, KernelStep, Nest, arguments_of
from .runtime import cache, launch, library
from .schedule import cpu
from .schedule.context import Context

_CANDIDATES = 4
_WORTH_TIMING = 50_000  # cycles
_TURNS, _TURN_SECONDS = 5, 0.004
_CLEAR_WIN = 0.97  # a smaller gain may be noise, so the model's choice stands


class Candidate(NamedTuple):
    units: list[Nest]
    kernel: KernelStep  # what a call would run of those
    source: cpp.CppSource


def fastest(context: Context, nest: Nest) -> list[Nest]:
    """The scheduled nests of the winner, which the cache remembers."""
    units = cpu.units_for(context, nest)
    choices = units[-1].choices
    is_worth_it = len(choices) > 1 and choices[0].cost >= _WORTH_TIMING and not nest.is_sequential
    if not is_worth_it or host_machine.lacks(context.machine):
        return units
    found = candidates(context, nest, _CANDIDATES)
    sizes = [str(context.estimate(size).bit_length()) for size in arguments_of(nest)[1]]
    entry = (
        cache.key(repr(context.machine), *sizes, *(each.source.text for each in found)) + ".tuned"
    )
    winner = cache.read_text(entry)
    if winner is None:
        times = seconds_of(context, found)
        best = min(range(len(times)), key=times.__getitem__)
        winner = str(best if times[best] < _CLEAR_WIN * times[0] else 0)
        cache.write_text(entry, winner)
        micros = ", ".join(f"{each * 1e6:.0f}" for each in times)
        name = nest.writes[0].name
        print(
            f"subgraph_lower tuned {name}: {micros} µs; {choices[int(winner)].name}",
            file=sys.stderr,
        )
    return found[int(winner)].units


def candidates(context: Context, nest: Nest, most: int) -> list[Candidate]:
    """In the order in which the cost model ranks them."""
    found: list[Candidate] = []
    while len(found) < most:
        fresh = context.but(serial=iter(range(first := next(context.serial) * 1000, first + 1000)))
        units = cpu.units_for(fresh, nest, len(found))
        *copies, main = units
        each_call = [copy for copy in copies if not context.program.frozen.issuperset(copy.reads)]
        kernel = KernelStep("candidate", Nest((), (*each_call, main)))
        found.append(Candidate(units, kernel, cpp.emit_cpp([kernel])[kernel.name]))
        most = min(most, len(units[-1].choices))
    return found


def seconds_of(context: Context, found: Sequence[Candidate]) -> list[float]:
    """Of one call each, at typical sizes. They run on made-up tensors, never on the user's."""
    built = library.load_libraries(
        [each.source.text for each in found], cpp.INCLUDE_DIR, context.machine
    )
    tensors: dict[Buffer, torch.Tensor] = {}
    runs = []
    with outside_tracing():
        for (_, kernel, source), binary in zip(found, built):
            buffers, sizes = arguments_of(kernel)
            tensors |= {each: _made_up(context, each) for each in buffers if each not in tensors}
            launcher = launch.cpu_launcher(
                binary, source.entry, kernel.name, len(buffers), len(sizes)
            )
            runs.append(
                (launcher, [*map(tensors.__getitem__, buffers), *map(context.estimate, sizes)])
            )
        turns = [[_turn(*run) for run in runs] for _ in range(_TURNS)]
    return [min(each) for each in zip(*turns)]


def _made_up(context: Context, buffer: Buffer) -> torch.Tensor:
    """Ones are safe to divide by, and index any dimension that is worth timing."""
    return torch.ones(max(context.estimate(buffer.span), 1), dtype=buffer.dtype)


def _turn(launcher: Callable[..., None], args: Sequence[object]) -> float:
    def call() -> None:
        with contextlib.suppress(RuntimeError):  # made-up values may fail the program's checks
            launcher(*args)

    call()  # The last candidate has left the caches and the threads as it needed them.
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _TURN_SECONDS or not calls:
        call()
        calls += 1
    return elapsed / calls
