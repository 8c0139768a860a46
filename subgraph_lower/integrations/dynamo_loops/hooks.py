"""The methods of Dynamo's interpreter that `enable()` wraps. Other backends pass through them."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.exc import Unsupported
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase, tls

from ...compat.tracing import tracing_rnns
from ...frontend.dynamo_nodes import value_of
from ...frontend.python_loops import recurrent
from ...frontend.python_loops.notes import TAKES_A_GRADIENT, Unrollable
from ..backends import backend_is_ours
from .attempts import Attempts, Site
from .extraction import without_offset
from .lists import LongList
from .sequences import (
    Deferred,
    Variable,
    as_first_row,
    deferred,
    integer,
    is_long,
    is_tensor,
    items_of,
    node_of,
)
from .slices import as_first_slice
from .tracing import trace_once

Method = Callable[..., Any]

_JOINS = {torch.stack: False, torch.cat: True, torch.concat: True}  # whether each flattens


def patches() -> Iterator[tuple[Any, str, Any]]:
    methods: list[tuple[Any, str, Method]] = [
        (InstructionTranslator, "run", _run),
        (InstructionTranslatorBase, "call_function", _call_function),
        (SideEffects, "mutation", _mutation),
        (variables.TensorVariable, "method_attr_data", _data),
        (variables.TensorVariable, "method_register_hook", _register_hook),
        (variables.StringFormatVariable, "__init__", _format),
    ]
    for owner, name, hook in methods:
        yield owner, name, _around(getattr(owner, name), hook)
    translators = [InstructionTranslatorBase]
    for translator in translators:  # The list grows.
        translators += translator.__subclasses__()
        table = list(translator.dispatch_table)
        for name, hook in _INSTRUCTIONS.items():
            if name in dis.opmap:
                table[dis.opmap[name]] = _around(table[dis.opmap[name]], hook)
        yield translator, "dispatch_table", table


def _around(original: Method, hook: Method) -> Method:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (output := _output_of(self)) is not None and _is_ours(output):
            return hook(self, original, *args, **kwargs)
        return original(self, *args, **kwargs)

    return method


def _output_of(owner: Any) -> Any:
    if isinstance(owner, SideEffects):
        return owner.output_graph_weakref()
    is_translator = isinstance(owner, InstructionTranslatorBase)
    return getattr(owner if is_translator else getattr(tls, "current_tx", None), "output", None)


def _is_ours(output: Any) -> bool:
    if "is_for_subgraph_lower" not in vars(output):
        output.is_for_subgraph_lower = backend_is_ours()
    return bool(output.is_for_subgraph_lower)


def _run(tx: Any, original: Method) -> None:
    attempts = Attempts.of(tx)
    attempts.begin()
    with tracing_rnns():
        original(tx)
    attempts.finish()


def _mutation(effects: Any, original: Method, variable: Variable) -> None:
    attempts = Attempts.of(effects.output_graph_weakref().root_tx)
    if attempts.open_loops:
        attempts.mutated.append(variable)
    original(effects, variable)


def _data(tensor: Variable, original: Method, tx: Any) -> Variable:
    Attempts.of(tx).aliases.append(value_of(node_of(alias := original(tensor, tx))))
    return alias


def _register_hook(tensor: Variable, original: Method, tx: Any, *args: Any, **kwargs: Any) -> Any:
    Attempts.of(tx).hooked.append(value_of(node_of(tensor)))
    return original(tensor, tx, *args, **kwargs)


def _format(text: Variable, original: Method, *args: Any, **kwargs: Any) -> None:
    """Dynamo takes text that it does not know yet for no key of any dictionary."""
    if Attempts.of(InstructionTranslator.current_tx()).open_loops:
        raise Unrollable("it makes text of a number that it does not know")
    original(text, *args, **kwargs)


def _can_take_over(tx: Any) -> bool:
    is_transformed = torch._C._are_functorch_transforms_active()
    is_plain = not is_transformed and not tx.symbolic_torch_function_state.in_torch_function_mode()
    return is_plain and tx.output.is_root_tracer() and not tx.output.export


def _get_iter(tx: Any, original: Method, instruction: Any) -> None:
    is_for = tx.instructions[tx.instruction_pointer].opname == "FOR_ITER"
    if is_for and _can_take_over(tx) and (plan := (site := Site(tx)).plan):
        items = items_of(tx, tx.stack[-1])
        if items and is_long(items):
            tx.pop()
            return trace_once(tx, site, plan, items)
    original(tx, instruction)


def _long_list(variable: Variable | None) -> LongList | None:
    is_list = variable is not None and type(variable.unwrap()) is variables.ListVariable
    items = variable.unwrap().items if is_list else None  # type: ignore[union-attr]
    return items if isinstance(items, LongList) else None


def _subscript(tx: Any, original: Method, instruction: Any) -> None:
    container, index = tx.stack[-2:]
    if (items := _long_list(container)) is not None:
        tx.stack[-2:] = [items.item(tx, index)]
    elif (row := _deferred_item(tx, container, index)) is not None:
        tx.stack[-2:] = [row]
    else:
        _index(tx, original, instruction)


def _index(tx: Any, original: Method, instruction: Any) -> None:
    (container, index), loops = tx.stack[-2:], Attempts.of(tx).open_loops
    if not loops or not is_tensor(container := container.realize()):
        return original(tx, instruction)  # type: ignore[no-any-return]
    with as_first_row(index), as_first_slice(container, index, loops):
        original(tx, instruction)


def _deferred_item(tx: Any, container: Variable, index: Variable) -> Variable | None:
    """One of the results of `unbind`, without the others."""
    if type(container) is not Deferred or not container.holds_rows or container.is_realized():
        return None
    is_index = isinstance(vars(index.realize()).get("sym_num", integer(index)), (int, torch.SymInt))
    return items_of(tx, container).at(tx, index) if is_index else None  # type: ignore[union-attr]


def _call_function(tx: Any, original: Method, function: Variable, args: Any, kwargs: Any) -> None:
    if Attempts.of(tx).open_loops:
        # A subgraph takes every symbol in its operands as an input, and could not take the trip.
        for node in map(node_of, filter(is_tensor, args)):
            node.meta["example_value"] = without_offset(value_of(node))
    if _takes_a_gradient(held := vars(function.realize())):
        Attempts.of(tx).unroll_all(TAKES_A_GRADIENT)
    _leave_to_library(tx, held.get("value"), args)
    result = _of_long_list(tx, function.realize(), args, kwargs)
    if result is None and _can_take_over(tx):
        result = deferred(tx, function, args, kwargs)
    return original(tx, function, args, kwargs) if result is None else tx.push(result)


def _leave_to_library(tx: Any, function: Any, args: Any) -> None:
    """Breaks the graph at recurrent layers that run better, or only, outside it."""
    kind = next((name for known, name in recurrent.KINDS.items() if function is known), None)
    if kind is None:
        return
    values = fx.node.map_aggregate(
        [x.as_proxy() for x in args], lambda x: value_of(getattr(x, "node", x))
    )
    # Nobody has timed our loops against cuDNN.
    stays = values[0].is_cpu or tx.one_graph or tx.error_on_graph_break
    if recurrent.is_packed(values) or not stays:
        raise Unsupported(f"subgraph_lower leaves torch.{kind} to the library for such inputs")


def _takes_a_gradient(held: dict[str, Any]) -> bool:
    """Whether a call of the variable with these fields adds a backward to the graph."""
    name, function = held.get("name"), held.get("value")
    is_grad = function is torch.autograd.grad or function is torch.autograd.backward
    is_method = isinstance(name, str) and name == "backward" and "obj" in held
    return (is_grad or is_method) and getattr(torch._dynamo.config, "trace_autograd_ops", False)


def _of_long_list(tx: Any, function: Variable, args: Any, kwargs: Any) -> Variable | None:
    held = vars(function)
    if type(function) is variables.GetAttrVariable and not kwargs:
        items = _long_list(held["obj"])
        return None if items is None else items.call_method(tx, held["name"], args)
    if not args or (items := _long_list(args[0])) is None:
        return None
    target, dims = held.get("fn", held.get("value")), [*args[1:], *kwargs.values()]
    if target is len:
        return items.length(tx)
    if any(target is join for join in _JOINS) and len(dims) < 2 and set(kwargs) <= {"dim"}:
        dim = integer(dims[0]) if dims else 0
        return items.join(tx, int(dim), _JOINS[target]) if dim is not None else None
    return None


_INSTRUCTIONS = {"GET_ITER": _get_iter, "BINARY_SUBSCR": _subscript, "STORE_SUBSCR": _index}
