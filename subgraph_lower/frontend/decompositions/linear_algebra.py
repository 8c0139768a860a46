"""Small linear algebra, in terms of the factorisations and solves that have rules.

Apart, the factorisation of a matrix that no step changes can leave its loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import sym_eq

from ... import compat
from ...lowering.nodes import aten, is_plain, size_hint
from ...lowering.rules.linear_algebra import LARGEST_SIDE


def linear_algebra_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {
        aten._linalg_det.default: _det,
        aten._linalg_slogdet.default: _slogdet,
        aten._linalg_solve_ex.default: _solve,
        aten.cholesky_solve.default: _cholesky_solve,
        aten.linalg_inv_ex.default: _inverse,
        aten.linalg_lu.default: _lu,
    }
    return {op: functools.partial(_if_small, op, how) for op, how in table.items()}


def is_small(matrix: Tensor) -> bool:
    """In this call, if its sizes are dynamic."""
    return (
        is_plain(matrix)
        and matrix.dtype in (torch.float32, torch.float64)
        and all(0 < size_hint(side, 0) <= LARGEST_SIDE for side in matrix.shape[-2:])
    )


def _if_small(op: Any, decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    matrix = args[op is aten.cholesky_solve.default]
    return decompose(*args, **kwargs) if is_small(matrix) else NotImplemented


def _factorised(op: Any, matrix: Tensor, check_errors: bool = False) -> tuple[Any, bool]:
    """As `op` would do it, and whether that is to the transpose."""
    transposes = compat.factorises_the_transpose(op) and matrix.is_contiguous()
    matrix = matrix.mT if transposes else matrix
    return aten.linalg_lu_factor_ex(matrix, check_errors=check_errors), transposes


def _solve(matrix: Tensor, given: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    op, rank = aten._linalg_solve_ex.default, given.dim()
    (factors, pivots, info), transposes = _factorised(op, matrix, check_errors)
    is_vector = rank == 1 or (rank == matrix.dim() - 1 and sym_eq(given.shape, matrix.shape[:-1]))
    given = given[..., None] if is_vector else given
    solved = aten.linalg_lu_solve(factors, pivots, given, left=left, adjoint=transposes)
    if is_vector:  # Eager lays a batch of them out by columns too.
        solved = solved[..., 0]
        solved = solved.mT.contiguous().mT if solved.dim() > 1 else solved
    return solved, factors, pivots, info


def _inverse(matrix: Tensor, *, check_errors: bool = False) -> Any:
    factors, pivots, info = aten.linalg_lu_factor_ex(matrix, check_errors=check_errors)
    identity = torch.eye(matrix.size(-1), dtype=matrix.dtype, device=matrix.device)
    return aten.linalg_lu_solve(factors, pivots, identity.expand(matrix.shape)), info


def _signed_diagonal(factors: Tensor, pivots: Tensor) -> Tensor:
    """Its product is the determinant."""
    diagonal = factors.diagonal(0, -2, -1)
    unmoved = torch.arange(1, pivots.size(-1) + 1, dtype=pivots.dtype, device=pivots.device)
    return torch.where(pivots == unmoved, diagonal, -diagonal)


def _det(matrix: Tensor) -> Any:
    (factors, pivots, _), _ = _factorised(aten._linalg_det.default, matrix)
    return _signed_diagonal(factors, pivots).prod(-1), factors, pivots


def _slogdet(matrix: Tensor) -> Any:
    (factors, pivots, _), _ = _factorised(aten._linalg_slogdet.default, matrix)
    diagonal = _signed_diagonal(factors, pivots)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), factors, pivots


def _cholesky_solve(given: Tensor, root: Tensor, upper: bool = False) -> Any:
    lower = root.mT if upper else root
    halfway = aten.linalg_solve_triangular(lower, given, upper=False)
    return aten.linalg_solve_triangular(lower.mT, halfway, upper=True)


def _lu(matrix: Tensor, *, pivot: bool = True) -> Any:
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(matrix)[:2]) if pivot else NotImplemented
