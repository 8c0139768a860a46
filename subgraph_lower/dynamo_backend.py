"""What `torch.compile(..., backend="subgraph_lower")` calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from .lower import decompositions
from .operators.scan_torch import repair
from .options import Options, parse_options
from .pipeline import compile_graph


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
    repair(module)
    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=functools.partial(_compile, "forward", parsed),
        bw_compiler=functools.partial(_compile, "backward", parsed),
        inference_compiler=functools.partial(_compile, "inference", parsed),
        decompositions=decompositions(),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return compiled


def _compile(kind: str, options: Options, module: fx.GraphModule, inputs: Any) -> Any:
    host: Any = compile_graph(module, options, kind).load()
    host._boxed_call = True
    return host


def _partition(module: fx.GraphModule, inputs: Any, **kwargs: Any) -> Any:
    # Its search for common subexpressions would import Inductor's code generators.
    with functorch_config.patch(cse=False):
        return min_cut_rematerialization_partition(module, inputs, **kwargs)
