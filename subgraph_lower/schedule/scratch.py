"""Shrinks a fused nest's locals to what one trip of the outer levels needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..index import (
    ZERO,
    Expr,
    FloorDiv,
    Mod,
    Variable,
    dot,
    estimate,
    expand,
    is_nonnegative,
    magnitude,
    simplify,
    substitute,
    variables,
)
from ..ir import Axis, Buffer, Element, Loop, Nest, contiguous_strides
from ..ir.axes import redirected, strides_in

Window = tuple[Expr, Expr]  # where the part of an axis starts, and its greatest length


def shrunk(
    nest: Nest,
    windows: Mapping[Variable, Window],
    order: Callable[[int, Variable], int],
    only: Iterable[Buffer] | None = None,
) -> tuple[list[Loop], dict[Buffer, Buffer]]:
    """The stages, and the new buffer for each local that could be shrunk.

    `windows` has the shared axes that the stages walk a range of. `order(stage, variable)` sorts
    the dimensions of what that stage writes, from the outermost.
    """
    stages, shared = nest.stages, {axis.variable for axis in nest.shared}
    wanted = set(nest.locals if only is None else only)
    moved: list[dict[Element, Element]] = [{} for _ in stages]
    smaller = {}
    for number, writer in enumerate(stages):
        for write in writer.body.writes:
            own = _own_dims(write.offset, writer, shared) if write.buffer in wanted else None
            if own is None:
                continue
            dims = [axis for axis in writer.axes if axis.variable in variables(write.offset)]
            dims = [a for a in dims if a.variable not in shared or a.variable in windows]
            dims.sort(key=lambda axis: order(number, axis.variable))
            sizes = tuple(windows[v][1] if v in windows else size for v, size in dims)
            strides = contiguous_strides(sizes)
            smaller[write.buffer] = dataclasses.replace(write.buffer, sizes=sizes, strides=strides)
            for stage, moves in zip(stages, moved):
                for access in stage.body.reads + stage.body.writes:
                    if access.buffer == write.buffer:
                        at = _position(access, stage, write.offset, own)
                        at |= {v: v - start for v, (start, _) in windows.items()}
                        offset = dot([at[v] for v, _ in dims], strides)
                        moves[access] = Element(smaller[write.buffer], offset)
    return [redirected(stage, moves) for stage, moves in zip(stages, moved)], smaller


def _own_dims(offset: Expr, writer: Loop, shared: set[Variable]) -> list[tuple[Axis, Expr]] | None:
    """The writer's own axes from the outermost, if an offset can be taken apart along them."""
    own = [a for a in writer.axes if a.variable in variables(offset) and a.variable not in shared]
    dims = sorted(strides_in(offset, own), key=lambda dim: abs(estimate(dim[1], {})))
    below = ZERO
    for axis, stride in dims:
        if not is_nonnegative(magnitude(stride) - below - 1):
            return None
        below = expand(below + magnitude(stride) * (axis.size - 1))
    return dims[::-1] if len(dims) == len(own) else None


def _position(
    read: Element, reader: Loop, written: Expr, own: Sequence[tuple[Axis, Expr]]
) -> dict[Variable, Expr]:
    """Where along its own axes the writer was when it stored that element. There may be gaps."""
    offset, ranges = read.offset, reader.ranges_for(read)
    if offset == written and all(axis in reader.axes for axis, _ in own):
        return {axis.variable: axis.variable for axis, _ in own}
    lowest = {a.variable: ZERO if s == magnitude(s) else a.size - 1 for a, s in own}
    rest, position = expand(offset - substitute(written, lowest)), {}
    for axis, stride in own:
        step = magnitude(stride)
        at = simplify(rest if step == 1 else FloorDiv(rest, step), ranges)
        position[axis.variable] = at if stride == step else axis.size - 1 - at
        rest = simplify(Mod(rest, step), ranges)
    return position
