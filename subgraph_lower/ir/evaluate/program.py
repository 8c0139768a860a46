"""The reference evaluator: runs a `Program` from any stage with plain torch operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from ...drivers import conform
from ...index import Expr, substitute
from ..buffer import Buffer, View
from ..program import Binding, Call, HostValue, Program, map_leaves
from ..tree import tree_of
from .attention import evaluate_attention
from .tree import run_tree


class Run:
    """The tensors, Python objects and sizes of one run."""

    def __init__(self, sizes: Mapping[sympy.Symbol, int] | None = None) -> None:
        self.memory: dict[Any, Any] = {}
        self.sizes = dict(sizes or {})

    def size(self, expr: Expr) -> int:
        return int(substitute(expr, self.sizes))

    def layout(self, of: Buffer | View) -> tuple[list[int], list[int]]:
        return [self.size(n) for n in of.sizes], [self.size(n) for n in of.strides]

    def allocate(self, buffer: Buffer) -> None:
        if buffer not in self.memory:
            tensor = torch.empty_strided(
                *self.layout(buffer), dtype=buffer.dtype, device=buffer.device
            )
            # An element that nothing stores should show, and be the same on every run.
            self.memory[buffer] = tensor.fill_(torch.nan if buffer.dtype.is_floating_point else 1)

    def read(self, tree: Any) -> Any:
        """The Python values of a call's arguments."""
        return map_leaves(self._read_leaf, tree)

    def bind(self, bindings: Sequence[Binding]) -> None:
        for symbol, holder, method, args in bindings:
            held = self.memory[holder]
            self.sizes[symbol] = int(getattr(held, method)(*args) if method else held)

    def receive(self, holders: Any, values: Any, bindings: Sequence[Binding]) -> None:
        """Takes in a program's inputs or a call's results."""
        received = _pair_up(holders, values)
        self.memory.update(received)
        self.bind(bindings)
        for holder, value in received.items():
            if isinstance(holder, Buffer) and value is not None:  # an effect's token is None
                self.memory[holder] = conform(value.detach(), *self.layout(holder), holder.dtype)

    def run(self, step: Any) -> None:
        if isinstance(step, Call):
            results = step.target(*self.read(step.args), **self.read(step.kwargs))
            self.receive(step.results, results, step.bindings)
            return
        for buffer in step.writes:
            self.allocate(buffer)
        if tree := tree_of(step):
            run_tree(tree, self.memory, self.sizes)
        else:
            evaluate_attention(step, self)

    def _read_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, View):
            tensor = self.memory[leaf.buffer]
            if leaf == leaf.buffer.whole:
                return tensor
            offset = tensor.storage_offset() + self.size(leaf.offset)
            return tensor.as_strided(*self.layout(leaf), offset)
        if isinstance(leaf, Program):
            return lambda args: evaluate(leaf, args, self.sizes)
        if isinstance(leaf, HostValue):
            return self.memory[leaf]
        return self.size(leaf) if isinstance(leaf, sympy.Expr) else leaf


def _pair_up(holders: Any, values: Any) -> dict[Any, Any]:
    if isinstance(holders, Mapping):
        return _pair_up(list(holders.values()), [values[key] for key in holders])
    if isinstance(holders, (list, tuple)):
        return {k: v for pair in zip(holders, values) for k, v in _pair_up(*pair).items()}
    return {} if holders is None else {holders: values}


def evaluate(
    program: Program,
    args: Sequence[Any],
    sizes: Mapping[sympy.Symbol, int] | None = None,
    watch: Callable[[Any, Run], None] | None = None,
) -> Any:
    """The program's outputs. `sizes` are an enclosing program's; `watch` sees each step end."""
    state = Run(sizes)
    with torch.no_grad():
        state.memory.update(program.constants)
        state.receive(program.inputs, args, program.bindings)
        for step in program.steps:
            state.run(step)
            if watch:
                watch(step, state)
        for target, value in program.updates:
            state.memory[target].copy_(state.memory[value])
        return state.read(program.outputs)
