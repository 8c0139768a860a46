"""A whole graph: its inputs, the steps that run in order, and its outputs."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch

from ..index import Expr, estimate
from .attention import Attention
from .buffer import Buffer, View
from .instruction import Origin
from .loops import Loop, unique
from .runs import KernelRun
from .tree import KernelStep, Nest


@dataclasses.dataclass(frozen=True)
class HostValue:
    """A Python object that only calls use: a float, a bool, a sparse tensor, a generator."""

    name: str


class Binding(NamedTuple):
    """Gives a symbolic size its value: `holder.<method>(*args)`, or the holder if no method."""

    symbol: sympy.Symbol
    holder: Buffer | HostValue
    method: str = ""
    args: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """Python that the host runs: an ATen operator, or a driver of nested programs.

    The arguments are nested lists and dicts of `View`, `HostValue`, sympy integers, `Program`
    and constants. `results` mirrors what the target returns, with a `Buffer`, a `HostValue` or
    None at each leaf. A tensor that comes back with other strides than its buffer's is copied.
    """

    target: Any  # an operator or a function
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    origin: Origin
    reason: str | None = None  # why it was not fused; None for bookkeeping and control flow
    expected: bool = True  # False where a fusing compiler should have done better
    bindings: tuple[Binding, ...] = ()
    aliases: bool = False  # a result may share memory with an argument
    barrier: bool = False  # it asserts or mutates, so no work may move across it
    fills: bool = False  # the host allocates the one result and passes it as `out=`
    once: bool = False  # the host keeps the results for as long as the arguments stay the same

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return unique(x.buffer for x in leaves((self.args, self.kwargs)) if isinstance(x, View))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(x for x in leaves(self.results) if isinstance(x, Buffer))

    @property
    def programs(self) -> list[Program]:
        return [x for x in leaves((self.args, self.kwargs)) if isinstance(x, Program)]


class LibraryCall(NamedTuple):
    """A matrix product or a convolution, which torch's library could run in place of its loops."""

    origin: Origin
    loops: tuple[Loop, ...]  # that multiply
    tensors: tuple[View, ...]  # the operands, and then the results
    fusable: tuple[Buffer, ...]  # those that fusion might keep out of memory
    hints: Mapping[sympy.Symbol, int]

    @property
    def is_convolution(self) -> bool:
        return "convolution" in self.origin.operator


Step = Loop | Nest | KernelStep | Call | Attention  # loops become nests, and nests kernels


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Buffers are values: the steps leave inputs alone, and `updates` then overwrites some.

    Each update pairs an input with a buffer of the same sizes and strides that holds its new
    value. A pass turns the updates into steps, in place where that is safe.
    """

    name: str
    inputs: tuple[Buffer | HostValue, ...]
    bindings: tuple[Binding, ...]
    constants: Mapping[Buffer, torch.Tensor]
    steps: tuple[Step, ...]
    outputs: Any  # nested like a call's arguments
    updates: tuple[tuple[Buffer, Buffer], ...] = ()
    hints: Mapping[sympy.Symbol, int] = dataclasses.field(default_factory=dict)
    releases: Mapping[int, tuple[Buffer, ...]] = dataclasses.field(default_factory=dict)  # by step
    # Weights that seldom change, and results of those alone that are computed once and kept.
    # A pass that adds a buffer, such as a packed copy, has it kept whatever its size.
    frozen: frozenset[Buffer] = frozenset()
    runs: tuple[KernelRun, ...] = ()

    @property
    def output_buffers(self) -> frozenset[Buffer]:
        return frozenset(x.buffer for x in leaves(self.outputs) if isinstance(x, View))

    @property
    def kept_buffers(self) -> frozenset[Buffer]:
        """What must be in memory when the last step has run."""
        return self.output_buffers.union(*self.updates)

    def users(self) -> dict[Buffer, list[Any]]:
        """The steps that read or write each buffer, in order."""
        found: dict[Buffer, list[Any]] = collections.defaultdict(list)
        for step in self.steps:
            for buffer in {*step.reads, *step.writes}:
                found[buffer].append(step)
        return found

    def estimate(self, size: Expr | int) -> int:
        """A typical value of `size`, for decisions that affect speed only."""
        return estimate(size, self.hints)

    def with_steps(self, steps: Iterable[Step]) -> Program:
        return dataclasses.replace(self, steps=tuple(steps))

    def transformed(self, change: Callable[[Program], Program]) -> Program:
        """Applies a pass to each nested program, once, and then to this one."""
        done: dict[Program, Program] = {}

        def visit(leaf: Any) -> Any:
            if isinstance(leaf, Program) and leaf not in done:
                done[leaf] = change(leaf.with_steps(map(visit_step, leaf.steps)))
            return done[leaf] if isinstance(leaf, Program) else leaf

        def visit_step(step: Any) -> Any:
            if isinstance(step, Call) and step.programs:
                return dataclasses.replace(step, args=map_leaves(visit, step.args))
            return step

        result: Program = visit(self)
        return result

    def walk(self) -> Iterator[Program]:
        """This program and all that are nested in it, each once."""
        nested = (p for step in self.steps if isinstance(step, Call) for p in step.programs)
        return iter(unique([self, *(inner for p in unique(nested) for inner in p.walk())]))

    def all_steps(self) -> Iterator[Any]:
        """This program's steps, and then those of the nested ones."""
        return (step for program in self.walk() for step in program.steps)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (list, tuple, Mapping)):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)
