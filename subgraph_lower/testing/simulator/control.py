"""Runs a function's basic blocks. Threads that take different branches take turns."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping

import networkx as nx
import numpy as np

from . import arithmetic, collectives, tensor_cores, transfers
from .memory import Violation
from .ptx import Function, Instruction, elements
from .races import Array
from .threads import Reader, Step, Threads, guarded, reader

_DECODERS = collectives.DECODERS | tensor_cores.DECODERS | transfers.DECODERS
_EXIT = -1


class Stopped(Exception):
    """An instruction that is not known, or whose `Violation` is the cause of this."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction


@dataclasses.dataclass
class _Block:
    steps: list[tuple[Step, Instruction]]
    last: Instruction | None  # a branch, a call or a barrier
    successors: list[int]  # where they start
    choice: Reader | None = None  # which successor each thread takes


class Routine:
    """A function, decoded once."""

    def __init__(self, function: Function, defined: Collection[str]) -> None:
        self.function, self._defined, code = function, defined, function.instructions
        targets = [each.operands[0] for each in code if each.opcode == "bra"]
        targets += [label for table in function.jump_tables.values() for label in table]
        after = [number + 1 for number, each in enumerate(code) if _ends_block(each)]
        starts = sorted({0, len(code), *after, *map(function.labels.__getitem__, targets)})
        self._blocks = {start: self._block(start, end) for start, end in itertools.pairwise(starts)}
        self._blocks[len(code)] = _Block([], None, [_EXIT])
        graph = nx.DiGraph({start: block.successors for start, block in self._blocks.items()})
        self._order = list(_in_running_order(graph))
        self._last_turn = {start: turn for turn, start in enumerate(self._order)}
        self._first_turn = {start: turn for turn, start in reversed(list(enumerate(self._order)))}

    def _block(self, start: int, end: int) -> _Block:
        *body, last = code = self.function.instructions[start:end]
        if not _ends_block(last):
            return _Block([(_decoded(each), each) for each in code], None, [end])
        steps, labels = [(_decoded(each), each) for each in body], self.function.labels
        if last.opcode == "brx" and not last.guard:
            table = self.function.jump_tables[last.operands[1]]
            return _Block(steps, last, [labels[x] for x in table], reader(last.operands[0], "u32"))
        if last.opcode in ("bra", "ret"):
            target = labels[last.operands[0]] if last.opcode == "bra" else _EXIT
            if last.guard:
                return _Block(steps, last, [end, target], reader(last.guard, "pred"))
            return _Block(steps, last, [target])
        is_plain_barrier = len(last.operands) == 1 and "sync" in last.modifiers
        is_known_call = last.opcode == "call" and not set(last.operands).isdisjoint(self._defined)
        if last.guard or not (is_known_call or is_plain_barrier):
            raise Stopped(last)
        return _Block(steps, last, [end])

    def run(self, threads: Threads, routines: Mapping[str, Routine]) -> Iterator[Instruction]:
        """Pauses at each barrier. The earliest block that any thread waits at runs next."""
        waiting = {self._first_turn[0]: threads.active}
        while waiting:
            turn = min(waiting)
            start, active = self._order[turn], waiting.pop(turn)
            block, threads.active = self._blocks[start], active
            for step, instruction in block.steps:
                try:
                    step(threads)
                except Violation as violation:
                    raise Stopped(instruction) from violation
            if block.last and block.last.opcode == "call":
                yield from _call(block.last, threads, routines)
            elif block.last and block.last.opcode in ("bar", "barrier"):
                yield block.last
            for successor, group in _parted(block, threads):
                if successor != _EXIT:
                    goes_back = self._first_turn[successor] <= self._first_turn[start]
                    turn = (self._last_turn if goes_back else self._first_turn)[successor]
                    waiting[turn] = _joined(waiting[turn], group) if turn in waiting else group


def _ends_block(instruction: Instruction) -> bool:
    is_barrier = instruction.opcode in ("bar", "barrier") and "warp" not in instruction.modifiers
    return is_barrier or instruction.opcode in ("bra", "brx", "ret", "call")


def _decoded(instruction: Instruction) -> Step:
    others = collectives.synchronise_warp if instruction.opcode == "bar" else arithmetic.decode
    try:
        step = _DECODERS.get(instruction.opcode, others)(instruction)
    except (NotImplementedError, LookupError, ValueError):  # It fits no form that is known.
        raise Stopped(instruction) from None
    return guarded(step, instruction.guard) if instruction.guard else step


def _in_running_order(graph: nx.DiGraph) -> Iterator[int]:
    """Each block after all that lead to it, so threads meet again as early as they can.

    A loop's first block comes a second time after its last, for those that go round again.
    """
    parts = nx.condensation(graph)
    for part in nx.topological_sort(parts):
        members = parts.nodes[part]["members"]
        entries = [x for x in members if not members.issuperset(graph.predecessors(x))]
        head = min(entries or members)
        if len(members) == 1 and not graph.has_edge(head, head):
            yield head
            continue
        loop = nx.DiGraph(graph.subgraph(members))
        loop.remove_edges_from(list(loop.in_edges(head)))
        yield from _in_running_order(loop)
        yield head


def _parted(block: _Block, threads: Threads) -> Iterator[tuple[int, Array | None]]:
    """The successors that some active thread goes to, and which threads do."""
    choices, active = block.choice(threads) if block.choice else [0], threads.active
    if len(choices) == 1:
        yield block.successors[int(choices[0])], active
        return
    for number, successor in enumerate(block.successors):
        group = np.equal(choices, number) if active is None else np.equal(choices, number) & active
        if count := np.count_nonzero(group):
            yield successor, None if count == len(group) else group


def _joined(some: Array | None, others: Array | None) -> Array | None:
    assert some is not None and others is not None
    both = some | others
    return None if both.all() else both


def _call(
    call: Instruction, threads: Threads, routines: Mapping[str, Routine]
) -> Iterator[Instruction]:
    *results, name, arguments = call.operands
    callee, actual = routines[name], [x for each in (*results, arguments) for x in elements(each)]
    formal = callee.function.results + callee.function.parameters
    passed = {ours: transfers.parameter(threads, theirs) for ours, theirs in zip(formal, actual)}
    caller = threads.registers, threads.parameters, threads.active
    threads.registers, threads.parameters = dict(threads.given), passed
    yield from callee.run(threads, routines)
    threads.registers, threads.parameters, threads.active = caller
