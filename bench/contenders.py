"""Sets a program up for subgraph_lower or for a peer, and compares what they return."""

import functools
import types

import torch
import torch._inductor.config
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_leaves

import subgraph_lower

OURS = "subgraph_lower"


def operators(who, device="cpu"):
    if who == OURS:
        ours = subgraph_lower
        return types.SimpleNamespace(
            scan=ours.associative_scan,
            loop=ours.scan,
            attend=ours.flex_attention,
            repeat=ours.while_loop,
        )
    # Torch fuses an associative scan only in Inductor and on a GPU.
    mode = "pointwise" if who == "inductor" and device != "cpu" else "generic"
    return types.SimpleNamespace(
        scan=functools.partial(associative_scan, combine_mode=mode),
        loop=subgraph_lower.scan if who == "eager" else scan,  # uncompiled, ours is a Python loop
        attend=flex_attention,
        repeat=subgraph_lower.while_loop if who == "eager" else until_every_row_stops,
    )


def until_every_row_stops(goes_on, step, carries):
    """Torch's loop has one condition for all rows, so those that have finished are masked."""

    def masked(*old):
        running = goes_on(*old)
        return tuple(torch.where(running, a, b) for a, b in zip(step(*old), old))

    return torch.while_loop(lambda *old: goes_on(*old).any(), masked, carries)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Contender:
    """One's own copy of a program, with the same inputs as everyone's. Calling it runs it once."""

    def __init__(self, build, who, scale, device="cpu", options=None):
        torch.manual_seed(0)
        with torch.device(device):
            program = build(operators(who, device), lambda size: max(round(size * scale), 1))
            function = program.by_hand() if who == "eager" and program.by_hand else program.function
        freezes = program.network is not None and device == "cpu"
        if who == OURS and freezes:
            options = {"freezing": True, **(options or {})}
        if who != "eager":
            function = torch.compile(function, backend=who, dynamic=False, options=options)
        if who == "inductor" and freezes:  # Dynamo reads this before any `options` apply.
            function = torch.no_grad()(torch._inductor.config.patch(freezing=True)(function))
        self.program = program
        self._function = program.driver(function) if program.driver else function
        self._leaves = [each for each in tensors(program.args) if each.requires_grad]
        self.seed = None

    def __call__(self):
        result = self._function(*self.program.args)
        if not self.program.trains:
            return result
        if self.seed is None:
            generator = torch.Generator().manual_seed(1)
            self.seed = torch.randn(result.shape, generator=generator).to(result)
        return result, torch.autograd.grad(result, self._leaves, self.seed, materialize_grads=True)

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


class OnnxContender:
    """The network of `eager`, exported and run by ONNX Runtime."""

    def __init__(self, eager):
        import onnxruntime

        program, module = eager.program, torch.nn.Module().eval()
        inputs, weights = program.args
        module.network, module.forward = program.network, lambda x: program.function([x], weights)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would spin into the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        exported = torch.onnx.export(module, inputs, dynamo=True, verbose=False).model_proto
        self._session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
        self._feed = {self._session.get_inputs()[0].name: inputs[0].numpy()}

    def __call__(self):
        return self._session.run(None, self._feed)

    def first_result(self):
        return [torch.from_numpy(each) for each in self()]


def check(got, want, program):
    """Raises unless each tensor's error is within the program's tolerance, relative to its norm."""
    norm = functools.partial(torch.linalg.vector_norm, ord=program.norm)
    for number, (mine, eager) in enumerate(zip(got, want, strict=True)):
        if (mine.shape, mine.dtype) != (eager.shape, eager.dtype):
            raise ValueError(f"result {number} differs from eager's in shape or dtype")
        error, size = norm(mine - eager), norm(eager)
        if not error <= program.tolerance * size:
            raise ValueError(f"result {number} differs from eager's by {error / size:.1e}")
