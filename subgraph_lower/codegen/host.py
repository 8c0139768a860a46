"""The Python function that allocates buffers, launches kernels and makes calls.

Its text refers to each kernel by name, to `objects`, and to the runtime's `_HELPERS`.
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

_HELPERS = """
    _empty _empty_small _empty_large _empty_on _view _conform _checked_input _last_inputs _profiler
    _labelled _prepared
"""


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
        self.out = Writer("#", "    ", [*_HELPERS.split(), "_args"])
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
            self._check_inputs(program, is_outermost)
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
        if call.once:
            self.out.line(f"{self._pattern(call.results)} = _prepared({', '.join(args)})")
            return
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
                self._check_result(buffer, call)

    def _check_result(self, buffer: Buffer, call: Call) -> None:
        """Kernels would run past the end of a tensor whose layout is not the one they expect."""
        name, layout = buffer.name, self._layout(buffer)
        if getattr(call.target, "namespace", None) != "aten":
            self.out.line(f"{name} = _conform({name}, {layout})")
            return
        dtypes = {each.dtype for each in call.reads + call.writes}
        if buffer.dtype.is_floating_point and torch.float32 in dtypes and dtypes & set(HALVES):
            # With mixed precision, tracing sometimes promises the wrong one.
            self.out.line(f"{name} = {name}.to({self._value(buffer.dtype)})")
        self._if_strides_differ(buffer, f"{name} = _conform({name}, {layout})")

    def _check_inputs(self, program: Program, is_outermost: bool) -> None:
        """Symbolic sizes were just read from the inputs, and a nested program's come checked."""
        written = {buffer for step in program.steps for buffer in step.writes}
        used = written.union(*(step.reads for step in program.steps), program.output_buffers)
        addressed = _addressed(program) if is_outermost else set()
        in_full = {}
        for buffer in (x for x in program.inputs if isinstance(x, Buffer) and x in used):
            facts = f"{self._layout(buffer)}, {self._value(buffer.device)}"
            facts += ", is_updated=True" * (buffer in written)
            check = f"{buffer.name} = _checked_input({buffer.name}, {facts})"
            if buffer in addressed and all(n.is_Integer for n in buffer.sizes + buffer.strides):
                in_full[buffer.name] = check
            else:
                self._if_strides_differ(buffer, check)
        if names := ", ".join(in_full):
            with self.out.block(f"if not _last_inputs.match({names}):"):
                for line in *in_full.values(), f"_last_inputs.remember({names})":
                    self.out.line(line)

    def _if_strides_differ(self, buffer: Buffer, fix: str) -> None:
        if buffer.sizes:
            self.out.line(f"if {buffer.name}.stride() != {_tuple(buffer.strides)}: {fix}")

    def _layout(self, buffer: Buffer) -> str:
        return f"{_tuple(buffer.sizes)}, {_tuple(buffer.strides)}, {self._value(buffer.dtype)}"

    def _bind(self, bindings: Iterable[Binding]) -> None:
        for symbol, holder, method, args in bindings:
            read = f".{method}({', '.join(map(str, args))})" if method else ""
            self.out.line(f"{symbol} = {holder.name}{read}")

    def _allocation(self, buffer: Buffer) -> str:
        layout, nbytes = self._layout(buffer), buffer.span * buffer.dtype.itemsize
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


def _addressed(program: Program) -> set[Buffer]:
    """What is not just handed on to ATen, whose own workspaces may differ from those traced."""
    found: set[Buffer] = set()
    for step in program.steps:
        if isinstance(step, Call) and not step.fills and not step.programs:
            views = (x for x in leaves((step.args, step.kwargs)) if isinstance(x, View))
            found.update(view.buffer for view in views if view != view.buffer.whole)
        else:
            found.update(step.reads, step.writes)
    return found


def _tuple(sizes: Sequence[Expr]) -> str:
    return f"({', '.join(map(spell, sizes))}{',' * (len(sizes) == 1)})"
