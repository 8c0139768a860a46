"""Runs one compiled graph in any of several ways, and keeps inputs to run it on again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ..compat.tracing import detect_fake_mode
from ..frontend.python_loops.notes import Note
from ..frontend.rewrites.context import Context
from ..ir import Buffer, Program
from ..ir.body_text import Line
from ..ir.buffer import span_of
from ..ir.evaluate.program import Run, evaluate
from ..ir.printer import format_buffer
from ..lowering.nodes import is_plain, size_hint
from ..pipeline import CompiledGraph
from ..runtime.launch import Host
from .breaks import GraphBreak

# How to run a graph: from the graph and its flat inputs to its flat outputs.
Engine = Callable[["Runner", list[Any]], Any]


def with_kernels(runner: Runner, inputs: list[Any]) -> Any:
    return runner.host(inputs)


def with_evaluator(after: str | None = None) -> Engine:
    return lambda runner, inputs: evaluate(runner.stage(after), inputs)


def with_aten(runner: Runner, inputs: list[Any]) -> Any:
    """The FX graph as it came from torch, one operator at a time."""
    with torch.no_grad():
        return fx.Interpreter(runner.compiled.module).run(*inputs, enable_io_processing=False)


class Runner:
    """What AOTAutograd calls for a graph that is being inspected. It builds at the first call."""

    def __init__(self, compiled: CompiledGraph, forward: Runner | None = None) -> None:
        self.compiled = compiled
        self.forward = forward  # if this is a backward graph
        self.backward: Runner | None = None
        self.engine: Engine = with_kernels
        self.first_inputs: list[Any] | None = None
        self.keeps_inputs = True
        self.graph_break: GraphBreak | None = None  # that ends it
        if forward:
            forward.backward = self

    def __call__(self, inputs: list[Any]) -> Any:
        if self.first_inputs is None and self.keeps_inputs:
            self.first_inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        return (self.forward or self).engine(self, inputs)

    @functools.cached_property
    def host(self) -> Host:
        return self.compiled.load()

    @property
    def placeholders(self) -> list[fx.Node]:
        return list(self.compiled.module.graph.find_nodes(op="placeholder"))

    @property
    def loops(self) -> list[Note]:
        """What became of each of Python's loops."""
        context = Context.of(self.compiled.module)
        return list(context.loops) if context else []

    @property
    def rewrites(self) -> dict[str, list[Line]]:
        """The FX graph as it came, and after each rewrite that changed it. The last was lowered."""
        context, found = Context.of(self.compiled.module), dict[str, list[Line]]()
        for name, lines in context.history.items() if context else ():
            if lines not in found.values():
                found[name] = lines
        return found

    def stage(self, after: str | None) -> Program:
        stages = self.compiled.stages
        if after is not None and after not in stages:
            raise ValueError(f"there is no stage {after!r}. The stages are: {', '.join(stages)}.")
        return stages[after] if after else self.compiled.program

    def require_fit(self, inputs: Sequence[Any]) -> None:
        """Stands in for Dynamo's guards: kernels trust the dtypes and sizes that they are given."""
        program = self.compiled.program
        if len(inputs) != len(program.inputs):
            wanted = ", ".join(map(format_buffer, program.inputs))
            raise TypeError(f"the graph takes ({wanted}), but got {len(inputs)} arguments")
        given, machine = dict(zip(program.inputs, inputs)), Run()
        buffers = [holder for holder in given if isinstance(holder, Buffer)]
        for buffer in buffers:
            tensor, kind = given[buffer], (buffer.dtype, buffer.device, len(buffer.sizes))
            if not is_plain(tensor) or (tensor.dtype, tensor.device, tensor.dim()) != kind:
                raise _misfit(buffer, tensor)
        machine.memory.update(given)
        machine.bind(program.bindings)
        sizes = {symbol.name: size for symbol, size in machine.sizes.items()}
        if broken := next(_broken_guards(self.placeholders, sizes), None):
            raise ValueError(f"the graph was lowered for {broken}, but got the sizes {sizes}")
        for buffer in buffers:
            if list(given[buffer].shape) != machine.layout(buffer)[0]:
                raise _misfit(buffer, given[buffer])

    def example_inputs(self) -> list[Any]:
        """Copies of the first call's inputs, or for a backward, of what its forward saves."""
        if self.first_inputs is not None:
            return copies(self.first_inputs)
        saved = {}
        if forward := self.forward:
            (output,) = forward.compiled.module.graph.find_nodes(op="output")
            results = forward.host(forward.example_inputs())
            saved = {node.name: value for node, value in zip(output.args[0], results) if node}
        return [
            saved[node.name] if node.name in saved else made_up(layout_of(node.meta.get("val")))
            for node in self.placeholders
        ]


def _broken_guards(placeholders: list[fx.Node], sizes: dict[str, int]) -> Iterator[str]:
    """What tracing assumed about symbolic sizes, and is false of these."""
    mode = detect_fake_mode([node.meta.get("val") for node in placeholders])
    if not sizes or mode is None or (shapes := mode.shape_env) is None:
        return
    values = {s: sympy.Integer(sizes[s.name]) for s in shapes.var_to_range if s.name in sizes}
    for symbol, value in values.items():
        known = shapes.var_to_range[symbol]
        if value < known.lower:
            yield f"{symbol} >= {known.lower}"
        if value > known.upper:
            yield f"{symbol} <= {known.upper}"
    for guard in shapes.guards:
        if shapes.replace(guard.expr).xreplace(values) == sympy.false:
            yield str(guard.expr)


def _misfit(buffer: Buffer, given: Any) -> ValueError:
    is_tensor = isinstance(given, torch.Tensor)
    found = f"{given.dtype}{list(given.shape)} on {given.device}" if is_tensor else repr(given)
    return ValueError(f"the graph was lowered for {format_buffer(buffer)}, but got {found}")


def copies(values: Sequence[Any]) -> list[Any]:
    return [copy_of(each) if isinstance(each, torch.Tensor) else each for each in values]


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `clone`, this keeps gaps and overlaps, since kernels are compiled for the strides."""
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor or not is_plain(tensor) or not tensor.numel():
        return tensor.clone()
    span = span_of(tensor.shape, tensor.stride())
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class Layout(NamedTuple):
    """Stands for a tensor whose values are not known, or not kept."""

    sizes: list[int]
    strides: list[int]
    dtype: torch.dtype
    device: torch.device


def layout_of(example: Any) -> Any:
    """A tensor's layout, or a number's value, with typical values for symbolic sizes."""
    if not isinstance(example, torch.Tensor):
        return size_hint(example)
    sizes, strides = list(map(size_hint, example.shape)), list(map(size_hint, example.stride()))
    return Layout(sizes, strides, example.dtype, example.device)


def made_up(value: Any) -> Any:
    """For a layout, floats between 0 and 1, or zeros, which index anything."""
    if not isinstance(value, Layout):
        return value
    sizes, strides, dtype, device = value
    memory = torch.rand(span_of(sizes, strides), generator=torch.Generator().manual_seed(0))
    memory = memory if dtype.is_floating_point or dtype.is_complex else memory.zero_()
    return memory.to(device, dtype).as_strided(sizes, strides)
