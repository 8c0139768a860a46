"""What the host does to run one step on a GPU, as data that the runtime follows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import sympy

from .index import Expr
from .ir.buffer import Buffer


class Config(NamedTuple):
    """One way to compile a function. `constants` gives its `tl.constexpr` parameters."""

    constants: Mapping[str, int]
    warps: int = 4
    stages: int = 1
    keeps_threads: bool = False  # a chip whose warps have 64 threads gets half as many


@dataclasses.dataclass(frozen=True)
class Launch:
    """One run of a Triton function over a one-dimensional grid.

    Its parameters are `buffers`, the fault word if it `checks`, `sizes`, the constants of a config,
    and `INDEX`: int32 while every expression in `reach` is small, and otherwise int64.
    """

    function: str
    buffers: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    sizes: tuple[sympy.Symbol, ...]
    programs: Expr  # of the sizes, and the constants
    configs: tuple[Config, ...]  # the first that fits the chip is used, unless they are timed
    reach: tuple[Expr, ...]
    checks: bool = False


@dataclasses.dataclass(frozen=True)
class Script:
    """Given `buffers` and `sizes`: allocate `workspace`, clear `zeroed`, and launch in order."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[sympy.Symbol, ...]
    launches: tuple[Launch, ...]
    workspace: tuple[Buffer, ...] = ()
    zeroed: tuple[Buffer, ...] = ()
