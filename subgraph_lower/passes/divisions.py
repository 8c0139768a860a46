"""Makes indices linear again where a reshape divides an axis."""

from __future__ import annotations

from ..index import (
    Expr,
    FloorDiv,
    Mod,
    exact_quotient,
    is_nonnegative,
    linear,
    magnitude,
    operations,
    spell,
)
from ..ir import Loop, Program
from ..ir.axes import split_axis, unused_variable


def remove_divisions(program: Program) -> Program:
    return program.with_steps(
        _without_divisions(step) if isinstance(step, Loop) else step for step in program.steps
    )


def _divisions(loop: Loop) -> list[Expr]:
    found = {each for index in loop.body.indices for each in operations(index)}
    return sorted((each for each in found if isinstance(each, (FloorDiv, Mod))), key=spell)


def _without_divisions(loop: Loop) -> Loop:
    divisions = _divisions(loop)
    for division in divisions:
        dividend, divisor = division.args
        for variable, size in loop.axes:
            coefficient = linear(dividend).get(variable)
            inner = coefficient and exact_quotient(divisor, magnitude(coefficient))
            if inner in (None, 1, size) or variable in loop.scanned:
                continue
            if is_nonnegative(inner) and exact_quotient(size, inner) is not None:
                split = split_axis(loop, variable, inner, unused_variable([loop]))
                if len(_divisions(split)) < len(divisions):
                    return _without_divisions(split)
    return loop
