"""Factorisations and triangular solves of small matrices.

One matrix, or one column of a right-hand side, is straight-line code. A pivot selects instead of
branching, so the lanes can run across the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ...index import as_expr
from ...ir import Fault, FoldingTracer, Value, View
from ..nodes import Unsupported, aten
from ..registry import loops
from ..site import Position, Site
from .validity import require, require_dtype

LARGEST_SIDE = 12  # the code grows with its cube

Entry = Callable[[int, int], Value]  # of a matrix, by row and column


def _sides(matrix: View, *others: View) -> tuple[int, int]:
    *_, rows, columns = matrix.sizes
    if not all(side.is_Integer and 0 < side <= LARGEST_SIDE for side in (rows, columns)):
        why = f"linear algebra on matrices whose side is dynamic or more than {LARGEST_SIDE}"
        raise Unsupported(why, expected=True)
    require_dtype([matrix], torch.float32, torch.float64)
    require_dtype(others, matrix.dtype)
    return int(rows), int(columns)


def _at(batch: Position, *place: int) -> Position:
    return *batch, *map(as_expr, place)


def _entries(site: Site, ops: FoldingTracer, matrix: View, batch: Position) -> Entry:
    return lambda i, j: site.read(ops, matrix, _at(batch, i, j))


def _transposed(x: View, if_so: bool = True) -> View:
    swapped = lambda items: (*items[:-2], items[-1], items[-2])
    return View(x.buffer, swapped(x.sizes), swapped(x.strides), x.offset) if if_so else x


def _report(
    site: Site, ops: FoldingTracer, at: Position, sound: Sequence[Value], fault: Fault | None
) -> None:
    """LAPACK's `info` counts from 1 to the first pivot that is not sound."""
    info = ops.constant(0, torch.int32)
    for k in reversed(range(len(sound))):
        info = ops.where(sound[k], info, k + 1)
    site.write(ops, site.results[-1], at, info)
    if fault:
        ops.check(ops.eq(info, 0), fault)


@loops(aten.linalg_cholesky_ex.default)
def cholesky(site: Site, matrix: View, *, upper: bool, check_errors: bool) -> None:
    side, _ = _sides(matrix)
    matrix, result = _transposed(matrix, upper), _transposed(site.result, upper)

    def trace(ops: FoldingTracer, at: Position) -> None:
        given, root, sound = _entries(site, ops, matrix, at), dict[tuple[int, int], Value](), []
        for j in range(side):
            for i in range(j, side):
                rest = given(i, j)
                for k in range(j):
                    rest = ops.fma(-root[j, k], root[i, k], rest)
                if i == j:
                    sound.append(rest > 0)
                    # A caller who reads `info` discards a failed root, and NaN would get through.
                    rest = rest if check_errors else ops.where(sound[j], rest, 1)
                root[i, j] = ops.sqrt(rest) if i == j else rest / root[j, j]
            for i in range(side):
                value = root[i, j] if i >= j else ops.constant(0, matrix.dtype)
                site.write(ops, result, _at(at, i, j), value)
        _report(site, ops, at, sound, Fault.NOT_POSITIVE_DEFINITE if check_errors else None)

    site.loop(matrix.sizes[:-2], trace)


def _exchange(
    ops: FoldingTracer, rows: list[list[Value]], k: int, pivot: Value, first: int
) -> None:
    """Swaps row `k` with the one that `pivot` counts to from 1, which is `first` or later."""
    own = rows[k]
    for i in range(first, len(rows)):
        if i != k:
            is_it = ops.eq(pivot, i + 1)
            rows[k] = [ops.where(is_it, x, y) for x, y in zip(rows[i], rows[k])]
            rows[i] = [ops.where(is_it, x, y) for x, y in zip(own, rows[i])]


@loops(aten.linalg_lu_factor_ex.default)
def lu_factor(site: Site, matrix: View, *, pivot: bool, check_errors: bool) -> None:
    height, width = _sides(matrix)
    require(pivot, "whether it can do without pivots")
    factors, pivots, _ = site.results

    def trace(ops: FoldingTracer, at: Position) -> None:
        given, sound = _entries(site, ops, matrix, at), []
        rows = [[given(i, j) for j in range(width)] for i in range(height)]
        for k in range(min(height, width)):
            largest, chosen = ops.abs(rows[k][k]), ops.constant(k + 1, torch.int32)
            for i in range(k + 1, height):
                wins = (size := ops.abs(rows[i][k])) > largest
                largest, chosen = ops.where(wins, size, largest), ops.where(wins, i + 1, chosen)
            site.write(ops, pivots, _at(at, k), chosen)
            _exchange(ops, rows, k, chosen, k)
            sound.append(ops.ne(largest, 0))
            divisor = ops.where(sound[k], rows[k][k], 1)
            for row in rows[k + 1 :]:
                row[k] /= divisor
                # With a multiply-add, a multiple of another row would not come out as zero.
                row[k + 1 :] = [x - row[k] * y for x, y in zip(row[k + 1 :], rows[k][k + 1 :])]
        for i, row in enumerate(rows):
            for j, value in enumerate(row):
                site.write(ops, factors, _at(at, i, j), value)
        _report(site, ops, at, sound, Fault.SINGULAR if check_errors else None)

    site.loop(matrix.sizes[:-2], trace)


