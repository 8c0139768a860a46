"""The stages of compiling one graph, in order."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from . import passes
from .codegen.host import HostSource, emit_host
from .codegen.source import KernelSource
from .errors import InternalError, SubgraphLowerError
from .ir import Call, Nest, Program
from .ir.verify.program import verify
from .lowering import lower_graph
from .options import Options
from .runtime import cuda_graphs, launch, memory
from .schedule.library import LibraryChoice
from .targets import TARGETS

_MOST_NODES = 100_000  # more would take many minutes


def _passes(options: Options) -> dict[str, Callable[[Program], Program]]:
    def on_targets(stage: str) -> Callable[[Program], Program]:
        apply = lambda program, target: getattr(target, stage)(program, options)
        return lambda program: functools.reduce(apply, TARGETS.values(), program)

    def arrange(nests: Sequence[Nest]) -> Nest:
        target = options.target_for(nests[0].device.type)
        assert target is not None
        return TARGETS[target].arrange(nests, options.machine_for(target))

    def on_machine(change: Callable[..., Program], **more: Any) -> Callable[[Program], Program]:
        def apply(program: Program) -> Program:
            devices = {buffer.device.type for step in program.steps for buffer in step.writes}
            target = "triton" if "triton" in map(options.target_for, devices) else "cpp"
            return change(program, options.machine_for(target), **more)

        return apply

    is_native = lambda step: options.target_for(step.device.type) == "cpp"
    everywhere = passes.also_in_trips
    return {
        "inline": everywhere(on_machine(passes.inline)),
        "remove_divisions": everywhere(passes.remove_divisions),  # fusion matches linear indices
        "layout": passes.follow_layouts,  # fusion lines axes up by their strides
        "slice": on_targets("slice"),  # before fusion, which should see one slice's sizes
        "cut": everywhere(
            on_machine(passes.cut_at_conditions)
        ),  # fusion rejoins pieces that share work
        "fuse": everywhere(on_machine(passes.fuse), on_machine(passes.fuse, has_threads=False)),
        "update_inputs": everywhere(passes.update_inputs),  # fusion has settled who reads first
        "reuse": passes.reuse_operands,
        "plan": on_targets("plan"),
        "freeze": passes.freeze,  # after planning, which adds packed copies of weights
        "bundle": functools.partial(passes.bundle, names={}, arrange=arrange),
        "workspace": functools.partial(passes.plan_workspaces, is_native=is_native),
        "release": passes.plan_releases,
    }


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledGraph:
    """Every stage of one graph. Nothing is built until `launchers` is asked for."""

    module: fx.GraphModule
    options: Options
    stages: Mapping[str, Program]  # after "lower" and after each pass
    sources: Mapping[str, KernelSource]
    host: HostSource

    @property
    def program(self) -> Program:
        return self.stages["release"]

    @functools.cached_property
    def launchers(self) -> dict[str, launch.Launcher]:
        return self._for_each_kernel("load")

    def built_kernels(self) -> dict[str, dict[str, Any]]:
        return self._for_each_kernel("build")

    def _for_each_kernel(self, action: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for target, steps in _kernels_by_target(self.program, self.options).items():
            sources = {step.name: self.sources[step.name] for step in steps}
            found.update(getattr(TARGETS[target], action)(steps, sources, self.options))
        return found

    def load(self, launchers: Mapping[str, launch.Launcher] | None = None) -> launch.Host:
        """The graph as a function of a list, which it clears. `launchers` replace its own."""
        host, replays = self.host, self.options.mode == "reduce-overhead" and not launchers
        if launchers:  # They take tensors, so no temporary may lie in a workspace.
            apart = self.program.transformed(lambda each: dataclasses.replace(each, runs=()))
            host = emit_host(apart, memory.LARGE_BYTES)
        launchers = launchers or self.launchers
        function = launch.load_host(
            host.text, host.entry, host.objects, launchers, _in_aten(self.module)
        )
        if replays and (facts := cuda_graphs.recordable(self.program)):
            return cuda_graphs.Replayer(function, facts, launchers.values())
        return function


def _in_aten(module: fx.GraphModule) -> launch.Host:
    return lambda inputs: module.forward(*inputs)


def compile_graph(module: fx.GraphModule, options: Options, name: str = "graph") -> CompiledGraph:
    _refuse_if_too_large(module, name)
    stages = _stages(module, options, name, LibraryChoice(options))
    program = stages["release"]
    sources: dict[str, KernelSource] = {}
    for target, steps in _kernels_by_target(program, options).items():
        sources.update(TARGETS[target].emit(steps))
    return CompiledGraph(module, options, stages, sources, emit_host(program, memory.LARGE_BYTES))


def _stages(
    module: fx.GraphModule, options: Options, name: str, library: LibraryChoice
) -> dict[str, Program]:
    program = _verified(passes.mark_frozen(lower_graph(module, options, name, library)), "lower")
    stages = {"lower": program}
    for stage, change in _passes(options).items():
        stages[stage] = program = _verified(program.transformed(change), stage)
        if stage == "fuse" and library.reconsider(program):
            return _stages(module, options, name, library)  # with fewer products in loops
    return stages


def _refuse_if_too_large(module: fx.GraphModule, name: str) -> None:
    limit = os.environ.get("SUBGRAPH_LOWER_MAX_NODES") or str(_MOST_NODES)
    if not limit.isdecimal():
        raise SubgraphLowerError(f"SUBGRAPH_LOWER_MAX_NODES must be a whole number, not {limit!r}")
    if (nodes := len(module.graph.nodes)) > int(limit):
        raise SubgraphLowerError(
            f"The {name} graph has {nodes} nodes, and subgraph_lower compiles at most {limit}. "
            "A Python loop was probably unrolled: compile its body alone, write it as a scan, or "
            "raise SUBGRAPH_LOWER_MAX_NODES."
        )


def _kernels_by_target(program: Program, options: Options) -> dict[Any, list[Any]]:
    """One step for each name: those that share a name share their code."""
    named: dict[Any, dict[str, Any]] = defaultdict(dict)
    for step in program.all_steps():
        if not isinstance(step, Call):
            named[options.target_for(step.device.type)].setdefault(step.name, step)
    return {target: list(steps.values()) for target, steps in named.items()}


def _verified(program: Program, stage: str) -> Program:
    if os.environ.get("SUBGRAPH_LOWER_VERIFY"):
        try:
            verify(program)
        except InternalError as error:
            raise InternalError(f"after the stage {stage!r}, {error}") from error
    return program
