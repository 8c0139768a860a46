"""Lays out a result that only loops see in the order of the operand that it is computed from.

Eager's strides matter only at the graph's edges and for ATen. Between two convolutions, whose sums
have their channels last, nothing then has to be transposed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..index import Expr, FloorDiv, Mod, dot, expand, operation_count, simplify, stride_of
from ..ir import Axis, Buffer, Element, Instruction, Loop, Program, contiguous_strides
from ..ir.axes import strides_in

_SMALLEST = 1024  # elements


def follow_layouts(program: Program) -> Program:
    steps: list[Any] = list(program.steps)
    if not any(isinstance(step, Loop) and step.is_product for step in steps):
        return program
    numbers = {id(step): number for number, step in enumerate(steps)}
    users = {b: [numbers[id(step)] for step in each] for b, each in program.users().items()}
    fixed = program.kept_buffers.union(
        program.frozen, *(s.reads for s in steps if not isinstance(s, Loop))
    )
    leading: set[Buffer] = set()  # the results of products, and what follows their order
    for number in range(len(steps)):
        loop = steps[number]
        if isinstance(loop, Loop) and loop.is_product:
            leading.update(loop.writes)
        elif isinstance(loop, Loop) and (read := _leader(program, loop, leading)):
            for write in loop.body.writes:
                touching = [steps[n] for n in users[write.buffer]]
                is_free = write.buffer not in fixed and _is_sole_writer(write.buffer, touching)
                moved = _laid_out_like(program, write, read, touching) if is_free else None
                for n, step in zip(users[write.buffer], moved or ()):
                    steps[n] = step
                leading.update(steps[number].writes if moved else ())
    return program.with_steps(steps)


def _leader(program: Program, loop: Loop, leading: set[Buffer]) -> Element | None:
    is_large = program.estimate(loop.iterations) >= _SMALLEST and not loop.overwrites
    return next((read for read in loop.body.reads if read.buffer in leading and is_large), None)


def _is_sole_writer(buffer: Buffer, steps: Sequence[Any]) -> bool:
    return all(isinstance(s, Loop) for s in steps) and sum(buffer in s.writes for s in steps) == 1


def _laid_out_like(
    program: Program, write: Element, read: Element, loops: Sequence[Loop]
) -> list[Loop] | None:
    """The loops with the buffer in its new order, unless some reader would have to divide."""
    old = write.buffer
    dims = sorted(
        strides_in(write.offset, loops[0].axes), key=lambda dim: -program.estimate(dim[1])
    )
    axes, strides = [axis for axis, _ in dims], tuple(stride for _, stride in dims)
    steps = {axis: stride_of(read.offset, axis.variable) for axis in axes}
    is_dense = strides == contiguous_strides([size for _, size in axes])
    if (
        not is_dense
        or write.offset != dot([v for v, _ in axes], strides)
        or not all(steps.values())
    ):
        return None
    order = sorted(axes, key=lambda axis: -abs(program.estimate(steps[axis])))
    if order == axes:
        return list(loops)
    sizes = tuple(size for _, size in order)
    new = dataclasses.replace(old, sizes=sizes, strides=contiguous_strides(sizes))
    divides = []

    def moved(loop: Loop, access: Instruction, element: Element) -> Element:
        if element.buffer != old:
            return element
        position = _position(element.offset, dims, loop, access)
        offset = expand(dot([position[axis] for axis in order], new.strides))
        divides.append(operation_count(offset) > operation_count(element.offset))
        return Element(new, offset)

    changed = [loop.with_elements(lambda *each, loop=loop: moved(loop, *each)) for loop in loops]  # type: ignore[misc]
    return None if any(divides) else changed


def _position(
    offset: Expr, dims: Sequence[tuple[Axis, Expr]], loop: Loop, access: Instruction
) -> dict[Axis, Expr]:
    ranges, position = loop.ranges_at(access), {}
    for axis, stride in dims:
        position[axis] = simplify(FloorDiv(offset, stride), ranges)
        offset = simplify(Mod(offset, stride), ranges)
    return position
