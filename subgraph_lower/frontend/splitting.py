"""Has AOTAutograd split a Dynamo graph into ATen graphs, and compiles those."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from .. import compat, counters
from ..errors import InternalError, SubgraphLowerError
from ..ir import Call
from ..options import Options
from ..pipeline import CompiledGraph, compile_graph
from . import overlap
from .aten_graph import metadata, prepare
from .composites import replace_composites
from .decompositions import decompositions
from .fallbacks import fallbacks_of, refuse_unexpected
from .inductor_interfaces import keeping_random_draws
from .operators.flex_attention import mark_dense_form
from .operators.loops.rewrite import simplify_loops
from .operators.scan_torch import repair
from .partition import partition
from .weights import is_inference_tensor, mark_weights
from .written_attention import outline_attention

# From an ATen graph and its kind ("forward", "backward" or "inference") to a boxed callable.
Compile = Callable[[fx.GraphModule, str], Any]

_log = logging.getLogger("subgraph_lower")


class Inspector:
    """Where `capture()` and dumps hook in from above. This one watches nothing."""

    def compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: Options
    ) -> Callable[..., Any] | None:
        """The compiled graph, if anyone wants to look at it."""
        return None

    def on_failure(self, graph: fx.GraphModule, options: Options, kind: str, trace: str) -> str:
        """What to tell the user about a graph that we failed on."""
        return "Please report it."


inspector = Inspector()


def split(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    compile: Compile,
    backward_now: bool = False,
) -> tuple[Callable[..., Any], overlap.Aliasing]:
    """Runs AOTAutograd, which leaves the backward until it is needed unless `backward_now`.

    The result is right for arguments that overlap as these do: see `overlap.guarded`.
    """
    repair(module)
    replace_composites(module)
    mark_dense_form(module)
    unversioned = [n for n, x in enumerate(example_inputs) if is_inference_tensor(x)]
    count, found = len(example_inputs), []

    def compiler(kind: str) -> Callable[[fx.GraphModule, Any], Any]:
        def compile_prepared(graph: fx.GraphModule, _: Any) -> Any:
            found.append(metadata())
            prepare(graph, kind)
            if kind == "forward":
                _decline_donations()
            if kind == "inference":
                outline_attention(graph, options, trains=False)
            if kind == "inference" and options.freezing:
                mark_weights(graph, unversioned, count)
            return compile(graph, kind)

        return compile_prepared

    def split_joint(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        return partition(outline_attention(joint, options, trains=True), *args, **kwargs)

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
    if backward_now or torch.are_deterministic_algorithms_enabled():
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


@contextlib.contextmanager
def as_our_fault(options: Options, graph: fx.GraphModule, kind: str) -> Iterator[None]:
    """An error that says nothing about the user's program or machine is a bug of ours."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, (SubgraphLowerError, OSError, MemoryError, Warning))
        if is_explained and not isinstance(error, InternalError):
            raise
        advice = inspector.on_failure(graph, options, kind, traceback.format_exc())
        raise InternalError(
            f"subgraph_lower failed on the {kind} graph. This is a bug in subgraph_lower, and not "
            f"in your program.\n  {type(error).__name__}: {error}\n{advice}\nUntil it is fixed, "
            "the option fallback_ops can leave the operators concerned to ATen."
        ) from error


def counted_compile(options: Options, graph: fx.GraphModule, kind: str) -> CompiledGraph:
    """`compile_graph`, counted, logged and held to `strict`."""
    start = time.perf_counter()
    with as_our_fault(options, graph, kind):
        simplify_loops(graph, decompositions(options.forces_fallback))
        compiled = compile_graph(graph, options, kind)
    _count(compiled, time.perf_counter() - start)
    if options.strict:
        refuse_unexpected(compiled)
    return compiled


def _count(compiled: CompiledGraph, seconds: float) -> None:
    steps = list(compiled.program.all_steps())
    kernels, fallbacks = sum(not isinstance(s, Call) for s in steps), fallbacks_of(compiled)
    totals = {
        "graphs": 1,
        "kernels": kernels,
        "fallbacks": len(fallbacks),
        "lower_seconds": seconds,
    }
    for name, amount in totals.items():
        counters.add(name, amount)
    summary = "lowered the %s graph in %.3f s: kernels=%d, fallbacks=%d"
    _log.info(summary, compiled.program.name, seconds, kernels, len(fallbacks))
    for fallback in fallbacks:
        _log.log(logging.DEBUG if fallback.expected else logging.INFO, "not fused: %s", fallback)


def or_raise_later(compile: Compile, graph: fx.GraphModule, kind: str) -> Any:
    """Our errors wait for the graph's call, where Dynamo can neither wrap nor suppress them."""
    try:
        host = compile(graph, kind)
    except SubgraphLowerError as error:
        pending = [error]
        retry = functools.cache(lambda: compile(graph, kind))  # a compiler may get installed

        def host(inputs: list[Any]) -> Any:
            if pending:
                raise pending.pop()
            return retry()(inputs)

    return boxed(host)


def boxed(function: Any) -> Any:
    """Tells AOTAutograd to pass one list, so that the function can free its inputs early."""
    function._boxed_call = True
    return function
