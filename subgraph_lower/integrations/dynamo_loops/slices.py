"""Gives `x[t : t + k]` its shape, where Dynamo cannot tell that it stays inside `x`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...frontend.dynamo_nodes import value_of
from ...frontend.python_loops.signatures import depends_on_data
from .attempts import Site
from .sequences import Variable, node_of


@contextlib.contextmanager
def as_first_slice(tensor: Variable, index: Variable, loops: Sequence[Site]) -> Iterator[None]:
    """Has the bounds of slices count as their lowest, if that gives the shape of every trip."""
    lowest = _lowest_bounds(value_of(node_of(tensor)), index.realize(), loops)
    unknown = {node: value_of(node) for node in lowest}
    for node, bound in lowest.items():
        node.meta["example_value"] = bound
    try:
        yield
    finally:
        for node, number in unknown.items():
            node.meta["example_value"] = number


def _lowest_bounds(tensor: Any, index: Variable, loops: Sequence[Site]) -> dict[fx.Node, Any]:
    if index.python_type() not in (slice, tuple):
        return {}
    given: Any = fx.node.map_aggregate(index.as_proxy(), lambda x: getattr(x, "node", x))
    items = given if isinstance(given, tuple) else (given,)
    is_unknown = lambda x: isinstance(x, fx.Node) and depends_on_data(x)
    is_basic = lambda x: x is None or x is ... or type(value_of(x)) in (int, torch.SymInt, slice)
    spans = [x for x in items if isinstance(x, slice) and any(map(is_unknown, (x.start, x.stop)))]
    if not spans or not all(map(is_basic, items)):
        return {}
    ends: list[dict[Any, Any]] = [{}, {}]
    for span in spans:
        start, stop = value_of(span.start), value_of(span.stop)
        if not type(start) is type(stop) is torch.SymInt or span.step is not None:
            return {}
        starts, widths = _extremes(start, loops), _extremes(stop - start, [])
        if not starts or not widths or starts[0] < 0 or widths[0] < 0:
            return {}
        for bounds, each in zip(ends, starts):
            bounds |= {span.start: each, span.stop: each + widths[0]}
    # The further on a slice starts, the shorter it is, so those between are like these two.
    with tensor.fake_mode:
        at = lambda bounds: fx.map_arg(items, lambda x: bounds.get(x, value_of(x)))
        first, last = (tensor[at(bounds)].shape for bounds in ends)
    return ends[0] if first == last else {}


def _extremes(number: Any, loops: Sequence[Site]) -> list[Any]:
    """Its lowest and its highest value, if it is linear in the indices of these loops."""
    if isinstance(number, int):
        return [number, number]
    rest, spans = number.node.expr.expand(), []
    for index, count in (loop.trips for loop in loops):
        if not (step := rest.coeff(index.node.expr)).is_Integer:
            return []
        rest -= step * index.node.expr
        spans.append((int(step), count - 1))
    if free_unbacked_symbols(rest):
        return []
    start = number.node.shape_env.create_symintnode(rest, hint=None)
    return [start + sum(end(step, 0) * last for step, last in spans) for end in (min, max)]
