"""Prepares the factorisations of small matrices to run in kernels."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_int

from ...lowering.nodes import aten, example
from ..decompositions.linear_algebra import is_small
from .context import Context

_FACTORISATIONS = aten.linalg_cholesky_ex.default, aten.linalg_lu_factor_ex.default
_SOLVES = aten.linalg_solve_triangular.default, aten.linalg_lu_solve.default
_CHECK = aten._linalg_check_errors.default


def _modules(root: fx.GraphModule) -> Iterator[fx.GraphModule]:
    return (each for each in root.modules() if isinstance(each, fx.GraphModule))


def fix_matrix_sizes(root: fx.GraphModule, context: Context) -> None:
    """In a step, a side that is dynamic becomes a constant, or the loop would need the library."""
    for node in (node for each in _modules(root) if each is not root for node in each.graph.nodes):
        if node.target in _FACTORISATIONS + _SOLVES and is_small(matrix := example(node.args[0])):
            for side in matrix.shape[-2:]:
                guard_int(side)


def checked_factorisation(node: fx.Node) -> fx.Node | None:
    """If this node only raises for a small factorisation that has failed, that one."""
    has_token = node.target is torch.ops.higher_order.with_effects
    call: Any = node.args[1:] if has_token else [node.target, *node.args, None]
    op, info, *_ = call
    if op is not _CHECK or not isinstance(info, fx.Node) or info.target is not operator.getitem:
        return None
    (source,) = info.all_input_nodes
    is_ours = source.target in _FACTORISATIONS and is_small(example(source.args[0]))
    return source if is_ours else None


def check_in_factorisations(root: fx.GraphModule, context: Context) -> None:
    """Has a factorisation raise by itself, so that the host need not read its `info`.

    One whose factors are not used would not run, and keeps its separate check.
    """
    for module in _modules(root):
        for check in list(module.graph.nodes):
            source = checked_factorisation(check)
            if source and any(part.args[1] == 0 and part.users for part in source.users):
                source.update_kwarg("check_errors", True)
                for result in list(check.users):  # the token that orders effects, and a None
                    result.replace_all_uses_with(check.args[0])  # type: ignore[arg-type]
                    module.graph.erase_node(result)
                module.graph.erase_node(check)
                module.recompile()
