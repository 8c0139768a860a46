"""Has AOTAutograd split a Dynamo graph into ATen graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import compat
from ..compat.inductor import keeping_random_draws
from ..compat.operators import effects_kept_in_subgraphs
from ..compat.tracing import aot_autograd, functorch_config
from ..options import Options
from . import overlap
from .aot_record import metadata
from .aten_compiler import Compile
from .decompositions.table import decompositions
from .gradient_edges import Edges
from .partition import partition
from .rewrites.context import Context, Snapshot
from .rewrites.names import user_names
from .rewrites.stages import rewrite
from .rewrites.weights import is_inference_tensor

Function = Callable[..., Any]


class Safeguards(NamedTuple):
    """What a call needs beyond AOTAutograd's wrappers, to be right."""

    aliasing: overlap.Aliasing
    edges: Edges

    def around(self, function: Function, if_overlapping: Function) -> Function:
        return overlap.guarded(self.edges.around(function), self.aliasing, if_overlapping)


class _MixedUpdates(Exception):
    """Sends a graph back to AOTAutograd, which must then update every input outside it."""


def split(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    compile: Compile,
    snapshot: Snapshot | None = None,
    parameters: Sequence[str] = (),
) -> tuple[Function, Safeguards]:
    """Runs AOTAutograd, and hands each ATen graph to `compile`.

    Whoever wants a `snapshot` after each rewrite gets the backward at once. Otherwise that waits
    until it is needed. The function is right only with the safeguards around it.
    """
    unversioned = frozenset(n for n, x in enumerate(example_inputs) if is_inference_tensor(x))
    context = Context(options, "dynamo", user_names(module, parameters), unversioned, snapshot)
    rewrite(module, context)
    found: list[Any] = []
    halves: list[fx.GraphModule] = []
    joint_context = context

    def compiler(kind: str) -> Callable[[fx.GraphModule, Any], Any]:
        def compile_in_context(graph: fx.GraphModule, _: Any) -> Any:
            found.append(metadata())
            if kind != "backward" and _mixes_up_updates(found[0]):
                raise _MixedUpdates
            joint_context.derived(kind).attach(graph)
            if kind == "forward":
                _decline_donations()
            return compile(graph, kind)

        return compile_in_context

    def split_joint(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal joint_context
        joint_context = context.derived("joint")
        rewrite(joint, joint_context)
        halves[:] = partition(joint, *args, **kwargs)
        return tuple(halves)

    def keeps_whole(operator: str) -> bool:
        # Frozen convolutions all run as loops, which keep the channels last from one to the next.
        is_ours = options.freezing and operator == "aten.convolution.default"
        return is_ours or options.forces_fallback(operator)

    def run(updates_in_graph: bool) -> Function:
        found.clear()
        function: Function = aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            decompositions=decompositions(keeps_whole),
            partition_fn=split_joint,
            keep_inference_input_mutations=updates_in_graph,
        )(module, example_inputs)
        return function

    settings = compat.functorch_settings(_settings(module, bool(snapshot)))
    with settings, keeping_random_draws(), effects_kept_in_subgraphs():
        try:
            function = run(updates_in_graph=True)
        except _MixedUpdates:
            function = run(updates_in_graph=False)
    facts = found[0] if found else None
    edges = Edges.of(example_inputs, facts, halves[1]) if halves else Edges()
    halves.clear()
    return function, Safeguards(overlap.aliasing_of(module, example_inputs, facts), edges)


def _settings(module: fx.GraphModule, wants_backward: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if wants_backward or torch.are_deterministic_algorithms_enabled():
        settings["force_non_lazy_backward_lowering"] = True
    if not module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        # With no backward in the graph this pass only refuses a checkpoint that draws numbers.
        settings["remat_using_tags_for_fwd_loss_bwd_graph"] = False
    if functorch_config.backward_pass_autocast == "same_as_forward":
        # Eager's backward runs outside autocast, so a float32 block has float32 gradients.
        settings["backward_pass_autocast"] = "off"
    return settings


def _mixes_up_updates(facts: Any) -> bool:
    """Whether the graph returns an input that it updates, and the wrappers update another.

    Their new values come first among the results, which torch forgets as it places that input.
    """
    return bool(facts and facts.mutated_inp_runtime_indices) and any(
        each.output_type.name == "is_input" and each.base_idx in facts.mutated_graph_handled_indices
        for each in facts.output_info
    )


def _decline_donations() -> None:
    """Kernels never overwrite saved tensors, and accepting those would forbid `retain_graph`."""
    if donated := getattr(metadata(), "bw_donated_idxs", None):
        donated.clear()