def _substituted(
    ops: FoldingTracer, entry: Entry, column: Sequence[Value], is_upper: bool, is_unit: bool
) -> list[Value]:
    """The solution for a triangular matrix, whose other half is not read."""
    solved: dict[int, Value] = {}
    for i in sorted(range(len(column)), reverse=is_upper):
        rest = column[i]
        for j, known in solved.items():
            rest = ops.fma(entry(i, j), -known, rest)
        solved[i] = rest if is_unit else rest / entry(i, i)
    return [solved[i] for i in range(len(column))]


def _for_each_column(
    site: Site, result: View, given: View, solve: Callable[..., Sequence[Value]]
) -> None:
    """`solve(ops, batch, column)` makes a column of `result` from that of `given`."""
    *batch, side, columns = result.sizes

    def trace(ops: FoldingTracer, at: Position) -> None:
        places = [(*at[:-1], as_expr(i), at[-1]) for i in range(side)]
        solved = solve(ops, at[:-1], [site.read(ops, given, place) for place in places])
        for place, value in zip(places, solved):
            site.write(ops, result, place, value)

    site.loop((*batch, columns), trace)


@loops(aten.linalg_solve_triangular.default)
def solve_triangular(
    site: Site, matrix: View, given: View, *, upper: bool, left: bool, unitriangular: bool
) -> None:
    _sides(matrix, given)
    matrix, given, result = (_transposed(x, not left) for x in (matrix, given, site.result))

    def solve(ops: FoldingTracer, batch: Position, column: list[Value]) -> list[Value]:
        entry = _entries(site, ops, matrix, batch)
        return _substituted(ops, entry, column, upper == left, unitriangular)

    _for_each_column(site, result, given, solve)


def _permuted(
    site: Site, ops: FoldingTracer, pivots: View, batch: Position, column: list[Value], undo: bool
) -> list[Value]:
    """The column after the exchanges of a factorisation, or with those undone."""
    rows = [[value] for value in column]
    for k in sorted(range(pivots.sizes[-1]), reverse=undo):
        pivot = site.read(ops, pivots, _at(batch, k))
        ops.check((pivot > 0) & (pivot <= len(rows)), Fault.BAD_INDEX)
        _exchange(ops, rows, k, pivot, 0)
    return [value for (value,) in rows]


@loops(aten.linalg_lu_solve.default)
def lu_solve(
    site: Site, factors: View, pivots: View, given: View, *, left: bool, adjoint: bool
) -> None:
    _sides(factors, given)
    require_dtype([pivots], torch.int32)
    is_transposed = adjoint == left
    factors = _transposed(factors, is_transposed)

    def solve(ops: FoldingTracer, batch: Position, column: list[Value]) -> list[Value]:
        entry = _entries(site, ops, factors, batch)
        if not is_transposed:
            column = _permuted(site, ops, pivots, batch, column, undo=False)
        column = _substituted(ops, entry, column, is_upper=False, is_unit=not is_transposed)
        column = _substituted(ops, entry, column, is_upper=True, is_unit=is_transposed)
        return _permuted(site, ops, pivots, batch, column, undo=True) if is_transposed else column

    _for_each_column(site, _transposed(site.result, not left), _transposed(given, not left), solve)


@loops(aten.lu_unpack.default)
def lu_unpack(site: Site, factors: View, pivots: View, data: bool, permutation: bool) -> None:
    height, width = _sides(factors)
    require_dtype([pivots], torch.int32)
    require(pivots.sizes == (*factors.sizes[:-2], min(height, width)), "the sizes of its operands")
    order, lower, upper = site.results

    def below(ops: FoldingTracer, at: Position) -> Value:
        unit = ops.cast(ops.nonnegative(at[-2] - at[-1]), factors.dtype)
        return ops.where(ops.nonnegative(at[-2] - at[-1] - 1), site.read(ops, factors, at), unit)

    def above(ops: FoldingTracer, at: Position) -> Value:
        return ops.where(ops.nonnegative(at[-1] - at[-2]), site.read(ops, factors, at), 0)

    def unit_vectors(ops: FoldingTracer, at: Position) -> None:
        rows = [ops.constant(i, torch.int32) for i in range(height)]
        for i, source in enumerate(_permuted(site, ops, pivots, at[:-1], rows, undo=True)):
            is_one = ops.eq(source, ops.index_value(at[-1], torch.int32))
            site.write(ops, order, (*at[:-1], as_expr(i), at[-1]), is_one)

    if data:
        site.define(lower, below)
        site.define(upper, above)
    if permutation:
        site.loop(order.sizes[:-1], unit_vectors)
