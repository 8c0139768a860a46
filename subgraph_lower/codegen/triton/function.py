"""One `@triton.jit` function being written, and the module that holds a step's functions."""

from __future__ import annotations

import dataclasses
import keyword
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

from ...index import Expr, Ranges, as_expr, bounds, operations, substitute, symbols
from ...ir import Buffer, arguments_of, unique
from ...ir.body_text import Line, as_text
from ...launches import Config, Launch, Script
from ..source import KernelSource, Writer
from .spelling import IndexSpeller

_IMPORTS = {
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "libdevice": "from triton.language.extra import libdevice",
    "sl": "from subgraph_lower.runtime.triton import device as sl",
    "special": "from subgraph_lower.runtime.triton import special",
    **{
        name: f"from subgraph_lower.codegen.triton.attention import {name}"
        for name in ("tiles", "lists", "forward", "backward")
    },
}
_RESERVED = (*keyword.kwlist, *_IMPORTS, "faults", "program", "INDEX", "range", "float")
_UNBOUNDED = sympy.Integer(2**62)
_INDENT = "    "


@dataclasses.dataclass(frozen=True)
class TritonModule(KernelSource):
    """A Python module of Triton functions, and how to launch them."""

    script: Script


class Function:
    """Its parameters are whatever its statements turn out to use."""

    def __init__(self, constants: Iterable[str] = (), leading: Iterable[str] = ()) -> None:
        self.constants, self.leading = tuple(constants), tuple(leading)
        self.out = Writer("#", _INDENT, (*_RESERVED, *self.constants, *self.leading))
        self.pointers: dict[Buffer, str] = {}
        self.writes: dict[Buffer, None] = {}
        self.sizes: dict[sympy.Symbol, None] = {}
        self.trips: dict[sympy.Symbol, Expr] = {}  # its sequential variables, with their sizes
        self.reach: dict[Expr, None] = {}
        self.checks = self.may_loop = False
        self.libraries: set[str] = set()
        self.spell = IndexSpeller(self.note_size)

    def pointer(self, buffer: Buffer, is_written: bool = False) -> str:
        if buffer not in self.pointers:
            self.pointers[buffer] = self.out.fresh(f"{self.stem_for(buffer)}_ptr")
        if is_written:
            self.writes[buffer] = None
        return self.pointers[buffer]

    def stem_for(self, buffer: Buffer) -> str:
        return re.sub(r"\W", "_", buffer.name).lstrip("_")

    def barrier(self) -> None:
        self.out.line("tl.debug_barrier()")

    def fault_word(self) -> str:
        self.checks = True
        return "faults"

    def note_size(self, symbol: sympy.Symbol) -> None:
        if symbol not in self.trips:
            self.sizes[symbol] = None

    def note_reach(self, index: Expr, ranges: Ranges = frozenset()) -> None:
        """Makes `INDEX` wide enough for `index` and for all that is divided or compared in it."""
        for part in (index, *(arg for each in operations(index) for arg in each.args)):
            for end in bounds(part, ranges):
                ends = [_UNBOUNDED if end is None else end]
                for trip in symbols(ends[0]).intersection(self.trips):
                    ends = [substitute(e, {trip: at}) for e in ends for at in (0, self.trips[trip])]
                self.reach.update(dict.fromkeys(ends))

    def pass_on(self, callee: Function) -> list[str]:
        """Takes on the callee's parameters, and returns the names that they have here."""
        pointers = [self.pointer(buffer, buffer in callee.writes) for buffer in callee.pointers]
        self.sizes |= callee.sizes
        self.reach |= callee.reach
        self.checks |= callee.checks
        return [*pointers, *callee.parameters[len(pointers) :]]

    @property
    def parameters(self) -> list[str]:
        """Those between `leading` and the constants."""
        return [*self.pointers.values(), *["faults"] * self.checks, *map(str, self.sizes)]

    def definition(self, name: str) -> tuple[Line, ...]:
        constants = [f"{each}: tl.constexpr" for each in (*self.constants, "INDEX")]
        return self.lines(name, [*self.leading, *self.parameters, *constants])

    def lines(self, name: str, parameters: Sequence[str], options: str = "") -> tuple[Line, ...]:
        header = Line(f"@triton.jit{options}"), Line(f"def {name}({', '.join(parameters)}):")
        body = [Line(_INDENT + line.text, line.origin) for line in self.out.lines]
        return *header, *(body or [Line(_INDENT + "pass")])


class Module:
    """Collects the functions and launches of one `KernelStep` or `Attention` step."""

    def __init__(self, step: Any) -> None:
        self.step = step
        self.workspace: list[Buffer] = []
        self.zeroed: list[Buffer] = []
        self._definitions: list[tuple[Line, ...]] = []
        self._launches: list[Launch] = []
        self._combiners: dict[str, str] = {}
        self._libraries = {"triton", "tl", "libdevice", "sl"}
        self._names = Writer("#", _INDENT, _RESERVED)

    def define(self, stem: str, function: Function) -> str:
        name = self._names.fresh(stem)
        self._definitions.append(function.definition(name))
        self._libraries |= function.libraries
        return name

    def combiner(self, stem: str, parameters: Sequence[str], function: Function) -> str:
        """Defines a function of values alone, unless an equal one exists. Returns its name."""
        key = as_text(function.lines("", parameters))
        if key not in self._combiners:
            name = self._combiners[key] = self._names.fresh(stem)
            # Triton cannot compile a loop that is inlined into a scan or a reduction.
            options = "(noinline=True)" * function.may_loop
            self._definitions.append(function.lines(name, parameters, options))
            self._libraries |= function.libraries
        return self._combiners[key]

    def launch(
        self, stem: str, function: Function, programs: Expr | int, configs: Sequence[Config]
    ) -> None:
        """Defines `function`, and runs that many programs of it after the launches so far."""
        static = [abs(each) for each in function.reach if each.is_Integer]
        dynamic = [each for each in (*function.reach, *function.sizes) if symbols(each)]
        launch = Launch(
            self.define(stem, function),
            tuple(function.pointers),
            tuple(function.writes),
            tuple(function.sizes),
            as_expr(programs),
            tuple(configs),
            unique([as_expr(max(static, default=0)), *dynamic]),
            function.checks,
        )
        self._launches.append(launch)

    def finish(self) -> TritonModule:
        lines = [Line(text) for name, text in _IMPORTS.items() if name in self._libraries]
        for definition in self._definitions:
            lines += [Line(""), Line(""), *definition]
        buffers, sizes = arguments_of(self.step)
        parts = tuple(self._launches), unique(self.workspace), unique(self.zeroed)
        script = Script(buffers, sizes, *parts)
        return TritonModule(self.step.name, "triton", tuple(lines), script)
