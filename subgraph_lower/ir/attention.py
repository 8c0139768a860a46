"""Flex attention as one step of a program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import sympy
import torch

from ..index import Expr, symbols
from .body import Body, Origin
from .buffer import Buffer, View
from .loops import origins_of, unique
from .printer import Line, body_lines, format_argument, indented

if TYPE_CHECKING:
    from .evaluate import Machine


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """Passes treat this as opaque: its operands are in memory before it runs.

    The mods mention positions as index variables and read captured tensors by loads.
    """

    name: str
    operands: tuple[View, ...]
    results: tuple[View, ...]
    scale: float | Expr
    mods: tuple[Body, ...]
    origin: Origin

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
        layouts = [n for view in views for n in (*view.sizes, *view.strides, view.offset)]
        return frozenset().union(*map(symbols, layouts), *(mod.sizes for mod in self.mods))

    @property
    def device(self) -> torch.device:
        return self.operands[0].buffer.device

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin, *origins_of(self.mods))

    def lines(self) -> Iterator[Line]:
        results, operands = format_argument(self.results), format_argument(self.operands)
        yield Line(f"{results} = attention {self.name}{operands}", self.origin)
        for mod in self.mods:
            yield from indented(body_lines(mod))

    def evaluate(self, machine: Machine) -> None:
        """Fills the results, which the machine has allocated."""
        raise NotImplementedError
