"""Attention, forward or backward, as one step of a program."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import sympy
import torch

from ..index import Expr, Variable, symbols
from .body import Body
from .buffer import Buffer, View
from .instruction import Origin
from .loops import Axis, origins_of, unique

# The position of a score. HEAD counts the heads of the query.
BATCH, HEAD, QUERY, KEY = POSITION = tuple(map(Variable, ("b", "h", "q_idx", "kv_idx")))
LOG2E = 1 / math.log(2)


class BlockList(NamedTuple):
    """For each row of blocks, how many blocks of keys are listed, and which.

    A size of one broadcasts over batches or heads. Kernels check the lists as they read them.
    """

    counts: View  # int32 [batches, heads, rows]
    indices: View  # int32 [batches, heads, rows, capacity]


class BlockSparsity(NamedTuple):
    """A score exists if its block is full, or if its block is partial and the mask keeps it."""

    query_block: Expr
    key_block: Expr
    partial: BlockList
    full: BlockList | None


class Gradients(NamedTuple):
    """What a backward step has besides. An incoming gradient of None is zero.

    `joint(score, visible, gradient)` yields the modified score, which does not depend on
    `gradient`, and then the gradient of `score` given that of the modified score. Its stores go to
    the `captured` buffers and *add*, over all positions; the step zeroes those buffers first.

    A logsumexp of -1e9 has no bits left for the size of the sum. With `recounts`, rows whose saved
    one is too coarse get theirs from a first sweep over the scores.
    """

    out: View | None
    logsumexp: View | None
    query: View
    key: View
    value: View
    captured: tuple[Buffer, ...]  # contiguous
    joint: Body
    recounts: bool


class ScoreTile(NamedTuple):
    """A tile of scores, and how the loop over such tiles runs."""

    queries: int
    keys: int
    vectors: int  # of lanes, that work on it together
    in_flight: int  # how many tiles' operands are being fetched at once


class Tiling(NamedTuple):
    """How the scores are cut up. Of each list of tiles the first that fits the machine is used."""

    query_block: Expr  # of the block mask; with none, or a longer one, the length
    key_block: Expr
    packed_heads: Expr  # how many heads of the query share one tile, and so one read of the keys
    splits: Expr  # how many workers share the keys of one tile of queries, in the forward pass
    most_splits: int
    precision: str | None  # of products, as `tl.dot` names it; None lets them round to TF32
    forward: tuple[ScoreTile, ...] = ()
    query_gradients: tuple[ScoreTile, ...] = ()
    key_gradients: tuple[ScoreTile, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """Passes treat this as opaque: its operands are in memory before it runs.

    The mods mention `POSITION` as index variables and read captured tensors by loads. `mask()`
    yields a bool. `score(score, visible)` yields the modified score, in float64 for float64 inputs
    and else in float32; `visible` says whether the score exists, and only such scores can fault.

    `factor()` yields what a weight is multiplied by after the softmax, as in dropout.

    A forward step writes `out`, `logsumexp` and `max_score`; a backward step reads the first two.
    The last two are written in the dtype of the scores. The logsumexp that is read, and its
    gradient, may also be float32.
    """

    name: str
    query: View  # [batches, heads, queries, key dim]
    key: View  # [batches or 1, a divisor of heads, keys, key dim]
    value: View  # like key, with the value dim
    scale: float
    blocks: BlockSparsity | None  # None: one partial block covers everything
    mask: Body | None  # None keeps every score
    score: Body
    out: View
    logsumexp: View | None  # [batches, heads, queries]; None if unused
    max_score: View | None  # likewise
    origin: Origin
    gradients: Gradients | None = None
    factor: Body | None = None
    log_unit: float = 1.0  # `logsumexp` and `max_score` are natural logarithms times this
    empty_weight: float = 0.0  # in a row whose scores are all hidden or minus infinity: 0 or NaN
    may_repeat_blocks: bool = False  # a row may list a block again, and it still counts once
    tiling: Tiling | None = None  # None leaves it to the kernel, as it runs

    @property
    def axes(self) -> tuple[Axis, ...]:
        return position_axes(self.query, self.key)

    @property
    def block_lists(self) -> tuple[BlockList, ...]:
        return tuple(filter(None, self.blocks[2:])) if self.blocks else ()

    @property
    def operands(self) -> tuple[View, ...]:
        views: list[View | None] = [self.query, self.key, self.value]
        if self.gradients:
            views += [self.out, self.logsumexp, self.gradients.out, self.gradients.logsumexp]
        return (*filter(None, views), *(view for each in self.block_lists for view in each))

    @property
    def results(self) -> tuple[View, ...]:
        if gradients := self.gradients:
            captured = (buffer.whole for buffer in gradients.captured)
            return (gradients.query, gradients.key, gradients.value, *captured)
        return tuple(filter(None, (self.out, self.logsumexp, self.max_score)))

    @property
    def named_mods(self) -> dict[str, Body]:
        mods = {
            "mask": self.mask,
            "score": self.score,
            "factor": self.factor,
            "joint": self.gradients and self.gradients.joint,
        }
        return {name: mod for name, mod in mods.items() if mod}

    @property
    def mods(self) -> tuple[Body, ...]:
        return tuple(self.named_mods.values())

    @property
    def reads(self) -> tuple[Buffer, ...]:
        captured = [element.buffer for mod in self.mods for element in mod.reads]
        return unique([view.buffer for view in self.operands] + captured)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(view.buffer for view in self.results)

    @property
    def sizes(self) -> frozenset[sympy.Symbol]:
        views = self.operands + self.results
        numbers = [n for view in views for n in (*view.sizes, *view.strides, view.offset)]
        numbers += self.blocks[:2] if self.blocks else ()
        return frozenset().union(*map(symbols, numbers), *(mod.sizes for mod in self.mods))

    @property
    def device(self) -> torch.device:
        return self.query.buffer.device

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin, *origins_of(self.mods))


def position_axes(query: View, key: View) -> tuple[Axis, ...]:
    return tuple(map(Axis, POSITION, (*query.sizes[:3], key.sizes[2])))
