"""Moves steps onto other buffers, once a pass has proved that two values can share memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..index import Expr
from ..ir import (
    Axis,
    Buffer,
    Call,
    Combiner,
    Element,
    FoldingTracer,
    Loop,
    Nest,
    Value,
    View,
    map_leaves,
)


def renamed_views(tree: Any, renames: Mapping[Buffer, Buffer]) -> Any:
    def rename(leaf: Any) -> Any:
        is_renamed = isinstance(leaf, View) and leaf.buffer in renames
        return dataclasses.replace(leaf, buffer=renames[leaf.buffer]) if is_renamed else leaf

    return map_leaves(rename, tree)


def renamed(step: Any, renames: Mapping[Buffer, Buffer]) -> Any:
    """The step on other buffers, or None if that leaves it nothing to do."""
    if renames.keys().isdisjoint(step.reads + step.writes):
        return step
    if isinstance(step, Call):
        args, kwargs = renamed_views((step.args, step.kwargs), renames)
        return dataclasses.replace(step, args=args, kwargs=kwargs)
    if not isinstance(step, Nest) or step.is_sequential:
        return _renamed_throughout(step, renames)
    stages = []
    for stage in step.stages:
        ops = _InPlace(stage.axes, renames)
        stage.body.replay(ops)
        ops.flush()
        if (body := ops.finish()).writes:
            stages.append(Loop(stage.axes, body, stage.overwrites))
    return Nest.of(step.shared, stages, step.locals) if stages else None


def _renamed_throughout(data: Any, renames: Mapping[Buffer, Buffer]) -> Any:
    """For a step that passes treat as opaque, such as attention."""
    if isinstance(data, Buffer):
        return renames.get(data, data)
    if isinstance(data, tuple):
        items = [_renamed_throughout(item, renames) for item in data]
        return getattr(data, "_make", tuple)(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in dataclasses.fields(data)]
        changes = {name: _renamed_throughout(getattr(data, name), renames) for name in names}
        return dataclasses.replace(data, **changes)
    return data


class _InPlace(FoldingTracer):
    """Redirects accesses, holds stores back until every load is done, and drops `x[i] = x[i]`."""

    def __init__(self, axes: Iterable[Axis], renames: Mapping[Buffer, Buffer]) -> None:
        super().__init__(axes)
        self._renames = renames
        self._stores: list[tuple[Any, ...]] = []

    def load(self, buffer: Buffer, index: Expr, mask: Value | None = None) -> Value:
        return super().load(self._renames.get(buffer, buffer), index, mask)

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Value | None = None) -> None:
        element = Element(self._renames.get(buffer, buffer), index)
        if (value.definition.op, *value.definition.attrs) != ("load", element):
            self._stores.append((self.origin, *element, value, mask))

    def reduce(
        self, combiner: Combiner, values: Sequence[Value], targets: Sequence[Element | None]
    ) -> None:
        redirected = [
            t and Element(self._renames.get(t.buffer, t.buffer), t.offset) for t in targets
        ]
        super().reduce(combiner, values, redirected)

    def flush(self) -> None:
        for origin, *store in self._stores:
            self.locate(origin)
            super().store(*store)
