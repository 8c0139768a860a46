"""Has AOTAutograd split a Dynamo graph into ATen graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from .. import compat
from ..options import Options
from . import overlap
from .aot_record import metadata
from .aten_compiler import Compile
from .decompositions.table import decompositions
from .inductor_interfaces import keeping_random_draws
from .partition import partition
from .rewrites.context import Context, Snapshot
from .rewrites.names import user_names
from .rewrites.stages import rewrite
from .rewrites.weights import is_inference_tensor


def split(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    compile: Compile,
    snapshot: Snapshot | None = None,
    parameters: Sequence[str] = (),
) -> tuple[Callable[..., Any], overlap.Aliasing]:
    """Runs AOTAutograd, and hands each ATen graph to `compile`.

    Whoever wants a `snapshot` after each rewrite gets the backward at once. Otherwise that waits
    until it is needed. The result is right for arguments that overlap as these do: see
    `overlap.guarded`.
    """
    unversioned = frozenset(n for n, x in enumerate(example_inputs) if is_inference_tensor(x))
    context = Context(options, "dynamo", user_names(module, parameters), unversioned, snapshot)
    rewrite(module, context)
    found = []

    def compiler(kind: str) -> Callable[[fx.GraphModule, Any], Any]:
        def compile_in_context(graph: fx.GraphModule, _: Any) -> Any:
            found.append(metadata())
            context.derived(kind).attach(graph)
            if kind == "forward":
                _decline_donations()
            return compile(graph, kind)

        return compile_in_context

    def split_joint(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal context
        context = context.derived("joint")
        rewrite(joint, context)
        return partition(joint, *args, **kwargs)

    def keeps_whole(operator: str) -> bool:
        # Frozen convolutions all run as loops, which keep the channels last from one to the next.
        is_ours = options.freezing and operator == "aten.convolution.default"
        return is_ours or options.forces_fallback(operator)

    run = aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        inference_compiler=compiler("inference"),
        decompositions=decompositions(keeps_whole),
        partition_fn=split_joint,
        keep_inference_input_mutations=True,
    )
    settings = {}
    if snapshot or torch.are_deterministic_algorithms_enabled():
        settings["force_non_lazy_backward_lowering"] = True
    if not module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        # With no backward in the graph this pass only refuses a checkpoint that draws numbers.
        settings["remat_using_tags_for_fwd_loss_bwd_graph"] = False
    with compat.functorch_settings(settings), keeping_random_draws():
        function = run(module, example_inputs)
    return function, overlap.aliasing_of(module, example_inputs, found[0] if found else None)


def _decline_donations() -> None:
    """Kernels never overwrite saved tensors, and accepting those would forbid `retain_graph`."""
    if donated := getattr(metadata(), "bw_donated_idxs", None):
        donated.clear()
