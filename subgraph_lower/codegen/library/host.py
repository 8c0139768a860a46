"""The host in C++: it checks the sizes, finds each buffer's address and calls the kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from ... import drivers
from ...faults import Fault
from ...index import ONE, ZERO, Expr, FloorDiv, Max, is_nonnegative
from ...ir import Buffer, Call, HostValue, KernelStep, Program, View, arguments_of, leaves, unique
from ...ir.attention import Attention
from ...ir.body_text import as_text
from ...ir.runs import aligned
from ..cpp import CppSource
from ..cpp.spelling import ScalarSpeller, cpp_writer, literal, storage_type
from .interface import Interface

_MESSAGES = {
    Fault.BAD_INDEX: "an index is out of range",
    Fault.ZERO_DIVISION: "an integer was divided by zero",
    Fault.BAD_PROBABILITY: "a probability is not between 0 and 1",
    Fault.SINGULAR: "a matrix is singular",
    Fault.NOT_POSITIVE_DEFINITE: "a matrix is not positive-definite",
}
_BAD_WORKSPACE = -1  # and each guard has a code below this
_FIRST_ASSERTION = 2 * max(Fault).value


def deliver(*outputs: View) -> Any:
    """The last step of a program in a library. Its operands are copied to where they are wanted."""
    return outputs


_aten = torch.ops.aten
_ASSERTIONS = {_aten._assert_async.default, _aten._assert_async.msg, _aten._assert_scalar.default}
_DRIVERS = {drivers.cond, drivers.switch, drivers.invoke}
_ON_MEMORY = {torch.empty_strided, torch.scalar_tensor, _aten.view.dtype, deliver}
# Python's arithmetic on what comes from sizes, where the result is a float or a bool.
_ARITHMETIC: dict[Callable[..., Any], str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.neg: "-{}",
    operator.truediv: "f64({}) / f64({})",
    operator.pow: "sl::pow(f64({}), f64({}))",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.and_: "{} && {}",
    operator.or_: "{} || {}",
    torch.sym_not: "!{}",
    torch.sym_float: "f64({})",
}


def can_run(call: Call) -> bool:
    """Whether the host has C++ for it."""
    if call.target in _ARITHMETIC:
        are_numbers = all(isinstance(x, HostValue | sympy.Expr | int | float) for x in call.args)
        return are_numbers and not call.bindings
    if call.target is _aten.view.dtype:
        return isinstance(call.args[0], View) and call.args[0].rank > 0
    return call.target in _DRIVERS | _ON_MEMORY | _ASSERTIONS


def host_source(
    program: Program,
    interface: Interface,
    kernels: Mapping[str, CppSource],
    weights: Mapping[Buffer, int],
) -> str:
    """The kernels, and the functions that the header declares. `weights` has their offsets."""
    printer = _HostPrinter(program, interface, weights)
    printer.print(kernels)
    name = interface.name
    headers = unique([*printer.headers, *(x for each in kernels.values() for x in each.headers)])
    includes = "".join(f'#include "{name}_include/{x}"\n' for x in [*headers, "library_host.h"])
    sizes = [f"int64_t {symbol}_" for symbol in interface.symbols]
    given = ", ".join(f"{symbol}_" for symbol in interface.symbols)
    tensors = [f"{each.c_type}* data{n}_" for n, each in enumerate(interface.parameters)]
    addresses = [f"int64_t(data{n}_)" for n in range(len(tensors))]
    arguments = ", ".join([*addresses, *filter(None, [given]), "int64_t(workspace_)"])
    return f"""\
#define SL_WIDEST_BYTES {4 * interface.machine.lanes}
#include "{name}_include/library.h"

extern "C" SL_HIDDEN const char {name}_weights[];

// Nothing in here can clash with another library in the same program.
namespace {{
namespace {name}_parts {{
SL_BEGIN_NOTHROW

{includes}
{as_text(printer.out.lines)}

SL_END_NOTHROW
}}  // namespace {name}_parts
}}  // namespace

#include "{name}.h"

int {name}({", ".join([*tensors, *sizes, "void* workspace_"])}) {{
  return {name}_parts::call({arguments});
}}

size_t {name}_workspace_bytes({", ".join(sizes)}) {{
  return {name}_parts::workspace_bytes({given});
}}

