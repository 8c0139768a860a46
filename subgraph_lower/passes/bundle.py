"""Puts neighbouring nests into one kernel, since each call from the host has a cost."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..ir import PRIMITIVES, Buffer, KernelStep, Nest, Program, structure_of, unique

LARGE_BYTES = 1 << 20


def bundle(
    program: Program, names: dict[Hashable, str], arrange: Callable[[Sequence[Nest]], Nest]
) -> Program:
    """A kernel's buffers all exist at once, so it ends where that would raise the peak.

    Kernels with the same structure get the same name, which `names` remembers for the graph.
    """
    last_use = {b: n for n, step in enumerate(program.steps) for b in step.reads + step.writes}
    is_large = lambda b: program.estimate(b.numel) * b.dtype.itemsize >= LARGE_BYTES
    existing: set[Any] = {*program.inputs, *program.constants}
    kept = program.kept_buffers
    steps: list[Any] = []
    frees_memory = False
    for number, step in enumerate(program.steps):
        if not isinstance(step, Nest):
            steps.append(step)
        else:
            allocates = any(is_large(buffer) for buffer in step.writes if buffer not in existing)
            nests = steps[-1] if steps and isinstance(steps[-1], list) else None
            if nests is None or nests[0].device != step.device or (frees_memory and allocates):
                steps.append(nests := [])
                frees_memory = False
            nests.append(step)
            dying = [b for b in step.buffers if last_use[b] == number and b not in kept]
            frees_memory |= any(map(is_large, dying))
        existing.update(step.writes)
    kernels = (_kernel(arrange(s), names) if isinstance(s, list) else s for s in steps)
    return program.with_steps(kernels)


def _kernel(tree: Nest, names: dict[Hashable, str]) -> KernelStep:
    key = structure_of(tree)
    if key not in names:
        names[key] = f"k{len(names)}_{_name(tree)}"
    return KernelStep(names[key], tree)


def _name(tree: Nest) -> str:
    """The user's function, then the operators that say most about the work."""
    weights: dict[str, int] = {}
    for body in (leaf.loop.body for leaf in tree.leaves):
        for instruction, origin in zip(body.instructions, body.origins):
            if origin:
                weight = PRIMITIVES[instruction.op].cost if instruction.op in PRIMITIVES else 0
                weight = 1000 if instruction.op in ("reduce", "scan") else weight
                operator = origin.operator.split(".")[:2][-1]
                weights[operator] = max(weights.get(operator, 0), weight)
    telling = sorted(weights, key=lambda operator: -weights[operator])[:3]
    functions = [origin.function for origin in tree.origins]
    words = [*functions[-1:], *(each for each in weights if each in telling)]
    words = [re.sub(r"[\W_]+", "_", word, flags=re.ASCII).strip("_") for word in words]
    return "_".join(unique(word[:24].strip("_") for word in words if word)) or "copy"


def plan_releases(program: Program) -> Program:
    """Lets go of each buffer after its last use."""
    last_use: dict[Buffer, int] = {}
    for number, step in enumerate(program.steps):
        last_use.update(dict.fromkeys(step.reads + step.writes, number))
    kept = program.kept_buffers.union(program.constants)
    releases: dict[int, tuple[Buffer, ...]] = {}
    for buffer, number in last_use.items():
        if buffer not in kept:
            releases[number] = (*releases.get(number, ()), buffer)
    return dataclasses.replace(program, releases=releases)
