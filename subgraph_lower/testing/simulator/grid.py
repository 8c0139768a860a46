"""Runs one launch of a compiled function, in several of the orders that a GPU might choose."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import ptx, transfers
from .control import Routine, Stopped
from .findings import explained
from .memory import WIDEST, Memory, Tensor, Violation, bytes_at, rounded_up
from .races import WARP, Array, Clock
from .threads import Threads, special_registers

_REGISTER_BYTES = 1 << 27  # for all the threads of a wave
_MOST_THREADS = 1 << 14


class Order(NamedTuple):
    """Waves of programs run in turn. In a wave, each team of warps runs alone to a barrier."""

    name: str
    parts: int  # at least this many waves and teams, if there are enough programs and warps
    direction: int


IN_STEP = Order("all warps in step", 1, 1)
ORDERS = (
    Order("low warps and programs first", 2, 1),
    Order("high warps and programs first", 2, -1),
    IN_STEP,
)


class Kernel:
    """Takes a binary from `triton.compile`, and the file that has its Python source."""

    def __init__(self, binary: Any, source_file: str) -> None:
        self._name, self._source_file = binary.metadata.name, source_file
        self._warps, self._shared = binary.metadata.num_warps, binary.metadata.shared
        self._module = module = ptx.parse(binary.asm["ptx"])
        functions = module.functions
        with explained(self._name, self._source_file):
            self._routines = {name: Routine(x, functions) for name, x in functions.items()}
        code = [x for function in functions.values() for x in function.instructions]
        self._has_atomics = any(each.opcode in ("atom", "red") for each in code)
        shared = [x for x in code if "shared" in x.modifiers and x.opcode not in ("cvta", "fence")]
        self._narrowest_shared = min(map(transfers.width_of, shared), default=WIDEST)
        self._wave_threads = min(_REGISTER_BYTES // (4 * len(code)), _MOST_THREADS)
        self._tables = {name: np.array(list(x), np.uint8) for name, x in module.tables.items()}
        frames = map(rounded_up, module.frames.values())
        *offsets, self._local = itertools.accumulate(frames, initial=0)
        symbols = {"global_smem": 0, **dict(zip(module.frames, offsets))}
        symbols |= {name: n for n, name in enumerate(functions[module.entry].parameters)}
        symbols |= {name: table.ctypes.data for name, table in self._tables.items()}
        self._symbols = {name: np.array([address], np.uint64) for name, address in symbols.items()}

    def launch(
        self,
        programs: int,
        arguments: Sequence[int],
        tensors: Sequence[Tensor],
        orders: Sequence[Order] = ORDERS,
    ) -> None:
        """`arguments` are addresses and sizes. It may touch no memory but `tensors`."""
        tables = [
            Tensor(name, x.ctypes.data, x.ctypes.data + len(x), 1, False)
            for name, x in self._tables.items()
        ]
        written = [
            (x, bytes_at(x.start, x.end)) for x in tensors if x.is_written and x.end > x.start
        ]
        initial, outcomes = [data.copy() for _, data in written if len(orders) > 1], []
        for order in orders:
            for (_, data), saved in zip(written, initial):
                data[:] = saved
            memory = Memory([*tensors, *tables], Clock(programs, self._warps * WARP))
            with explained(self._name, self._source_file), np.errstate(all="ignore"):
                self._run(programs, arguments, memory, order)
            if len(orders) > 1 and not self._has_atomics:  # Sums of floats depend on the order.
                outcomes.append({x: data.tobytes() for x, data in written if not x.may_race})
                self._require_same(
                    outcomes[0], outcomes[-1], f"{order.name} than with {orders[0].name}"
                )

    def _require_same(
        self, first: dict[Tensor, bytes], last: dict[Tensor, bytes], how: str
    ) -> None:
        for tensor in first:
            if first[tensor] != last[tensor]:
                found = f"it leaves other values in {tensor.name} with {how}"
                raise AssertionError(f"The kernel {self._name} has a race: {found}.")

    def _run(self, programs: int, arguments: Sequence[int], memory: Memory, order: Order) -> None:
        size, entry = self._warps * WARP, self._routines[self._module.entry]
        # Triton adds parameters for scratch memory, which none of our kernels asks for.
        values = np.array([*arguments, 0, 0], np.int64)
        parameters = dict(zip(entry.function.parameters, values[:, None, None].view(np.uint8)))
        symbols = self._symbols | {transfers.ARGUMENTS: values}
        per_wave = max(min(self._wave_threads // size, -(-programs // order.parts)), 1)
        for first in range(0, programs, per_wave)[:: order.direction]:
            wave = range(first * size, min(first + per_wave, programs) * size)
            memory.allocate("shared", self._shared, self._narrowest_shared, wave)
            memory.allocate("local", self._local, 1, wave)
            ids, teams = np.arange(wave.start, wave.stop).reshape(-1, size), []
            for part in np.split(ids, min(order.parts, self._warps), 1)[:: order.direction]:
                given = symbols | special_registers(part.ravel(), size, programs)
                teams.append(Threads(part.ravel(), len(ids), memory, given))
                teams[-1].parameters.update(parameters)
            for barriers in itertools.zip_longest(*(entry.run(x, self._routines) for x in teams)):
                _meet(teams, barriers)


def _meet(teams: Sequence[Threads], barriers: Sequence[ptx.Instruction | None]) -> None:
    """Every team has paused. A program's threads must all be at one barrier, or none of them."""
    barrier, is_whole_wave = next(filter(None, barriers)), all(x.active is None for x in teams)
    is_partial = any(each is not barrier for each in barriers)
    if not is_whole_wave:
        present = np.hstack([_presence(team) for team in teams])
        is_partial |= bool((present.any(1) != present.all(1)).any())
    if is_partial:
        raise Stopped(barrier) from Violation(
            "a barrier that only some of a program's threads reach"
        )
    for team in teams:
        team.memory.pass_barrier(team.of_active(team.ids), is_whole_wave)


def _presence(team: Threads) -> Array:
    active = np.ones(len(team.ids), bool) if team.active is None else team.active
    return active.reshape(team.programs, -1)
