"""All the files of a library."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence

import torch

from ...ir import Buffer, Call, Program
from ...ir.runs import ALIGNMENT
from ..cpp import INCLUDE_DIR, emit_cpp
from .host import host_source
from .interface import Interface, example, header

MARK = "Written by subgraph_lower, and replaced when the library is saved again."

_MOST_BYTES_AS_TEXT = 1 << 20  # a compiler reads these in a moment
_BYTES_PER_LINE = 24
_ESCAPES = [f"\\{byte:03o}" for byte in range(256)]
_INCLUDE = re.compile(r'^#include "(?:\w+/)?(\w+\.h)"', re.MULTILINE)


def files(
    program: Program, interface: Interface, flags: Sequence[str]
) -> tuple[dict[str, str], bytearray | None]:
    """The text of each file by its path, and the weights if they are too large for text."""
    name = interface.name
    steps = {step.name: step for step in program.all_steps() if not isinstance(step, Call)}
    offsets, weights = _packed(program)
    is_large = len(weights) > _MOST_BYTES_AS_TEXT
    kernels = emit_cpp(list(steps.values()), linkage="static")
    source = host_source(program, interface, kernels, offsets)
    headers = _headers(_INCLUDE.findall(source.partition("\n}  // namespace\n")[0]))
    texts = {
        f"{name}.h": header(interface),
        f"{name}.cpp": source,
        f"{name}_weights.cpp": (_included if is_large else _as_literal)(name, weights),
        "example.c": example(interface),
        **{f"{name}_include/{file}": text for file, text in headers.items()},
    }
    texts = {file: f"// {MARK}\n{text}" for file, text in texts.items()}
    texts["CMakeLists.txt"] = f"# {MARK}\n{_cmake(interface, flags)}"
    return texts, weights if is_large else None


def weights_file(name: str) -> str:
    return f"{name}_weights.cpp.bin"


def _headers(wanted: Iterable[str]) -> dict[str, str]:
    found, pending = {}, list(wanted)
    while pending:
        if (file := pending.pop()) not in found:
            found[file] = (INCLUDE_DIR / file).read_text(encoding="utf-8")
            pending += _INCLUDE.findall(found[file])
    return found


def _packed(program: Program) -> tuple[dict[Buffer, int], bytearray]:
    """What lies in the gaps of a weight belongs to others, so those are zeros here."""
    constants = {buffer: x for each in program.walk() for buffer, x in each.constants.items()}
    offsets, end = {}, 0
    for buffer in constants:
        offsets[buffer] = end
        end += int(buffer.span) * buffer.dtype.itemsize
        end += -end % ALIGNMENT
    memory = bytearray(max(end, ALIGNMENT))
    for buffer, value in constants.items():
        if value.numel():
            distinct = value.detach()[tuple(slice(None if n else 1) for n in buffer.strides)]
            flat = torch.frombuffer(memory, dtype=buffer.dtype, offset=offsets[buffer])
            flat.as_strided(distinct.shape, list(map(int, buffer.strides))).copy_(distinct)
    return offsets, memory


def _as_literal(name: str, weights: bytearray) -> str:
    rows = (weights[at : at + _BYTES_PER_LINE] for at in range(0, len(weights), _BYTES_PER_LINE))
    lines = "".join(f'\n  "{"".join(map(_ESCAPES.__getitem__, row))}"' for row in rows)
    return f"""\
#include "{name}_include/library.h"

extern "C" SL_HIDDEN const char {name}_weights[];
alignas({ALIGNMENT}) const char {name}_weights[] ={lines};
"""


def _included(name: str, weights: bytearray) -> str:
    return f"""\
// The assembler copies the file beside this one, whose SHA-256 is
// {hashlib.sha256(weights).hexdigest()}.
#include "{name}_include/library.h"

SL_BYTES_OF_FILE({name}_weights, __FILE__ ".bin", {len(weights)});
"""


def _cmake(interface: Interface, flags: Sequence[str]) -> str:
    name, prefix = interface.name, interface.name.upper()
    own = interface.machine.flags
    chosen = re.sub(r'[\\"$]', r"\\\g<0>", ";".join(own))
    return f"""\
cmake_minimum_required(VERSION 3.13)
project({name} LANGUAGES C CXX)

set({prefix}_MACHINE "{chosen}" CACHE STRING "The flags that choose the processor")
option({prefix}_OPENMP "Run on several threads" OFF)

add_library({name} {name}.cpp {name}_weights.cpp)
set_target_properties({name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories({name} INTERFACE "${{CMAKE_CURRENT_SOURCE_DIR}}")
target_compile_options({name} PRIVATE ${{{prefix}_MACHINE}}
  {" ".join(flag for flag in flags if flag not in own)})
# Link-time optimisation would not see weights that the assembler defines.
set_source_files_properties({name}_weights.cpp PROPERTIES COMPILE_OPTIONS -fno-lto)
if({prefix}_OPENMP)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries({name} PRIVATE OpenMP::OpenMP_CXX)
endif()

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(example example.c)
  target_link_libraries(example {name})
endif()
"""
