"""Parses PTX, NVIDIA's assembly language, as far as LLVM and Triton write it."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

_TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|b?f16(x2)?|tf32")
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
_TABLE = re.compile(r"\.(?:global|const) .*?\.[bu](\d+) ([\w$]+)\[(\d+)\] = \{([^}]*)\}")
_LOCAL = re.compile(r"\.local .*?\.b8\s+([\w$]+)\[(\d+)\]")
_LABEL = re.compile(r"([\w$]+) ?:(?!:)")
_STATEMENT = re.compile(r"(?:@ ?(!?[%\w$]+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")


class Instruction(NamedTuple):
    """`@%p1 ld.global.v2.f32 {%r1, %r2}, [%rd1+8]` has a guard, two modifiers and one type."""

    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: tuple[str, ...]
    text: str
    line: int  # of the kernel's Python source

    def accept(self, modifiers: str = "") -> None:
        """A modifier that a decoder does not know may change the meaning, so it is refused."""
        if not set(modifiers.split()).issuperset(self.modifiers):
            raise NotImplementedError


@dataclasses.dataclass
class Function:
    parameters: list[str]
    results: list[str]
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    labels: dict[str, int] = dataclasses.field(default_factory=dict)
    jump_tables: dict[str, list[str]] = dataclasses.field(default_factory=dict)


class Module(NamedTuple):
    entry: str
    functions: dict[str, Function]
    tables: dict[str, bytes]  # constants, such as the digits of 2/pi
    frames: dict[str, int]  # each thread's own memory, in bytes


def parse(text: str) -> Module:
    text = re.sub(r"//.*", "", _with_plain_locations(text))
    entry, functions = "", {}
    for header in _HEADER.finditer(text):
        kind, results, name, parameters = header.groups("")
        functions[name] = Function(_declared(parameters), _declared(results))
        _read_body(functions[name], _up_to_closing_brace(text, header.end()))
        entry = name if kind == "entry" else entry
    tables = {name: _table(bits, *rest) for bits, name, *rest in _TABLE.findall(text)}
    frames = {name: int(size) for name, size in _LOCAL.findall(text)}
    return Module(entry, functions, tables, frames)


def elements(operand: str) -> list[str]:
    """The members of `{a, b}` or `(a, b)`. Any other operand is its own only member."""
    return [each for each in operand.strip("{}()").split(",") if each]


def literal(text: str) -> int:
    """A float is written as its bits, after `0f` or `0d`."""
    return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)


def _with_plain_locations(text: str) -> str:
    """Turns each `.loc` into a statement that gives the innermost line in the kernel's own file.

    Code that was inlined from a library has the chain of its callers in a comment. Within inline
    assembly, locations count on from the true line, and are wrong.
    """
    unlocated = lambda assembly: re.sub(r"\.loc\s.*", "", assembly[0])
    text = re.sub(r"(?s)// begin inline asm.*?// end inline asm", unlocated, text)
    first = re.search(r"\.loc\s.*// (\S+?):\d+", text[text.find(".entry") :])
    own = re.compile(rf"{re.escape(first[1] if first else '?')}:([1-9]\d*)")

    def replace(location: re.Match[str]) -> str:
        found = own.search(location[0])
        return f".loc {found[1]};" if found else ""

    return re.sub(r"\.loc\s.*", replace, text)


def _declared(parameters: str) -> list[str]:
    return [each.split()[-1].partition("[")[0] for each in parameters.split(",") if each.strip()]


def _table(bits: str, length: str, values: str) -> bytes:
    size = int(bits) // 8
    data = b"".join((int(x) % 256**size).to_bytes(size, "little") for x in values.split(","))
    return data.ljust(int(length) * size, b"\0")


def _up_to_closing_brace(text: str, start: int) -> str:
    braces = list(re.compile("[{}]").finditer(text, start))
    depths = itertools.accumulate(1 if brace[0] == "{" else -1 for brace in braces)
    return text[start : next(brace.start() for brace, depth in zip(braces, depths) if depth < 0)]


def _read_body(function: Function, body: str) -> None:
    line, label = 0, ""
    for statement in _statements(body):
        if statement.endswith(":"):
            label = statement[:-1]
            function.labels[label] = len(function.instructions)
        elif statement.startswith(".loc "):
            line = int(statement.split()[1])
        elif statement.startswith(".branchtargets"):
            function.jump_tables[label] = statement.replace(",", " ").split()[1:]
        elif not statement.startswith("."):
            function.instructions.append(_instruction(statement, line))


def _statements(body: str) -> Iterator[str]:
    """Braces around statements only scope the names of registers, which need no declaring here."""
    for statement in body.split(";"):
        statement = " ".join(statement.split()).lstrip("{} ")
        while label := _LABEL.match(statement):
            yield f"{label[1]}:"
            statement = statement[label.end() :].lstrip("{} ")
        if statement:
            yield statement


def _instruction(text: str, line: int) -> Instruction:
    parts = _STATEMENT.fullmatch(text)
    if parts is None:
        raise NotImplementedError(f"the simulator cannot parse the PTX `{text}`")
    opcode, *suffixes = (
        parts[2].replace("::cta", "").replace("::entry", "").replace("::func", "").split(".")
    )
    types = tuple(filter(_TYPE.fullmatch, suffixes))
    modifiers = tuple(each for each in suffixes if each not in types)
    operands = tuple(_OPERAND.findall(parts[3].replace(" ", "")))
    return Instruction(parts[1], opcode, modifiers, types, operands, text, line)
