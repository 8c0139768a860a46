"""What a library's caller sees, and the C header and example that say so."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

import sympy
import torch

from ...errors import SubgraphLowerError
from ...host_machine import is_in_c_library
from ...index import Expr, Speller, estimate
from ...ir import Buffer
from ...machine import Machine
from ..cpp.spelling import KEYWORDS
from ..source import Writer, comment_text

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "uint16_t",
    torch.bfloat16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
}
# Beside C++'s keywords: C's and later ones, and the macros of compilers and standard headers.
_TAKEN = {*KEYWORDS.split(), *C_TYPES.values(), "size_t"} | set(
    """restrict typeof concept requires consteval constinit char8_t co_await co_return co_yield
    linux unix i386 errno assert offsetof complex imaginary noreturn stdin stdout stderr""".split()  # noqa: SIM905
)
# Names for no library: CMake's targets, and the headers that its own would hide from the compiler.
_RESERVED = """main std example all clean help install alloca assert ctype endian features fenv
    limits locale math memory omp pthread sched stdarg stdbool stddef stdint stdio stdlib string
    strings unistd wchar"""


class Role(enum.Enum):
    READ = "is read"
    UPDATED = "is updated in place"
    UNUSED = "is not used"
    RESULT = "is written"


class Parameter(NamedTuple):
    """A contiguous tensor."""

    name: str  # the user's, which may be any text
    buffer: Buffer
    role: Role

    @property
    def c_type(self) -> str:
        return "const " * (self.role in (Role.READ, Role.UNUSED)) + C_TYPES[self.buffer.dtype]


class Comparison(NamedTuple):
    left: Expr
    sign: str  # as in C
    right: Expr


Guard = tuple[Comparison, ...]  # one of them must hold


@dataclasses.dataclass(frozen=True)
class Interface:
    name: str
    parameters: tuple[Parameter, ...]  # the arguments, and then the results
    sizes: Mapping[sympy.Symbol, int]  # the dynamic ones, with the values that were traced
    guards: tuple[Guard, ...]
    machine: Machine

    @functools.cached_property
    def names(self) -> dict[Parameter | sympy.Symbol, str]:
        """An identifier for each parameter and size. A size is named after its first axis."""
        fresh = Writer("", "", [*_TAKEN, "workspace"]).fresh
        names: dict[Parameter | sympy.Symbol, str] = {}
        for each in self.parameters:
            names[each] = fresh(_identifier(each.name))
        for each in self.parameters:
            for dim, size in enumerate(each.buffer.sizes):
                if size in self.sizes and size not in names:
                    names[size] = fresh(f"{names[each]}_size{dim}")
        if self.sizes.keys() - names.keys():
            raise SubgraphLowerError("Only the sizes of a library's arguments can be dynamic.")
        return names

    @property
    def symbols(self) -> list[sympy.Symbol]:
        """The dynamic sizes, in the order in which they are passed."""
        return [each for each in self.names if isinstance(each, sympy.Symbol)]

    def spell(self, size: Expr) -> str:
        return _Named(self.names)(size)

    def rule(self, guard: Guard) -> str:
        return " or ".join(f"{self.spell(a)} {sign} {self.spell(b)}" for a, sign, b in guard)


class _Named(Speller):
    def __init__(self, names: Mapping[Parameter | sympy.Symbol, str]) -> None:
        self._names = names

    def symbol(self, symbol: sympy.Symbol) -> str:
        return self._names[symbol]


def _identifier(text: str) -> str:
    """In capitals alone it might be a macro, as `I` and `NULL` are."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))
    name = name.lower() if name.isupper() else name
    return name if name[:1].isalpha() else f"argument{name}"


def require_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"a library's name must be an identifier of C, and {name!r} is not")
    if name in _TAKEN or name in _RESERVED.split() or is_in_c_library(name):
        raise ValueError(f"a library cannot be called {name!r}, which C, C++ or CMake has taken")


def header(interface: Interface) -> str:
    name, names = interface.name, interface.names
    sizes = [f"int64_t {names[symbol]}" for symbol in interface.symbols]
    tensors = [f"{each.c_type} *{names[each]}" for each in interface.parameters]
    notes = [_described(interface, each) for each in interface.parameters]
    declared = [*tensors, *sizes, "void *workspace"]
    notes += [f"was {interface.sizes[symbol]} when traced" for symbol in interface.symbols]
    notes.append(f"of {name}_workspace_bytes(), aligned to 64, with any contents")
    width = max(map(len, declared)) + 2
    ends = [","] * (len(declared) - 1) + [");"]
    lines = [f"    {x + end:{width}} // {note}" for x, end, note in zip(declared, ends, notes)]
    rules = "".join(f"//   {interface.rule(guard)}\n" for guard in interface.guards)
    rules = rules and f"//\n// The sizes must satisfy:\n{rules}"
    parameters = "\n".join(lines)
    return f"""\
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

// Allocates nothing, takes no lock and keeps no state. Calls that overlap need a workspace each.
// Tensors are contiguous, with the last axis innermost. One that is written overlaps no other.
// Returns 0 if all went well. Below 0, nothing has run; above 0, what it writes is undefined.
{rules}int {name}(
{parameters}

size_t {name}_workspace_bytes({", ".join(sizes) or "void"});

// What a return code means.
const char *{name}_message(int code);

#ifdef __cplusplus
}}
#endif
"""


def _described(interface: Interface, each: Parameter) -> str:
    """The user's text never ends the line, where it could continue the comment."""
    dtype = str(each.buffer.dtype).removeprefix("torch.")
    shape = ", ".join(map(interface.spell, each.buffer.sizes))
    alias = f"{comment_text(each.name)}: " * (each.name != interface.names[each])
    return f"{alias}{dtype}[{shape}], {each.role.value}"


def example(interface: Interface) -> str:
    """A program that calls it once on zeros. Its variables have a prefix that no function has."""
    name, body, variables = interface.name, [], []
    for each in interface.parameters:
        kind, count = C_TYPES[each.buffer.dtype], estimate(each.buffer.numel, interface.sizes)
        variables.append(variable := f"{name}_{interface.names[each]}_data")
        body.append(f"{kind} *{variable} = calloc({max(count, 1)}, sizeof({kind}));")
    sizes = [str(interface.sizes[symbol]) for symbol in interface.symbols]
    space, code = f"{name}_workspace", f"{name}_code"
    body += [
        f"void *{space} = aligned_alloc(64, {name}_workspace_bytes({', '.join(sizes)}));",
        f"if ({' || '.join(f'!{x}' for x in [*variables, space])}) return 2;",
        "",
        f"const int {code} = {name}({', '.join([*variables, *sizes, space])});",
        f'printf("%s\\n", {name}_message({code}));',
    ]
    for each, variable in zip(interface.parameters, variables):
        if each.role in (Role.RESULT, Role.UPDATED) and C_TYPES[each.buffer.dtype] != "uint16_t":
            body.append(f'printf("{interface.names[each]}[0] = %g\\n", (double){variable}[0]);')
    body += ["", *(f"free({x});" for x in [*variables, space]), f"return {code} != 0;"]
    statements = textwrap.indent("\n".join(body), "  ")
    includes = f'#include <stdio.h>\n#include <stdlib.h>\n\n#include "{name}.h"'
    return f"{includes}\n\nint main(void) {{\n{statements}\n}}\n"
