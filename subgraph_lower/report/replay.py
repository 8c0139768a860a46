"""Stores what a saved graph's kernels need besides their text, and runs them from that folder."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch

from ..codegen.cpp import CppSource
from ..codegen.source import KernelSource
from ..compat.operators import HigherOrderOperator, OpOverload
from ..index import size_symbol
from ..ir import Call
from ..ir.body_text import Line
from ..ir.buffer import span_of
from ..lowering.nodes import is_plain
from ..pipeline import CompiledGraph
from ..runtime import launch
from ..targets import TARGETS
from .kernels import launches
from .runner import Runner, copy_of, layout_of, made_up

STATE_FILE, HOST_FILE = "state.pickle", "host.py"
SCRIPT = f'''\
"""Builds the files in kernels/ and runs them through {HOST_FILE}. Edit any of them, and run again.

If the graph calls custom operators, import their module here first.
"""

from pathlib import Path

from subgraph_lower.report.replay import replay

outputs = replay(Path(__file__).parent)

if __name__ == "__main__":
    for number, output in enumerate(outputs):
        print(f"output {{number}}:", output)
'''
_MOST_INPUT_BYTES = 64 << 20


class _State(NamedTuple):
    steps: dict[str, Any]
    sources: dict[str, KernelSource]
    options: Any
    entry: str
    objects: dict[str, Any]
    inputs: list[Any]


def kernel_file(source: KernelSource) -> Path:
    return Path("kernels", source.name + (".cpp" if source.target == "cpp" else ".py"))


def state_of(runner: Runner, with_inputs: bool) -> bytes:
    compiled = runner.compiled
    steps = {step.name: step for step, _ in launches(compiled)}
    host = compiled.host.entry, dict(compiled.host.objects)
    inputs = _real_inputs(runner) if with_inputs and runner.first_inputs else _layouts(runner)
    state = _State(steps, dict(compiled.sources), compiled.options, *host, inputs)
    _Pickler(file := io.BytesIO(), compiled).dump(state)
    return file.getvalue()


def replay(folder: Path) -> Any:
    """The graph's outputs. Like the script beside it, the folder's state is code that runs."""
    state: _State = pickle.loads((folder / STATE_FILE).read_bytes())
    launchers: dict[str, launch.Launcher] = {}
    for name, source in state.sources.items():
        text = (folder / kernel_file(source)).read_text(encoding="utf-8")
        source = dataclasses.replace(source, lines=tuple(map(Line, text.splitlines())))
        if isinstance(source, CppSource):
            source = dataclasses.replace(source, definitions=(source.lines,))
        launchers |= TARGETS[source.target].load([state.steps[name]], {name: source}, state.options)
    text = (folder / HOST_FILE).read_text(encoding="utf-8")
    host = launch.load_host(text, state.entry, state.objects, launchers)
    with torch.no_grad():
        return host(list(map(made_up, state.inputs)))


def _layouts(runner: Runner) -> list[Any]:
    return [layout_of(node.meta.get("val")) for node in runner.placeholders]


def _real_inputs(runner: Runner) -> list[Any]:
    """The smallest of the real inputs, which hold the indices and masks, and layouts for others."""
    inputs: list[Any] = list(runner.first_inputs or ())
    # A copy keeps the gaps between elements, so those count too.
    plain = ((number, each) for number, each in enumerate(inputs) if is_plain(each))
    room = _MOST_INPUT_BYTES
    for size, number in sorted((span_of(x.shape, x.stride()) * x.itemsize, n) for n, x in plain):
        room -= size
        inputs[number] = copy_of(inputs[number]) if room >= 0 else layout_of(inputs[number])
    return inputs


class _Pickler(pickle.Pickler):
    """Operators are saved by name, and so are sizes, whose classes are made on demand."""

    def __init__(self, file: io.BytesIO, compiled: CompiledGraph) -> None:
        super().__init__(file)
        targets = [step.target for step in compiled.program.all_steps() if isinstance(step, Call)]
        # The host calls an overload's inner function, which does not know its own name.
        self._overloads = {id(op._op): op for op in targets if hasattr(op, "_op")}

    def reducer_override(self, value: Any) -> Any:
        value = self._overloads.get(id(value), value)
        if isinstance(value, OpOverload):
            return _operator, (str(value).split("."),)
        if isinstance(value, HigherOrderOperator):
            return _operator, (["higher_order", value.name()],)
        if isinstance(value, sympy.Symbol) and hasattr(value, "least"):
            return size_symbol, (value.name, value.least)
        return NotImplemented


def _operator(path: Sequence[str]) -> Any:
    found: Any = torch.ops
    for name in path:
        found = getattr(found, name)
    return found
