"""The objects that a host function mentions, as plain data: by name wherever they have one."""

from __future__ import annotations

import functools
import importlib
import io
import operator
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from ... import drivers
from ...compat.operators import HigherOrderOperator, OpOverload, OpOverloadPacket, outside_tracing
from ...errors import SubgraphLowerError
from ...lowering.attention import unfused as attention_unfused
from ...lowering.sizes import formula
from ...runtime import streams
from .container import Unloadable

Reference = tuple[Any, ...]

# Saved programs call these by name alone, so one may move but must keep its name and parameters.
HELPERS: dict[str, Callable[..., Any]] = {
    name: value
    for module in (drivers, attention_unfused, streams)
    for name, value in vars(module).items()
    if getattr(value, "__module__", None) == module.__name__
    and isinstance(value, types.FunctionType)
    and not name.startswith("_")
}
_PACKAGE = __name__.partition(".")[0]
_OPERATORS = OpOverload, OpOverloadPacket


class Unsavable(SubgraphLowerError):
    """A graph holds something that would mean nothing to another process."""


def refer_to_all(objects: Mapping[str, Any]) -> dict[str, Reference]:
    return {name: refer_to(value) for name, value in objects.items()}


def resolve_all(references: Mapping[str, Reference]) -> dict[str, Any]:
    return {name: resolve(reference) for name, reference in references.items()}


def refer_to(value: Any) -> Reference:
    if isinstance(value, _OPERATORS):
        return "operator", str(value)
    if isinstance(value, HigherOrderOperator):
        return "operator", f"higher_order.{value.name()}"
    if isinstance(value, types.ModuleType):
        return "module", value.__name__
    if isinstance(value, fx.GraphModule):
        code = value.graph.python_code("self")
        targets = [node.target for node in value.graph.find_nodes(op="get_attr")]
        attributes = {target: operator.attrgetter(target)(value) for target in targets}
        return "graph", code.src, refer_to_all(code.globals), refer_to_all(attributes)
    if isinstance(value, types.FunctionType):
        if HELPERS.get(value.__name__) is value:
            return "helper", value.__name__
        if hasattr(value, "source"):
            return "formula", value.source
    return "pickle", pickled(value)


def resolve(reference: Reference) -> Any:
    kind, first, *rest = reference
    if kind == "operator":
        try:
            return operator.attrgetter(first)(torch.ops)
        except AttributeError:
            raise Unloadable(
                f"The saved program calls {first}. Import the module that defines it first."
            ) from None
    if kind == "graph":
        return _graph_function(first, *rest)
    readers: dict[str, Callable[[Any], Any]] = {
        "module": importlib.import_module,
        "helper": HELPERS.__getitem__,
        "formula": formula,
        "pickle": unpickled,
    }
    return readers[kind](first)


def _graph_function(code: str, names: Any, attributes: Any) -> Callable[..., Any]:
    namespace = resolve_all(names)
    exec(code, namespace)
    return functools.partial(namespace["forward"], types.SimpleNamespace(**resolve_all(attributes)))


def pickled(value: Any, placeholder: Callable[[Any], Any] = lambda _: None) -> bytes:
    """For torch's objects and the user's. `placeholder` gives what stands for some, or None."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, (*_OPERATORS, HigherOrderOperator)):
                return refer_to(value)
            return placeholder(value)

        def reducer_override(self, value: Any) -> Any:
            is_named = isinstance(value, (type, types.FunctionType))
            if is_named and str(value.__module__).partition(".")[0] == _PACKAGE:
                raise pickle.PicklingError(f"{value.__qualname__} has no stable name")
            return NotImplemented

    try:
        with outside_tracing():
            Pickler(file := io.BytesIO(), protocol=4).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise Unsavable(f"subgraph_lower cannot save a {type(value).__name__}: {error}") from error
    return file.getvalue()


def unpickled(data: bytes, placeholders: Mapping[Any, Any] = {}) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return resolve(name) if isinstance(name, tuple) else placeholders[name]

    with outside_tracing():
        return Unpickler(io.BytesIO(data)).load()
