"""Kernels' entry points, and the translation units that they are compiled in."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...index import substitute
from ...ir import KernelStep, arguments_of, structure_of, unique
from ...ir.body_text import Line, as_text
from ...ir.level import THREAD_COUNT
from ...ir.tree import WORK_PER_THREAD, Nest
from ..source import KernelSource, Writer
from .attention import attention_demand, attention_function
from .body import headers_for
from .frame import HeapArray
from .nest import nest_function, uses_heap
from .spelling import ScalarSpeller, cpp_writer, storage_type

INCLUDE_DIR = Path(__file__).parent / "include"
_LINES_PER_UNIT = 250  # fewer compile in less time than another compiler takes to start

Definition = tuple[Line, ...]
_Function = tuple[str, list[Line], list[HeapArray]]


@dataclasses.dataclass(frozen=True)
class CppSource(KernelSource):
    """`entry` is `extern "C" int entry(const i64* args)`, and returns the faults.

    Its arguments are the number of threads, the buffers' addresses and the sizes.
    """

    entry: str
    headers: tuple[str, ...]
    definitions: tuple[Definition, ...]  # the entry's is the last
    demands: tuple[str, ...] = ()  # what each part takes from the heap, as an `sl::Demand`

    @staticmethod
    def of(
        name: str,
        entry: str,
        headers: Iterable[str],
        definitions: Iterable[Definition],
        demands: Iterable[str],
    ) -> CppSource:
        headers, definitions = unique(headers), unique(definitions)
        lines = _file(headers, definitions)
        return CppSource(name, "cpp", lines, entry, headers, definitions, unique(demands))


def emit_cpp(steps: Sequence[Any], linkage: str = 'extern "C"') -> dict[str, CppSource]:
    """The source of each kernel or attention step, by name."""
    functions: dict[Hashable, _Function] = {}
    sources: dict[str, CppSource] = {}
    for step in steps:
        if isinstance(step, KernelStep):
            sources[step.name] = _kernel_source(step, functions, linkage)
        else:
            entry, headers, lines = attention_function(step, linkage)
            demands = [] if step.gradients else [attention_demand(step)]
            sources[step.name] = CppSource.of(step.name, entry, headers, [tuple(lines)], demands)
    return sources


def _kernel_source(
    kernel: KernelStep, functions: dict[Hashable, _Function], linkage: str
) -> CppSource:
    buffers, sizes = arguments_of(kernel)
    slots = {argument: f"args[{n}]" for n, argument in enumerate(buffers + sizes, 1)}
    out, definitions, demands = cpp_writer(), list[Definition](), list[str]()

    def call(nest: Nest, threads: str) -> str:
        key = structure_of(nest)
        if key not in functions:
            name = f"{kernel.name}_nest{len(definitions)}"
            functions[key] = name, *nest_function(nest, name)
        name, lines, arrays = functions[key]
        definitions.append(tuple(lines))
        demands.extend([_demand(arrays, is_in_team=threads == "1")] if arrays else [])
        its_buffers, its_sizes = arguments_of(nest)
        args = [f"({storage_type(buffer.dtype)}*){slots[buffer]}" for buffer in its_buffers]
        args += [*(slots[size] for size in its_sizes), threads]
        return f"{name}({', '.join(args + ['sl::Heap(args)'] * uses_heap(nest))})"

    with out.block(f"{linkage} int {kernel.name}(const i64* args) {{", "}"):
        out.line("int faults = 0;")
        # Stopping at a fault keeps later nests from updating the user's tensors.
        for child in kernel.tree.children:
            assert isinstance(child, Nest)
            if child.side_by_side:
                team = [nest for nest in child.walk() if nest.unit]
                _side_by_side(out, [(int(n.unit.work), call(n, "1")) for n in team if n.unit])
            else:
                out.line(f"if (!faults) faults = {call(child, 'args[0]')};")
        out.line("return faults;")
    headers = headers_for(leaf.loop.body for leaf in kernel.tree.leaves)
    headers += ["split_tiles.h"] * any(level.is_dot for level in kernel.tree.all_levels)
    return CppSource.of(
        kernel.name, kernel.name, headers, [*definitions, tuple(out.lines)], demands
    )


def _demand(arrays: Sequence[HeapArray], is_in_team: bool) -> str:
    """A nest of a team runs on one thread, which may be any."""

    def total(chosen: Iterable[HeapArray]) -> str:
        known, spell = {THREAD_COUNT: 1} if is_in_team else {}, ScalarSpeller()
        sizes = (f"sl::bytes_for<{x.kind}>({spell(substitute(x.length, known))})" for x in chosen)
        return " + ".join(sizes) or "0"

    return f"{{{total(arrays)}, {total(x for x in arrays if x.is_per_thread or is_in_team)}}}"


def _side_by_side(out: Writer, calls: Sequence[tuple[int, str]]) -> None:
    """Each thread takes the nests whose middles lie in its share of the work."""
    ends = list(itertools.accumulate(work for work, _ in calls))
    count = f"sl::min(args[0], {max(min(len(calls), ends[-1] // WORK_PER_THREAD), 1)})"
    with out.block(f"if (const i64 chunks = {count}; !faults) {{", "}"):  # noqa: SIM117
        with out.block("faults = sl::parallel(chunks, args[0], [=](i64 chunk) {", "});"):
            out.line("int faults = 0;")
            for (work, call), end in zip(calls, ends):
                owns = f"sl::owns(chunk, chunks, {end - work // 2}, {ends[-1] + 1})"
                out.line(f"if ({owns}) faults |= {call};")
            out.line("return faults;")


def translation_units(sources: Iterable[CppSource], cores: int) -> Mapping[str, str]:
    """The text to compile for each kernel, by name: a few files of about equal length."""
    sources = sorted(sources, key=lambda source: -len(source.lines))
    loops = [source for source in sources if source.headers[0] == "kernel.h"]
    count = min(cores, sum(len(source.lines) for source in loops) // _LINES_PER_UNIT + 1)
    groups: list[list[CppSource]] = [[] for _ in range(count)]
    for source in loops:
        min(groups, key=lambda group: sum(len(each.lines) for each in group)).append(source)
    units = {source.name: source.text for source in sources}  # attention takes long enough alone
    for group in groups:
        headers = unique(header for source in group for header in source.headers)
        definitions = unique(each for source in group for each in source.definitions)
        units.update(dict.fromkeys([s.name for s in group], as_text(_file(headers, definitions))))
    return units


def _file(headers: Sequence[str], definitions: Sequence[Definition]) -> tuple[Line, ...]:
    includes = [Line(f'#include "{header}"') for header in headers]
    texts = {as_text(definition): definition for definition in definitions}
    return (*includes, *(line for each in texts.values() for line in (Line(""), *each)))
