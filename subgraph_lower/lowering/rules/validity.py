"""Checks that eager makes and tracing does not. ATen gets what fails them, and raises its error."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...index import Expr
from ...ir import View
from ..nodes import Unsupported


def require(condition: bool, what: str) -> None:
    if not condition:
        raise Unsupported(f"ATen has to check {what}", expected=True)


def require_sizes(view: View, sizes: Sequence[Expr]) -> None:
    require(view.sizes == tuple(sizes), "the sizes of its operands")


def require_broadcast(own: Sequence[Expr], sizes: Sequence[Expr]) -> None:
    fits = all(size in (1, full) for size, full in zip(own[::-1], sizes[::-1]))
    require(fits and len(own) <= len(sizes), "the sizes of its operands")


def require_dtype(views: Sequence[View | None], *dtypes: torch.dtype) -> None:
    require(all(v is None or v.dtype in dtypes for v in views), "the dtypes of its operands")


def require_floats(x: View) -> None:
    require(x.dtype.is_floating_point, "the dtypes of its operands")


def require_positions(*indices: View | None) -> None:
    require_dtype(indices, torch.int64, torch.int32)