const char* {name}_message(int code) {{
  switch (code) {{
{_cases(interface, printer.assertions)}
    default: return "this is not a code of {name}";
  }}
}}
"""


def _cases(interface: Interface, assertions: Mapping[str, int]) -> str:
    messages = {0: "all went well", _BAD_WORKSPACE: "the workspace is not aligned to 64 bytes"}
    for number, guard in enumerate(interface.guards, 1):
        messages[_BAD_WORKSPACE - number] = f"the sizes must satisfy {interface.rule(guard)}"
    for fault in Fault:
        messages[fault.value] = _MESSAGES.get(fault, str(fault.name).lower().replace("_", " "))
    messages.update({code: text for text, code in assertions.items()})
    return "\n".join(f"    case {code}: return {_quoted(text)};" for code, text in messages.items())


def _quoted(text: str) -> str:
    is_plain = lambda byte: 32 <= byte < 127 and chr(byte) not in '"\\?'
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if is_plain(x) else f"\\{x:03o}" for x in encoded) + '"'


def _nbytes(program: Program) -> Expr:
    """Its own workspace, and after that those of the programs that it calls, one at a time."""
    most = ZERO
    for nested in unique(p for s in program.steps if isinstance(s, Call) for p in s.programs):
        size = _nbytes(nested)
        most = size if is_nonnegative(size - most) else Max(most, size)
    return aligned(program.runs[0].nbytes) + most


def _strides_in(dtype: torch.dtype, view: View) -> Sequence[Expr]:
    """Those of the view's memory as a dtype that is no narrower."""
    ratio = dtype.itemsize // view.dtype.itemsize
    if ratio == 1:
        return view.strides
    return [*(FloorDiv(stride, ratio) for stride in view.strides[:-1]), ONE]


