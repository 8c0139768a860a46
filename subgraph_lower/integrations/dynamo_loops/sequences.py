"""What a loop can run over without listing its items: ranges, rows, and `zip` and its kin."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyCache, LazyVariableTracker

from ...frontend.dynamo_nodes import value_of
from ...frontend.python_loops.notes import FEWEST_TRIPS
from .attempts import Site

Variable = Any  # one of Dynamo's trackers


def constant(value: Any) -> Variable:
    return variables.ConstantVariable.create(value)


def call(tx: Any, function: Callable[..., Any], *args: Any) -> Variable:
    """Has Dynamo trace a call. Integers stand for themselves."""
    given = [constant(x) if isinstance(x, int) else x for x in args]
    return variables.VariableTracker.build(tx, function).call_function(tx, given, {})


def integer(variable: Variable) -> Any:
    """Its value, which may be symbolic, or None if it is no integer that this call fixes."""
    variable = variable.realize()
    if type(variable) is variables.SymNodeVariable:
        number = variable.sym_num
        return number if isinstance(number, torch.SymInt) and number.node.hint is not None else None
    is_int = type(variable) is variables.ConstantVariable and type(variable.value) is int
    return variable.value if is_int else None


def is_tensor(variable: Variable) -> bool:
    return type(variable.unwrap()) is variables.TensorVariable


def node_of(variable: Variable) -> Any:
    return variable.as_proxy().node


@contextlib.contextmanager
def as_first_row(index: Variable) -> Iterator[None]:
    """Has the unknown integers in an index count as 0 while torch works out a result's shape."""
    items = index.unwrap().items if type(index.unwrap()) is variables.TupleVariable else [index]
    numbers = [x.unwrap() for x in items if type(x.unwrap()) is variables.SymNodeVariable]
    unknown = {
        node_of(x): x.sym_num for x in numbers if x.python_type() is int and integer(x) is None
    }
    for node in unknown:
        node.meta["example_value"] = 0
    try:
        yield
    finally:
        for node, number in unknown.items():
            node.meta["example_value"] = number


def row(tx: Any, tensor: Variable, axis: int, index: Variable) -> Variable:
    with as_first_row(index):
        return tensor.call_method(tx, "select", [constant(axis), index], {})


@dataclasses.dataclass
class Items:
    count: Variable
    at: Callable[[Any, Variable], Variable]  # from a translator and a position
    parts: Sequence[Deferred] = ()  # the iterators that it uses up
    needs_all: bool = False  # A loop over them must not stop short.


class Deferred(LazyVariableTracker):
    """Stands for a call's result. Dynamo makes the real one if it is used for more than a loop."""

    def __init__(self, items: Items, site: Site, make: Callable[[], Variable], target: Any) -> None:
        super().__init__(_Call(site, make))
        self._cache.items, self._cache.target = items, target

    @property
    def holds_rows(self) -> bool:
        return self._cache.target is torch.unbind

    def use_up(self) -> None:
        self._cache.make = lambda: self._cache.site.give_up("its iterator is used again after it")


class _Call(LazyCache):
    def __init__(self, site: Site, make: Callable[[], Variable]) -> None:
        self.site, self.make, self._setting = site, make, self._now(site)
        self.vt = self.value = self.source = self.name_hint = self.source_location = None

    @staticmethod
    def _now(site: Site) -> Any:
        output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        return output.current_tracer, torch.is_grad_enabled(), list(site.attempts.open_loops)

    def realize(self) -> None:
        if self._now(self.site) != self._setting:
            self.site.give_up("what it runs over is used elsewhere too")
        self.vt = self.make()


def items_of(tx: Any, variable: Variable) -> Items | None:
    if type(variable) is Deferred and not variable.is_realized():
        items: Items = variable._cache.items
        if any(part.is_realized() for part in items.parts):
            return None
        own = [variable] if variable._cache.target not in (range, torch.unbind) else []
        return dataclasses.replace(items, parts=[*items.parts, *own])
    variable = variable.realize()
    if type(variable) is variables.RangeVariable:
        return _range(tx, *variable.items)
    if isinstance(variable, variables.ListVariable) and hasattr(type(variable.items), "as_tensor"):
        rows = _rows(tx, variable.items.as_tensor(tx), constant(0))
        return rows and dataclasses.replace(rows, needs_all=variable.items.is_trained)
    return _rows(tx, variable, constant(0))


