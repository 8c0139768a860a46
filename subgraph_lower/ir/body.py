"""Straight-line code over scalars, as plain immutable data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import sympy
import torch

from ..index import (
    Expr,
    IndirectIndex,
    Max,
    Min,
    Operation,
    Speller,
    Variable,
    operations,
    spell,
    substitute,
    symbols,
    variables,
)
from .body_text import Line, as_text, format_instruction, format_params, format_values, indented
from .buffer import Element
from .dtypes import Number
from .instruction import Instruction, Origin
from .primitives import PRIMITIVES

T = TypeVar("T")


def index_cost(operation: Operation) -> int:
    """Of one operation of an index. One on sizes alone is computed once for each call."""
    if not variables(operation):
        return 0
    if isinstance(operation, (Min, Max)):
        return 1
    return 4 if operation.args[1].is_Integer else PRIMITIVES["floordiv"].cost


@dataclasses.dataclass(frozen=True)
class Body:
    """Typed SSA code. The parameters are values 0, 1, ...; each instruction is the next value."""

    params: tuple[torch.dtype, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...] = ()
    origins: tuple[Origin | None, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def numbered(self) -> Iterator[tuple[int, Instruction]]:
        return enumerate(self.instructions, len(self.params))

    def definition(self, number: int) -> Instruction | None:
        return self.instructions[number - len(self.params)] if number >= len(self.params) else None

    def origin(self, number: int) -> Origin | None:
        return self.origins[number - len(self.params)] if self.origins else None

    @property
    def result_dtypes(self) -> tuple[Any, ...]:
        dtypes = self.params + tuple(instruction.dtype for instruction in self.instructions)
        return tuple(dtypes[number] for number in self.results)

    def having(self, *ops: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.op in ops]

    @functools.cached_property
    def reads(self) -> tuple[Element, ...]:
        return tuple(load.attrs[0] for load in self.having("load"))

    @functools.cached_property
    def writes(self) -> tuple[Element, ...]:
        return tuple(e for write in self.having("store", "reduce") for e in write.elements)

    @functools.cached_property
    def indices(self) -> tuple[Expr, ...]:
        return tuple(index for instruction in self.instructions for index in instruction.indices)

    @property
    def sizes(self) -> frozenset[sympy.Symbol]:
        """The symbolic sizes that the indices mention."""
        return frozenset(s for index in self.indices for s in symbols(index) - variables(index))

    @property
    def indirect(self) -> list[tuple[Variable, Expr]]:
        """Each index that is read from a tensor, with the size that it stays below."""
        found = ((n, each) for n, each in self.numbered() if each.op == "as_index")
        return [(IndirectIndex.of(number), each.attrs[0]) for number, each in found]

    @functools.cached_property
    def cost(self) -> int:
        """Roughly the arithmetic of one run, in vector instructions."""
        folds = sum(each.attrs[0].body.cost for each in self.having("reduce", "scan"))
        values = sum(PRIMITIVES[i.op].cost for i in self.instructions if i.op in PRIMITIVES)
        indices = {each for index in self.indices for each in operations(index)}
        return folds + values + sum(map(index_cost, indices))

    def needed_by(self, numbers: Iterable[int]) -> list[int]:
        """These values and all that they are computed from, in order."""
        needed = set(numbers)
        for number in range(max(needed, default=0), len(self.params) - 1, -1):
            if number in needed:
                needed.update(self.instructions[number - len(self.params)].inputs)
        return sorted(needed)

    def replay(
        self, handler: Any, *args: T, indices: Mapping[Any, Expr] | None = None
    ) -> tuple[T, ...]:
        """Runs the body in an `OpsHandler`. `indices` replaces loop variables and sizes."""
        if len(args) != len(self.params):
            raise TypeError(f"the body takes {len(self.params)} values, but got {len(args)}")
        replay = Replay(self, handler, args, indices)
        for number, _ in self.numbered():
            replay.run(number)
        return tuple(replay.values[number] for number in self.results)

    def lines(self, marked: int | None = None, spell: Speller = spell) -> Iterator[Line]:
        """One for each instruction. An error message points at the one that is `marked`."""
        for number, instruction in self.numbered():
            mark = "  <<< here" if number == marked else ""
            yield Line(format_instruction(number, instruction, spell) + mark, self.origin(number))
        if self.results:
            yield Line("yield " + format_values(self.results))

    def text(self, marked: int | None = None) -> str:
        header = Line(f"body({format_params(self.params, range(len(self.params)))})")
        return as_text([header, *indented(self.lines(marked))])

    def __str__(self) -> str:
        return self.text()


class Replay:
    """A replay in progress, for callers that skip instructions or choose their order."""

    def __init__(
        self,
        body: Body,
        handler: Any,
        args: Sequence[Any] = (),
        indices: Mapping[Any, Expr] | None = None,
    ) -> None:
        self.body, self.handler = body, handler
        self.values: dict[int, Any] = dict(enumerate(args))
        self.indices = dict(indices or {})

    def run(self, number: int) -> None:
        if locate := getattr(self.handler, "locate", None):
            locate(self.body.origin(number))
        instruction = self.body.instructions[number - len(self.body.params)]
        self.values[number] = self._dispatch(instruction)
        if instruction.op == "as_index":
            self.indices[IndirectIndex.of(number)] = self.values[number]

    def compute(self, number: int) -> Any:
        """Runs just what this value needs, and gives the value."""
        for each in self.body.needed_by([number]):
            self.run(each)
        return self.values[number]

    def element(self, element: Element) -> Element:
        return Element(element.buffer, substitute(element.offset, self.indices))

    def _dispatch(self, instruction: Instruction) -> Any:
        op, dtype, numbers, attrs = instruction
        args = [self.values[number] for number in numbers]
        if op == "part":
            return args[0][attrs[0]]
        method = getattr(self.handler, op)
        match op:
            case "constant":
                return method(attrs[0], dtype)
            case "index_value":
                return method(substitute(attrs[0], self.indices), dtype)
            case "nonnegative" | "as_index":
                return method(*args, substitute(attrs[0], self.indices))
            case "load" | "store":
                return method(*self.element(attrs[0]), *args)
            case "reduce":
                return method(attrs[0], args, [t and self.element(t) for t in attrs[1:]])
            case "scan":
                width = len(attrs[0].dtypes)
                axis = substitute(attrs[1], self.indices)
                return method(attrs[0], axis, args[:width], args[width:])
        return method(*args, *attrs)


@dataclasses.dataclass(frozen=True)
class Combiner:
    """An associative function of two states. Its body takes left, right, then any captures."""

    name: str = dataclasses.field(compare=False)
    body: Body
    identity: tuple[Number, ...] | None = None
    commutes: bool = False

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return self.body.params[: len(self.body.results)]

    def lines(self) -> Iterator[Line]:
        width, body = len(self.dtypes), self.body
        groups = {
            "left": range(width),
            "right": range(width, 2 * width),
            "captures": range(2 * width, len(body.params)),
        }
        params = ", ".join(
            f"{name}=({format_params(body.params, group)})"
            for name, group in groups.items()
            if group
        )
        identity = "no identity" if self.identity is None else f"identity {list(self.identity)}"
        order = "commutes" if self.commutes else "ordered"
        yield Line(f"combiner {self.name}({params})  # {order}, {identity}")
        yield from indented(body.lines())
