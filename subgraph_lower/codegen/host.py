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

from ..compat.operators import OpOverload
from ..index import Expr, spell
from ..ir import Binding, Buffer, Call, HostValue, KernelStep, Program, View, arguments_of, leaves
from ..ir.attention import Attention
from ..ir.body_text import Line, as_text
from ..ir.dtypes import HALVES
from ..ir.printer import target_name
from ..ir.runs import KernelRun, aligned
from .source import Writer, comment_text

_HELPERS = """
    _empty _empty_small _empty_large _empty_on _view _conform _gate _forward_ad _profiler _labelled
    _prepared _chain _workspace _space _at _places _cached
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
    chains = [Line(f"{name} = _chain({kernels})") for kernels, name in printer.chains.items()]
    layouts = [line for lines in printer.layouts.values() for line in lines]
    return HostSource(program.name, (*chains, *layouts, *printer.out.lines), printer.objects)


class _HostPrinter:
    def __init__(self, large_bytes: int) -> None:
        self.out = Writer("#", "    ", [*_HELPERS.split(), "_args", "_done"])
        self.large_bytes = large_bytes
        self.objects: dict[str, Any] = {}
        self.chains: dict[str, str] = {}  # a name for each list of kernels that is one call
        self.layouts: dict[str, list[Line]] = {}  # functions from sizes to a workspace's offsets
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
            self._bind(program.bindings)
            written = {buffer for step in program.steps for buffer in step.writes}
            if is_outermost:
                self._gate(program, written)
            else:
                for buffer in _used_inputs(program):  # A driver may slice or stack them.
                    self._if_strides_differ(buffer, self._checked(buffer, buffer in written))
            out.line("_args.clear()")
            self._steps(program)
            out.origin = None
            out.line(f"return {self._value(program.outputs)}")

    def _steps(self, program: Program) -> None:
        existing: set[Any] = set(program.inputs)
        runs = {number: run for run in program.runs for number in run.steps}
        for number, step in enumerate(program.steps):
            if run := runs.get(number):
                if number == run.steps.start:
                    self._run(program, run, existing)
                continue
            if isinstance(step, Call):
                for nested in step.programs:
                    if nested not in existing:
                        existing.add(nested)
                        self.function(nested)
                self._call(step)
            else:
                assert isinstance(step, (KernelStep, Attention))
                self._allocate(step, existing)
                buffers, sizes = arguments_of(step)
                self.out.line(f"{step.name}({', '.join(each.name for each in buffers + sizes)})")
            existing.update(step.writes)
            if released := program.releases.get(number):
                self.out.line(f"del {', '.join(buffer.name for buffer in released)}")

    def _allocate(self, step: Any, existing: set[Any]) -> None:
        self.out.origin = next(iter(step.origins), None)
        for buffer in step.writes:
            if buffer not in existing:
                existing.add(buffer)
                self.out.line(f"{buffer.name} = {self._allocation(buffer)}")

    def _run(self, program: Program, run: KernelRun, existing: set[Any]) -> None:
        """Each call has a workspace of its own, so calls may overlap. A temporary is an address."""
        out, steps = self.out, list[Any](program.steps[number] for number in run.steps)
        existing.update(run.offsets)
        for step in steps:
            self._allocate(step, existing)
        released = [b for n in run.steps for b in program.releases.get(n, ())]
        names = [buffer.name for buffer in released if buffer not in run.offsets]
        if run.offsets:
            self._workspace(run)
            names.append("_space")
        kernels = ", ".join(step.name for step in steps)
        if kernels not in self.chains:
            self.chains[kernels] = out.fresh(f"_run{len(self.chains)}")
        with out.block(f"{self.chains[kernels]}(", ")"):
            for step in steps:
                buffers, sizes = arguments_of(step)
                words = [x.name + ".data_ptr()" * (x not in run.offsets) for x in buffers]
                out.origin = next(iter(step.origins), None)
                out.line(f"{', '.join([*words, *map(str, sizes)])},  # {step.name}")
        if names:
            out.line(f"del {', '.join(names)}")

    def _workspace(self, run: KernelRun) -> None:
        """Formulas for dynamic sizes would take longer than a small kernel, so they are cached."""
        places = [aligned(each) for each in (run.nbytes, *run.offsets.values())]
        texts = list(map(spell, places))
        if sizes := ", ".join(sorted({str(x) for each in places for x in each.free_symbols})):
            name = self.out.fresh(f"_layout{len(self.layouts)}")
            formulas = [Line(f"    {text},") for text in texts]
            self.layouts[name] = [
                Line(f"{name} = _cached(lambda {sizes}: ("),
                *formulas,
                Line("))"),
            ]
            self.out.line(f"_places = {name}({sizes})")
            texts = [f"_places[{number}]" for number in range(len(places))]
        self.out.line(f"_space = _workspace({texts[0]}); _at = _space.data_ptr()")
        for buffer, text in zip(run.offsets, texts[1:]):
            self.out.line(f"{buffer.name} = _at" + f" + {text}" * (text != "0"))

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
        function = self._object(call.target) + "._op" * (type(call.target) is OpOverload)
        value = f"{function}({', '.join(args)})"
        if isinstance(call.results, Mapping):  # as from a user's Triton kernel
            value = f"[_done[_] for _done in [{value}] for _ in {list(call.results)!r}]"
        receiver = "" if call.results is None else f"{self._pattern(call.results)} = "
        self.out.line(f"{receiver}{value}{note}")
        if any(result is None for result in leaves(call.results)) and receiver:
            self.out.line("del _")
        self._bind(call.bindings)
        if call.target not in (torch.empty_strided, torch.scalar_tensor):
            for buffer in call.writes:
                self._check_result(buffer, call)

    def _check_result(self, buffer: Buffer, call: Call) -> None:
        """Kernels would run past the end of a tensor whose layout is not the one they expect."""
        name, layout = buffer.name, self._layout(buffer)
        if buffer.numel == 0:  # An effect's token is traced as such a tensor, and is None.
            return
        dtypes = {each.dtype for each in call.reads + call.writes}
        is_aten = getattr(call.target, "namespace", None) == "aten"
        is_mixed = torch.float32 in dtypes and dtypes & set(HALVES)
        if is_aten and is_mixed and buffer.dtype.is_floating_point:
            # With mixed precision, tracing sometimes promises the wrong one.
            self.out.line(f"{name} = {name}.to({self._value(buffer.dtype)})")
        fix = f"{name} = _conform({name}, {layout})"
        if is_aten and not _may_give_zero_tensor(call):
            self._if_strides_differ(buffer, fix)
        else:
            self.out.line(fix)

    def _gate(self, program: Program, written: set[Buffer]) -> None:
        """Lets an ordinary call through with one quick test, and looks closely at any other."""
        addressed = _addressed(program)
        inputs = [x for x in _used_inputs(program) if x in addressed or x.numel != 0]
        if not inputs:
            return
        fixed = [x for x in inputs if x in addressed and _is_static(x)]
        others = [x for x in inputs if x not in addressed or not _is_static(x)]
        names = ", ".join(buffer.name for buffer in fixed + others)
        tests = [f"not _gate.match({names})", "_forward_ad._current_level >= 0"]
        tests += [_strides_differ(buffer) for buffer in others if buffer.sizes]
        if sizes := [f"{x.name}.shape != {_tuple(x.sizes)}" for x in others if x in addressed]:
            tests.append(f"(_gate.checks_sizes and ({' or '.join(sizes)}))")
        calls_aten = any(isinstance(step, Call) for step in program.steps)
        with self.out.block(f"if {' or '.join(tests)}:"):
            detour = f"_gate.detour({program.name}, _args, calls_aten={calls_aten})"
            self.out.line(f"if _done := {detour}: return _done[0]")
            for buffer in inputs:
                check = self._checked(buffer, buffer in written)
                if buffer not in addressed and buffer.dtype == torch.uint8:
                    self._if_strides_differ(buffer, check)  # a workspace, whose size ATen chooses
                else:
                    self.out.line(check)
            self.out.line(f"_gate.remember({names}, fixed={len(fixed)})")

    def _checked(self, buffer: Buffer, is_updated: bool) -> str:
        facts = f"{self._layout(buffer)}, {self._value(buffer.device)}"
        facts += ", is_updated=True" * is_updated
        return f"{buffer.name} = _gate.checked({buffer.name}, {facts})"

    def _if_strides_differ(self, buffer: Buffer, fix: str) -> None:
        if buffer.sizes:
            self.out.line(f"if {_strides_differ(buffer)}: {fix}")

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
        if isinstance(results, Mapping):
            return self._pattern(list(results.values()))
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

    def _object(self, value: Any) -> str:
        is_plain = isinstance(value, (torch.dtype, torch.device, torch.layout, torch.memory_format))
        key = value if is_plain else id(value)
        if key not in self._object_names:
            words = str(value) if is_plain else target_name(value)
            words = words.removeprefix("torch.").removesuffix(".default")
            name = self.out.fresh(
                "_" + (re.sub(r"\W+", "_", words, flags=re.ASCII).strip("_") or "object")
            )
            self._object_names[key], self.objects[name] = name, value
        return self._object_names[key]


def _used_inputs(program: Program) -> list[Buffer]:
    used = program.output_buffers.union(*(step.reads + step.writes for step in program.steps))
    return [each for each in program.inputs if isinstance(each, Buffer) and each in used]


def _may_give_zero_tensor(call: Call) -> bool:
    """Tracing does not always know. Plain operands give plain results."""
    operands = leaves((call.args, call.kwargs))
    return "zerotensor" in str(call.target) or any(isinstance(x, HostValue) for x in operands)


def _is_static(buffer: Buffer) -> bool:
    return all(each.is_Integer for each in buffer.sizes + buffer.strides)


def _strides_differ(buffer: Buffer) -> str:
    return f"{buffer.name}.stride() != {_tuple(buffer.strides)}"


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
