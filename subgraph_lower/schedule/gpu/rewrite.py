"""Changes to stages that keep their meaning and suit a GPU."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import torch

from ...index import ONE, Expr, FloorDiv, Mod, expand, variables
from ...ir import (
    Axis,
    Body,
    Buffer,
    Combiner,
    Element,
    Fault,
    Loop,
    Replay,
    TracingOpsHandler,
    Value,
)
from ...ir.axes import retraced

_MOST_RELOADED = 2  # storing a value and loading it again moves as much as this many loads


def flattened(stage: Loop, order: Sequence[Axis]) -> Loop:
    """The stage over one axis, which walks `order` with its last axis fastest."""
    flat, step, mapping = order[-1].variable, ONE, {}
    for axis in reversed(order):
        position = flat if step == 1 else FloorDiv(flat, step)
        mapping[axis.variable] = position if axis == order[0] else Mod(position, axis.size)
        step = expand(step * axis.size)
    return retraced(stage, [Axis(flat, step)], mapping)


def with_checks_outside_scans(stage: Loop) -> Loop:
    """A combiner cannot store, and also runs on padding, so its faults become part of its state."""
    if not any(scan.attrs[0].body.having("check") for scan in stage.body.having("scan")):
        return stage
    ops = TracingOpsHandler()
    replay = Replay(stage.body, ops)
    for number, scan in stage.body.numbered():
        checks = scan.attrs[0].body.having("check") if scan.op == "scan" else []
        if not checks:
            replay.run(number)
            continue
        ops.locate(stage.body.origin(number))
        combiner, axis = scan.attrs
        width, args = len(combiner.dtypes), [replay.values[n] for n in scan.args]
        state = [*args[:width], *[ops.constant(True, torch.bool)] * len(checks)]
        results = ops.scan(_carrying_checks(combiner), axis, state, args[width:])
        replay.values[number] = results[:width]
        for holds, check in zip(results[width:], checks):
            ops.check(holds, check.attrs[0])
    return Loop(stage.axes, ops.finish(), stage.overwrites)


def _carrying_checks(combiner: Combiner) -> Combiner:
    ops, width = _CheckCollector(), len(combiner.dtypes)
    dtypes = [*combiner.dtypes, *[torch.bool] * len(combiner.body.having("check"))]
    left, right = ([ops.param(dtype) for dtype in dtypes] for _ in range(2))
    captures = [ops.param(dtype) for dtype in combiner.body.params[2 * width :]]
    results = combiner.body.replay(ops, *left[:width], *right[:width], *captures)
    held = [a & b & c for a, b, c in zip(left[width:], right[width:], ops.checked)]
    return Combiner(combiner.name, ops.finish(*results, *held))


class _CheckCollector(TracingOpsHandler):
    def __init__(self) -> None:
        super().__init__()
        self.checked: list[Value] = []

    def check(self, holds: Value, fault: Fault) -> None:
        self.checked.append(holds)


def recomputed(stages: Sequence[Loop], buffers: Collection[Buffer]) -> list[Loop]:
    """Computes the values of these locals where they are read, if that moves less memory."""
    written = {buffer for stage in stages for buffer in stage.writes}
    updated = {
        b for n, s in enumerate(stages) for b in s.reads for t in stages[n:] if b in t.writes
    }
    reads = {read for stage in stages for read in stage.body.reads if read.buffer in written}
    formulas: dict[Element, tuple[Body, int]] = {}
    result = []
    for stage in stages:
        if not formulas.keys().isdisjoint(stage.body.reads):
            ops = _Recomputer(formulas)
            stage.body.replay(ops)
            stage = Loop(stage.axes, ops.finish())
        result.append(stage)
        for store in stage.body.having("store"):
            element = store.attrs[0]
            is_read_as_stored = {r for r in reads if r.buffer == element.buffer} == {element}
            is_plain = element.buffer in buffers and len(store.args) == 1 and is_read_as_stored
            if is_plain and _is_cheap(stage, store.args[0], updated):
                formulas[element] = stage.body, store.args[0]
    kept = map(functools.partial(_without_stores, formulas), result)
    return [stage for stage in kept if stage.writes or stage.body.having("check")]


def _is_cheap(stage: Loop, number: int, updated: Collection[Buffer]) -> bool:
    needed = [stage.body.instructions[n] for n in stage.body.needed_by([number])]
    loads = [each.attrs[0] for each in needed if each.op == "load"]
    whole = [each for each in loads if len(variables(each.offset)) >= len(stage.axes)]
    return (
        len(whole) <= _MOST_RELOADED
        and not any(each.op == "scan" for each in needed)
        and not any(each.buffer in updated for each in loads)
    )


def _without_stores(elements: Collection[Element], stage: Loop) -> Loop:
    if not any(write in elements for write in stage.body.writes):
        return stage
    ops = TracingOpsHandler()
    stage.body.replay(ops)
    return Loop(stage.axes, ops.finish(unused=lambda e: e.op == "store" and e.attrs[0] in elements))


class _Recomputer(TracingOpsHandler):
    def __init__(self, formulas: Mapping[Element, tuple[Body, int]]) -> None:
        super().__init__()
        self._formulas = formulas

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        if Element(buffer, index) not in self._formulas:
            return super().load(buffer, index, mask)
        body, result = self._formulas[Element(buffer, index)]
        return self.cast(Replay(body, self).compute(result), buffer.dtype)
