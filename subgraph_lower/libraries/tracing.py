"""Traces a function for a library: tensors in, fresh tensors out, and everything else frozen."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from ..compat.tracing import (
    has_met_python_random,
    mark_sizes_like,
    refusing_side_effects,
    side_effects_in,
    tracing_rnns,
)
from ..errors import SubgraphLowerError
from ..frontend.aot_record import metadata
from ..frontend.aten_compiler import boxed, counted_compile
from ..frontend.splitting import split
from ..lowering.nodes import aten, base_of, example, is_plain
from ..machine import AMX, Machine
from ..options import Options
from ..pipeline import CompiledGraph
from ..tracing import positional_parameters, private_caller

KEEPS_NO_STATE = (
    "A library keeps no state: pass the state as an argument, and return it or update it in place."
)
_NOT_A_RESULT = "A library returns only tensors and numbers, alone or in tuples, lists and dicts."


class Argument(NamedTuple):
    name: str  # as the user would write it, such as `state[0]`
    tensor: torch.Tensor


class Traced(NamedTuple):
    compiled: CompiledGraph
    arguments: Sequence[Argument]
    inputs: Sequence[Any]  # a value for each of the program's inputs
    tokens: int  # so many of the first inputs and outputs only keep effects in order


class _WithoutAmx(Options):
    """A process must ask the system for AMX, and a library makes no system call."""

    def machine_for(self, target: str) -> Machine:
        machine = super().machine_for(target)
        return dataclasses.replace(machine, features=machine.features - AMX)


class _Stop(Exception):
    """Ends the call before anything is computed."""


def trace(
    function: Callable[..., Any], args: Sequence[Any], dynamic: bool, options: Options
) -> Traced:
    """Only the tensors among `args` can vary, and only their sizes can be dynamic."""
    fixed: dict[str, Any] = {"target": "cpp", "freezing": True, "matmul": "own", "strict": False}
    options = _WithoutAmx(**vars(options) | fixed)
    flat, arguments = _flattened(function, args, dynamic)
    found: list[Traced] = []

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if has_met_python_random():
            raise SubgraphLowerError(
                "A library cannot call Python's `random`. Pass the numbers in as a tensor."
            )

        def compile(graph: fx.GraphModule, kind: str) -> Any:
            tokens = [torch.empty(0) for _ in metadata().tokens]
            _prepare(graph, kind, values := [*tokens, *inputs], arguments)
            compiled = counted_compile(options, graph, kind)
            found.append(Traced(compiled, arguments, values, len(tokens)))
            return boxed(lambda inputs: None)

        def stop(*inputs: Any) -> None:
            raise _Stop

        split(module, inputs, options, compile, None, [each.name for each in arguments])
        return stop

    compiled = torch.compile(private_caller(flat), backend=backend, fullgraph=True, dynamic=False)
    try:
        with torch.no_grad(), refusing_side_effects(), _without_fused_layers(), tracing_rnns():
            compiled(*(each.tensor for each in arguments))
    except _Stop:
        return found[-1]
    except RuntimeError as error:
        if isinstance(inner := getattr(error, "inner_exception", None), SubgraphLowerError):
            raise inner from None
        if changed := side_effects_in(error):
            raise SubgraphLowerError(
                "The function changes an attribute or another Python object, as the hooks of "
                f"`nn.utils.weight_norm` do. {KEEPS_NO_STATE}\nDynamo calls the object {changed}."
            ) from None
        if _NOT_A_RESULT in str(error):
            raise SubgraphLowerError(_NOT_A_RESULT) from None
        raise
    raise SubgraphLowerError("There is nothing to save: the function runs no operator on tensors.")


@contextlib.contextmanager
def _without_fused_layers() -> Iterator[None]:
    """For inference, a transformer layer would become one operator that only ATen has."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _flattened(
    function: Callable[..., Any], args: Sequence[Any], dynamic: bool
) -> tuple[Callable[..., Any], list[Argument]]:
    """The function as one of its tensors alone, and stand-ins for those."""
    names = positional_parameters(function)
    names += [f"argument{number}" for number in range(len(names), len(args))]
    paths, structure = pytree.tree_flatten_with_path(list(args))
    arguments = [
        _argument(names[place.idx] + pytree.keystr(tuple(path)), value, dynamic)  # type: ignore[attr-defined]
        for (place, *path), value in paths
        if isinstance(value, torch.Tensor)
    ]
    is_tensor = [isinstance(value, torch.Tensor) for _, value in paths]
    is_complex = [value.is_complex() for _, value in paths if isinstance(value, torch.Tensor)]
    others = [None if each else value for each, (_, value) in zip(is_tensor, paths)]

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter([_as_given(x, each) for x, each in zip(tensors, is_complex)])
        leaves = [next(given) if each else other for each, other in zip(is_tensor, others)]
        results = pytree.tree_leaves(function(*pytree.tree_unflatten(leaves, structure)))
        return [_fresh(result) for result in results if result is not None]

    return flat, arguments


