"""Memory, and strided windows onto it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..index import ONE, ZERO, Expr, dot, expand, product


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One tensor's memory. Loads and stores address it in elements from its first one."""

    name: str
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def numel(self) -> Expr:
        return product(self.sizes)

    @property
    def span(self) -> Expr:
        """The number of elements from the first to the last, gaps included."""
        if any(size == 0 for size in self.sizes):
            return ZERO
        return dot([size - 1 for size in self.sizes], self.strides) + 1

    @property
    def whole(self) -> View:
        return View(self, self.sizes, self.strides, ZERO)

    def is_laid_out_like(self, other: Buffer) -> bool:
        return dataclasses.replace(other, name=self.name) == self


class Storage(enum.Enum):
    """Where a scheduled nest keeps a local, or the state of a fold."""

    REGISTERS = "in registers"
    STACK = "on the stack"
    HEAP = "on the heap"
    SCRATCH = "in global scratch"  # a GPU's memory, which the host allocates for the kernel


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor as a program sees it. Every view operator only makes another of these."""

    buffer: Buffer
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = ZERO

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> Expr:
        return product(self.sizes)

    def at(self, position: Sequence[Expr]) -> Element:
        """The element at `position`. A longer position broadcasts, and so does a size of one."""
        strides = [ZERO if size == 1 else stride for size, stride in zip(self.sizes, self.strides)]
        index = dot(position[len(position) - self.rank :], strides)
        return Element(self.buffer, index + self.offset)


class Element(NamedTuple):
    buffer: Buffer
    offset: Expr


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """`Buffer.span` for sizes that are known."""
    return 0 if 0 in sizes else 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides))


def has_strides(view: View, strides: Sequence[Expr]) -> bool:
    """That of an axis of size one means nothing."""
    return all(n == 1 or expand(a - b) == 0 for n, a, b in zip(view.sizes, view.strides, strides))


def contiguous_strides(sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    strides, step = [], ONE
    for size in reversed(sizes):
        strides.append(step)
        step = expand(step * size)
    return tuple(reversed(strides))
