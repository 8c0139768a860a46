"""A `Body` as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..index import Speller, spell
from .buffer import Element
from .dtypes import dtype_name

if TYPE_CHECKING:
    from .body import Body, Combiner, Instruction, Origin


class Line(NamedTuple):
    text: str
    origin: Origin | None = None


def indented(lines: Iterable[Line]) -> Iterator[Line]:
    return (Line("  " + line.text, line.origin) for line in lines)


def as_text(lines: Iterable[Line]) -> str:
    return "\n".join(line.text for line in lines)


def format_body(body: Body, marked: int | None = None) -> str:
    header = Line(f"body({_params(body, range(len(body.params)))})")
    return as_text([header, *indented(body_lines(body, marked))])


def body_lines(body: Body, marked: int | None = None, spell: Speller = spell) -> Iterator[Line]:
    for number, instruction in body.numbered():
        mark = "  <<< here" if number == marked else ""
        yield Line(_instruction(number, instruction, spell) + mark, body.origin(number))
    if body.results:
        yield Line("yield " + _values(body.results))


def combiner_lines(combiner: Combiner) -> Iterator[Line]:
    width, body = len(combiner.dtypes), combiner.body
    groups = {
        "left": range(width),
        "right": range(width, 2 * width),
        "captures": range(2 * width, len(body.params)),
    }
    params = ", ".join(
        f"{name}=({_params(body, group)})" for name, group in groups.items() if group
    )
    identity = "no identity" if combiner.identity is None else f"identity {list(combiner.identity)}"
    order = "commutes" if combiner.commutes else "ordered"
    yield Line(f"combiner {combiner.name}({params})  # {order}, {identity}")
    yield from indented(body_lines(body))


def _instruction(number: int, instruction: Instruction, spell: Speller) -> str:
    op, dtype, args, attrs = instruction
    mask = f" if {_values(args[-1:])}"
    match op:
        case "constant":
            text = attrs[1]
        case "cast" | "bitcast":
            text = ", ".join([_values(args), *map(dtype_name, attrs)])
        case "index_value" | "nonnegative":
            text = spell(attrs[0])
        case "as_index":
            return f"j{number} = as_index {_values(args)} < {spell(attrs[0])}"
        case "load":
            text = format_element(attrs[0], spell) + mask * len(args)
        case "store":
            text = f"{format_element(attrs[0], spell)}, {_values(args[:1])}" + mask * (
                len(args) - 1
            )
        case "check":
            text = f"{_values(args)} else {attrs[0].name.lower()}"
        case "reduce":
            targets = ", ".join(format_element(each, spell) for each in attrs[1:])
            text = f"{attrs[0].name}({_values(args)}) into {targets}"
        case "scan":
            return f"%{number} = scan {attrs[0].name}({_values(args)}) along {attrs[1]}"
        case _:
            text = ", ".join([_values(args), *map(str, attrs)])
    return f"{op} {text}" if dtype is None else f"%{number}: {dtype_name(dtype)} = {op} {text}"


def format_element(element: Element | None, spell: Speller) -> str:
    return f"{element.buffer.name}[{spell(element.offset)}]" if element else "_"


def _values(numbers: Iterable[int]) -> str:
    return ", ".join(f"%{number}" for number in numbers)


def _params(body: Body, numbers: Iterable[int]) -> str:
    return ", ".join(f"%{number}: {dtype_name(body.params[number])}" for number in numbers)
