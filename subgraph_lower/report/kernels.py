"""One generated kernel, as a user sees it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from .. import ir
from ..codegen import cpp
from ..codegen.source import KernelSource
from ..index import product, variables
from ..ir import loops_in
from ..ir.attention import Attention
from ..ir.body_text import as_text
from ..ir.level import Level, Mark
from ..ir.loops import origins_of
from ..ir.printer import format_step, nest_lines
from ..ir.tree import Leaf
from ..machine import Machine
from ..pipeline import CompiledGraph
from ..runtime import compiler


class Kernel:
    """One launch of generated code. Launches of equal code have the same `name` and `source`."""

    def __init__(
        self, step: Any, program: ir.Program, source: KernelSource, machine: Machine
    ) -> None:
        self._machine = machine
        self._step, self._program, self._source = step, program, source
        self._parts: tuple[Any, ...] = step.nests if isinstance(step, ir.KernelStep) else (step,)

    @property
    def name(self) -> str:
        """The function's name in its source, and its label in `torch.profiler`."""
        return self._source.name

    @property
    def target(self) -> str:
        """Which back end wrote it: "cpp" or "triton"."""
        return self._source.target

    @property
    def source(self) -> str:
        return self._source.text

    @property
    def ir(self) -> str:
        return format_step(self._step)

    @property
    def nests(self) -> int:
        """How many loop nests run one after another. Work within one nest is fused."""
        return len(self._parts)

    @property
    def plan(self) -> str:
        """The order of the loops, and what is spread over threads and vector lanes."""
        if isinstance(self._step, Attention):
            return str(self._step.tiling or "threads over tiles of queries and keys")
        if isinstance(self._step, ir.KernelStep):
            return as_text(nest_lines(self._step.tree, with_bodies=False))
        return str(self._step.plan)

    @property
    def operators(self) -> tuple[str, ...]:
        """The operators that were fused into it, each once."""
        return ir.unique(origin.operator for origin in origins_in(self._step))

    @property
    def bytes_moved(self) -> int:
        """Bytes read and written, counting an element once for each nest that touches it."""
        return sum(_bytes_moved(*each, self._program) for each in parts_of(self._step))

    def assembly(self) -> str:
        """What the C++ compiler makes of it, under the flags of a real build."""
        if self.target != "cpp":
            raise ValueError(f"{self.name} is a Triton kernel: use compile_for('sm_90') instead")
        return compiler.assembly(self.source, cpp.INCLUDE_DIR, self._machine)

    def compile_for(self, architecture: str) -> Any:
        """Compiles a Triton kernel for a GPU such as "sm_90", which need not be present."""
        if not hasattr(self._source, "compile_for"):
            raise ValueError(f"{self.name} is C++: lower with target='triton' to compile for a GPU")
        return self._source.compile_for(architecture)

    def __repr__(self) -> str:
        return f"<{self.target} kernel {self.name}>"


def launches(compiled: CompiledGraph) -> Iterator[tuple[Any, ir.Program]]:
    """Each step that is generated code, with the program that it belongs to."""
    for program in compiled.program.walk():
        yield from ((step, program) for step in program.steps if not isinstance(step, ir.Call))


def origins_in(step: Any) -> tuple[ir.Origin, ...]:
    """The nodes that a step computes, counting those of its scans' combiners."""
    scans = [scan for loop in loops_in(step) for scan in loop.body.having("scan")]
    return ir.unique([*step.origins, *origins_of([scan.attrs[0].body for scan in scans])])


def kernels_of(compiled: CompiledGraph) -> tuple[Kernel, ...]:
    found = [(step, program, compiled.sources[step.name]) for step, program in launches(compiled)]
    machine_for = functools.cache(compiled.options.machine_for)
    return tuple(Kernel(*each, machine_for(each[2].target)) for each in found)


def parts_of(step: Any) -> Iterator[tuple[Any, list[Leaf]]]:
    """Each nest with its leaves, whose paths start at the kernel. Attention has no leaves."""

    def units(nest: ir.Nest, path: tuple[Level, ...]) -> Iterator[tuple[Any, list[Leaf]]]:
        if nest.unit:
            yield nest, list(nest.leaves_under(path, {}))
            return
        for child in nest.children:
            if isinstance(child, ir.Nest):
                yield from units(child, path + nest.levels)

    return units(step.tree, ()) if isinstance(step, ir.KernelStep) else iter([(step, [])])


def axes_around(leaf: Leaf) -> list[ir.Axis]:
    """Those of one trip, and those of the loops with state around it."""
    return [*leaf.whole.axes, *(x.axis for x in leaf.path if x.mark is Mark.SEQUENTIAL)]


def _bytes_moved(part: Any, leaves: list[Leaf], program: ir.Program) -> int:
    total = 0
    for side in ("reads", "writes"):
        for buffer in getattr(part, side):
            bounds = [buffer.numel, buffer.span]
            if leaves:  # which may touch only a slice, or a few rows of a table
                uses = [(leaf, e) for leaf in leaves for e in getattr(leaf.loop.body, side)]
                bounds.append(sum(_reach(leaf, e) for leaf, e in uses if e.buffer == buffer))
            total += min(map(program.estimate, bounds)) * buffer.dtype.itemsize
    return total


def _reach(leaf: Leaf, element: ir.Element) -> Any:
    """At most how many different elements one load or store touches."""
    axes, used = axes_around(leaf), element.offset.free_symbols
    is_direct = variables(element.offset) <= {axis.variable for axis in axes}
    return product(axis.size for axis in axes if axis.variable in used or not is_direct)