def _argument(name: str, value: torch.Tensor, dynamic: bool) -> Argument:
    """Its stand-in is real and contiguous, and shares memory with nothing."""
    if not is_plain(value) or not value.is_cpu:
        raise SubgraphLowerError(
            f"A library takes dense tensors on the CPU, and {name} is not one."
        )
    shape = *value.shape, *[2] * value.is_complex()
    tensor = torch.empty(shape, dtype=value.dtype.to_real(), device="cpu")
    mark_sizes_like(tensor, value, all_dynamic=dynamic)
    return Argument(name, tensor)


def _as_given(stand_in: torch.Tensor, is_complex: bool) -> torch.Tensor:
    stand_in.detach()  # Dynamo would drop an input of which only the sizes are used.
    return torch.view_as_complex(stand_in) if is_complex else stand_in


def _fresh(result: Any) -> torch.Tensor:
    """So each result is an output of the graph, in order, even if it is an argument or a view."""
    if isinstance(result, torch.Tensor):
        real = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
        return real.clone(memory_format=torch.contiguous_format)
    for kind, dtype in (bool, torch.bool), (int, torch.int64), (float, torch.float64):
        if isinstance(result, kind):
            return torch.full((), result, dtype=dtype)
    raise TypeError(_NOT_A_RESULT)


def _prepare(
    graph: fx.GraphModule, kind: str, inputs: Sequence[Any], arguments: Sequence[Argument]
) -> None:
    nodes, own = graph.graph.find_nodes(op="placeholder"), {id(x.tensor) for x in arguments}
    if kind != "inference":
        raise SubgraphLowerError("A library has no backward, but the function turns gradients on.")
    if len(nodes) != len(inputs):
        raise SubgraphLowerError(
            "A library cannot hold this function: it writes to weights that overlap, or has "
            "weights of a tensor subclass."
        )
    for node, value in zip(nodes, inputs):
        node.meta["frozen"] = id(value) not in own and is_plain(example(node))
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            node.meta["has_no_aten"] = True
    _drop_needless_copies(graph.graph)


def _drop_needless_copies(graph: fx.Graph) -> None:
    """Those of `_fresh`, where the original is contiguous, whole and nobody else's."""
    taken = set()
    outputs: Any = graph.output_node().args[0]
    for copy in list(outputs):
        if getattr(copy, "target", None) is aten.clone.default and len(copy.users) == 1:
            value, base = example(copy.args[0]), base_of(copy.args[0])
            facts = [value.numel() * value.itemsize == value.untyped_storage().nbytes()]
            facts += [a == b for a, b in zip(value.stride(), example(copy).stride())]
            is_own = base.op == "call_function" and base.target is not aten.copy_.default
            if is_own and base not in taken and all(map(statically_known_true, facts)):
                taken.add(base)
                copy.replace_all_uses_with(copy.args[0])
                graph.erase_node(copy)
