"""Runs one trip of a `for` loop in Dynamo's interpreter, and tells which locals matter to it."""

from __future__ import annotations

import dis
from typing import Any

from torch._dynamo.exc import RestartAnalysis, SpeculationRestartAnalysis

from ...frontend.python_loops.notes import Unrollable

_LEAVES_FRAME = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_NEVER_FALLS_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")


class Untraceable(Unrollable):
    """Dynamo could not get through a trip."""


class ForLoop:
    """The loop whose `FOR_ITER` is the translator's next instruction."""

    def __init__(self, tx: Any) -> None:
        self._tx, self.head = tx, tx.instruction_pointer
        self._end = tx.indexof[tx.instructions[self.head].target]

    def run_trip(self, item: Any) -> None:
        tx, output = self._tx, self._tx.output
        tx.push(item)
        tx.instruction_pointer = self.head + 1
        shadowed = vars(output).get("compile_subgraph")
        output.compile_subgraph = _break_graph  # Half a loop must never reach a backend.
        try:
            while tx.instruction_pointer != self.head:
                at = tx.instruction_pointer
                is_inside = self.head < at < self._end
                if not is_inside or tx.instructions[at].opname in _LEAVES_FRAME or not tx.step():
                    raise Unrollable("a `break`, a `return` or a `yield` leaves it")
        except Exception as error:
            is_break = isinstance(error, SpeculationRestartAnalysis)
            if isinstance(error, (Unrollable, RestartAnalysis)) and not is_break:
                raise
            raise Untraceable(_cause(error)) from error
        finally:
            if not shadowed:
                del output.compile_subgraph

    def dead_locals(self, within: bool) -> list[str]:
        """Those that are not read again, from the head on or from the start of a trip on."""
        code = self._tx.f_code
        names = set(self._tx.symbolic_locals) - {*code.co_cellvars, *code.co_freevars}
        return [name for name in names if not self._is_read(name, self.head + within)]

    def target_cells(self) -> list[str]:
        """The names after `for` that a closure captures."""
        found = []
        for instruction in self._tx.instructions[self.head + 1 :]:
            if instruction.opname not in ("UNPACK_SEQUENCE", "STORE_FAST", "STORE_DEREF"):
                break
            found += [instruction.argval] * (instruction.opname == "STORE_DEREF")
        return found

    def _is_read(self, name: str, start: int) -> bool:
        instructions, indexof = self._tx.instructions, self._tx.indexof
        seen, waiting = set(), [start]
        while waiting:
            if (at := waiting.pop()) in seen or at >= len(instructions):
                continue
            seen.add(at)
            instruction = instructions[at]
            if instruction.exn_tab_entry:
                waiting.append(indexof[instruction.exn_tab_entry.target])
            if instruction.opcode in dis.haslocal and instruction.argval == name:
                if instruction.opname != "STORE_FAST":
                    return True
                continue
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("locals", "vars"):
                return True
            if instruction.target:
                waiting.append(indexof[instruction.target])
            if instruction.opname not in _NEVER_FALLS_THROUGH + _JUMPS:
                waiting.append(at + 1)
        return False


def _break_graph(*args: Any, **kwargs: Any) -> None:
    raise Unrollable("it holds a graph break")


def _cause(error: Exception) -> str:
    if isinstance(error, SpeculationRestartAnalysis) or "data-dependent" in str(error).lower():
        return "Python needs the value of its index or of a tensor, or it holds a graph break"
    first_line = str(error).strip().partition("\n")[0]
    return f"Dynamo cannot trace it with an unknown index ({first_line})"
