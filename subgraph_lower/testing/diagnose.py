"""Finds the stage, the kernel and the element at which a result first went wrong."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from ..frontend.fallbacks import nodes_of
from ..ir import Buffer, Call, Origin, Program, arguments_of, leaves, loops_in
from ..ir.evaluate.program import Run, evaluate
from ..ir.loops import origins_of
from ..lowering.nodes import operator_name
from ..report.kernels import launches
from ..report.runner import Engine, Runner, copies, with_aten, with_evaluator
from ..runtime.launch import Launcher
from .compare import Tolerance, difference

# Runs the whole function in one way, and says what is wrong with the outcome, if anything is.
Verdict = Callable[[Engine], "str | None"]

# Stages round differently, so look for a gross difference before a fine one.
_TOLERANCES = (Tolerance(rtol=0.05, atol=1e-3), Tolerance())


def diagnose(runner: Runner, verdict: Verdict) -> str:
    operators = {operator_name(node.target) for node in nodes_of(runner.compiled.module)}
    advice = "\nIf a combine_fn is not associative, that is the cause: try check_associative."
    return _cause(runner, verdict) + advice * ("associative_scan" in operators)


def _cause(runner: Runner, verdict: Verdict) -> str:
    """Blames a stage by the same test that failed, and then compares its buffers one by one."""
    stages = list(runner.compiled.stages)
    if not _trouble(verdict, with_evaluator()):
        found = _search(verdict, _kernels_beside_evaluator)
        return f"The IR is right after every pass, so the fault is in generated code.{found}"
    if (trouble := _trouble(verdict, with_aten)) and not trouble.startswith("raises"):
        return (
            "The FX graph is already wrong when ATen runs it, so the cause lies before lowering: "
            "in tracing, or in a decomposition."
        )
    number = next(n for n, stage in enumerate(stages) if _trouble(verdict, with_evaluator(stage)))
    before = stages[number - 1] if number else None
    found = _search(verdict, lambda *context: _stage_beside(stages[number], before, *context))
    return f"It first goes wrong in the stage {stages[number]!r}.{found}"


def _trouble(verdict: Verdict, engine: Engine) -> str | None:
    try:
        return verdict(engine)
    except Exception as error:
        return f"raises {error!r}"


def _search(verdict: Verdict, watching: Callable[[list[str], Tolerance], Engine]) -> str:
    for tolerance in _TOLERANCES:
        findings: list[str] = []
        trouble = _trouble(verdict, watching(findings, tolerance))
        if findings:
            return "\n" + findings[0]
    return f"\nEvaluating it {trouble}" if trouble and trouble.startswith("raises") else ""


def _kernels_beside_evaluator(findings: list[str], tolerance: Tolerance) -> Engine:
    def engine(runner: Runner, inputs: list[Any]) -> Any:
        steps = {step.name: step for step, _ in reversed(list(launches(runner.compiled)))}

        def watched(step: Any, launcher: Launcher) -> Launcher:
            buffers, sizes = arguments_of(step)

            def launch(*args: Any) -> None:
                machine = Run(dict(zip(sizes, args[len(buffers) :])))
                machine.memory.update(zip(buffers, copies(args)))
                machine.run(step)
                launcher(*args)
                got = dict(zip(buffers, args))
                for buffer in step.writes:
                    want = machine.memory[buffer]
                    if found := difference(got[buffer], want, None, tolerance, "the evaluator"):
                        findings.append(_finding(runner, step, buffer, found))

            return launch

        launchers = runner.compiled.launchers
        return runner.compiled.load({n: watched(steps[n], launchers[n]) for n in launchers})(inputs)

    return engine


def _stage_beside(
    stage: str, before: str | None, findings: list[str], tolerance: Tolerance
) -> Engine:
    """Runs a stage, and the one `before` it or else the FX graph, on the same inputs."""

    def engine(runner: Runner, inputs: list[Any]) -> Any:
        program = runner.stage(stage)
        with torch.random.fork_rng([]):
            if before:
                earlier = _run(runner.stage(before), copies(inputs))[1]
                wanted = {getattr(holder, "name", ""): value for holder, value in earlier.items()}
            else:
                wanted = dict(_values_in_aten(runner.compiled.module, program, copies(inputs)))
        outputs, memory = _run(program, inputs)
        source = f"the stage {before!r}" if before else "ATen"
        for step in program.steps:
            for buffer in step.writes:
                got, want = memory[buffer], wanted.get(buffer.name)
                comparable = want is not None and (got.shape, got.dtype) == (want.shape, want.dtype)
                if comparable and (found := difference(got, want, None, tolerance, source)):
                    findings.append(_finding(runner, step, buffer, found))
                    return outputs
        return outputs

    return engine


def _run(program: Program, inputs: list[Any]) -> tuple[Any, Mapping[Any, Any]]:
    """The outputs, and the last value of every buffer."""
    machines = [Run()]
    outputs = evaluate(program, inputs, watch=lambda _, machine: machines.append(machine))
    return outputs, machines[-1].memory


def _values_in_aten(
    module: fx.GraphModule, program: Program, inputs: list[Any]
) -> Iterator[tuple[str, Any]]:
    """By buffer name. Lowering names a node's results after it, and its temporaries otherwise."""
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*inputs, enable_io_processing=False)
    values = {node.name: value for node, value in interpreter.env.items()}
    results: dict[str, set[str]] = {}
    for step in program.steps:
        for buffer in step.writes:
            node = getattr(_origin(step, buffer), "node", "")
            if re.fullmatch(rf"(t_)?{re.escape(node.strip('_'))}(_\d+_)?", buffer.name):
                results.setdefault(node, set()).add(buffer.name)
    for node, names in results.items():
        tensors = [each for each in leaves(values.get(node)) if isinstance(each, torch.Tensor)]
        if len(tensors) == len(names):
            yield from zip(sorted(names, key=lambda name: (len(name), name)), tensors)


def _origin(step: Any, buffer: Buffer) -> Origin | None:
    """Where the value that a step stores into `buffer` comes from."""
    for loop in loops_in(step):
        for number, instruction in loop.body.numbered():
            if instruction.op != "load" and buffer in (e.buffer for e in instruction.elements):
                return loop.body.origin(number)
    return getattr(step, "origin", None)


def _finding(runner: Runner, step: Any, buffer: Buffer, found: str) -> str:
    graph, doer = runner.compiled.program.name, _doer(runner, step)
    lines = [
        f"In the {graph} graph, {doer} computes the buffer {buffer.name} wrongly:",
        f"  {found}.",
    ]
    if origin := _origin(step, buffer):
        lines += [f"It holds the result of {origin.operator}, from", f"  {origin.source or '?'}"]
    return "\n".join(lines)


def _doer(runner: Runner, step: Any) -> str:
    if isinstance(step, Call):
        return f"a call of {step.origin.operator}"
    if hasattr(step, "name"):
        return f"the kernel {step.name}"
    origins = set(origins_of([loop.body for loop in loops_in(step)]))
    kernels = [each for each, _ in launches(runner.compiled) if origins & set(each.origins)]
    return f"a loop of the kernel {kernels[0].name}" if kernels else "a loop"
