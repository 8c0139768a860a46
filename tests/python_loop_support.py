"""Compares a function with a Python loop in it, compiled and not."""

import functools

import torch
import torch.utils._pytree as pytree
from torch import fx

import subgraph_lower
from subgraph_lower.frontend.aten_compiler import boxed
from subgraph_lower.frontend.layers.sharing import sharing_layers
from subgraph_lower.frontend.rewrites.context import Context
from subgraph_lower.frontend.splitting import split
from subgraph_lower.options import parse_options


def inputs(length, trains=True):
    x, w = torch.randn(length, 3, 5), torch.randn(5, 5) / 4
    return x.requires_grad_(trains), w.requires_grad_(trains)


def observed(function, make_inputs):
    """Its results, its arguments afterwards, their gradients, and which tensors share memory."""
    torch.manual_seed(1)
    args = make_inputs()
    results = pytree.tree_leaves(function(*args))
    tensors = [x for x in [*results, *args] if isinstance(x, torch.Tensor)]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    layout = [(storages.index(at), x.stride(), x.requires_grad) for at, x in zip(storages, tensors)]
    trained, grads = [x for x in args if getattr(x, "requires_grad", False)], []
    if roots := [x for x in tensors[: -len(args)] if x.requires_grad]:
        seeds = [torch.randn(x.shape).to(x.dtype) for x in roots]
        grads = torch.autograd.grad(roots, trained, seeds, materialize_grads=True)
    return [results, args, grads, torch.rand(1)], layout


def agree(function, make_inputs, kernels=True, tolerance=2e-3, **settings):
    """Checks it against eager, and returns the notes on its loops.

    Without `kernels` the traced graphs run in ATen, which tests the front end alone, and sooner.
    """
    contexts = []

    def interpreted(graph, kind):
        contexts.append(Context.of(graph))
        return boxed(lambda inputs: fx.Interpreter(graph).run(*inputs, enable_io_processing=False))

    @functools.wraps(subgraph_lower.backend)
    def front_end(module, example_inputs):
        compile = lambda graph, inputs: split(graph, inputs, parse_options(None), interpreted)[0]
        return sharing_layers(module, example_inputs, compile)

    backend = "subgraph_lower" if kernels else front_end
    compiled = torch.compile(function, backend=backend, fullgraph=True, **settings)
    want, layout = observed(function, make_inputs)
    with subgraph_lower.capture() as graphs:
        got, our_layout = observed(compiled, make_inputs)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert our_layout == layout
    return list(graphs[-1].loops if kernels else contexts[-1].loops)
