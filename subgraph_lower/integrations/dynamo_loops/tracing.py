"""Traces a loop's first trips, then one that stands for many, and then its last."""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import wrap_fx_proxy

from ...frontend.dynamo_nodes import value_of
from ...frontend.python_loops.large_trips import FEW_AND_LARGE, are_few_and_large
from ...frontend.python_loops.notes import TRACED_ONCE, Note, Unrollable, Unsettled
from ...frontend.python_loops.signatures import type_of
from ...lowering.nodes import size_hint
from .attempts import Plan, Site
from .bytecode import ForLoop, Untraceable
from .counters import Counter, number_in, unknown_number
from .extraction import extract
from .first_trip import FirstTrip
from .lists import Growth, LongList, Stack
from .sequences import Items, Variable, call, constant, integer, is_tensor, node_of
from .state import Changes, Comparison, State


def trace_once(tx: Any, site: Site, plan: Plan, items: Items) -> None:
    """Leaves an empty iterator on the stack, so that `FOR_ITER` then leaves the loop."""
    for part in items.parts:
        part.use_up()
    tx.push(variables.lists.ListIteratorVariable([], mutation_type=ValueMutationNew()))
    tracer = _Tracer(tx, site, plan, items)
    site.attempts.taken_over.append(site)
    site.attempts.depth += 1
    try:
        tracer.trace()
    except Unrollable as reason:
        site.retry(tracer.next_plan(reason), str(reason))
    site.attempts.depth -= 1


