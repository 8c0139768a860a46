"""What the host does to run one step on a GPU, as data that the runtime follows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import sympy

from .index import Expr
from .ir.buffer import Buffer

ROUND = 16  # Triton's widest loads need addresses, strides and bounds that this divides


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
    row_sizes: tuple[sympy.Symbol, ...] | None = None  # saved, since the buffers' layouts are not

    def __post_init__(self) -> None:
        if self.row_sizes is None:
            object.__setattr__(self, "row_sizes", _row_sizes(self))


def _row_sizes(launch: Launch) -> tuple[sympy.Symbol, ...]:
    """The sizes that decide whether rows start and end at round places, and so the width of loads.

    They are promised to be round all together or not at all, and other sizes never are. So a
    sequence of any length over rows of 768 has one binary.
    """
    found: set[sympy.Symbol] = set()

    def require_round(expr: Expr) -> None:
        for coefficient, rest in (term.as_coeff_Mul() for term in sympy.Add.make_args(expr)):
            if coefficient % ROUND and found.isdisjoint(sympy.Mul.make_args(rest)):
                found.update(rest.free_symbols)

    dims = [dim for buffer in launch.buffers for dim in zip(buffer.sizes, buffer.strides)]
    for size in [size for size, stride in dims if stride == 1] + [stride for _, stride in dims]:
        require_round(size)
    return tuple(size for size in launch.sizes if size in found)


@dataclasses.dataclass(frozen=True)
class Script:
    """Given `buffers` and `sizes`: allocate `workspace`, clear `zeroed`, and launch in order."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[sympy.Symbol, ...]
    launches: tuple[Launch, ...]
    workspace: tuple[Buffer, ...] = ()
    zeroed: tuple[Buffer, ...] = ()
