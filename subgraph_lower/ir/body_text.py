"""Instructions as lines of text that remember their origin."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..index import Speller
from .buffer import Element
from .dtypes import dtype_name
from .instruction import Instruction, Origin


class Line(NamedTuple):
    text: str
    origin: Origin | None = None


def indented(lines: Iterable[Line]) -> Iterator[Line]:
    return (Line("  " + line.text, line.origin) for line in lines)


def as_text(lines: Iterable[Line]) -> str:
    return "\n".join(line.text for line in lines)


def format_instruction(number: int, instruction: Instruction, spell: Speller) -> str:
    op, dtype, args, attrs = instruction
    mask = f" if {format_values(args[-1:])}"
    match op:
        case "constant":
            text = attrs[1]
        case "cast" | "bitcast":
            text = ", ".join([format_values(args), *map(dtype_name, attrs)])
        case "index_value" | "nonnegative":
            text = spell(attrs[0])
        case "as_index":
            return f"j{number} = as_index {format_values(args)} < {spell(attrs[0])}"
        case "load":
            text = format_element(attrs[0], spell) + mask * len(args)
        case "store":
            text = f"{format_element(attrs[0], spell)}, {format_values(args[:1])}" + mask * (
                len(args) - 1
            )
        case "check":
            text = f"{format_values(args)} else {attrs[0].name.lower()}"
        case "reduce":
            targets = ", ".join(format_element(each, spell) for each in attrs[1:])
            text = f"{attrs[0].name}({format_values(args)}) into {targets}"
        case "scan":
            return f"%{number} = scan {attrs[0].name}({format_values(args)}) along {attrs[1]}"
        case _:
            text = ", ".join([format_values(args), *map(str, attrs)])
    return f"{op} {text}" if dtype is None else f"%{number}: {dtype_name(dtype)} = {op} {text}"


def format_element(element: Element | None, spell: Speller) -> str:
    return f"{element.buffer.name}[{spell(element.offset)}]" if element else "_"


def format_values(numbers: Iterable[int]) -> str:
    return ", ".join(f"%{number}" for number in numbers)


def format_params(dtypes: Sequence[torch.dtype], numbers: Iterable[int]) -> str:
    return ", ".join(f"%{number}: {dtype_name(dtypes[number])}" for number in numbers)
