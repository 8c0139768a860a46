"""Checks the IR's invariants.

In a body: every value is defined before its use, and has the dtype that its operation gives;
masks and checks are bool; indices mention only the loop's axes and earlier `as_index` values;
a reduction's combiner commutes and has an identity; a scan runs along an axis.

In a nest: what `verify_tree` lists.

In a program: every buffer is written before it is read and not read after its release, every
size is bound before it is used, and an update has its input's dtype and sizes.

In a run of kernels: a temporary is used nowhere else, lies inside the workspace, and at no sizes
overlaps another that is live.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import sympy
import torch

from ...errors import InternalError
from ...index import IndirectIndex, is_nonnegative, variables
from ..body import Body
from ..buffer import Buffer
from ..dtypes import value_dtype
from ..instruction import Instruction
from ..primitives import PRIMITIVES, result_dtype
from ..printer import format_step
from ..program import Call, Program
from ..runs import KernelRun, lifetimes, room_for
from ..tree import KernelStep, tree_of
from .tree import verify_barriers, verify_tree


def verify_body(body: Body, axes: Iterable[sympy.Symbol] = ()) -> None:
    dtypes: list[Any] = list(body.params)
    known = set(axes)
    for number, instruction in body.numbered():
        if any(not 0 <= arg < number for arg in instruction.args):
            problem: str | None = "an operand is not defined yet"
        elif unknown := [v for i in instruction.indices for v in variables(i) - known]:
            problem = f"{unknown[0]} is not in scope"
        else:
            problem = _type_problem(body, instruction, [dtypes[arg] for arg in instruction.args])
        if problem:
            raise InternalError(f"{problem}:\n{body.text(number)}")
        if instruction.op == "as_index":
            known.add(IndirectIndex.of(number))
        dtypes.append(instruction.dtype)
    if any(not 0 <= n < len(dtypes) or dtypes[n] is None for n in body.results):
        raise InternalError(f"a result is not a value:\n{body.text()}")


def _type_problem(body: Body, instruction: Instruction, given: list[Any]) -> str | None:
    op, dtype, args, attrs = instruction
    gives, takes = dtype, given
    if op in PRIMITIVES:
        try:
            gives = result_dtype(op, given)
        except TypeError as error:
            return str(error)
    elif op == "load":
        gives, takes = value_dtype(attrs[0].buffer.dtype), [torch.bool] * len(given)
    elif op == "store":
        takes = [value_dtype(attrs[0].buffer.dtype), torch.bool][: len(given)]
    elif op in ("cast", "bitcast"):
        gives = value_dtype(attrs[0])
    elif op in ("check", "as_index"):
        takes = [torch.bool if op == "check" else torch.int64]
    elif op == "part":
        scan = body.definition(args[0])
        gives = scan.attrs[0].dtypes[attrs[0]] if scan and scan.op == "scan" else None
    elif op in ("reduce", "scan"):
        combiner = attrs[0]
        takes = list(combiner.body.params[len(combiner.dtypes) :])
        if combiner.body.result_dtypes != combiner.dtypes:
            return "the combiner does not return its state's dtypes"
        if op == "reduce" and (combiner.identity is None or not combiner.commutes):
            return "a reduction's combiner must commute and have an identity"
    elif op not in ("constant", "index_value", "nonnegative"):
        return f"{op} is not an operation"
    if given != takes:
        return f"{op} takes {takes}, not {given}"
    return None if gives == dtype else f"{op} gives {gives}, not {dtype}"


def verify_run(program: Program, run: KernelRun) -> None:
    others = (step for number, step in enumerate(program.steps) if number not in run.steps)
    outside = {*program.inputs, *program.constants, *program.kept_buffers, *lifetimes(others)}
    lives = lifetimes(program.steps[number] for number in run.steps)
    ends = {buffer: offset + room_for(buffer) for buffer, offset in run.offsets.items()}
    precedes = lambda a, b: is_nonnegative(run.offsets[b] - ends[a])
    live: list[Buffer] = []
    for buffer in sorted(ends, key=lambda each: lives[each].start):
        if buffer in outside:
            raise InternalError(f"{buffer.name} is needed outside the run whose workspace holds it")
        if not is_nonnegative(run.offsets[buffer]) or not is_nonnegative(run.nbytes - ends[buffer]):
            raise InternalError(f"{buffer.name} may lie outside the workspace")
        live = [other for other in live if lives[buffer].start in lives[other]]
        for other in live:
            if not precedes(buffer, other) and not precedes(other, buffer):
                raise InternalError(f"{other.name} and {buffer.name} may overlap in the workspace")
        live.append(buffer)


def verify(program: Program, outer_sizes: Collection[sympy.Symbol] = ()) -> None:
    ready: set[Any] = {*program.inputs, *program.constants}
    sizes = {*outer_sizes, *(binding.symbol for binding in program.bindings)}
    for number, step in enumerate(program.steps):
        if unbound := [size for size in getattr(step, "sizes", ()) if size not in sizes]:
            raise InternalError(f"{min(map(str, unbound))} is not bound:\n{format_step(step)}")
        if tree := tree_of(step):
            verify_tree(tree, ready, program.hints)
            for leaf in tree.leaves:
                verify_body(leaf.loop.body, [level.variable for level in leaf.path])
            if isinstance(step, KernelStep) and any(n.unit and n.unit.variants for n in step.nests):
                for launch in tree.children:
                    verify_barriers(launch)  # type: ignore[arg-type]
        elif missing := [buffer for buffer in step.reads if buffer not in ready]:
            raise InternalError(f"{missing[0].name} is not there to read:\n{format_step(step)}")
        ready.update(step.writes)
        if isinstance(step, Call):
            for nested in step.programs:
                verify(nested, sizes)
            sizes.update(binding.symbol for binding in step.bindings)
        ready.difference_update(program.releases.get(number, ()))
    for run in program.runs:
        verify_run(program, run)
    if lost := sorted(buffer.name for buffer in program.kept_buffers - ready):
        raise InternalError(f"{lost[0]} is not there when {program.name} returns")
    for target, value in program.updates:
        if (target.dtype, target.sizes) != (value.dtype, value.sizes):
            raise InternalError(f"{value.name} does not have the layout of {target.name}")
