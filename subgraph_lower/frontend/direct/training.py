"""Takes the general Python out of a training step, which is otherwise most of a small one's time.

The first call goes through AOTAutograd's wrappers, and its results show the `autograd.Function`
that they made. If that had nothing unusual to do, later calls use a subclass that goes straight to
the host functions. Being a subclass, it can hand any unusual backward to the original, and
compiled autograd knows it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...compat import speed
from ...compat.functorch import is_transforming
from ...compat.operators import has_storage
from ...ir.buffer import span_of
from ...runtime import memory
from ...runtime.launch import Host
from .inference import Bookkeeping, passes_through

Function = Callable[..., Any]


def trained_directly(wrapped: Function, hosts: Mapping[str, Host]) -> Function:
    """`hosts` gets its backward when that is compiled."""
    chosen: Function | None = None

    def call(*args: Any) -> Any:
        nonlocal chosen
        if is_transforming() or not torch.is_grad_enabled():
            return wrapped(*args)
        if chosen:
            return chosen(*args)
        results = wrapped(*args)
        if speed.saved_tensor_hooks(True) is None:  # Some hooks are compiled into the graph.
            chosen = _shortcut(hosts, args, results) or wrapped
        return results

    return call


def _shortcut(
    hosts: Mapping[str, Host], args: Sequence[Any], results: Sequence[Any]
) -> Function | None:
    trained = [n for n, each in enumerate(results) if getattr(each, "requires_grad", False)]
    nodes = {results[number].grad_fn for number in trained}
    node: Any = nodes.pop() if len(nodes) == 1 else None
    original: Any = getattr(node, "_forward_cls", None)
    if not hasattr(original, "_aot_id") or not _is_ordinary(facts := original.metadata, node, args):
        return None
    count, sizes, forward_host = len(results), len(node.symints), hosts["forward"]
    layouts = [(n, each.memory_format) for n, each in zip(trained, facts.subclass_tangent_meta)]
    constant = [
        n for n, x in enumerate(results) if isinstance(x, torch.Tensor) and n not in trained
    ]
    unused = {name: value for name, value in vars(node).items() if name != "symints"}
    views, is_boxed = facts.unsafe_view_out_indices, getattr(original, "boxed_grads_call", False)

    def forward(ctx: Any, *args: Any) -> Any:
        values = list(forward_host(list(args)))
        end = len(values) - sizes
        # A saved view would keep its base, and with that this very node, alive.
        ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in values[count:end]])
        ctx.__dict__.update(unused, symints=values[end:])
        for number in views:
            values[number] = values[number].detach()
        if constant:
            ctx.mark_non_differentiable(*[values[number] for number in constant])
            ctx._materialize_non_diff_grads = False
        return tuple(values[:count])

    def backward(ctx: Any, *given: Any) -> Any:
        grads = given[0] if is_boxed else list(given)
        if (
            "backward" not in hosts
            or torch.is_grad_enabled()
            or is_transforming()
            or speed.is_deterministic()
            or any(type(grads[number]) is not torch.Tensor for number in trained)
        ):
            return original.backward(ctx, *given)
        inputs = [*ctx.symints, *ctx.saved_tensors]
        inputs += [_laid_out(grads[number], each) for number, each in layouts]
        grads.clear()  # so that the host can free each tensor after its last use
        ctx.maybe_clear_saved_tensors()
        return tuple(hosts["backward"](inputs))

    methods = {"forward": forward, "backward": torch.compiler.disable(backward)}
    direct = type(original)(
        original.__name__, (original,), {name: staticmethod(each) for name, each in methods.items()}
    )
    apply = super(torch.autograd.Function, direct).apply  # type: ignore[misc]
    return Bookkeeping.of(facts).around(lambda args: apply(*args))


def _laid_out(grad: torch.Tensor, traced: Any) -> torch.Tensor:
    """`traced` has a memory format, or else strides. The host would copy too, but more slowly."""
    order, strides = traced.memory_format, traced.stride
    is_ready = grad.is_contiguous(memory_format=order) if order else grad.stride() == strides
    if is_ready or not has_storage(grad):
        return grad
    strides = strides or torch.empty(grad.shape, device="meta", memory_format=order).stride()
    if not grad.is_cpu:
        return grad.new_empty_strided(grad.shape, strides).copy_(grad)
    nbytes = span_of(grad.shape, strides) * grad.itemsize
    return memory.empty(tuple(grad.shape), tuple(strides), grad.dtype, nbytes).copy_(grad)


def _is_ordinary(facts: Any, node: Any, args: Sequence[Any]) -> bool:
    """Whether the node kept only tensors and sizes, and has all of its edges and tangents."""
    needs_gradient = [x.requires_grad for x in args if isinstance(x, torch.Tensor)]
    return (
        passes_through(facts, args)
        and "symints" in vars(node)
        and not any(value for name, value in vars(node).items() if name != "symints")
        and [each is not None for each, _ in node.next_functions] == needs_gradient
        and all(hasattr(each.memory_format, "stride") for each in facts.subclass_tangent_meta)
        and len(facts.subclass_tangent_meta) == sum(x.requires_grad for x in facts.output_info)
    )
