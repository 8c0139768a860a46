"""Runs a function through the rules and the reference evaluator, and compares it with eager."""

import torch
from torch._functorch.aot_autograd import aot_function
from torch.utils import _pytree as pytree

from subgraph_lower.frontend.decompositions.table import decompositions
from subgraph_lower.ir import Call
from subgraph_lower.ir.evaluate.program import evaluate
from subgraph_lower.ir.verify.program import verify
from subgraph_lower.lowering import lower_graph
from subgraph_lower.options import Options

TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def lowered(module, left_to_aten):
    """The graph as a boxed callable. What it leaves to ATen is added to `left_to_aten`."""
    program = lower_graph(module, Options())
    verify(program)
    left_to_aten.update(str(s.target) for s in program.steps if isinstance(s, Call) and s.reason)

    def run(args):
        return evaluate(program, args)

    run._boxed_call = True
    return run


def through_rules(fn, left_to_aten, dynamic=False):
    def compiler(module, examples):
        return lowered(module, left_to_aten)

    return aot_function(fn, compiler, decompositions=decompositions(), dynamic=dynamic)


def assert_close(got, want, exact=False):
    for mine, eager in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        tolerance = 0 if exact else TOLERANCE.get(eager.dtype, 0)
        torch.testing.assert_close(mine, eager, rtol=tolerance, atol=tolerance, equal_nan=True)


def _layouts(tensors):
    return [[s for s, n in zip(t.stride(), t.shape) if n > 1] for t in tensors if t.numel()]


def _run(fn, args):
    torch.manual_seed(0)
    args = [each if each.requires_grad else each.clone() for each in args]
    results = pytree.tree_leaves(fn(*args))
    outputs, inputs = ([t for t in group if t.requires_grad] for group in (results, args))
    seeds = [torch.randn(t.shape).to(t.dtype) for t in outputs]
    return results, torch.autograd.grad(outputs, inputs, seeds) if outputs else (), args


def assert_like_eager(fn, *args, in_aten=(), dynamic=False, exact=False):
    """Values, dtypes, strides, gradients and mutated arguments, with only `in_aten` unfused."""
    left_to_aten = set()
    got, want = _run(through_rules(fn, left_to_aten, dynamic), args), _run(fn, args)
    assert_close(got, want, exact)
    assert _layouts(got[0]) == _layouts(want[0])
    assert left_to_aten == {f"aten.{name}" for name in in_aten}
