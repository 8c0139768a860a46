"""Sets a program up for subgraph_lower or for a peer, and compares what they return."""

import functools
import types

import torch
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_leaves

import subgraph_lower

OURS = "subgraph_lower"
_OUR_OPS = types.SimpleNamespace(
    scan=subgraph_lower.associative_scan, attend=subgraph_lower.flex_attention
)
_TORCH_OPS = types.SimpleNamespace(  # On CPU, torch has only the generic scan.
    scan=functools.partial(associative_scan, combine_mode="generic"), attend=flex_attention
)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Contender:
    """One's own copy of a program, with the same inputs as everyone's. Calling it runs it once."""

    def __init__(self, build, who, scale):
        torch.manual_seed(0)
        ops = _OUR_OPS if who == OURS else _TORCH_OPS
        self.program = program = build(ops, lambda size: max(round(size * scale), 1))
        if who == "eager":
            function = program.by_hand() if program.by_hand else program.function
        else:
            function = torch.compile(program.function, backend=who, dynamic=False)
        self._function = program.driver(function) if program.driver else function
        self._leaves = [each for each in tensors(program.args) if each.requires_grad]
        self.seed = None

    def __call__(self):
        result = self._function(*self.program.args)
        if not self.program.trains:
            return result
        if self.seed is None:
            self.seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
        return result, torch.autograd.grad(result, self._leaves, self.seed)

    def first_result(self):
        """A program that returns nothing is judged by the arguments that it changes."""
        result = self()
        return [each.detach() for each in tensors(self.program.args if result is None else result)]


class JaxContender:
    """The program of `eager`, which has been called, under `jax.jit`."""

    def __init__(self, eager):
        import jax

        jax.config.update("jax_enable_x64", True)
        program, function = eager.program, eager.program.in_jax(jax)

        def with_gradients(seed, *args):
            result, pullback = jax.vjp(function, *args)
            return result, pullback(seed)

        args = (eager.seed, *program.args) if program.trains else program.args
        self._args = [jax.numpy.array(each.detach().numpy()) for each in args]
        self._function = jax.jit(with_gradients if program.trains else function)
        self._wait = jax.block_until_ready

    def __call__(self):
        return self._wait(self._function(*self._args))

    def first_result(self):
        return [torch.from_dlpack(each) for each in tree_leaves(self())]


def check(got, want, program):
    """Raises unless each tensor's error is within the program's tolerance, relative to its norm."""
    norm = functools.partial(torch.linalg.vector_norm, ord=program.norm)
    for number, (mine, eager) in enumerate(zip(got, want, strict=True)):
        if (mine.shape, mine.dtype) != (eager.shape, eager.dtype):
            raise ValueError(f"result {number} differs from eager's in shape or dtype")
        error, size = norm(mine - eager), norm(eager)
        if not error <= program.tolerance * size:
            raise ValueError(f"result {number} differs from eager's by {error / size:.1e}")
