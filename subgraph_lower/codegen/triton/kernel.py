"""The functions and launches of a `Kernel`."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from ...index import ZERO, Expr
from ...ir import Kernel, Nest, structure_of
from ...ir.gpu_plan import Grid, launch_groups
from ...launches import Config
from .function import Function, Module, TritonModule
from .grid import print_grid


def kernel_module(kernel: Kernel) -> TritonModule:
    module = Module(kernel)
    module.workspace += [buffer for nest in kernel.nests for buffer in nest.plan.workspace]
    members: dict[Hashable, str] = {}
    grids = [grid for nest in kernel.nests for grid in nest.plan.grids]
    for group, in_turn in launch_groups(grids):
        configs = _configs(group[0])
        function = Function(configs[0].constants)
        function.out.line("program = tl.program_id(0).to(INDEX)")
        starts = list(itertools.accumulate((grid.programs for grid in group), initial=ZERO))
        if len(group) == 1:
            print_grid(module, function, group[0])
        elif in_turn:
            for grid in group:
                function.out.line(_call(module, function, grid, ZERO, members))
                function.out.line("tl.debug_barrier()")
        else:
            calls = [_call(module, function, *each, members) for each in zip(group, starts)]
            _dispatch(function, list(zip(starts, calls)))
        module.launch(kernel.name, function, 1 if in_turn else starts[-1], configs)
    return module.finish()


def _configs(grid: Grid) -> list[Config]:
    tuned = [tile for tile in grid.tiles if tile.block.is_Symbol]
    return [
        Config({str(tile.block): tile.blocks[number] for tile in tuned}, warps, keeps_threads=True)
        for number, warps in enumerate(grid.warps)
    ]


def _call(
    module: Module, caller: Function, grid: Grid, start: Expr, members: dict[Hashable, str]
) -> str:
    """Runs one member of a shared launch. Members of the same structure share a function."""
    member = Function(leading=["program"])
    print_grid(module, member, grid)
    in_registers = [buffer in grid.registers for stage in grid.stages for buffer in stage.writes]
    key = structure_of(Nest((), grid.stages)), grid.tiles, grid.shared, *in_registers
    if key not in members:
        members[key] = module.define(f"{module.step.name}_member", member)
    first = f" - {caller.spell.tight(start)}" if start != 0 else ""
    return f"{members[key]}(program{first}, {', '.join(caller.pass_on(member))}, INDEX)"


def _dispatch(function: Function, calls: Sequence[tuple[Expr, str]]) -> None:
    if len(calls) == 1:
        return function.out.line(calls[0][1])
    half = len(calls) // 2
    with function.out.block(f"if program < {function.spell(calls[half][0])}:"):
        _dispatch(function, calls[:half])
    with function.out.block("else:"):
        _dispatch(function, calls[half:])
