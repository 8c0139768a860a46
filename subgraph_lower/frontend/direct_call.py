"""Lets Dynamo call a graph's host function without AOTAutograd's wrappers, where it can.

Those rebuild aliases, apply mutations, unwrap subclasses and switch modes. For a small graph that
needs none of that, they take longer than its kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from ..ir import Call, View, control, leaves
from ..pipeline import CompiledGraph
from ..runtime.launch import Host
from .aten_graph import metadata


def called_directly(host: Host, changed: Sequence[int]) -> Callable[..., Any]:
    """Of what the wrappers do, it only tells autograd which inputs are `changed`."""
    if not changed:
        return lambda *args: host(list(args))

    def call(*args: Any) -> Any:
        torch.autograd.graph.increment_version([args[number] for number in changed])
        return host(list(args))

    return call


def needs_no_wrappers(
    traced: fx.GraphModule, inputs: Sequence[Any], compiled: CompiledGraph
) -> bool:
    """`traced` is Dynamo's graph, and `compiled` is the inference graph that came of it."""
    program = compiled.stages["lower"]
    calls = (step.target for step in program.all_steps() if isinstance(step, Call))
    if program.hints or any(target is not control.in_bursts for target in calls):
        return False
    nodes = [node for node in traced.graph.nodes if node.op != "output"]
    # A node with no tensor for its value may change a mode, which the wrappers would replay.
    examples = leaves([node.meta.get("example_value") for node in nodes])
    outputs, written = list(program.outputs), {b for step in program.steps for b in step.writes}
    returned = list(leaves(traced.graph.output_node().args))
    return (
        (facts := metadata()) is not None
        and facts.num_outputs_aliased == facts.num_mutated_inp_runtime_indices == 0
        and all(type(each) is FakeTensor for each in examples)
        and all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in inputs)
        and len(inputs) == len(program.inputs)
        and len(outputs) == len(set(outputs)) == len(returned)
        and all(
            isinstance(x, View) and x == x.buffer.whole and x.buffer in written for x in outputs
        )
    )
