"""All that the backend makes of one Dynamo graph, as bytes, and the one loader of those.

Files name `SavedFunction` by its module, so it must always be importable from here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from ... import host_machine
from ...compat.tracing import SerializableCallable
from ...options import Options
from .. import overlap
from ..direct.inference import Bookkeeping, called_directly
from ..direct.training import trained_directly
from ..gradient_edges import Edges
from ..splitting import Safeguards
from . import container
from .graphs import load_graph
from .migrations import alias_traced_modules
from .wrappers import load_wrappers, supplying_tokens

Function = Callable[..., Any]


def pack(contents: Mapping[str, Any], options: Options) -> bytes:
    """The contents are:

    graphs    by kind, from `save_graph`
    wrappers  from `save_wrappers`, or None if the host function is called directly
    duties    for a direct call, the fields of `Bookkeeping`
    aliasing  the fields of `overlap.Aliasing`
    edges     the fields of `Edges`, which the first release left out
    guards    from `size_guards`
    compiler  the name of the C++ compiler, if one was needed
    """
    machine = options.machine_for("cpp")
    kernels = [each for graph in contents["graphs"].values() for each in graph["kernels"].values()]
    is_native = any(kernel["target"] == "cpp" for kernel in kernels)
    instructions = host_machine.instructions_of(machine) if is_native else ()
    return container.pack(dict(contents), instructions, machine.name)


def load(contents: Mapping[str, Any], if_overlapping: Function, is_guarded: bool) -> Function:
    hosts = {kind: load_graph(graph, is_guarded) for kind, graph in contents["graphs"].items()}
    if contents["wrappers"] is None:
        function = called_directly(hosts["inference"], Bookkeeping(*contents["duties"]))
    else:
        for kind in hosts.keys() - {"backward"} if contents["wrappers"]["has_effects"] else ():
            hosts[kind] = supplying_tokens(hosts[kind], contents["graphs"][kind]["inputs"])
        function = load_wrappers(contents["wrappers"], hosts)
        function = trained_directly(function, hosts) if "forward" in hosts else function
    aliasing, edges = overlap.Aliasing(*contents["aliasing"]), Edges(*contents.get("edges", ()))
    return Safeguards(aliasing, edges).around(function, if_overlapping)


def size_guards(inputs: Sequence[Any]) -> tuple[tuple[int, ...], str | None]:
    """Which inputs are symbolic sizes, and all that was assumed of those, as an expression."""
    positions = tuple(n for n, each in enumerate(inputs) if _is_known_size(each))
    if not positions:
        return (), None
    sizes = [inputs[number] for number in positions]
    shapes = sizes[0].node.shape_env
    guards = shapes.get_pruned_guards(sizes)
    return positions, shapes.produce_guards_expression(placeholders=sizes, guards=guards)


def _is_known_size(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and isinstance(value.node.hint, int)


class SavedFunction(SerializableCallable):  # type: ignore[misc]
    """What `aot_compile` gets. It loads when first called, as it may be for another machine."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavedFunction) -> bytes:
        return fn.data

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedFunction:
        alias_traced_modules()
        loaded = cls(data)
        _ = loaded._function
        return loaded

    @functools.cached_property
    def _function(self) -> Function:
        # Users drop the guards that torch cannot save, and those on sizes go with them.
        contents = container.unpack(self.data)
        function = load(contents, _refuse_overlap, is_guarded=False)
        positions, guards = contents["guards"]
        if not guards:
            return function
        code = compile(guards, "<guards of a saved program>", "eval")

        def call(*args: Any) -> Any:
            sizes = {f"t{n}": args[position] for n, position in enumerate(positions)}
            if not eval(code, SYMPY_INTERP, {"L": sizes}):
                raise RuntimeError(f"the program was saved for {guards}, but L is {sizes}")
            return function(*args)

        return call


def _refuse_overlap(*args: Any) -> Any:
    raise RuntimeError(f"a saved program cannot run this call: {overlap.REASON}")
