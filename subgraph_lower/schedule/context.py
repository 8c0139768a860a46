"""What a nest is scheduled within."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from ..index import Expr
from ..ir import Buffer, Program, contiguous_strides
from ..machine import Machine


@dataclasses.dataclass(frozen=True)
class Context:
    program: Program
    machine: Machine
    device: torch.device
    serial: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    remembered: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # layers repeat
    frozen_copies: set[Buffer] = dataclasses.field(default_factory=set)  # packed weights
    # Inside a loop with state:
    repeats: int = 1  # how often the nest runs in one call
    changing: frozenset[Buffer] = frozenset()  # what that loop writes
    has_threads: bool = True  # they have not been used further out
    has_lanes: bool = True  # likewise

    def estimate(self, size: Expr | int) -> int:
        return self.program.estimate(size)

    def allocate(self, stem: str, dtype: torch.dtype, sizes: Sequence[Expr]) -> Buffer:
        """No buffer of the graph has a name that starts with an underscore."""
        name = f"_{stem.strip('_')}{next(self.serial)}"
        return Buffer(name, dtype, self.device, tuple(sizes), contiguous_strides(sizes))

    def but(self, **changes: object) -> Context:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]
