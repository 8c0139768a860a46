"""What a call holds in memory: at its peak, and from the forward until the backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..index import ZERO, spell
from ..ir import Buffer, Call, Origin, Program, View, unique
from ..ir.dtypes import dtype_name
from ..ir.runs import KernelRun
from ..lowering.nodes import origin_of
from ..pipeline import CompiledGraph
from .runner import Runner


class Held(NamedTuple):
    """A buffer, for people."""

    name: str
    shape: str
    nbytes: int  # at the sizes of the first call
    origin: Origin | None
    role: str = ""


class Peak(NamedTuple):
    """The most that a call holds at once, beside what its caller does."""

    step: Any
    live: tuple[Held, ...]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.live)


def saved_for_backward(forward: Runner) -> list[Held]:
    """Each buffer once. An input has that role, since saving it takes no memory of its own."""
    return list(_saved(forward).values())


def recomputed(backward: Runner) -> list[Origin]:
    """The forward's operators that the backward runs again, instead of reading their results."""
    return [
        origin_of(node)
        for node in backward.compiled.module.graph.nodes
        if node.op == "call_function"
        and node.meta.get("partitioner_tag") == "is_forward"
        and not getattr(node.target, "is_view", True)
    ]


def peak(runner: Runner) -> Peak | None:
    """Counts buffers and workspaces. What an ATen operator or a thread uses inside is unknown.

    A backward starts out holding what its forward saved, and frees each after its last use.
    """
    compiled, saved = runner.compiled, _saved(runner.forward or runner)
    saved = {name: each._replace(role="saved") for name, each in saved.items() if not each.role}
    inputs = zip(runner.placeholders, compiled.program.inputs) if runner.forward else ()
    at_first = {holder: saved[node.name] for node, holder in inputs if node.name in saved}
    roles = {buffer.name: "result" for buffer in compiled.program.output_buffers}
    if not runner.forward:
        roles.update({each.name: "saved" for each in saved.values()})
    origins = _origins(compiled)
    describe = lambda program, buffer: _held(program, buffer, origins, roles.get(buffer.name, ""))
    return _peak(compiled, describe, compiled.program, at_first)


def _peak(
    compiled: CompiledGraph,
    describe: Callable[[Program, Buffer], Held],
    program: Program,
    live: dict[Any, Held],
) -> Peak | None:
    highest, most, existing = None, 0, set(program.inputs)
    held = functools.partial(describe, program)
    runs = {number: run for run in program.runs for number in run.steps}
    existing.update(buffer for run in program.runs for buffer in run.offsets)
    for number, step in enumerate(program.steps):
        run = runs.get(number, KernelRun(range(number, number + 1), {}, ZERO))
        if number != run.steps.start:
            continue
        written = (buffer for n in run.steps for buffer in program.steps[n].writes)
        made = {buffer: held(buffer) for buffer in written if buffer not in existing}
        existing.update(made)
        if isinstance(step, Call) and step.programs:  # Its results are those of a nested program.
            peaks = filter(None, (_peak(compiled, describe, each, {}) for each in step.programs))
            options = [*(each.live for each in peaks), tuple(made.values())]
            during = max(options, key=lambda each: sum(x.nbytes for x in each))
        else:
            made = {} if isinstance(step, Call) and step.aliases else made
            script = getattr(compiled.sources.get(getattr(step, "name", "")), "script", None)
            workspace = [held(buffer) for buffer in getattr(script, "workspace", ())]
            workspace += [_workspace(program, run)] if run.offsets else []
            during = (*made.values(), *workspace)
        now = Peak(step, (*live.values(), *during))
        if now.nbytes > most:
            highest, most = now, now.nbytes
        live.update(made)
        for buffer in (each for n in run.steps for each in program.releases.get(n, ())):
            live.pop(buffer, None)
    return highest and highest._replace(live=tuple(sorted(highest.live, key=lambda x: -x.nbytes)))


def workspaces(program: Program) -> list[tuple[Held, int]]:
    """Each workspace of a run of kernels, with the number of its temporaries."""
    runs = ((each, run) for each in program.walk() for run in each.runs if run.offsets)
    return [(_workspace(each, run), len(run.offsets)) for each, run in runs]


def _workspace(program: Program, run: KernelRun) -> Held:
    return Held("workspace", f"u8[{spell(run.nbytes)}]", program.estimate(run.nbytes), None)


def shape_of(buffer: Buffer) -> str:
    return f"{dtype_name(buffer.dtype)}[{', '.join(map(spell, buffer.sizes))}]"


def _held(program: Program, buffer: Buffer, origins: dict[str, Origin], role: str) -> Held:
    nbytes = program.estimate(buffer.span) * buffer.dtype.itemsize
    return Held(buffer.name, shape_of(buffer), nbytes, origins.get(buffer.name), role)


def _saved(forward: Runner) -> dict[str, Held]:
    """By the backward's name for it. A saved view keeps its whole buffer alive."""
    if not forward.backward:
        return {}
    program, origins = forward.compiled.program, _origins(forward.compiled)
    wanted = {node.name for node in forward.backward.placeholders}
    (output,) = forward.compiled.module.graph.find_nodes(op="output")
    names = {
        value.buffer: node.name
        for node, value in zip(output.args[0], program.outputs)
        if isinstance(value, View) and node.name in wanted
    }
    given = {*program.inputs, *program.constants}
    return {name: _held(program, b, origins, "input" * (b in given)) for b, name in names.items()}


def _origins(compiled: CompiledGraph) -> dict[str, Origin]:
    """By buffer. Before any fusion, each is written by the step of one operator."""
    found = {}
    for step in compiled.stages["lower"].all_steps():
        body = getattr(step, "body", None)
        origins = unique(filter(None, body.origins)) if body else getattr(step, "origins", None)
        for origin in (origins or [getattr(step, "origin", None)])[-1:]:
            found.update({buffer.name: origin for buffer in step.writes if origin})
    return found
