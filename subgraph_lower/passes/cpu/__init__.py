"""Planning for the C++ target."""

from __future__ import annotations

import itertools
from typing import Any

from ...ir import Nest, Program
from .caching import with_streaming
from .pack import pack_operands, stage_transposes
from .plan import plan_nest
from .teams import form_teams


def plan_for_cpu(program: Program, width: int, threads: int, cache_bytes: int) -> Program:
    """`width` is the number of float32 lanes in a register. The rest affects speed alone."""
    steps: list[Any] = []
    serial = itertools.count()
    for step in program.steps:
        if isinstance(step, Nest) and step.device.type == "cpu":
            *nests, packed = pack_operands(program, step, width, serial)
            steps += [plan_nest(program, nest, width, threads) for nest in nests]
            staged, turn = stage_transposes(program, packed, width, serial)
            planned = plan_nest(program, staged, width, threads, turn)
            steps.append(with_streaming(program, planned, cache_bytes))
        else:
            steps.append(step)
    return program.with_steps(form_teams(steps, threads))
