"""What `torch.compile(..., backend="subgraph_lower")` calls."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._guards import TracingContext

from .. import counters
from ..errors import InternalError, SubgraphLowerError
from ..ir import Call
from ..options import Options, parse_options
from ..pipeline import CompiledGraph, compile_graph
from .composites import replace_composites
from .decompositions import decompositions
from .direct_call import called_directly, needs_no_wrappers
from .fallbacks import fallbacks_of, refuse_unexpected
from .operators.loops.rewrite import simplify_loops
from .operators.scan_torch import repair
from .partition import partition
from .weights import is_inference_tensor, mark_weights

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


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **unused: Any,
) -> Callable[..., Any]:
    """Splits a Dynamo graph into forward and backward ATen graphs, and compiles each."""
    parsed = parse_options(options, mode)
    return inspector.compile(module, example_inputs, parsed) or _plain(
        module, example_inputs, parsed
    )


def _plain(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    direct: list[Callable[..., Any]] = []
    examples = list(inputs)  # emptied below: a backward that compiles later must not keep them

    def build(graph: fx.GraphModule, kind: str) -> Any:
        compiled = counted_compile(options, graph, kind)
        with _as_our_fault(options, graph, kind):
            host = compiled.load()
        if kind == "inference" and needs_no_wrappers(module, examples, compiled):
            direct.append(called_directly(host))
        return host

    wrapped = split(module, inputs, options, functools.partial(or_raise_later, build))
    examples.clear()
    return direct[0] if direct else wrapped


def split(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    compile: Compile,
    backward_now: bool = False,
) -> Callable[..., Any]:
    """Runs AOTAutograd, which leaves the backward until it is needed unless `backward_now`."""
    repair(module)
    replace_composites(module)

    def compile_forward(graph: fx.GraphModule, _: Any) -> Any:
        _decline_donations()
        return compile(graph, "forward")

    def compile_inference(graph: fx.GraphModule, _: Any) -> Any:
        if options.freezing:
            mark_weights(graph, unversioned, len(example_inputs))
        return compile(graph, "inference")

    unversioned = [n for n, x in enumerate(example_inputs) if is_inference_tensor(x)]
    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=lambda graph, _: compile(graph, "backward"),
        inference_compiler=compile_inference,
        decompositions=decompositions(options.forces_fallback),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    settings = {"force_non_lazy_backward_lowering": True} if backward_now else {}
    with functorch_config.patch(settings):
        compiled: Callable[..., Any] = compiler(module, example_inputs)
    return compiled


def _decline_donations() -> None:
    """Kernels never overwrite saved tensors, and accepting those would forbid `retain_graph`."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if donated := getattr(metadata, "bw_donated_idxs", None):
        donated.clear()


@contextlib.contextmanager
def _as_our_fault(options: Options, graph: fx.GraphModule, kind: str) -> Iterator[None]:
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
    with _as_our_fault(options, graph, kind):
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
