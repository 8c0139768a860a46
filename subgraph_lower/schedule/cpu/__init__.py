"""Scheduling for processors with threads, caches and short vectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ...ir import Nest, Program, Step
from ...ir.level import THREAD_COUNT
from ...ir.tree import Unit
from ...machine import Machine
from ..context import Context
from ..names import with_names
from .place import placed
from .plan import plan_nest
from .sequences import plan_sequence, sliced
from .teams import arrange

__all__ = ["arrange", "context_for", "schedule", "sliced", "units_for"]


def schedule(
    program: Program, machine: Machine, choose: Callable[[Context, Nest], list[Nest]] | None = None
) -> Program:
    """`choose` takes the place of the cost model, to pick among each nest's candidates."""
    context = context_for(program, machine)
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Nest) and step.device.type == "cpu":
            steps += (choose or units_for)(context, step)
        else:
            steps.append(step)
    # A packed copy of frozen weights is worth keeping, whatever its size.
    frozen = program.frozen | context.frozen_copies
    return dataclasses.replace(program.with_steps(steps), frozen=frozen)


def context_for(program: Program, machine: Machine) -> Context:
    hints = {**program.hints, THREAD_COUNT: max(machine.threads, 2)}
    return Context(dataclasses.replace(program, hints=hints), machine, torch.device("cpu"))


def units_for(context: Context, nest: Nest, rank: int = 0) -> list[Nest]:
    """The nests that pack its operands, and then itself."""
    tree, copies, work, choices = (
        plan_sequence(context, nest) if nest.is_sequential else plan_nest(context, nest, rank)
    )
    plain = lambda copy: context.but(changing=frozenset(copy.reads))
    before = [u for each in copies for u in units_for(plain(each), Nest.of(each.axes, [each]))]
    return [*before, placed(with_names(tree.but(unit=Unit(work, choices))))]
