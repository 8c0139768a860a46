"""Turns a compiled graph into a program that needs nothing from outside but the caller's memory.

Weights become constants, results become inputs that it writes, and all else lies in one workspace.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import drivers
from ..codegen.library.host import can_run, deliver
from ..codegen.library.interface import C_TYPES, Interface, Parameter, Role
from ..errors import FallbackError, SubgraphLowerError
from ..ir import Buffer, Call, Origin, Program, View, contiguous_strides, leaves, unique
from ..ir.attention import Attention
from ..ir.buffer import has_strides
from ..ir.evaluate.program import evaluate
from ..passes.workspace import place
from .guards import guards_of
from .tracing import KEEPS_NO_STATE, Traced

_GENERATOR = drivers.lend_generator, drivers.return_generator


def close(traced: Traced, name: str) -> tuple[Program, Interface]:
    program = traced.compiled.program
    program = dataclasses.replace(program, outputs=program.outputs[traced.tokens :])
    values = dict(zip(program.inputs, traced.inputs))
    holders: dict[int, Any] = {id(value): holder for holder, value in values.items()}
    given = [holders[id(each.tensor)] for each in traced.arguments]
    weights = {x: values[x] for x in program.inputs if isinstance(x, Buffer) and x not in given}
    program = _with_weights(program, weights)
    _refuse_obstacles(program)
    written = {buffer for step in program.steps for buffer in step.writes}
    if changed := [buffer.name for buffer in weights if buffer in written]:
        raise SubgraphLowerError(f"The function changes {', '.join(changed)}. {KEEPS_NO_STATE}")

    read = program.output_buffers.union(*(step.reads for step in program.steps))
    role = lambda x: Role.UPDATED if x in written else Role.READ if x in read else Role.UNUSED
    parameters = [Parameter(each.name, x, role(x)) for each, x in zip(traced.arguments, given)]
    program, results = _with_results(program, written)
    for number, result in enumerate(results):
        parameters.append(Parameter(f"result{number if results[1:] else ''}", result, Role.RESULT))
    for each in parameters:
        if each.buffer.dtype not in C_TYPES:
            raise SubgraphLowerError(f"A library has no type for {each.name}: {each.buffer.dtype}.")
    sizes = {binding.symbol: program.hints[binding.symbol] for binding in program.bindings}
    for (_, tensor), buffer in zip(
        traced.arguments, given
    ):  # The hint of an unbacked size is a guess.
        sizes.update((x, n) for x, n in zip(buffer.sizes, tensor.shape) if x in sizes)
    inputs = tuple(each.buffer for each in parameters)
    program = dataclasses.replace(program, inputs=inputs).transformed(_in_one_workspace)
    machine = traced.compiled.options.machine_for("cpp")
    guards = guards_of(traced.compiled.module)
    return program, Interface(name, tuple(parameters), sizes, guards, machine)


def _with_weights(program: Program, weights: dict[Buffer, torch.Tensor]) -> Program:
    """What is computed from the weights alone is computed now, whatever it is written for."""
    constants, steps = {**program.constants, **weights}, []
    for step in program.steps:
        if isinstance(step, Call) and step.once:
            preparing, operands = step.args
            results = evaluate(preparing, [constants[each.buffer] for each in operands])
            constants.update(zip(step.results, results))
        else:
            steps.append(step)
    read = program.output_buffers.union(*(step.reads for step in steps))
    constants = {buffer: value for buffer, value in constants.items() if buffer in read}
    return dataclasses.replace(program, steps=tuple(steps), constants=constants, releases={})


def _refuse_obstacles(program: Program) -> None:
    found = unique(text for step in program.all_steps() for text in _obstacles(step))
    if found:
        raise FallbackError("A library cannot hold what only torch can run:\n" + "\n".join(found))


def _obstacles(step: Any) -> Iterator[str]:
    def described(why: str) -> str:
        return f"{step.origin.operator}: {why}" + f"\n  {step.origin.source}".rstrip()

    if isinstance(step, Attention) and step.gradients:
        yield described("it is the gradient of attention")
    elif isinstance(step, Call) and step.target in _GENERATOR:
        yield described("it draws from torch's generator of random numbers")
    elif isinstance(step, Call) and not can_run(step):
        yield described(step.reason or "it runs in Python")
    elif isinstance(step, Call) and step.programs:
        returned = [each for nested in step.programs for each in leaves(nested.outputs)]
        if step.bindings or not all(isinstance(each, View | None) for each in returned):
            yield described("it returns a size")
        elif not all(_fits(nested, step.args[-1]) for nested in step.programs):
            yield described("it was traced for operands of other strides")


def _fits(nested: Program, operands: Sequence[Any]) -> bool:
    pairs = ((x, view) for x, view in zip(nested.inputs, operands) if isinstance(x, Buffer))
    return not nested.bindings and all(has_strides(view, x.strides) for x, view in pairs)


def _with_results(program: Program, written: set[Buffer]) -> tuple[Program, list[Buffer]]:
    """A result is computed in the caller's memory where it can be, and is otherwise copied."""
    results: list[Buffer] = []
    copied: list[tuple[View, Buffer]] = []
    for number, view in enumerate(leaves(program.outputs)):
        own, strides = view.buffer, contiguous_strides(view.sizes)
        result = Buffer(f"result{number}_", own.dtype, own.device, view.sizes, strides)
        is_free = own in written and own not in program.inputs
        is_free = is_free and not any(own.name == each.name for each in results)
        is_all = view.offset == 0 and has_strides(view, strides)
        if is_free and is_all and (own.span - view.numel).expand() == 0:
            result = dataclasses.replace(result, name=own.name)
        else:
            copied.append((view, result))
        results.append(result)
    views, targets = zip(*copied) if copied else ((), ())
    steps = *program.steps, Call(deliver, views, {}, targets, Origin("results", "copy"))
    return dataclasses.replace(program, steps=steps, outputs=()), results


def _in_one_workspace(program: Program) -> Program:
    """A nested program's outputs must last until its caller has copied them."""
    if program.outputs:
        last = Call(deliver, tuple(leaves(program.outputs)), {}, None, Origin("outputs", "copy"))
        program = dataclasses.replace(program, steps=(*program.steps, last), outputs=())
    outside = {each.name for each in program.inputs}
    written = unique(x for step in program.steps for x in step.writes if x.name not in outside)
    run = place(program, range(len(program.steps)), written)
    return dataclasses.replace(program, runs=(run,), releases={})
