"""The functions and launches of a `KernelStep`."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from ...index import ZERO, Expr
from ...ir import KernelStep, Nest, structure_of
from ...launches import Config
from .function import Function, Module, TritonModule
from .grid import print_grid


def kernel_module(kernel: KernelStep) -> TritonModule:
    module = Module(kernel)
    module.workspace += kernel.tree.locals
    members: dict[Hashable, str] = {}
    for launch in kernel.tree.children:
        assert isinstance(launch, Nest)
        grids = [grid for grid in launch.walk() if grid.unit]
        configs = _configs(grids[0])
        function = Function(configs[0].constants)
        function.out.line("program = tl.program_id(0).to(INDEX)")
        starts = list(itertools.accumulate((grid.programs for grid in grids), initial=ZERO))
        if len(grids) == 1:
            print_grid(module, function, grids[0])
        elif launch.side_by_side:
            calls = [_call(module, function, *each, members) for each in zip(grids, starts)]
            _dispatch(function, list(zip(starts, calls)))
        else:
            for grid in grids:
                if grid.waits:
                    function.barrier()
                function.out.line(_call(module, function, grid.but(waits=False), ZERO, members))
        module.launch(kernel.name, function, starts[-1 if launch.side_by_side else 1], configs)
    return module.finish()


def _configs(grid: Nest) -> list[Config]:
    assert grid.unit is not None
    return [
        Config({str(name): value for name, value in constants}, warps, keeps_threads=True)
        for warps, constants in grid.unit.variants
    ]


def _call(
    module: Module, caller: Function, grid: Nest, start: Expr, members: dict[Hashable, str]
) -> str:
    """Runs one member of a shared launch. Members of the same structure share a function."""
    member, key = Function(leading=["program"]), structure_of(grid)
    print_grid(module, member, grid)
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
