"""Runs Triton kernels on a GPU if there is one, and otherwise simulated and interpreted."""

import contextlib

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

import subgraph_lower
from subgraph_lower.frontend.decompositions.table import decompositions
from subgraph_lower.ir import KernelStep
from subgraph_lower.options import parse_options
from subgraph_lower.pipeline import compile_graph
from subgraph_lower.testing.simulation import simulating

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def randn(*shape, dtype=torch.float32):
    seeded = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.randn(shape, generator=seeded).to(dtype)


def on_device(tree):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE, copy=True), tree)


def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def recurrence(dim, reverse=False):
    """Two tensors, and a combiner that does not commute."""
    return lambda a, b: subgraph_lower.associative_scan(affine, (a, b), dim, reverse=reverse)


def check(function, *args, tolerance=1e-4, reference=None, **options):
    """Compares results and updated arguments with eager on the CPU, and compiles every kernel."""
    ours, theirs = on_device(args), tree_map_only(torch.Tensor, torch.clone, args)
    graph = subgraph_lower.lower(function, *ours, target="triton", **options)
    assert graph.kernels and not graph.fallbacks
    expected = (reference or function)(*theirs), theirs
    for engine in [simulating("sm_90")] * (DEVICE.type == "cpu") + [contextlib.nullcontext()]:
        with engine:
            got = graph(*(ours := on_device(args))), ours
        subgraph_lower.check_faults()
        torch.testing.assert_close(
            got, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
        )
    for kernel in graph.kernels:
        assert kernel.compile_for("sm_90").spills == 0
    return graph


def plan_of(graph):
    return "\n".join(kernel.plan for kernel in graph.kernels)


def for_fake_gpu(function, *specs, **options):
    """Lowers for tensors that take no memory. A spec is a shape, a dtype and perhaps a device."""
    with FakeTensorMode():
        args = [torch.empty(s[0], dtype=s[1], device=(*s, "cuda:0")[2]) for s in specs]
        module = make_fx(lambda *xs: tree_leaves(function(*xs)), decompositions())(*args)
    return compile_graph(module, parse_options(options))


def launches_of(compiled):
    sources = [
        compiled.sources[s.name] for s in compiled.program.steps if isinstance(s, KernelStep)
    ]
    return [
        launch for each in sources if each.target == "triton" for launch in each.script.launches
    ]
