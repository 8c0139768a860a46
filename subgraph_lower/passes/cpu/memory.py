"""Where a planned nest keeps accumulators, carries and its local buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ...index import Expr, Variable, dot, product, simplify
from ...ir import Buffer, Combiner, Element, Instruction, Loop, Nest, combiners, contiguous_strides
from ...ir.cpu_plan import PER_CHUNK, Level, State
from ..axes import digit, strides_in

_LONGEST_FLOAT32_SUM = 2048  # terms per accumulator; past that its rounding errors would show


def states(
    stage: Loop, levels: Sequence[Level], parallel: int, lane_axis: Variable | None
) -> dict[int, tuple[State, ...]]:
    found = {}
    for number, fold in stage.body.numbered():
        if fold.op == "reduce":
            found[number] = _accumulators(stage, fold, levels, parallel, lane_axis)
        elif fold.op == "scan":
            combiner, axis = fold.attrs
            depth = next(depth for depth, level in enumerate(levels) if level.axis == axis)
            depth = PER_CHUNK if depth < parallel else depth
            inside = tuple(level for level in levels[max(depth, 0) :] if level.axis != axis)
            found[number] = (State(depth, combiner, inside, lane_axis is not None),)
    return found


def _accumulators(
    stage: Loop, fold: Instruction, levels: Sequence[Level], parallel: int, lanes: Variable | None
) -> tuple[State, ...]:
    """First what stays in vector registers over the inner loops, then what outlives those."""
    reduced = stage.reduced_by(fold)
    folded = [depth for depth, level in enumerate(levels) if level.axis in reduced]
    outermost = PER_CHUNK if folded[0] < parallel else folded[0]
    inner = len(levels)
    if lanes in reduced:
        inner = max(depth for depth in folded if levels[depth].axis == lanes)
    while inner - 1 in folded and inner > parallel:
        inner -= 1
    depths = [outermost] if inner in (outermost, len(levels)) else [inner, outermost]

    result: list[State] = []
    end = len(levels)
    for depth in depths:
        start = max(depth, 0)
        terms = product(level.trips for level in levels[start:end] if level.axis in reduced)
        kept = tuple(level for level in levels[start:] if level.axis not in reduced)
        is_vector = lanes is not None and (lanes not in reduced or not result)
        combiner = result[-1].combiner if result else fold.attrs[0]
        result.append(State(depth, _wide_enough(combiner, terms), kept, is_vector))
        end = start
    return tuple(result)


def _wide_enough(combiner: Combiner, terms: Expr) -> Combiner:
    is_short = terms.is_Integer and terms <= _LONGEST_FLOAT32_SUM
    if is_short or combiner != combiners.total(torch.float32):
        return combiner
    return combiners.total(torch.float64)


def scratch(
    nest: Nest, windows: Mapping[Variable, tuple[Expr, Expr]], innermost: Sequence[Variable | None]
) -> tuple[dict[Buffer, Expr], dict[Element, Expr]]:
    """Shrinks each local to what one trip of the outer levels writes.

    `windows` has the start and size of each shared axis that the stages walk a range of, and
    `innermost` each stage's lane axis, which should be contiguous.
    """
    sizes, offsets = {}, {}
    shared = {axis.variable for axis in nest.shared}
    for writer, lanes in zip(nest.stages, innermost):
        for write in writer.body.writes:
            if write.buffer not in nest.locals:
                continue
            dims = strides_in(write.offset, writer.axes)
            dims = [dim for dim in dims if dim[0].variable not in shared - windows.keys()]
            dims.sort(key=lambda dim: dim[0].variable == lanes)
            extents = [windows[v][1] if v in windows else size for (v, size), _ in dims]
            sizes[write.buffer] = product(extents)
            for stage in nest.stages:
                for access in stage.body.reads + stage.body.writes:
                    if access.buffer == write.buffer:
                        position = [
                            variable - windows[variable][0]
                            if variable in windows
                            else simplify(digit(access.offset, stride, size), stage.ranges)
                            for (variable, size), stride in dims
                        ]
                        offsets[access] = dot(position, contiguous_strides(extents))
    return sizes, offsets
