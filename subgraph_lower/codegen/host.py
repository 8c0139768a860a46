"""The Python function that allocates buffers, launches kernels and makes calls.

Its text refers to each kernel by name, to `objects`, and to these helpers of the runtime:
`_empty`, `_empty_small`, `_empty_large`, `_empty_on`, `_view`, `_conform`, `_require_layout`,
`_profiler` and `_labelled`.
"""

from __future__ import annotations

import dataclasses
import keyword
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from ..index import Expr, spell
from ..ir import Binding, Buffer, Call, HostValue, Program, View, arguments_of, leaves
from ..ir.dtypes import HALVES
from ..ir.printer import Line, as_text, target_name
from .source import Writer, comment_text


@dataclasses.dataclass(frozen=True)
class HostSource:
    entry: str
    lines: tuple[Line, ...]
    objects: Mapping[str, Any]  # operators, constants and whatever else has no literal

    @property
    def text(self) -> str:
        return as_text(self.lines) + "\n"


def emit_host(program: Program, large_bytes: int) -> HostSource:
    """Buffers of at least `large_bytes` come from the runtime's pool."""
    printer = _HostPrinter(large_bytes)
    printer.function(program, is_outermost=True)
    return HostSource(program.name, tuple(printer.out.lines), printer.objects)


class _HostPrinter:
    def __init__(self, large_bytes: int) -> None:
        helpers = "empty empty_small empty_large empty_on view conform require_layout profiler"
        self.out = Writer(
            "#", "    ", [f"_{name}" for name in (*helpers.split(), "labelled", "args")]
        )
        self.large_bytes = large_bytes
        self.objects: dict[str, Any] = {}
        self._object_names: dict[Any, str] = {}

    def function(self, program: Program, is_outermost: bool = False) -> None:
        out = self.out
        out.origin = None
        self.objects.update({buffer.name: value for buffer, value in program.constants.items()})
        with out.block(f"def {program.name}(_args):"):
            if is_outermost:
                out.line("if _profiler._is_profiler_enabled and _labelled: return _labelled(_args)")
            if program.inputs:
                out.line(f"{', '.join(each.name for each in program.inputs)}, = _args")
            out.line("_args.clear()")
            self._bind(program.bindings)
            written = {buffer for step in program.steps for buffer in step.writes}
            used = written.union(*(step.reads for step in program.steps), program.output_buffers)
            for holder in program.inputs:
                if isinstance(holder, Buffer) and holder in used:
                    self._check_layout(holder, may_copy=holder not in written)
            self._steps(program)
            out.origin = None
            out.line(f"return {self._value(program.outputs)}")

    def _steps(self, program: Program) -> None:
        existing: set[Any] = set(program.inputs)
        for number, step in enumerate(program.steps):
            if isinstance(step, Call):
                for nested in step.programs:
                    if nested not in existing:
                        existing.add(nested)
                        self.function(nested)
                self._call(step)
            else:
                self.out.origin = next(iter(step.origins), None)
                for buffer in step.writes:
                    if buffer not in existing:
                        self.out.line(f"{buffer.name} = {self._allocation(buffer)}")
                buffers, sizes = arguments_of(step)
                self.out.line(f"{step.name}({', '.join(each.name for each in buffers + sizes)})")
            existing.update(step.writes)
            if released := program.releases.get(number):
                self.out.line(f"del {', '.join(buffer.name for buffer in released)}")

    def _call(self, call: Call) -> None:
        self.out.origin = call.origin
        args = [self._value(arg) for arg in call.args]
        args += [self._keyword(name, arg) for name, arg in call.kwargs.items()]
        note = f"  # {comment_text(call.reason.splitlines()[0])}" if call.reason else ""
        if call.fills and call.results.device.type == "cpu":
            # Fresh pages would cost ATen's own allocation as much as they cost a kernel's.
            name, function = call.results.name, getattr(torch, call.target.overloadpacket.__name__)
            self.out.line(f"{name} = {self._allocation(call.results)}")
            self.out.line(f"{self._object(function)}({', '.join(args)}, out={name}){note}")
            return
        # An overload's `_op` is what its Python wrapper would call.
        is_overload = type(call.target) is torch._ops.OpOverload
        function = self._object(call.target._op if is_overload else call.target, call.target)
        receiver = "" if call.results is None else f"{self._pattern(call.results)} = "
        self.out.line(f"{receiver}{function}({', '.join(args)}){note}")
        if any(result is None for result in leaves(call.results)) and receiver:
            self.out.line("del _")
        self._bind(call.bindings)
        if call.target not in (torch.empty_strided, torch.scalar_tensor):
            for buffer in call.writes:
                # With operands of mixed precision, ATen may return wider numbers than were traced.
                trusted = _is_aten(call.target) and buffer.dtype not in HALVES
                self._check_layout(buffer, may_copy=True, trusted=trusted)

    def _check_layout(self, buffer: Buffer, may_copy: bool, trusted: bool = True) -> None:
        """Kernels would run past the end of a tensor whose layout is not the one they expect."""
        name, layout = buffer.name, f"{_tuple(buffer.sizes)}, {_tuple(buffer.strides)}"
        fix = f"{name} = _conform({name}, {layout}, {self._value(buffer.dtype)})"
        if not may_copy:
            fix = f"_require_layout({name}, {layout})"
        if not trusted:
            self.out.line(fix)
        elif buffer.sizes:
            self.out.line(f"if {name}.stride() != {_tuple(buffer.strides)}: {fix}")

    def _bind(self, bindings: Iterable[Binding]) -> None:
        for symbol, holder, method, args in bindings:
            read = f".{method}({', '.join(map(str, args))})" if method else ""
            self.out.line(f"{symbol} = {holder.name}{read}")

    def _allocation(self, buffer: Buffer) -> str:
        layout = f"{_tuple(buffer.sizes)}, {_tuple(buffer.strides)}, {self._value(buffer.dtype)}"
        nbytes = buffer.span * buffer.dtype.itemsize
        if buffer.device.type != "cpu":
            return f"_empty_on({layout}, {self._value(buffer.device)})"
        if nbytes.is_Integer and nbytes < self.large_bytes:
            return f"_empty_small({layout})"
        return f"{'_empty_large' if nbytes.is_Integer else '_empty'}({layout}, {spell(nbytes)})"

    def _pattern(self, results: Any) -> str:
        if isinstance(results, (list, tuple)):
            return f"[{', '.join(map(self._pattern, results))}]"
        return "_" if results is None else str(results.name)

    def _keyword(self, name: str, value: Any) -> str:
        if name.isidentifier() and not keyword.iskeyword(name):
            return f"{name}={self._value(value)}"
        return f"**{{{name!r}: {self._value(value)}}}"

    def _value(self, value: Any) -> str:
        if isinstance(value, View):
            if value == value.buffer.whole:
                return value.buffer.name
            window = f"{_tuple(value.sizes)}, {_tuple(value.strides)}, {spell(value.offset)}"
            return f"_view({value.buffer.name}, {window})"
        if isinstance(value, (HostValue, Program)):
            return value.name
        if isinstance(value, sympy.Expr):
            return spell(value)
        if isinstance(value, (list, tuple)):
            items = ", ".join(map(self._value, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, Mapping):
            return (
                "{"
                + ", ".join(f"{self._value(k)}: {self._value(v)}" for k, v in value.items())
                + "}"
            )
        is_literal = type(value) in (int, bool, str) or (
            type(value) is float and math.isfinite(value)
        )
        return repr(value) if value is None or is_literal else self._object(value)

    def _object(self, value: Any, named_after: Any = None) -> str:
        is_plain = isinstance(value, (torch.dtype, torch.device, torch.layout, torch.memory_format))
        key = value if is_plain else id(value)
        if key not in self._object_names:
            words = str(value) if is_plain else target_name(named_after or value)
            words = words.removeprefix("torch.").removesuffix(".default")
            name = self.out.fresh(
                "_" + (re.sub(r"\W+", "_", words, flags=re.ASCII).strip("_") or "object")
            )
            self._object_names[key], self.objects[name] = name, value
        return self._object_names[key]


def _is_aten(target: Any) -> bool:
    return getattr(target, "namespace", None) == "aten"


def _tuple(sizes: Sequence[Expr]) -> str:
    return f"({', '.join(map(spell, sizes))}{',' * (len(sizes) == 1)})"
