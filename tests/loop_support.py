"""What the tests of `scan` share: a reference, and a backend that runs ATen graphs as they are."""

import math

import torch
import torch.utils._pytree as pytree
from scan_support import values_and_gradients

import subgraph_lower
from subgraph_lower.frontend.operators.loops.operators import steps, steps_back
from subgraph_lower.frontend.rewrites.context import Context
from subgraph_lower.frontend.rewrites.stages import rewrite
from subgraph_lower.frontend.splitting import split
from subgraph_lower.lowering.nodes import example
from subgraph_lower.options import Options


def python_scan(step, init, xs=None, *, dim=0, reverse=False, length=None):
    length = length if xs is None else pytree.tree_leaves(xs)[0].size(dim)
    carry, ys = init, [None] * length
    for t in reversed(range(length)) if reverse else range(length):
        now = pytree.tree_map_only(torch.Tensor, lambda x, t=t: x.select(dim, t), xs)
        carry, ys[t] = step(carry, now)
    return carry, pytree.tree_map(lambda *y: None if y[0] is None else torch.stack(y, dim), *ys)


class FrontEnd:
    """All that happens before lowering."""

    __module__ = subgraph_lower.backend.__module__  # so that `enable()` takes it for ours

    def __init__(self):
        self.graphs = []

    def __call__(self, module, example_inputs):
        def keep(graph, kind):
            rewrite(graph, Context.of(graph))
            self.graphs.append(graph)
            return torch._functorch.aot_autograd.make_boxed_func(graph)

        return split(module, example_inputs, Options(), keep)[0]

    def loops(self):
        nodes = [node for graph in self.graphs for node in graph.graph.nodes]
        return [node for node in nodes if node.target in (steps, steps_back)]

    def inside(self, name):
        """For each loop, the shapes that operators of this name give in its last subgraph."""
        found = []
        for loop in self.loops():
            step = getattr(loop.graph.owning_module, loop.args[loop.target is steps_back].target)
            nodes = [node for node in step.graph.nodes if f"aten.{name}." in str(node.target)]
            found.append([tuple(example(node).shape) for node in nodes])
        return found

    def largest(self):
        """The elements of the largest tensor outside the loops."""
        values = [example(node) for graph in self.graphs for node in graph.graph.nodes]
        return max(math.prod(x.shape) for x in values if isinstance(x, torch.Tensor))


def check(fn, *calls, backend=None, scans=(subgraph_lower.scan, python_scan), **options):
    """Compares `fn(scan, *args)` and its gradients with the reference, and returns the backend."""
    backend = backend or FrontEnd()
    torch._dynamo.reset()
    options.setdefault("fullgraph", True)
    tensors = lambda *args: [x for x in pytree.tree_leaves(fn(*args)) if x is not None]
    compiled = tensors if backend == "none" else torch.compile(tensors, backend=backend, **options)
    for args in calls:
        results = []
        for run, scan in zip((compiled, tensors), scans):
            torch.manual_seed(0)
            results.append(values_and_gradients(run, scan, args))
        torch.testing.assert_close(*results)
    return backend
