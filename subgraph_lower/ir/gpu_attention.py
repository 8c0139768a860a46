"""How a GPU runs an `Attention` step."""

from __future__ import annotations

from typing import NamedTuple

from ..index import Expr

LEAST_TILE = 16  # the shortest side that tensor cores take
MOST_SPLITS = 64  # one tile must hold all the parts of a query


class Tiling(NamedTuple):
    """A tile of scores, and how to compile the loop over such tiles."""

    queries: int
    keys: int
    warps: int
    stages: int


class AttentionPlan(NamedTuple):
    """Of each list of tilings, the first that fits the chip is used, unless they are timed."""

    query_block: Expr  # of the block mask; with none, or a longer one, the length
    key_block: Expr
    packed_heads: Expr  # how many heads of the query share one tile, and so one read of the keys
    splits: Expr  # how many programs share the keys of one tile of queries, in the forward pass
    precision: str | None  # of `tl.dot`; None is Triton's default, which is TF32 for float32
    forward: tuple[Tiling, ...]  # empty in a backward step that can use the saved logsumexp
    query_gradients: tuple[Tiling, ...] = ()
    key_gradients: tuple[Tiling, ...] = ()
