"""The IR as text. It is typed, and the same from run to run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy

from ..index import Expr, Speller, spell
from .attention import Attention
from .body_text import (
    Line,
    as_text,
    format_element,
    indented,
)
from .buffer import Buffer, View
from .dtypes import dtype_name
from .level import Level, Mark
from .loops import Axis, Loop, unique
from .program import Binding, Call, HostValue, Program
from .runs import KernelRun
from .tree import KernelStep, Nest, loops_in


def format_program(program: Program) -> str:
    return as_text(program_lines(program))


def format_step(step: Any) -> str:
    return as_text(step_lines(step))


def format_buffer(buffer: Buffer | HostValue) -> str:
    if isinstance(buffer, HostValue):
        return buffer.name
    layout = f"[{_list(buffer.sizes)}]" + (f"{{{_list(buffer.strides)}}}" if buffer.sizes else "")
    device = "" if buffer.device.type == "cpu" else f"@{buffer.device}"
    return f"{buffer.name}: {dtype_name(buffer.dtype)}{layout}{device}"


def format_argument(value: Any) -> str:
    """An argument of a call, or an output."""
    if isinstance(value, View):
        window = f"[{_list(value.sizes)}]{{{_list(value.strides)}}}"
        offset = "" if value.offset == 0 else f" + {spell.tight(value.offset)}"
        return value.buffer.name + ("" if value == value.buffer.whole else window + offset)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(format_argument, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{k}: {format_argument(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (HostValue, Program)):
        return value.name
    if isinstance(value, sympy.Expr):
        return spell(value)
    if callable(value) or " at 0x" in repr(value):
        return target_name(value)
    return repr(value)


def target_name(target: Any) -> str:
    if hasattr(target, "_schema"):
        return str(target)
    return str(getattr(target, "__name__", type(target).__name__))


def step_lines(step: Any) -> Iterator[Line]:
    if isinstance(step, Loop):
        yield from _loop_lines(step, spell, True, ())
    elif isinstance(step, Nest):
        yield from nest_lines(step) if step.unit else (Line("nest"), *indented(nest_lines(step)))
    elif isinstance(step, KernelStep):
        yield Line(f"kernel {step.name}")
        yield from indented(nest_lines(step.tree))
    elif isinstance(step, Call):
        yield from _call_lines(step)
    else:
        yield from _attention_lines(step)


def program_lines(program: Program) -> Iterator[Line]:
    bodies = [loop.body for step in program.all_steps() for loop in loops_in(step)]
    folds = [fold.attrs[0] for body in bodies for fold in body.having("reduce", "scan")]
    for combiner in unique(folds):
        yield from combiner.lines()
    for each in program.walk():
        yield Line(f"program {each.name}({', '.join(map(format_buffer, each.inputs))})")
        yield from indented(_program_body(each))


def _program_body(program: Program) -> Iterator[Line]:
    yield from map(_binding, program.bindings)
    yield from (Line(f"constant {format_buffer(buffer)}") for buffer in program.constants)
    declared = set(program.inputs)
    runs = {run.steps.start: run for run in program.runs}
    for number, step in enumerate(program.steps):
        yield from _run_lines(runs[number]) if number in runs else ()
        fresh = [] if isinstance(step, Call) else [b for b in step.writes if b not in declared]
        declared.update(step.writes)
        yield from (Line(f"buffer {format_buffer(buffer)}") for buffer in fresh)
        yield from step_lines(step)
        if released := program.releases.get(number):
            yield Line("release " + ", ".join(buffer.name for buffer in released))
    yield from (
        Line(f"update {target.name} from {value.name}") for target, value in program.updates
    )
    yield Line(f"return {format_argument(program.outputs)}")


def _run_lines(run: KernelRun) -> Iterator[Line]:
    steps = f"{len(run.steps)} steps" if len(run.steps) > 1 else "step"
    yield Line(f"workspace of {spell(run.nbytes)} bytes for the next {steps}")
    yield from indented(Line(f"{x.name} at {spell(offset)}") for x, offset in run.offsets.items())


def _call_lines(call: Call) -> Iterator[Line]:
    arguments = [format_argument(arg) for arg in call.args]
    arguments += [f"{name}={format_argument(arg)}" for name, arg in call.kwargs.items()]
    results = "" if call.results is None else f"{_results(call.results)} = "
    reason = f"  # {call.reason.splitlines()[0]}" if call.reason else ""
    text = f"{results}call {target_name(call.target)}({', '.join(arguments)}){reason}"
    yield Line(text, call.origin)
    yield from map(_binding, call.bindings)


def _attention_lines(step: Attention) -> Iterator[Line]:
    kind = "attention_backward" if step.gradients else "attention"
    operands = step.operands[: len(step.operands) - 2 * len(step.block_lists)]
    settings = [f"scale={step.scale!r}"]
    settings += [f"log_unit={step.log_unit!r}"] * (step.log_unit != 1 and bool(step.logsumexp))
    settings += [f"empty_weight={step.empty_weight!r}"] * (step.empty_weight != 0)
    arguments = ", ".join([*map(format_argument, operands), *settings])
    yield Line(f"{format_argument(step.results)} = {kind} {step.name}({arguments})", step.origin)
    if blocks := step.blocks:
        size = f"{spell(blocks.query_block)} x {spell(blocks.key_block)}"
        lists = f"partial {format_argument(blocks.partial)}, full {format_argument(blocks.full)}"
        yield Line(f"  blocks {size}: {lists}")
    for name, mod in step.named_mods.items():
        yield Line("  " + name + mod.text().partition("\n")[0].removeprefix("body"))
        yield from indented(indented(mod.lines()))


def _results(results: Any) -> str:
    if isinstance(results, (list, tuple)):
        return f"({', '.join(map(_results, results))})"
    return "_" if results is None else format_buffer(results)


def _binding(binding: Binding) -> Line:
    method = f".{binding.method}({', '.join(map(str, binding.args))})" if binding.method else ""
    return Line(f"size {spell(binding.symbol)} = {binding.holder.name}{method}")


def nest_lines(
    nest: Nest, spell: Speller = spell, with_bodies: bool = True, path: tuple[Level, ...] = ()
) -> Iterator[Line]:
    """Without bodies, a leaf is one line that says what it writes."""
    if nest.waits:
        yield Line("barrier")
        nest = nest.but(waits=False)
    if nest.unit or nest.side_by_side:
        variants = nest.unit.variants if nest.unit else ()
        warps = " or ".join(map(str, unique(each.warps for each in variants)))
        header = (
            "side by side" if nest.side_by_side else "nest" + f" of {warps} warps" * bool(warps)
        )
        inner = nest.but(unit=None, side_by_side=False)
        yield from (Line(header), *indented(nest_lines(inner, spell, with_bodies, path)))
        return
    spell, named = _naming(spell, nest.names)
    yield from named
    if nest.levels:
        level, *others = nest.levels
        yield Line(_level(level, spell))
        inner = nest.but(levels=tuple(others), names=level.names)
        yield from indented(nest_lines(inner, spell, with_bodies, (*path, level)))
        return
    for buffer, storage in itertools.zip_longest(nest.locals, nest.storage):
        yield Line(f"local {format_buffer(buffer)}" + (f", {storage.value}" if storage else ""))
    for child in nest.children:
        if isinstance(child, Nest):
            yield from nest_lines(child, spell, with_bodies, path)
        else:
            yield from _loop_lines(child, spell, with_bodies, path)
    yield from (Line(f"carry {now.name} = {then.name}") for now, then in nest.carries)


def _naming(outer: Speller, formulas: Sequence[Expr]) -> tuple[Speller, list[Line]]:
    inner, lines = Speller(), []
    inner.names = names = dict(outer.names)
    for formula in formulas:
        lines.append(Line(f"x{len(names)} = {inner(formula)}"))
        names[formula] = f"x{len(names)}"
    return inner, lines


def _level(level: Level, spell: Speller) -> str:
    start = f"{spell(level.start)} <= " * (level.start != 0)
    text = f"for {start}{level.variable} < {spell(level.end)}"
    text += f" by {spell(level.step)}" * (level.step != 1)
    if level.condition:
        text += f" while {format_element(level.condition, spell)}"
    if level.mark is Mark.LANES:
        text += f", {spell(level.lanes)} lanes" + " at a time" * (level.passes != 1)
        text += " descending" * level.descends
    elif level.mark not in (Mark.FREE, Mark.SERIAL):
        text += f", {level.mark.value}"
    return text + ", dot" * level.is_dot


def _loop_lines(
    loop: Loop, spell: Speller, with_body: bool, path: Sequence[Level]
) -> Iterator[Line]:
    if not with_body:
        folds = unique(fold.attrs[0].name for fold in loop.body.having("reduce", "scan"))
        names = ", ".join(buffer.name for buffer in loop.writes) or "checks"
        if len(loop.body.instructions) == len(loop.reads) == 1:
            yield Line(f"load {loop.reads[0].name}")
            return
        yield Line(f"compute {names}" + f" by {', '.join(folds)}" * bool(folds))
        yield from [Line("  barrier")] * len(loop.placement.barriers)
        return
    header = f"loop {_axes(loop.axes)}" if loop.axes else "body"
    notes = ["overwrites"] * loop.overwrites + ["atomically"] * loop.is_atomic
    notes += [f"streams {name}" for name in sorted(b.name for b in loop.hints.streamed)]
    notes += [f"keeps {name}" for name in sorted(b.name for b in loop.hints.kept)]
    notes += [f"prefetches {format_element(each, spell)}" for each in loop.hints.prefetches]
    yield Line(" ".join([header, *notes]))
    depths, storage = dict(enumerate(loop.placement.depths)), dict(loop.placement.storage)
    for number, (text, origin) in enumerate(loop.body.lines(None, spell)):
        notes = [f"outside {x.variable}" for x in path[depths.get(number, len(path)) :][:1]]
        notes += [storage[number].value] if number in storage else []
        notes += ["already in registers"] * (number in loop.placement.reused)
        yield from [Line("  barrier")] * (number in loop.placement.barriers)
        yield Line(f"  {text}" + f"  # {', '.join(notes)}" * bool(notes), origin)


def _axes(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{variable} < {spell(size)}" for variable, size in axes)


def _list(sizes: Iterable[sympy.Expr]) -> str:
    return ", ".join(map(spell, sizes))
