"""Lets Dynamo call a graph's host function without AOTAutograd's wrappers, where it can.

Those rebuild aliases, apply mutations, unwrap subclasses and switch modes. For a small graph that
needs none of that, they take longer than its kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ...compat import speed
from ...ir import leaves
from ...lowering.nodes import is_ordinary
from ...pipeline import CompiledGraph
from ...runtime.launch import Host
from ..aot_record import metadata, unusual_fields


class Bookkeeping(NamedTuple):
    """What is left of the wrappers' work."""

    changed: Sequence[int]  # inputs, which autograd must be told of
    dynamic: Sequence[tuple[int, Sequence[int]]]  # outputs, with axes that Dynamo should know vary

    @classmethod
    def of(cls, facts: Any) -> Bookkeeping:
        axes = (tuple(sorted(output.dynamic_dims or ())) for output in facts.output_info)
        changed = tuple(facts.mutated_graph_handled_indices_seen_by_autograd)
        return cls(changed, tuple((number, each) for number, each in enumerate(axes) if each))

    def around(self, function: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
        changed, dynamic = self.changed, [(number, set(axes)) for number, axes in self.dynamic]

        def call(*args: Any) -> Any:
            if changed:
                speed.increment_version([args[number] for number in changed])
            results = function(args)
            for number, axes in dynamic:
                speed.pass_on_dynamic_axes(results[number], axes)
            return results

        return call


def called_directly(host: Host, bookkeeping: Bookkeeping) -> Callable[..., Any]:
    def infer(args: Sequence[Any]) -> Any:
        if not torch.is_grad_enabled():
            return host(list(args))
        speed.set_grad_enabled(False)
        try:
            return host(list(args))
        finally:
            speed.set_grad_enabled(True)

    return bookkeeping.around(infer)


def passes_through(facts: Any, inputs: Sequence[Any]) -> bool:
    """Whether the wrappers hand the graph these very inputs, and return its very outputs."""
    outputs = facts.subclass_fw_graph_out_meta
    return (
        not unusual_fields(facts)
        and facts.grad_enabled_mutation is None
        and len(facts.input_info) == len(inputs)
        and all(is_ordinary(each) or type(each) in (torch.SymInt, int) for each in inputs)
        and all(type(each).__name__ == "PlainTensorMeta" for each in outputs)
    )


def needs_no_wrappers(
    traced: fx.GraphModule, inputs: Sequence[Any], compiled: CompiledGraph
) -> bool:
    """`traced` is Dynamo's graph, and `compiled` is the inference graph that came of it."""
    program, facts = compiled.stages["lower"], metadata()
    return (
        facts is not None
        and passes_through(facts, inputs)
        and len(inputs) == len(program.inputs)
        and len(program.outputs) == len(list(leaves(traced.graph.output_node().args)))
    )