class _Tracer:
    def __init__(self, tx: Any, site: Site, plan: Plan, items: Items) -> None:
        self._tx, self._site, self._plan, self._items = tx, site, plan, items
        self._loop, self._graph = ForLoop(tx), tx.output.graph
        self._is_generic = False

    def next_plan(self, reason: Unrollable) -> Plan | None:
        plan = self._plan
        if not self._is_generic:
            return None
        if isinstance(reason, Changes):
            is_read = reason.name not in self._loop.dead_locals(within=True)
            local = self._numbers.get(reason.name) if is_read else None
            if local is not None and reason.name not in plan.counters:
                return plan._replace(counters=plan.counters | {reason.name})
        if isinstance(reason, (Changes, Untraceable)):  # The ends of a loop are often special.
            return plan._replace(first=max(plan.first, 2), last=1)
        return plan._replace(first=plan.first + 1) if isinstance(reason, Unsettled) else None

    def trace(self) -> None:
        tx, plan, items = self._tx, self._plan, self._items
        older = set(self._graph.nodes)
        for trip in range(plan.first):
            before = State(tx)
            self._loop.run_trip(items.at(tx, constant(trip)))
        count = call(tx, operator.sub, items.count, plan.first + plan.last)
        self._is_generic = True
        self._trace_many(count, before, older)
        self._is_generic = False
        for left in range(plan.last, 0, -1):
            self._loop.run_trip(items.at(tx, call(tx, operator.sub, items.count, left)))

    def _trace_many(self, count: Variable, before: State, older: set[fx.Node]) -> None:
        tx, site, attempts = self._tx, self._site, self._site.attempts
        trip = self._unknown_trip(integer(count))
        self._forget_dead_locals()
        self._numbers = {
            name: x for name, x in tx.symbolic_locals.items()
            if x.is_realized() and number_in(x) is not None
        }  # fmt: skip
        counters = [Counter(tx, name) for name in sorted(self._plan.counters)]
        grown = State(tx).grown_lists(before)
        growths = [Growth(site, *each, trip.sym_num) for each in grown]
        old = State(tx, [x.recent for x in growths])
        firsts = self._make_generic(old, older)
        _forget_values(old, firsts)

        mutated = len(attempts.mutated)
        self._run_unknown_trip(trip, count, old)
        self._forget_dead_locals()
        for counter in counters:
            counter.take_back()
        new = State(tx, [x.newest for x in growths])
        pairs = [
            x for x in Comparison(old, new, attempts.mutated[mutated:]).tensors if x[0] is not x[1]
        ]
        carries = {node_of(x): self._carry(x, following, firsts) for x, following in pairs}
        if tx.output.shape_env.replace(trip.sym_num.node._expr) != trip.sym_num.node._expr:
            raise Unrollable("it works for only one value of its index")
        for counter in counters:
            counter.solve(node_of(trip), count)
        nodes = [node_of(trip)]
        while nodes[-1].next.op != "root":
            nodes.append(nodes[-1].next)
        if are_few_and_large(nodes, size_hint(integer(self._items.count))):
            raise Unrollable(FEW_AND_LARGE)
        unchanged = [each for each in firsts.values() if node_of(each[0]) not in carries]
        for variable, first in unchanged:
            self._restore(variable, first, nodes, carries)
        ys, inside = [node_of(x.added) for x in growths], set(nodes)
        earlier = [node for node in self._graph.nodes if node not in older and node not in inside]
        first_trip = FirstTrip(earlier, node_of(trip), tx.output.nn_modules)
        takes_first = self._plan.first == 1 and not unchanged and not counters
        takes_first = takes_first and first_trip.matches(nodes, carries)
        takes_first = takes_first and _lists_agree(new, first_trip)
        if takes_first:
            carries = {x: (first_trip.twins[x], following) for x, (_, following) in carries.items()}
            count = call(tx, operator.sub, self._items.count, self._plan.last)
        examples = list(map(value_of, ys))
        note = Note(*site.place, size_hint(integer(self._items.count)), TRACED_ONCE)
        trips = getattr(count.as_proxy(), "node", count.as_proxy())
        lasts, stacks = extract(
            tx.output, nodes, node_of(trip), trips, carries, ys, note, takes_first
        )
        for node in reversed(first_trip.nodes) if takes_first else ():
            self._graph.erase_node(node)

        for (_, following), last in zip(pairs, lasts):
            if node_of(following) in inside:
                following.proxy = self._proxy(last)
        for growth, stack, example in zip(growths, stacks, examples):
            rows = wrap_fx_proxy(tx, self._proxy(stack), stack.meta.pop("example_value"))
            growth.close(tx, rows, example, takes_first)

    def _unknown_trip(self, count: Any) -> Variable:
        trip = unknown_number(self._tx)
        torch._check(trip.sym_num >= 0)
        torch._check(trip.sym_num < count)
        return trip

    def _run_unknown_trip(self, trip: Variable, count: Variable, state: State) -> None:
        tx, site = self._tx, self._site
        tensors = [(x, node_of(x)) for x in state.variables() if is_tensor(x)]
        site.trips = trip.sym_num, integer(count)
        site.attempts.open_loops.append(site)
        # Dynamo would take an `assert` about the index on trust.
        with torch._dynamo.config.patch(rewrite_assert_with_torch_assert=False):
            self._loop.run_trip(self._items.at(tx, call(tx, operator.add, trip, self._plan.first)))
        site.attempts.open_loops.pop()
        if any(node_of(x) is not node for x, node in tensors):
            raise Unrollable("it registers a hook on a tensor that it did not make")

    def _forget_dead_locals(self) -> None:
        tx, has_last = self._tx, bool(self._plan.last)
        for name in self._loop.dead_locals(within=has_last):
            del tx.symbolic_locals[name]
        for name in self._loop.target_cells() if has_last else ():
            tx.output.side_effects.store_cell(tx.symbolic_locals[name], constant(None))

    def _make_generic(self, state: State, older: set[fx.Node]) -> dict[int, tuple[Variable, Any]]:
        """Gives a node of its own to each tensor that the first trips made: it may be a carry."""
        firsts = {}
        for variable in filter(is_tensor, state.variables()):
            node = node_of(variable)
            if node not in older and node.op.startswith("call") and node.graph is self._graph:
                firsts[id(variable)] = variable, variable.proxy
                variable.proxy = self._proxy(
                    self._graph.call_function(copy.copy, (node,), name=node.name)
                )
                node_of(variable).meta["example_value"] = value_of(node)
        return firsts

    def _carry(
        self, old: Variable, new: Variable, firsts: dict[int, Any]
    ) -> tuple[fx.Node, fx.Node]:
        if id(old) not in firsts:
            raise Unsettled("it hands a tensor on through too many variables")
        was, now = (value_of(node_of(x)) for x in (old, new))
        if type_of(was) != type_of(now):
            raise Unsettled("the shape or the dtype of its state changes")
        if (str(was.stride()), old.requires_grad) != (str(now.stride()), new.requires_grad):
            raise Unsettled("the strides of its state change, or whether it needs a gradient")
        return firsts[id(old)][1].node, node_of(new)

    def _restore(self, variable: Variable, proxy: Any, nodes: list[fx.Node], carries: Any) -> None:
        """It turned out to be the same tensor in every trip."""
        node, variable.proxy = node_of(variable), proxy
        node.replace_all_uses_with(proxy.node)
        nodes.remove(node)
        self._graph.erase_node(node)
        for carry, (first, following) in carries.items():
            carries[carry] = first, proxy.node if following is node else following

    def _proxy(self, node: fx.Node) -> fx.Proxy:
        return fx.Proxy(node, self._tx.output.current_tracer)


def _forget_values(state: State, firsts: dict[int, Any]) -> None:
    """Dynamo folds small constant tensors, and would take one trip's value for that of all."""
    for variable in filter(is_tensor, state.variables()):
        value = value_of(node_of(variable))
        may_change = id(variable) in firsts or (not value.is_inference() and value._version)
        if may_change and getattr(value, "constant", None) is not None:
            if not value.is_floating_point():  # With no value it could not be an index or a size.
                raise Unrollable("it counts in a tensor whose value Dynamo knows")
            value.fake_mode.fake_tensor_converter.invalidate_constant_aliases(value.constant)


def _lists_agree(state: State, first_trip: FirstTrip) -> bool:
    """Whether all that long lists have from the first trip is what the body would add to them."""
    lists = [x.items for x in state.variables() if type(x) is variables.ListVariable]
    for items in (each for each in lists if isinstance(each, LongList)):
        nodes = [node_of(x.rows if isinstance(x, Stack) else x) for x in items.parts]
        if growth := items.growth:
            newest = nodes.pop(0 if growth.at_front else -1)
            if first_trip.twins.get(node_of(growth.added)) is not newest:
                return False
        if not set(nodes).isdisjoint(first_trip.nodes):
            return False
    return True