class _HostPrinter:
    """A buffer is its address as an integer, as in a kernel's arguments."""

    def __init__(
        self, program: Program, interface: Interface, weights: Mapping[Buffer, int]
    ) -> None:
        self.program, self.interface, self.weights = program, interface, weights
        self.out, self.spell = cpp_writer(), ScalarSpeller()
        self.sizes = [f"i64 {symbol}" for symbol in interface.symbols]
        self.given = [str(symbol) for symbol in interface.symbols]
        self.entries: dict[str, str] = {}
        self.headers = ["kernel.h"]
        self.assertions: dict[str, int] = {}  # the code of each message

    def print(self, kernels: Mapping[str, CppSource]) -> None:
        self._kernels(kernels)
        self._check()
        self._heap(kernels)
        self._workspace_bytes()
        self._call()

    def _kernels(self, kernels: Mapping[str, CppSource]) -> None:
        """Kernels share their nests. Entries may share a name, so each has a namespace."""
        out, spaces = self.out, dict[str, str]()
        for nest in unique(x for kernel in kernels.values() for x in kernel.definitions[:-1]):
            out.lines += nest
            out.line()
        for name, kernel in kernels.items():
            if (text := as_text(kernel.definitions[-1])) not in spaces:
                spaces[text] = f"kernel{len(spaces)}"
                out.line(f"namespace {spaces[text]} {{")
                out.lines += kernel.definitions[-1]
                out.line("}\n")
            self.entries[name] = f"{spaces[text]}::{kernel.entry}"

    def _check(self) -> None:
        spell = self.spell
        with self.out.block(f"int check({', '.join(self.sizes)}) {{", "}\n"):
            for number, guard in enumerate(self.interface.guards, 1):
                holds = " || ".join(f"{spell(a)} {sign} {spell(b)}" for a, sign, b in guard)
                self.out.line(f"if (!({holds})) return {_BAD_WORKSPACE - number};")
            self.out.line("return 0;")

    def _heap(self, kernels: Mapping[str, CppSource]) -> None:
        out = self.out
        with out.block(f"sl::Demand demand({', '.join(['i64 threads', *self.sizes])}) {{", "}\n"):
            out.line("sl::Demand most{};")
            for text in unique(each for kernel in kernels.values() for each in kernel.demands):
                out.line(f"most.include({text});")
            out.line("return most;")

    def _workspace_bytes(self) -> None:
        out = self.out
        with out.block(f"i64 workspace_bytes({', '.join(self.sizes)}) {{", "}\n"):
            out.line(f"if (check({', '.join(self.given)})) return 64;")
            out.line("i64 heap = 0;")
            out.line("for (i64 threads = 1; threads <= sl::kMostThreads; ++threads)")
            demand = f"demand({', '.join(['threads', *self.given])})"
            out.line(f"  heap = sl::max(heap, {demand}.bytes(threads));")
            out.line(f"return sl::max({self.spell(_nbytes(self.program))} + heap, 64);")

    def _call(self) -> None:
        out, program = self.out, self.program
        tensors = [f"i64 {self._address(each.buffer)}" for each in self.interface.parameters]
        with out.block(f"int call({', '.join([*tensors, *self.sizes, 'i64 space'])}) {{", "}"):
            out.line(f"if (const int code = check({', '.join(self.given)})) return code;")
            out.line(f"if (!space || space % 64) return {_BAD_WORKSPACE};")
            out.line(f"const i64 weights = i64({self.interface.name}_weights);")
            out.line("const i64 threads = sl::thread_count();")
            demand = f"demand({', '.join(['threads', *self.given])})"
            out.line(f"sl::Host host(threads, space + {self.spell(_nbytes(program))}, {demand});")
            self._steps(program, ZERO, None)
            out.line("return 0;")

    def _steps(self, program: Program, start: Expr, results: Sequence[Any] | None) -> None:
        """Its workspace begins at `start`, and a nested one's outputs go to `results`."""
        out, (run,) = self.out, program.runs
        for buffer in program.constants:
            out.line(f"const i64 {self._address(buffer)} = weights + {self.weights[buffer]};")
        for buffer, offset in run.offsets.items():
            at = self.spell(start + aligned(offset))
            out.line(f"const i64 {self._address(buffer)} = space + {at};")
        for step in program.steps:
            if not isinstance(step, Call):
                assert isinstance(step, (KernelStep, Attention))
                buffers, sizes = arguments_of(step)
                args = [self.entries[step.name], *map(self._address, buffers), *map(str, sizes)]
                out.origin = next(iter(step.origins), None)
                out.line(f"if (const int code = host.run({', '.join(args)})) return code;")
            elif step.target is deliver:
                for view, target in zip(step.args, step.results if results is None else results):
                    if target is not None:
                        self._copy(target, view)
            elif step.programs:
                out.origin = step.origin
                self._control_flow(step, start + aligned(run.nbytes))
            else:
                out.origin = step.origin
                self._small_call(step)
        out.origin = None

    def _small_call(self, call: Call) -> None:
        out, target = self.out, call.target
        if target in _ASSERTIONS:
            message = str((*call.args, "an assertion has failed")[1])
            code = self.assertions.setdefault(message, _FIRST_ASSERTION + len(self.assertions))
            out.line(f"if (!{self._number(call.args[0])}) return {code};")
        elif target in _ARITHMETIC and call.results:
            operands = list(map(self._number, call.args))
            self.headers += ["vmath.h"] * (target is operator.pow)
            if target is operator.truediv:
                out.line(f"if ({operands[1]} == 0) return sl::kZeroDivision;")
            formula = _ARITHMETIC[target].format(*operands)
            out.line(f"const auto {self._number(call.results)} = {formula};")
        elif target is torch.scalar_tensor:
            place = f"({storage_type(call.results.dtype)}*){self._address(call.results)}"
            out.line(f"*{place} = {self._number(call.args[0])};")
        elif target is _aten.view.dtype:
            self._copy(call.results, call.args[0])

    def _number(self, value: Any) -> str:
        if isinstance(value, View):
            return f"sl::value_at<{storage_type(value.dtype)}>({self._start(value)})"
        if isinstance(value, HostValue):
            return f"number_{value.name}"
        if isinstance(value, sympy.Expr):
            return f"({self.spell(value)})"
        return f"({literal(value, torch.float64 if isinstance(value, float) else torch.int64)})"

    def _control_flow(self, call: Call, start: Expr) -> None:
        out, choice, openings = self.out, call.args[0], ["{"]
        if not isinstance(choice, Program):
            value = self._number(choice)
            tests = [f"{value} == {number}" for number in range(len(call.programs))]
            tests = [value, "true"] if call.target is drivers.cond else tests
            openings = [f"{'else ' * bool(n)}if ({test}) {{" for n, test in enumerate(tests)]
        for opening, nested in zip(openings, call.programs):
            with out.block(opening, "}"):
                for holder, operand in zip(nested.inputs, call.args[-1]):
                    if isinstance(holder, Buffer):
                        out.line(f"const i64 {self._address(holder)} = {self._start(operand)};")
                    elif isinstance(operand, HostValue):
                        out.line(f"const auto {self._number(holder)} = {self._number(operand)};")
                self._steps(nested, start, list(leaves(call.results)))
        if call.target is drivers.switch:
            out.line("else return sl::kBadIndex;")

    def _copy(self, target: Buffer, source: View) -> None:
        """If their dtypes differ, it copies the bytes, in elements of the wider one."""
        wider = max(target.whole, source, key=lambda view: view.dtype.itemsize)
        axes = zip(wider.sizes, *(_strides_in(wider.dtype, x) for x in (target.whole, source)))
        listed = ", ".join("{" + ", ".join(map(self.spell, axis)) + "}" for axis in axes)
        ends = f"{self._address(target)}, {self._start(source)}"
        self.out.line(f"sl::copy<{wider.dtype.itemsize}>({ends}, {{{listed or '{1, 0, 0}'}}});")

    def _start(self, view: View) -> str:
        offset = view.offset * view.dtype.itemsize
        return self._address(view.buffer) + f" + {self.spell.tight(offset)}" * (offset != 0)

    def _address(self, buffer: Buffer) -> str:
        return f"at_{buffer.name}"
