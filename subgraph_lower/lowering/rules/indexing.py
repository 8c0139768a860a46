"""Operators that read or write at positions held in a tensor. Every such index is checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...index import ONE, ZERO, Expr, product
from ...ir import FoldingTracer, Value, View
from ...ir.dtypes import HALVES, value_dtype
from ..elementwise import require_fits
from ..nodes import Unsupported, aten
from ..registry import loops
from ..site import Formula, Position, Site, checked_index, position_dtype, replaced
from .overwrite import count_write, is_better_in_place, overwrite
from .validity import require, require_broadcast, require_dtype, require_positions, require_sizes


def _at_least_1d(x: View) -> View:
    return x if x.rank else View(x.buffer, (ONE,), (ZERO,), x.offset)


def _is_mask(index: View | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _checked(
    site: Site, index: View, size: Expr, wraps: bool, uses: Sequence[Expr]
) -> Callable[[FoldingTracer, Sequence[Expr]], Expr]:
    """Reads `index` in a loop over `uses`."""
    read = lambda ops, at: checked_index(ops, site.read(ops, index, at), size, wraps)
    if index.numel == product(uses) or not index.rank or not index.sizes[-1] == uses[-1] != 1:
        return read
    # Every row gathers by the same indices, so they are checked once, and narrowed.
    safe = site.temporary(index.sizes, position_dtype(size), "checked")
    site.define(safe, lambda ops, at: ops.index_value(read(ops, at), safe.dtype))
    return lambda ops, at: ops.as_index(site.read(ops, safe, at, torch.int64), size)


def _advanced_indexing(
    site: Site, x: View, indices: Sequence[View | None]
) -> tuple[list[Expr], Callable[[FoldingTracer, Position], list[Expr]]]:
    """The sizes of `x[indices]`, and the map from a position in that to one in `x`."""
    if any(map(_is_mask, indices)):
        raise Unsupported("how much a mask selects depends on the data", expected=True)
    chosen = {dim: index for dim, index in enumerate(indices) if index is not None}
    rank = max(index.rank for index in chosen.values())
    padded = [(ONE,) * (rank - index.rank) + index.sizes for index in chosen.values()]
    common = [next((size for size in sizes if size != 1), ONE) for sizes in zip(*padded)]
    require_positions(*indices)
    require(len(indices) <= x.rank, "the number of its indices")
    for own in padded:
        require_broadcast(own, common)
    # Indices on neighbouring dims stay in place; otherwise their shape goes first.
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    others = [size for dim, size in enumerate(x.sizes) if dim not in chosen]

    sizes = [*others[:first], *common, *others[first:]]
    readers = {d: _checked(site, index, x.sizes[d], True, sizes) for d, index in chosen.items()}

    def source(ops: FoldingTracer, at: Position) -> list[Expr]:
        rest, picks = iter(at[:first] + at[first + rank :]), at[first : first + rank]
        return [readers[d](ops, picks) if d in chosen else next(rest) for d in range(x.rank)]

    return sizes, source


@loops(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(site: Site, x: View, indices: Sequence[View | None]) -> None:
    _, source = _advanced_indexing(site, x, indices)
    site.define(site.result, lambda ops, at: site.read(ops, x, source(ops, at)))


def _gather(
    site: Site, x: View, dim: int, pick: Callable[[FoldingTracer, Position], Value]
) -> None:
    x = _at_least_1d(x)
    dim %= x.rank

    def formula(ops: FoldingTracer, at: Position) -> Value:
        chosen = checked_index(ops, pick(ops, at), x.sizes[dim], wraps=False)
        return site.read(ops, x, replaced(at, dim, chosen))

    site.define(_at_least_1d(site.result), formula)


@loops(aten.gather.default)
def gather(site: Site, x: View, dim: int, index: View, *, sparse_grad: bool) -> None:
    _gather(site, x, dim, lambda ops, at: site.read(ops, index, at))


@loops(aten.index_select.default)
def index_select(site: Site, x: View, dim: int, index: View) -> None:
    require_positions(index)
    require(index.rank <= 1, "the rank of its index")
    _gather(site, x, dim, lambda ops, at: site.read(ops, index, [at[dim]]))


@loops(aten.embedding.default)
def embedding(site: Site, table: View, ids: View, padding: Any, scaled: bool, sparse: bool) -> None:
    def formula(ops: FoldingTracer, at: Position) -> Value:
        row = checked_index(ops, site.read(ops, ids, at[:-1]), table.sizes[0], wraps=False)
        return site.read(ops, table, [row, at[-1]])

    site.define(site.result, formula)


def _put(
    site: Site, x: View, sizes: Sequence[Expr], where: Callable[..., Sequence[Expr]], values: Any
) -> None:
    def store(ops: FoldingTracer, at: Position, target: View) -> None:
        value = site.read(ops, values, at, value_dtype(x.dtype))
        site.write(ops, _at_least_1d(target), where(ops, at), value)

    overwrite(site, x, sizes, store)


def _can_accumulate(site: Site, dtype: torch.dtype) -> bool:
    """Triton adds by atomics, in any order. Half precision would round after every term."""
    if site.program.options.target_for(site.result.buffer.device.type) == "cpp":
        return dtype not in HALVES
    is_repeatable = not (dtype.is_floating_point and torch.are_deterministic_algorithms_enabled())
    return dtype.itemsize >= 4 and is_repeatable


def add_at(
    site: Site, x: View | None, sizes: Sequence[Expr], where: Callable[..., Any], term: Formula
) -> None:
    """Adds terms to a copy of `x`, or to zeros."""
    result = site.result
    dtype = value_dtype(result.dtype) if x is None else result.dtype
    if not _can_accumulate(site, dtype):
        raise Unsupported("a scatter that accumulates", expected=True)

    def add(ops: FoldingTracer, at: Position, target: View) -> None:
        target, place = _at_least_1d(target), where(ops, at)
        site.write(ops, target, place, _added(site.read(ops, target, place), term(ops, at)))

    if x is not None:
        return overwrite(site, x, sizes, add)
    total = result if dtype == result.dtype else site.temporary_like(result, dtype, "total")
    site.define(total, lambda ops, at: ops.constant(0, dtype))
    site.loop(sizes, lambda ops, at: add(ops, at, total), overwrites=True)
    if total != result:
        site.copy(result, total)


def _added(old: Value, new: Value) -> Value:
    return old | new if old.dtype == torch.bool else old + new


@loops(aten.scatter.src, aten.scatter.value)
def scatter(
    site: Site, x: View, dim: int, index: View, values: Any, accumulate: bool = False
) -> None:
    require_fits(values, x.dtype)
    x, index = _at_least_1d(x), _at_least_1d(index)
    dim %= x.rank
    pick = lambda ops, at: checked_index(ops, site.read(ops, index, at), x.sizes[dim], wraps=False)

    def select(ops: FoldingTracer, at: Position) -> Value:
        chosen, old = pick(ops, at), site.read(ops, x, at)
        new = site.read(ops, values, replaced(at, dim, ZERO), old.dtype)
        hit = ops.within(at[dim], chosen, chosen + 1)
        return ops.where(hit, _added(old, new) if accumulate else new, old)

    where = lambda ops, at: replaced(at, dim, pick(ops, at))
    is_one_per_row = index.sizes == replaced(x.sizes, dim, ONE)
    if is_one_per_row and (accumulate or not is_better_in_place(site, x, index.numel)):
        site.define(_at_least_1d(site.result), select)  # which consumers can inline
        count_write(site, x)
    elif accumulate:
        add_at(site, x, index.sizes, where, lambda ops, at: site.read(ops, values, at))
    else:
        _put(site, x, index.sizes, where, values)


@loops(aten.scatter_add.default)
def scatter_add(site: Site, x: View, dim: int, index: View, values: View) -> None:
    scatter(site, x, dim, index, values, accumulate=True)


def _along(site: Site, x: View, dim: int, index: View, values: Any, wraps: bool) -> None:
    """Overwrites the slices of `x` along `dim` that `index` names."""
    require_dtype([index], torch.int64)
    require(index.rank <= 1, "the rank of its index")
    require_fits(values, x.dtype)
    x, index = _at_least_1d(x), _at_least_1d(index)
    dim %= x.rank
    pick = lambda ops, at: checked_index(ops, site.read(ops, index, [at[dim]]), x.sizes[dim], wraps)
    where = lambda ops, at: replaced(at, dim, pick(ops, at))
    sizes = replaced(x.sizes, dim, index.numel)
    if isinstance(values, View) and values.rank:
        require_sizes(values, sizes)
    _put(site, x, sizes, where, values)


@loops(aten.index_copy.default)
def index_copy(site: Site, x: View, dim: int, index: View, source: View) -> None:
    require_dtype([source], x.dtype)
    _along(site, x, dim, index, source, wraps=False)


@loops(aten.index_add.default)
def index_add(site: Site, x: View, dim: int, index: View, source: View, *, alpha: Any) -> None:
    require_positions(index)
    require_dtype([source], x.dtype)
    require(index.rank <= 1 and source.rank == x.rank, "the ranks of its operands")
    require(alpha == 1 or x.dtype.is_floating_point, "the type of alpha")
    x, index, source = map(_at_least_1d, (x, index, source))
    dim %= x.rank
    require_sizes(source, replaced(x.sizes, dim, index.numel))

    def where(ops: FoldingTracer, at: Position) -> Position:
        chosen = site.read(ops, index, [at[dim]])
        return replaced(at, dim, checked_index(ops, chosen, x.sizes[dim], wraps=False))

    def term(ops: FoldingTracer, at: Position) -> Value:
        value = site.read(ops, source, at)
        return value if alpha == 1 else value * site.read(ops, alpha, dtype=value.dtype)

    add_at(site, x, source.sizes, where, term)


@loops(aten.embedding_dense_backward.default)
def embedding_backward(
    site: Site, grad: View, ids: View, rows: Any, padding: Any, scaled: bool
) -> None:
    if scaled:
        raise Unsupported("a scatter that accumulates", expected=True)

    def where(ops: FoldingTracer, at: Position) -> Position:
        row = site.read(ops, ids, at[:-1])
        return checked_index(ops, row, site.result.sizes[0], wraps=False), at[-1]

    def term(ops: FoldingTracer, at: Position) -> Value:
        row, value = site.read(ops, ids, at[:-1], torch.int64), site.read(ops, grad, at)
        is_padding = ops.apply("eq", row, site.read(ops, padding, dtype=torch.int64))
        return value if padding == -1 else ops.where(is_padding, 0, value)

    add_at(site, None, grad.sizes, where, term)


@loops(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(site: Site, x: View, dim: int, index: View, value: Any) -> None:
    _along(site, x, dim, index, value, wraps=True)


@loops(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    site: Site, x: View, indices: Sequence[View | None], values: View, accumulate: bool
) -> None:
    mask = indices[0]
    require(values.dtype == x.dtype or values.numel == 1, "the dtypes of its operands")
    if len(indices) == 1 and mask is not None and _is_mask(mask) and values.numel == 1:
        require_sizes(mask, x.sizes[: mask.rank])

        def select(ops: FoldingTracer, at: Position) -> Value:
            old = site.read(ops, x, at)
            new = site.read(ops, values, [ZERO] * values.rank, old.dtype)
            new = _added(old, new) if accumulate else new
            return ops.where(site.read(ops, mask, at[: mask.rank], torch.bool), new, old)

        site.define(site.result, select)
        return count_write(site, x)
    sizes, where = _advanced_indexing(site, x, indices)
    extra = max(values.rank - len(sizes), 0)  # leading ones, which eager allows
    require_broadcast(values.sizes, (*[ONE] * extra, *sizes))
    values = View(values.buffer, values.sizes[extra:], values.strides[extra:], values.offset)
    if accumulate:
        term = lambda ops, at: site.read(ops, values, at, value_dtype(x.dtype))
        return add_at(site, x, sizes, where, term)
    _put(site, x, sizes, where, values)
