"""Which operators AOTAutograd splits into simpler ones before we see the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch._decomp import core_aten_decompositions, get_decompositions

from .foreach import foreach_decompositions
from .nodes import aten
from .registry import LOOPS, POINTWISE

# Split before partitioning, so that the backward can recompute what is cheap instead of saving it.
_ALSO = [
    aten._log_softmax,
    aten.native_layer_norm,
    aten.native_group_norm,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.linalg_vector_norm,
]
_NEVER = [
    # Its decomposition loses the logsumexp that the backward needs.
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten.baddbmm,
    aten.embedding_dense_backward,
]


def decompositions() -> dict[Any, Callable[..., Any]]:
    """An operator that has a rule is never decomposed."""
    return {op: how for op, how in _table().items() if op not in POINTWISE and op not in LOOPS}


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions(_ALSO)}
    table.update(foreach_decompositions())
    return {op: how for op, how in table.items() if op.overloadpacket not in _NEVER}