def deferred(tx: Any, function: Variable, args: Sequence[Variable], kwargs: Any) -> Variable | None:
    """The result of this call, if it is something long for a loop to run over."""
    function, given = function.realize(), list(args)
    if type(function) is variables.GetAttrVariable and function.name == "unbind":
        target, given = torch.unbind, [function.obj, *args]
    else:
        target = vars(function).get("fn", vars(function).get("value"))
    describe = next((how for known, how in _CALLS if target is known), None)
    if not describe or not (site := Site(tx)).plan:
        return None
    try:
        items = describe(tx, *given, **kwargs)
    except TypeError:  # Dynamo says what is wrong with the arguments.
        return None
    if not items or not is_long(items):
        return None
    make = lambda: function.call_function(tx, list(args), kwargs)
    return Deferred(items, site, make, target)


def is_long(items: Items) -> bool:
    return bool(integer(items.count) >= FEWEST_TRIPS)


def _range(tx: Any, *bounds: Variable) -> Items | None:
    if not 0 < len(bounds) < 4 or any(integer(bound) is None for bound in bounds):
        return None
    start, stop, *rest = bounds if bounds[1:] else (constant(0), *bounds)
    if not (step := int(integer(rest[0])) if rest else 1):
        return None
    count = _plus(tx, stop, start, -1) if step > 0 else _plus(tx, start, stop, -1)
    if abs(step) > 1:
        count = call(tx, operator.floordiv, call(tx, operator.add, count, abs(step) - 1), abs(step))
    return Items(count, lambda tx, n: _plus(tx, start, n, step))


def _plus(tx: Any, a: Variable, b: Variable, times: int) -> Variable:
    """`a + b * times`, with no nodes that do nothing."""
    is_zero = lambda x: type(integer(x)) is int and integer(x) == 0
    b = b if times == 1 or is_zero(b) else call(tx, operator.mul, b, times)
    return a if is_zero(b) else b if is_zero(a) else call(tx, operator.add, a, b)


def _rows(tx: Any, input: Variable, dim: Variable = None) -> Items | None:
    axis = 0 if dim is None else integer(dim)
    if not is_tensor(tensor := input.realize()) or type(axis) is not int:
        return None
    example = value_of(node_of(tensor))
    is_plain = example.layout == torch.strided and not example.is_nested
    if not is_plain or not -example.dim() <= axis < example.dim():
        return None
    count = tensor.call_method(tx, "size", [constant(axis)], {})
    if integer(count) is None:
        return None
    return Items(count, lambda tx, n: row(tx, tensor, axis, n))


def _zip(tx: Any, *args: Variable, strict: Variable = None) -> Items | None:
    if not args or not all(found := list(_each_items(tx, args))):
        return None
    columns: list[Items] = found  # type: ignore[assignment]
    counts = [integer(column.count) for column in columns]
    parts = [part for column in columns for part in column.parts]
    if len(set(map(id, parts))) < len(parts) or (strict and any(n != counts[0] for n in counts)):
        return None
    shortest = min(columns, key=lambda column: integer(column.count))
    if any(x.needs_all and integer(x.count) != integer(shortest.count) for x in columns):
        return None
    at = lambda tx, n: variables.TupleVariable([column.at(tx, n) for column in columns])
    return Items(shortest.count, at, parts, any(column.needs_all for column in columns))


def _each_items(tx: Any, args: Sequence[Variable]) -> Iterator[Items | None]:
    for each in args:
        yield (items := items_of(tx, each))
        if not items:
            return


def _enumerate(tx: Any, iterable: Variable, start: Variable = None) -> Items | None:
    first = constant(0) if start is None else start
    if integer(first) is None or not (items := items_of(tx, iterable)):
        return None
    at = lambda tx, n: variables.TupleVariable([_plus(tx, first, n, 1), items.at(tx, n)])
    return dataclasses.replace(items, at=at)


def _reversed(tx: Any, sequence: Variable) -> Items | None:
    if is_tensor(sequence.realize() if type(sequence) is not Deferred else sequence):
        return None  # That is a flipped copy, over whose rows the loop then runs.
    if not (items := items_of(tx, sequence)) or items.parts:
        return None
    last = call(tx, operator.sub, items.count, 1)
    return dataclasses.replace(items, at=lambda tx, n: items.at(tx, _plus(tx, last, n, -1)))


_CALLS: list[tuple[Any, Callable[..., Items | None]]] = [
    (range, _range),
    (torch.unbind, _rows),
    (zip, _zip),
    (enumerate, _enumerate),
    (reversed, _reversed),
]
