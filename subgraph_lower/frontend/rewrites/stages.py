"""The rewrites of FX graphs, in order. Each changes a graph in place."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from ..operators.associative_scan.sweep import sweep_large_states
from ..operators.flex_attention import mark_dense_form
from ..operators.loops.rewrite import simplify_loops
from ..python_loops.fusion import fuse_into_loops
from ..python_loops.recurrent import recurrent_layers_as_loops
from ..python_loops.rolling import roll_loops
from ..python_loops.stacks import lay_out_stacks
from .boundary import save_old_values, separate_results, switch_streams
from .complex_numbers.rewrite import split_complex_numbers
from .composites import replace_composites
from .context import Context
from .factorisations import check_in_factorisations, fix_matrix_sizes
from .names import name_inputs
from .repeated_heads import share_repeated_heads
from .tied_embeddings import add_rows_directly
from .torch_loops import reroute_loops
from .verify import check_when_traced, verified
from .vocabulary_loss import train_without_logits
from .weights import mark_weights
from .written_attention import outline_attention


class Rewrite(NamedTuple):
    apply: Callable[[fx.GraphModule, Context], None]
    kinds: tuple[str, ...]  # of the graphs that it runs on


_DYNAMO = ("dynamo",)
_CALLED = "inference", "forward"  # the graphs that the user's call runs
_LOWERED = *_CALLED, "backward"

REWRITES = (
    # Ahead of AOTAutograd, so that it differentiates the new form.
    Rewrite(roll_loops, _DYNAMO),
    Rewrite(fuse_into_loops, _DYNAMO),
    Rewrite(lay_out_stacks, _DYNAMO),
    Rewrite(recurrent_layers_as_loops, _DYNAMO),
    Rewrite(sweep_large_states, _DYNAMO),
    Rewrite(reroute_loops, _DYNAMO),
    Rewrite(train_without_logits, _DYNAMO),
    Rewrite(replace_composites, _DYNAMO),
    Rewrite(mark_dense_form, _DYNAMO),
    # On functional ATen graphs.
    Rewrite(name_inputs, ("inference", "joint")),
    Rewrite(split_complex_numbers, ("inference", "joint")),  # so that parts are saved apart
    Rewrite(fix_matrix_sizes, ("inference", "joint")),
    Rewrite(add_rows_directly, ("backward",)),
    Rewrite(separate_results, _CALLED),
    Rewrite(save_old_values, ("forward",)),
    Rewrite(switch_streams, _LOWERED),
    Rewrite(outline_attention, ("inference", "joint")),  # the partitioner would save the scores
    Rewrite(share_repeated_heads, ("inference",)),
    Rewrite(mark_weights, ("inference",)),
    Rewrite(check_in_factorisations, _LOWERED),
    Rewrite(simplify_loops, _LOWERED),  # only now is it known which of a loop's results are used
)


def rewrite(module: fx.GraphModule, context: Context) -> None:
    """Applies those of `REWRITES` that are for this kind of graph, and have not run on it yet."""
    verifies = bool(os.environ.get("SUBGRAPH_LOWER_VERIFY"))
    _record(module, context, f"{context.kind} graph")
    for apply, kinds in REWRITES:
        name = apply.__name__
        if context.kind in kinds and name not in context.history:
            with verified(module, name) if verifies else contextlib.nullcontext():
                apply(module, context)
            _record(module, context, name)
    module.recompile()
    if verifies and context.kind == "dynamo":
        check_when_traced(module)


def _record(module: fx.GraphModule, context: Context, name: str) -> None:
    if name not in context.history:
        context.history[name] = context.snapshot and context.snapshot(module, context.kind)
