"""Compares Python's state, as Dynamo tracks it, before a trip and after."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.lazy import LazyVariableTracker

from ...frontend.python_loops.notes import Unrollable, Unsettled
from .lists import LongList
from .sequences import Variable, is_tensor

Contents = dict[Any, Any]

_SEQUENCES = (variables.ListVariable, variables.TupleVariable, variables.lists.DequeVariable)
_TABLES = (variables.ConstDictVariable, variables.SetVariable)


def _is_lazy(variable: Variable) -> bool:
    return issubclass(type(variable), LazyVariableTracker)


def _is_container(variable: Variable) -> bool:
    """Whether its contents are all that there is to it."""
    return issubclass(type(variable), _SEQUENCES) or type(variable) in _TABLES


def _within(path: tuple[Any, ...], value: Any) -> Iterator[tuple[Any, Variable]]:
    if isinstance(value, variables.VariableTracker):
        yield path, value
    elif isinstance(value, (list, tuple, dict, collections.deque)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within((*path, key), item)


def _of_frame(tx: Any) -> Contents:
    return dict([*_within(("local",), tx.symbolic_locals), *_within(("stack",), tx.stack)])


class State:
    """All the variables that can be reached, each with what it holds at this moment."""

    def __init__(self, tx: Any, recent: Sequence[Sequence[Variable]] = ()) -> None:
        self._effects = effects = tx.output.side_effects
        self.roots, frame, depth = dict(_within(("recent",), list(recent))), tx, 0
        while frame is not None:
            self.roots |= {(depth, *key): x for key, x in _of_frame(frame).items()}
            frame, depth = getattr(frame, "parent", None), depth + 1
        outliving = [*effects.id_to_variable.values(), *effects.store_attr_mutations]
        self.with_attributes = set(effects.store_attr_mutations)
        self.outliving = [x for x in outliving if not _is_made_here(x)]
        self.contents: dict[int, tuple[Variable, Contents]] = {}
        waiting = [*self.roots.values(), *self.outliving]
        while waiting:
            variable = waiting.pop().unwrap()
            if id(variable) not in self.contents and not _is_lazy(variable):
                self.contents[id(variable)] = variable, (held := self._contents_of(variable))
                waiting += [x for x in held.values() if isinstance(x, variables.VariableTracker)]
        self.lists = {
            id(x): list(x.items.parts if isinstance(x.items, LongList) else x.items)
            for x in self.variables()
            if type(x) is variables.ListVariable
        }
        logs = tx.output.random_calls, effects.tensor_hooks, tx.output.root_tx.debug_locals
        self.logged = [len(log) for log in logs]

    def _contents_of(self, variable: Variable) -> Contents:
        skipped = {*variable._nonvar_fields, "original_items", "dict_vt"}
        fields = {name: x for name, x in vars(variable).items() if name not in skipped}
        held: Contents = dict(_within((), fields))
        held |= _within(("attribute",), self._effects.store_attr_mutations.get(variable, {}))
        if generator := vars(variable).get("inline_tracer"):
            held |= _of_frame(generator) | {("stack", "at"): generator.instruction_pointer}
        if isinstance(variable, variables.iter.IteratorVariable):  # Not all report a mutation.
            held |= {("stack", name): _position(x) for name, x in vars(variable).items()}
        return held

    def variables(self) -> list[Variable]:
        return [variable for variable, _ in self.contents.values()]

    def grown_lists(self, before: State) -> Iterator[tuple[Variable, bool]]:
        """Those that are longer by one than `before`, and whether at the front."""
        for variable, _ in before.contents.values():
            if id(variable) in self.contents and type(variable) is variables.ListVariable:
                old, new = before.lists[id(variable)], self.lists[id(variable)]
                if len(new) == len(old) + 1:
                    at_front = bool(old) and all(a is b for a, b in zip(old, new[1:]))
                    yield variable, at_front and not all(a is b for a, b in zip(old, new))


def _position(field: Any) -> int | None:
    """How far an iterator has come, if this field of it tells."""
    if type(field) is int:
        return field
    return operator.length_hint(field) if issubclass(type(field), Iterator) else None


def _is_made_here(variable: Variable) -> bool:
    return isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew))


class Comparison:
    """Shows that two states differ only in which tensors they hold, and pairs those."""

    def __init__(self, old: State, new: State, mutated: Sequence[Variable]) -> None:
        self._old, self._new = old, new
        self._partners: dict[int, Variable] = {}
        self._taken: set[int] = set()
        self.tensors: list[tuple[Variable, Variable]] = []
        if old.logged != new.logged:
            raise Unrollable("it prints, registers a hook or calls Python's `random`")
        for variable in [*mutated, *new.with_attributes]:
            self._check_change(variable)
        self._pair_contents(old.roots, new.roots, exactly=True)
        for variable in old.outliving:
            self._pair(variable, variable, "")

    def _check_change(self, variable: Variable) -> None:
        if id(variable) not in self._old.contents:
            if not _is_made_here(variable):
                raise Unsettled("it changes an object that its first trip did not")
        elif not (_is_container(variable) or variable in self._new.with_attributes):
            raise Unrollable(f"it changes a {variable.python_type_name()}")

    def _pair_contents(self, old: Contents, new: Contents, exactly: bool) -> None:
        counts = lambda key: exactly or key[0] in ("attribute", "local", "stack")
        keys = [[key for key in each if counts(key)] for each in (old, new)]
        is_in_order = keys[0] == keys[1] or any(key[0] != "items" for key in keys[0])
        if set(keys[0]) != set(keys[1]) or old.keys() - new.keys() or not is_in_order:
            raise Unsettled("a list, a dictionary or an object grows or shrinks in every trip")
        for key in old:
            self._pair(old[key], new[key], key[-1])

    def _pair(self, old: Any, new: Any, name: Any) -> None:
        if not isinstance(old, variables.VariableTracker):
            if old != new:
                raise Unrollable("it advances an iterator or a generator")
            return
        old, new = old.unwrap(), new.unwrap()
        if _is_lazy(old) and old is new:
            return
        old, new = old.realize(), new.realize()
        if _are_equal_constants(old, new):
            return
        if id(old) in self._partners or id(new) in self._taken:
            if self._partners.get(id(old)) is not new:
                raise Unsettled("two of its variables are one object in only some trips")
            return
        self._partners[id(old)] = new
        self._taken.add(id(new))
        if is_tensor(old) and is_tensor(new):
            self.tensors.append((old, new))
        elif old is not new and not self._can_replace(old, new):
            raise Changes(name)
        if id(old) in self._old.contents and id(new) in self._new.contents:
            held = self._old.contents[id(old)][1], self._new.contents[id(new)][1]
            self._pair_contents(*held, exactly=_is_container(old) or old is not new)

    def _can_replace(self, old: Variable, new: Variable) -> bool:
        """Whether each trip makes such a thing anew, with nothing to it but its contents."""
        is_record = isinstance(new, variables.UserDefinedObjectVariable) and _is_made_here(new)
        is_new = id(new) not in self._old.contents or type(new) is variables.TupleVariable
        is_alike = type(old) is type(new) and (_is_container(new) or is_record)
        is_plain = not isinstance(vars(new).get("items"), LongList)
        is_known = id(old) in self._old.contents and id(new) in self._new.contents
        return (
            is_alike and is_new and is_plain and is_known and old.python_type() is new.python_type()
        )


class Changes(Unsettled):
    def __init__(self, name: Any) -> None:
        what = f"`{name}`" if isinstance(name, str) else "a Python value"
        super().__init__(f"{what} is no tensor, and changes from trip to trip")
        self.name = name


def _are_equal_constants(old: Variable, new: Variable) -> bool:
    if type(old) is type(new) is variables.ConstantVariable:
        return type(old.value) is type(new.value) and repr(old.value) == repr(new.value)
    if type(old) is type(new) is variables.SymNodeVariable:
        return old is new
    return False
