"""One self-contained HTML page. All that users wrote reaches it as JSON, and is shown as text."""

from __future__ import annotations

import ast
import html
import json
import linecache
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..frontend.fallbacks import fallbacks_of
from ..ir import Buffer, Call, Origin, unique
from ..ir.body_text import Line
from ..ir.printer import program_lines, target_name
from .explain import explain_fusion, explain_memory, function_name
from .kernels import Kernel, kernels_of, origins_in
from .memory import shape_of
from .runner import Runner
from .schedules import explain_schedules
from .text import byte_size, counted, short_name

_FOLDER = Path(__file__).parent
_LONGEST_FUNCTION = 80  # of a longer one, only the lines around those that were traced


def page(runner: Runner) -> str:
    graphs = [each for each in (runner, runner.backward) if each]
    title = function_name(runner.compiled.module)
    data = {"title": title, "graphs": [_Graph(g).data() for g in graphs]}
    # With no "<" left, nothing in the data can end its element.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    read = lambda name: (_FOLDER / name).read_text(encoding="utf-8")
    parts = {"style": read("page.css"), "script": read("page.js"), "data": encoded}
    return read("page.html").format(**parts)


def embedded_page(runner: Runner) -> str:
    """For a notebook. The frame keeps the page's styles and script apart from the notebook's."""
    style = "width: 100%; height: 760px; border: 0"
    source = html.escape(page(runner))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


class _Graph:
    """Each line carries the number of its origin, and each origin the number of a Python line."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._compiled = runner, runner.compiled
        self._origins: dict[Origin, int] = {}

    def data(self) -> dict[str, Any]:
        compiled, name = self._compiled, self._compiled.program.name
        kernels, fallbacks = kernels_of(compiled), fallbacks_of(compiled)
        listings = {
            "fx": [
                [rewrite, [self._listing("", lines)]]
                for rewrite, lines in self._runner.rewrites.items()
            ],
            "ir": {
                stage: [self._listing("", program_lines(program))]
                for stage, program in compiled.stages.items()
            },
            "code": [
                *(self._listing(name, source.lines) for name, source in compiled.sources.items()),
                self._listing("host", compiled.host.lines),
            ],
        }
        flow = self._flow({kernel.name: kernel for kernel in kernels})
        places = {at: n for n, at in enumerate(unique(o[2:4] for o in self._origins if o.file))}
        return {
            "name": name,
            "summary": f"{counted(len(kernels), 'kernel')}, {counted(len(fallbacks), 'fallback')}",
            "views": {
                "explain": explain_fusion(self._runner),
                "schedule": explain_schedules(compiled),
                "memory": explain_memory(self._runner),
            },
            "places": [places.get(origin[2:4]) for origin in self._origins],
            "python": list(_python(self._origins, places)),
            **listings,
            **flow,
        }

    def _number(self, origin: Origin | None) -> int | None:
        return None if origin is None else self._origins.setdefault(origin, len(self._origins))

    def _listing(self, title: str, lines: Iterable[Line]) -> dict[str, Any]:
        return {"title": title, "lines": [[text, self._number(origin)] for text, origin in lines]}

    def _flow(self, kernels: dict[str, Kernel]) -> dict[str, Any]:
        """The outermost program's steps, and for each buffer the steps that write and read it."""
        program = self._compiled.program
        buffers: dict[Buffer, dict[str, Any]] = {}
        for number, step in enumerate(program.steps):
            for use in ("reads", "writes"):
                for buffer in getattr(step, use):
                    buffers.setdefault(buffer, {"reads": [], "writes": []})[use].append(number)
        given, results = {*program.inputs, *program.constants}, program.output_buffers
        for buffer, facts in buffers.items():
            kind = "input" if buffer in given else "output" if buffer in results else "temporary"
            facts.update(name=buffer.name, shape=shape_of(buffer), kind=kind)
        steps = [self._step(step, kernels) for step in program.steps]
        return {"steps": steps, "buffers": list(buffers.values())}

    def _step(self, step: Any, kernels: dict[str, Kernel]) -> dict[str, Any]:
        origins: Iterable[Origin]
        if isinstance(step, Call):
            name = step.origin.operator if step.reason else target_name(step.target)
            kind = "host" if not step.reason else "aten" if step.expected else "unexpected"
            note, origins = (step.reason or "run by the host").splitlines()[0], [step.origin]
        else:
            kernel, name, kind, origins = kernels[step.name], step.name, "kernel", origins_in(step)
            operators = ", ".join(unique(map(short_name, kernel.operators)))
            note = f"{byte_size(kernel.bytes_moved)} · {operators}"
        return {"name": name, "kind": kind, "note": note, "origins": [*map(self._number, origins)]}


def _python(origins: Iterable[Origin], places: dict[Any, int]) -> Iterator[dict[str, Any]]:
    """For each file, the functions that were traced. A line is [text, place, line number]."""
    traced: dict[str, dict[int, str]] = {}
    for origin in origins:
        if origin.file:
            traced.setdefault(origin.file, {})[origin.line] = origin.code
    for file, codes in traced.items():
        text = dict(enumerate((line.rstrip() for line in linecache.getlines(file)), 1))
        if any(code not in text.get(number, "") for number, code in codes.items()):
            text = {}  # the file has changed since, or there is none
        shown = _enclosing_lines("\n".join(text.values()), codes)
        lines: list[list[Any]] = []
        for number in sorted(shown):
            if lines and number - 1 not in shown:
                lines.append(["", None, None])
            lines.append(
                [text.get(number, codes.get(number, "")), places.get((file, number)), number]
            )
        yield {"title": os.path.basename(file), "lines": lines}


def _enclosing_lines(source: str, numbers: Iterable[int]) -> set[int]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return set(numbers)
    spans = [
        (not isinstance(node, ast.FunctionDef), range(node.lineno, (node.end_lineno or 0) + 1))
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt)
    ]
    shown = set(numbers)
    for number in list(shown):
        around = [(is_other, len(s), s) for is_other, s in spans if number in s]
        fitting = [each for each in around if each[1] <= _LONGEST_FUNCTION]
        # The innermost function, or failing that the innermost statement.
        shown.update(min(fitting, key=lambda each: each[:2])[2] if fitting else ())
    return shown
