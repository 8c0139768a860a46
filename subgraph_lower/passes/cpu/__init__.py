"""Planning for the C++ target."""

from __future__ import annotations

import itertools
from typing import Any

from ...ir import Nest, Program
from .caching import with_streaming
from .lanes import lane_axes
from .pack import pack_operands, stage_transposes
from .plan import plan_nest
from .teams import form_teams


def plan_for_cpu(program: Program, width: int, threads: int, cache_bytes: int) -> Program:
    """`width` is the number of float32 lanes in a register. The rest affects speed alone."""
    steps: list[Any] = []
    serial = itertools.count()
    for step in program.steps:
        if isinstance(step, Nest) and step.device.type == "cpu":
            along = lane_axes(program, step, width)
            *copies, packed = pack_operands(program, step, along, serial)
            for copy in copies:
                steps.append(
                    plan_nest(program, copy, lane_axes(program, copy, width), width, threads)
                )
            staged, turn = stage_transposes(program, packed, along[0], width, serial)
            if turn:
                along = [*(turn.across for _ in staged.stages[1:]), turn.along]
            planned = plan_nest(program, staged, along, width, threads, turn)
            steps.append(with_streaming(program, planned, cache_bytes))
        else:
            steps.append(step)
    return program.with_steps(form_teams(steps, threads))
