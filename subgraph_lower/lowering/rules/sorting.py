"""Sorts and searches of short rows, with no branch on the data.

An element's rank is the number of those that go before it. That takes quadratic work, but all of
it in lanes. NaN is the largest value, and of equal elements the earlier goes first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...index import ONE, Expr, FloorDiv, as_expr
from ...ir import FoldingTracer, Value, View, combiners
from ...ir.dtypes import highest, value_dtype
from ..nodes import Unsupported, aten, example, size_hint
from ..registry import loops
from ..site import Position, Site, replaced
from .reductions import reduced_dims, with_kept_dims
from .validity import require

_LONGEST = 128  # row that is ranked faster than the library sorts it
_LONGEST_IN_A_STEP = 1024  # where a call of the library costs more
_ALWAYS_STABLE = 16  # Eager sorts a row this short by insertion.
_MOST_ROUNDS = 8  # of finding the next largest element, each of which is a loop to compile
_MOST_COMPARED = 32  # A longer sequence is searched by lookups.
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_RANK = torch.int32


def _at_most(site: Site, length: Any, limit: int) -> bool:
    """In a step this may add a guard, since the whole loop is at stake."""
    if site.program.is_step and size_hint(length, limit + 1) <= limit:
        return bool(length <= limit)
    return statically_known_true(length <= limit)


def _require_short(site: Site, dim: int, limit: int = 0) -> None:
    limit = limit or (_LONGEST_IN_A_STEP if site.program.is_step else _LONGEST)
    if not _at_most(site, example(site.node.args[0]).size(dim), limit):
        raise Unsupported(f"it sorts rows that may be longer than {limit}", expected=True)


def _require_any_order_of_ties(site: Site) -> None:
    """Eager promises none here, but has one, which only a step and a library for C give up."""
    is_read = lambda user: user.target is not operator.getitem or (user.args[1] and user.users)
    gives_up = site.program.is_step or site.node.meta.get("has_no_aten")
    if not gives_up and any(map(is_read, site.node.users)):
        raise Unsupported("only ATen knows which of equal elements it picks", expected=True)


def _rows(x: View, dim: int) -> View:
    """`x` with that dim last."""
    last = lambda items: (*items[:dim], *items[dim + 1 :], items[dim])
    return View(x.buffer, last(x.sizes), last(x.strides), x.offset)


def _operands(site: Site, x: View, dim: int) -> list[View]:
    """The rows of `x`, and those of the results."""
    require(x.rank > 0 and x.numel != 0, "the sizes of its operands")
    (dim,) = reduced_dims(x, dim)
    return [_rows(with_kept_dims(each, x, [dim]), dim) for each in (x, *site.results)]


def _keys(site: Site, x: View, descending: bool = False) -> View:
    """Integers that ascend in the wanted order, and are equal for both zeros and for all NaNs."""
    dtype = value_dtype(x.dtype)
    integer = _BITS.get(dtype, torch.promote_types(dtype, torch.int32))

    def key(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, x, at, x.dtype if dtype in _BITS else integer)  # which rounds
        if dtype in _BITS:
            bits = ops.bitcast(ops.abs(value), integer, dtype)
            signed = ops.where(value < 0, -bits, bits)
            value = ops.where(ops.ne(value, value), highest(integer), signed)
        return ~value if descending else value

    keys = site.temporary(x.sizes, integer, "key")
    site.define(keys, key)
    return keys


def _sum_over_row(site: Site, sizes: Position, length: Expr, term: Callable[..., Value]) -> View:
    """For each position within `sizes`, the sum of `term(ops, position, other)` along its row."""
    formula = lambda ops, at: term(ops, at[:-1], (*at[:-2], at[-1]))
    (total,) = site.reduce(combiners.total(_RANK), (*sizes, length), [len(sizes)], formula)
    return View(total.buffer, total.sizes[:-1], total.strides[:-1])


def _by_rank(site: Site, keys: View, count: Expr, first: Expr | int = 0) -> View:
    """The positions of `count` elements of each row, from that of rank `first` on."""
    *batch, length = keys.sizes

    def goes_before(ops: FoldingTracer, at: Position, other: Position) -> Value:
        own, rival = site.read(ops, keys, at), site.read(ops, keys, other)
        return (rival < own) | (ops.eq(rival, own) & ops.nonnegative(at[-1] - other[-1] - 1))

    def if_it_belongs(ops: FoldingTracer, at: Position, other: Position) -> Value:
        belongs = ops.eq(site.read(ops, ranks, other), ops.index_value(first + at[-1], _RANK))
        return ops.where(belongs, ops.index_value(other[-1], _RANK), 0)

    ranks = _sum_over_row(site, keys.sizes, length, goes_before)
    return _sum_over_row(site, (*batch, count), length, if_it_belongs)


def _in_rounds(site: Site, keys: View, count: int) -> View:
    """The positions of the first few elements of each row. Each round finds the next one."""
    *batch, _ = keys.sizes
    places = site.temporary((*batch, as_expr(count)), _RANK, "place")
    first, found = combiners.arg_extremum(keys.dtype, _RANK, largest=False), list[View]()

    def candidate(ops: FoldingTracer, at: Position) -> list[Value]:
        key, place = site.read(ops, keys, at), ops.index_value(at[-1], _RANK)
        if not found:
            return [key, place]
        last_key, last_place = (site.read(ops, each, at) for each in found)
        is_left = (key > last_key) | (ops.eq(key, last_key) & (place > last_place))
        return [ops.where(is_left, each, highest(each.dtype)) for each in (key, place)]

    for number in range(count):
        found = site.reduce(first, keys.sizes, [len(batch)], candidate)
        site.copy(View(places.buffer, found[1].sizes, places.strides, as_expr(number)), found[1])
    return places


def _pick(site: Site, x: View, places: View, values: View, indices: View | None = None) -> None:
    def element(ops: FoldingTracer, at: Position) -> Value:
        place = ops.as_index(site.read(ops, places, at, torch.int64), x.sizes[-1])
        return site.read(ops, x, replaced(at, x.rank - 1, place))

    site.define(values, element)
    if indices:
        site.copy(indices, places)


@loops(aten.sort.default, aten.sort.stable)
def sort(site: Site, x: View, dim: int, descending: bool, stable: Any = None) -> None:
    x, *results = _operands(site, x, dim)
    if not (stable or (x.sizes[-1].is_Integer and x.sizes[-1] <= _ALWAYS_STABLE)):
        _require_any_order_of_ties(site)
    _require_short(site, dim)
    _pick(site, x, _by_rank(site, _keys(site, x, descending), x.sizes[-1]), *results)


@loops(aten.topk.default)
def topk(site: Site, x: View, k: Any, dim: int, largest: bool, is_sorted: bool) -> None:
    x, *results = _operands(site, x, dim)
    require(x.dtype != torch.bool, "the dtypes of its operands")
    require(is_sorted or site.program.is_step, "the order of its results")
    _require_any_order_of_ties(site)
    length = size_hint(example(site.node.args[0]).size(dim))
    if isinstance(k, int) and k <= min(_MOST_ROUNDS, length // _MOST_ROUNDS):
        longest = int(highest(_RANK)) if site.program.is_step else _LONGEST_IN_A_STEP
        _require_short(site, dim, longest)
        places = _in_rounds(site, _keys(site, x, largest), k)
    else:
        _require_short(site, dim)
        places = _by_rank(site, _keys(site, x, largest), as_expr(k))
    _pick(site, x, places, *results)


@loops(aten.kthvalue.default)
def kthvalue(site: Site, x: View, k: Any, dim: int, keepdim: bool) -> None:
    x, *results = _operands(site, x, dim)
    _, wanted, *_ = given = example(site.node.args)
    is_inside = bool(1 <= wanted <= given[0].size(dim))
    require(is_inside and x.dtype != torch.bool, "its operands")
    _require_any_order_of_ties(site)
    _require_short(site, dim)
    _pick(site, x, _by_rank(site, _keys(site, x), ONE, k - 1), *results)


@loops(aten.median.dim, aten.median.default)
def median(site: Site, x: View, dim: int | None = None, keepdim: bool = False) -> None:
    """The lower of the two in the middle, or the first NaN."""
    require(dim is not None or x.rank == 1, "the median of several axes")
    x, *results = _operands(site, x, dim or 0)
    require(x.dtype != torch.bool, "the dtypes of its operands")
    _require_short(site, dim or 0)
    places = middle = _by_rank(site, _keys(site, x), ONE, FloorDiv(x.sizes[-1] - 1, 2))
    if x.dtype.is_floating_point:

        def best(ops: FoldingTracer, at: Position) -> list[Value]:
            value, place = site.read(ops, x, at), ops.index_value(at[-1], _RANK)
            is_middle = ops.cast(ops.eq(place, site.read(ops, middle, at)), _RANK)
            return [ops.where(ops.ne(value, value), 2, is_middle), place]

        first = combiners.arg_extremum(_RANK, _RANK, largest=True)
        _, places = site.reduce(first, x.sizes, [x.rank - 1], best)
    _pick(site, x, places, *results)


@loops(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    site: Site, sequence: View, x: Any, *, out_int32: bool, right: bool, side: Any, sorter: Any
) -> None:
    require(side in (None, "right") or (side == "left" and not right), "its side")
    require(sorter is None, "its sorter")
    _search(site, sequence, example(site.node.args[0]), x, right or side == "right")


@loops(aten.bucketize.Tensor)
def bucketize(site: Site, x: View, edges: View, *, out_int32: bool, right: bool) -> None:
    require(edges.rank == 1, "the rank of its edges")
    _search(site, edges, example(site.node.args[1]), x, right)


def _search(site: Site, sequence: View, traced: torch.Tensor, x: Any, right: bool) -> None:
    """Eager's bisection, probe for probe, so that even a sequence with NaN gives its answer."""
    dtype = torch.result_type(*example(site.node.args[:2]))
    is_batched = sequence.rank > 1 and sequence.sizes[:-1] == site.result.sizes[:-1]
    require(dtype != torch.bool and (sequence.rank == 1 or is_batched), "its operands")
    length = sequence.sizes[-1]
    probes = size_hint(traced.size(-1)).bit_length() + (0 if length.is_Integer else 2)
    if length == 0 or not _at_most(site, traced.size(-1), 2**probes - 1) or probes > 30:
        raise Unsupported("it searches a sequence whose length is dynamic", expected=True)

    def place(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, x, at, dtype)

        def is_passed(probe: Expr) -> Value:
            edge = site.read(ops, sequence, (*at[:-1], probe), dtype)
            return ~(edge > value if right else edge >= value)

        def among(start: int, end: int) -> Value:
            if start == end:
                return ops.constant(start, _RANK)
            middle = (start + end) // 2
            passed = is_passed(as_expr(middle))
            return ops.where(passed, among(middle + 1, end), among(start, middle))

        if length.is_Integer and length <= _MOST_COMPARED:
            return among(0, int(length))
        start, end = ops.constant(0, _RANK), ops.index_value(length, _RANK)
        for _ in range(probes):
            middle = ops.shr(start + end, 1)
            inside = ops.cast(ops.minimum(middle, ops.index_value(length - 1, _RANK)), torch.int64)
            passed = is_passed(ops.as_index(inside, length)) & (start < end)
            start, end = ops.where(passed, middle + 1, start), ops.where(passed, end, middle)
        return start

    site.define(site.result, place)
