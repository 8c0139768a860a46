"""Makes an axis of a loop's state independent, where only sums along it mix its positions.

Each part of the axis sums its own positions, and so holds a share of the true sum. If all that
follows from such a sum is linear in it, each part can go on with its share. It stores shares of the
loop's results, which are added up afterwards in a fixed order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from ...index import ZERO, Expr, Variable, as_expr, expand, variables
from ...ir import Axis, Buffer, Element, FoldingTracer, Instruction, Loop, Nest, Replay, combiners
from ...ir.axes import split_axis, unused_variable
from ...ir.dtypes import HALVES, value_dtype
from ..independence import Independent, rebuilt

# For each linear operation, the operands that it adds up, and the factors of which one may vary.
_TERMS = {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "fma": (2,), "store": (0,), "reduce": (0,)}
_FACTORS = {"neg": (0,), "cast": (0,), "mul": (0, 1), "div": (0,), "fma": (0, 1)}


def with_partial_sums(
    nest: Nest, axis: Independent, loops: Sequence[Loop], parts: int
) -> tuple[Nest, list[Loop]] | None:
    """The nest, whose leaves are `loops`, with the axis in parts, and the loops that total it."""
    loops = list(map(_rounding_in_stores, loops))
    shared = _shared_buffers(nest, axis, loops)
    if not shared:
        return None
    larger = {buffer: _with_parts(buffer, parts, buffer in nest.all_locals) for buffer in shared}
    split = []
    for number, loop in enumerate(loops):
        part, variable = Axis(unused_variable([loop]), as_expr(parts)), axis.variables.get(number)
        if variable is not None:
            loop = split_axis(loop, variable, axis.size / parts, part.variable)
        elif shared.intersection(loop.writes):
            loop = Loop((part, *loop.axes), loop.body)
        is_shared = shared.intersection(loop.writes)
        split.append(_of_shares(loop, part.variable, larger, variable) if is_shared else loop)
    local = {buffer: larger.get(buffer, buffer) for buffer in nest.all_locals}
    totals = [_total(buffer, larger[buffer]) for buffer in nest.writes if buffer in shared]
    return rebuilt(nest, iter(split), local), totals


def _rounding_in_stores(loop: Loop) -> Loop:
    """Without the casts to half precision that its stores would make anyway."""
    replay = Replay(loop.body, ops := FoldingTracer(loop.axes))
    for number, each in loop.body.numbered():
        cast = loop.body.instructions[each.args[0]] if each.op == "store" else each
        is_own = (
            each.op == "store" and cast.op == "cast" and cast.attrs[0] == each.attrs[0][0].dtype
        )
        if is_own and loop.body.instructions[cast.args[0]].dtype == cast.dtype:
            args = (replay.values[n] for n in (*cast.args, *each.args[1:]))
            ops.store(*replay.element(each.attrs[0]), *args)
        else:
            replay.run(number)
    return Loop(loop.axes, ops.finish(), loop.overwrites)


def _shared_buffers(nest: Nest, axis: Independent, loops: Sequence[Loop]) -> set[Buffer] | None:
    """Those of which each part would hold a share, if all their uses allow that."""
    shared: set[Buffer] = set()
    count = -1
    while count != (count := len(shared)):
        for number, loop in enumerate(loops):
            variable = axis.variables.get(number)
            shares = _shares(loop, shared)
            if shares is None or (variable is not None and (shares or variable in loop.scanned)):
                return None
            for n, effect in loop.body.numbered():
                if effect.op != "load" and (n in shares or _sums_along(effect, variable)):
                    shared.update(element.buffer for element in effect.elements)
        shared.update(b for x in nest.walk() for c in x.carries if shared & {*c} for b in c)
    for number, loop in enumerate(loops):
        if shared.intersection(loop.writes):
            effect, *others = loop.body.having("store", "reduce")
            variable = axis.variables.get(number)
            fits = _is_linear(effect) if variable is None else _sums_along(effect, variable)
            if others or loop.overwrites or not fits:
                return None
    is_exact = lambda buffer: buffer.dtype not in HALVES or buffer not in nest.all_locals
    is_dense = lambda buffer: expand(buffer.span - buffer.numel) == 0
    return shared if all(is_exact(each) and is_dense(each) for each in shared) else None


def _is_linear(instruction: Instruction) -> bool:
    op, _, _, attrs = instruction
    if op == "reduce":
        return any(attrs[0] == combiners.total(each) for each in (torch.float32, torch.float64))
    return attrs[0] in (torch.float32, torch.float64) if op == "cast" else op in _TERMS | _FACTORS


def _sums_along(effect: Instruction, variable: Variable | None) -> bool:
    is_sum = variable is not None and effect.op == "reduce" and _is_linear(effect)
    return is_sum and variable not in variables(effect.elements[0].offset)


def _shares(loop: Loop, shared: set[Buffer]) -> set[int] | None:
    """The instructions that depend on shares, unless one of them is not linear in those."""
    found: set[int] = set()
    for number, each in loop.body.numbered():
        varying = {at for at, arg in enumerate(each.args) if arg in found}
        factors = varying.intersection(_FACTORS.get(each.op, ()))
        if varying:
            is_known = _is_linear(each) and varying - factors <= set(_TERMS.get(each.op, ()))
            if not is_known or len(factors) != (each.op in _FACTORS):
                return None
        if varying or (each.op == "load" and each.attrs[0].buffer in shared):
            found.add(number)
    return found


def _with_parts(buffer: Buffer, parts: int, is_local: bool) -> Buffer:
    return dataclasses.replace(
        buffer,
        name=buffer.name if is_local else f"_{buffer.name.strip('_')}_parts",
        dtype=value_dtype(buffer.dtype),
        sizes=(as_expr(parts), *buffer.sizes),
        strides=(buffer.numel, *buffer.strides),
    )


def _of_shares(
    loop: Loop, part: Variable, larger: Mapping[Buffer, Buffer], summed: Variable | None
) -> Loop:
    """A term that is no share counts in the first part alone."""
    shares = _shares(loop, set(larger)) or set()

    def moved(_: Instruction, element: Element) -> Element:
        buffer, offset = element
        return (
            Element(larger[buffer], expand(offset + part * buffer.numel))
            if buffer in larger
            else element
        )

    body, ops = loop.with_elements(moved).body, FoldingTracer(loop.axes)
    replay = Replay(body, ops)
    for number, each in body.numbered():
        is_share = summed is None and (number in shares or each.op in ("store", "reduce"))
        terms = _TERMS.get(each.op, ()) if is_share else ()
        args = [replay.values[arg] for arg in each.args]
        for at in (at for at in terms if each.args[at] not in shares):
            args[at] = ops.where(ops.nonnegative(-part), args[at], 0)
        ops.locate(body.origin(number))
        if not terms:
            replay.run(number)
        elif each.op == "store":
            ops.store(*replay.element(each.attrs[0]), *args)
        elif each.op == "reduce":
            ops.reduce(each.attrs[0], args, [replay.element(each.attrs[1])])
        else:
            replay.values[number] = ops.apply(each.op, *args)
    return Loop(loop.axes, ops.finish())


def _total(result: Buffer, shares: Buffer) -> Loop:
    ops = FoldingTracer(axes := (Axis(Variable("i0"), result.numel),))
    at: Expr = ZERO if result.numel == 1 else axes[0].variable
    first, *others = (ops.load(shares, at + n * result.numel) for n in range(int(shares.sizes[0])))
    ops.store(result, at, sum(others, first))
    return Loop(axes if at != 0 else (), ops.finish())
