"""What the scan tests share: a reference, and a backend that keeps the graphs it is given."""

import torch
import torch.utils._pytree as pytree
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from subgraph_lower.frontend.operators.associative_scan.dispatch import FALLBACK_MARK
from subgraph_lower.frontend.operators.associative_scan.entry import associative_scan
from subgraph_lower.frontend.rewrites.context import Context
from subgraph_lower.frontend.rewrites.stages import rewrite
from subgraph_lower.options import Options

# The partitioner recomputes through `alias`, but not through `detach`.
DECOMPOSITIONS = {torch.ops.aten.detach.default: torch.ops.aten.alias.default}


def sequential_scan(combine_fn, xs, dim, reverse=False, combine_mode=None):
    leaves, spec = pytree.tree_flatten(xs)
    order = slice(None, None, -1 if reverse else 1)
    states = []
    for slices in list(zip(*[leaf.unbind(dim) for leaf in leaves]))[order]:
        x = pytree.tree_unflatten(slices, spec)
        states.append(combine_fn(states[-1], x) if states else x)
    return pytree.tree_map(lambda *steps: torch.stack(steps, dim), *states[order])


def affine(first, then):
    return first[0] * then[0], first[1] * then[0] + then[1]


def rand(*shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype).requires_grad_()


class Recorder:
    """Runs ATen graphs as they are, which tests the front end alone."""

    __module__ = "subgraph_lower"  # so that `enable()` takes it for ours

    def __init__(self):
        self.graphs = []

    def __call__(self, graph_module, example_inputs):
        def keep(graph, _):
            self.graphs.append(graph)
            return torch._functorch.aot_autograd.make_boxed_func(graph)

        rewrite(graph_module, Context(Options(), "dynamo"))
        with torch._functorch.config.patch(cse=False):
            lower = aot_autograd(
                fw_compiler=keep,
                decompositions=DECOMPOSITIONS,
                partition_fn=min_cut_rematerialization_partition,
            )
            return lower(graph_module, example_inputs)

    def nodes(self):
        return [node for graph in self.graphs for node in graph.graph.nodes]

    def scans(self):
        """How many leaves each scan node has."""
        target = torch.ops.higher_order.associative_scan
        return [len(node.args[1]) for node in self.nodes() if node.target is target]

    def fallbacks(self):
        return {node.meta.get("custom", {}).get(FALLBACK_MARK) for node in self.nodes()} - {None}


def values_and_gradients(fn, scan, args):
    results = pytree.tree_leaves(fn(scan, *args))
    outputs = [result for result in results if result.requires_grad]
    inputs = [arg for arg in args if getattr(arg, "requires_grad", False)]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in outputs]
    grads = outputs and torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return results, [result.requires_grad for result in results], grads


def check(fn, *calls, backend=None, tolerance=None, **options):
    """Compares `fn(scan, *args)` with the reference, and returns the backend."""
    backend = backend or Recorder()
    torch._dynamo.reset()
    options.setdefault("fullgraph", True)
    compiled = fn if backend == "none" else torch.compile(fn, backend=backend, **options)
    for args in calls:
        torch.testing.assert_close(
            values_and_gradients(compiled, associative_scan, args),
            values_and_gradients(fn, sequential_scan, args),
            rtol=tolerance,
            atol=tolerance,
        )
    return backend
