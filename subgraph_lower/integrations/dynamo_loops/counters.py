"""Python numbers that each trip updates, such as `n += 1` and `time += dt`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ...frontend.dynamo_nodes import value_of
from ...frontend.python_loops.notes import Unrollable
from ...frontend.python_loops.numbers import at_trip
from .sequences import Variable, call, constant, node_of


def unknown_number(tx: Any, kind: type = int) -> Variable:
    """A number with no value, so that whatever Python does with it holds for every value."""
    shapes = tx.output.shape_env
    with shapes.ignore_fresh_unbacked_symbols():
        value = (
            shapes.create_unbacked_symint() if kind is int else shapes.create_unbacked_symfloat()
        )
    proxy = tx.output.create_proxy("call_function", operator.pos, (0,), {})
    return variables.SymNodeVariable.create(tx, proxy, value)


def number_in(variable: Variable) -> Any:
    """The int or the float that it holds, symbolic or not, or None."""
    held = vars(variable.realize())
    number = held.get("sym_num", held.get("value"))
    return number if type(number) in (int, float, torch.SymInt, torch.SymFloat) else None


class Counter:
    def __init__(self, tx: Any, name: str) -> None:
        self._tx, self._name, self._first = tx, name, tx.symbolic_locals[name].realize()
        self._kind = self._first.python_type()
        tx.symbolic_locals[name] = self._before = unknown_number(tx, self._kind)
        self.node: fx.Node = node_of(self._before)

    def take_back(self) -> None:
        """Notes what the trip made of it, and leaves the local as the trip found it."""
        names = self._tx.symbolic_locals
        self._after, names[self._name] = names[self._name].realize(), self._before
        if type(self._after) is not variables.SymNodeVariable:
            raise Unrollable(f"`{self._name}` is no tensor, and changes from trip to trip")
        if self._after.python_type() is not self._kind:
            raise Unrollable(f"`{self._name}` changes its type")

    def solve(self, trip: fx.Node, count: Variable) -> None:
        """Turns its node into a function of the trip, and gives the local its last value."""
        tx, step = self._tx, (self._after.sym_num - self._before.sym_num)
        step = step.node.expr if isinstance(step, (torch.SymInt, torch.SymFloat)) else None
        if self._kind is int and step is not None and step.is_Integer:
            with self.node.graph.inserting_before(self.node):
                gone = self.node.graph.call_function(operator.mul, (trip, int(step)))
            gone.meta["example_value"] = value_of(trip) * int(step)
            start = self._first.as_proxy()
            self.node.target, self.node.args = operator.add, (gone, getattr(start, "node", start))
            last = call(tx, operator.add, self._first, call(tx, operator.mul, count, int(step)))
        else:  # Rounding follows no formula, so the trips are counted through.
            values = [guard_scalar(number_in(self._first))]
            for n in range(int(number_in(count))):
                values.append(self._value(node_of(self._after), {self.node: values[-1], trip: n}))
            self.node.target, self.node.args = at_trip, (tuple(values[:-1]), trip)
            last = constant(values[-1])
            if self._kind is int and max(map(abs, values)) >= 2**53:
                raise Unrollable(f"`{self._name}` grows too large")
        tx.symbolic_locals[self._name] = last

    def _value(self, node: fx.Node, known: dict[fx.Node, Any]) -> Any:
        if node not in known:
            number = value_of(node)
            if not isinstance(number, (torch.SymInt, torch.SymFloat)):
                raise Unrollable(f"`{self._name}` depends on a tensor")
            if number.node.hint is not None:
                known[node] = guard_scalar(number)
            elif node.op == "call_function" and node.target is not operator.pos:
                args: Any = fx.map_arg(node.args, lambda each: self._value(each, known))
                known[node] = node.target(*args)  # type: ignore[operator]
            else:
                raise Unrollable(f"`{self._name}` depends on another number that changes")
        return known[node]
