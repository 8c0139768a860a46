"""Python lists to which each trip of a loop adds a tensor."""

from __future__ import annotations

import copy
import itertools
import operator
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...frontend.dynamo_nodes import value_of
from ...frontend.python_loops.loop import joined
from ...frontend.python_loops.signatures import type_of
from .attempts import Site
from .sequences import Variable, call, constant, integer, is_tensor, node_of, row

_MISUSED = "the list that it fills is used for more than `stack` and `cat`"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Stack(NamedTuple):
    """The items that a loop added, as one tensor."""

    rows: Variable
    ends: tuple[Variable, Variable]  # the first and the last item, if they are at hand
    example: Any  # the value of an item

    def flipped(self, tx: Any) -> Stack:
        rows = self.rows.call_method(tx, "flip", [constant(0)], {})
        return Stack(rows, self.ends[::-1], self.example)


class LongList:
    """Takes the place of a list's items. What it has no method for has the loop unrolled."""

    def __init__(self, site: Site, parts: list[Any], copied: list[tuple[Any, int]]) -> None:
        self.site, self.parts = site, parts
        self.copied = copied  # tensors that a stack holds copies of, and their versions then
        self.growth: Growth | None = None

    def _refuse(self, *args: Any) -> NoReturn:
        self.site.give_up(_MISUSED)

    __getattr__ = __iter__ = __len__ = __getitem__ = __setitem__ = __delitem__ = _refuse
    __add__ = __radd__ = __mul__ = __eq__ = __reversed__ = __contains__ = _refuse  # type: ignore

    def call_method(self, tx: Any, name: str, args: list[Variable]) -> Variable:
        if name == "reverse" and not args and not self.growth:
            self.parts = self._reversed(tx)
        elif name == "append" and len(args) == 1:
            self._add(args[0], at_front=False)
        elif name == "insert" and len(args) == 2 and str(integer(args[0])) == "0":
            self._add(args[1], at_front=True)
        else:
            self._refuse()
        return constant(None)

    def _add(self, item: Variable, at_front: bool) -> None:
        if not is_tensor(item := item.realize()):
            self._refuse()
        if self.growth:
            self.growth.add(item, at_front)
        else:
            self.parts.insert(0 if at_front else len(self.parts), item)

    def _reversed(self, tx: Any) -> list[Any]:
        return [x.flipped(tx) if isinstance(x, Stack) else x for x in reversed(self.parts)]

    def item(self, tx: Any, index: Variable) -> Variable:
        if isinstance(index, variables.SliceVariable) and index.is_python_constant():
            return self._slice(tx, index.as_python_constant())
        if self.growth and (found := self.growth.item(index)) is not None:
            return found
        position = integer(index)
        if position is not None and not self.growth:
            is_last = statically_known_true(position + 1 == integer(self.length(tx)))
            position = -1 if is_last else position
        if type(position) is int and (found := self._near(position)):
            return found
        if self.site.attempts.depth and not self.is_trained:  # Another loop goes through them.
            return row(tx, self.as_tensor(tx), 0, index)
        # One row of a stack would share its memory with the others, and give them a gradient.
        if type(position) is int and position >= 0 and (plan := self.site.plan):
            self.site.retry(plan._replace(first=max(plan.first, position) + 1), _MISUSED)
        self._refuse()

    def _near(self, position: int) -> Variable | None:
        """An item that no stack comes before, as seen from the end that `position` counts from."""
        parts, is_from_back = self.parts[:: -1 if position < 0 else 1], position < 0
        for n, part in enumerate(parts):
            if n == (~position if is_from_back else position):
                return part.ends[is_from_back] if isinstance(part, Stack) else part
            if isinstance(part, Stack):
                break
        return None

    def _slice(self, tx: Any, span: slice) -> Variable:
        if span == slice(None, None, -1):
            parts = self._reversed(tx)
        else:
            start, stop = span.start or 0, span.stop or len(self.parts)
            dropped = self.parts[:start] + self.parts[stop:]
            is_of_ends = start >= 0 and (span.stop is None or span.stop < 0) and not span.step
            if not is_of_ends or len(dropped) >= len(self.parts):
                self._refuse()
            parts = self.parts[start:stop]
            if any(isinstance(x, Stack) for x in dropped):
                self._refuse()
        result = variables.ListVariable([], mutation_type=ValueMutationNew())
        result.items = LongList(self.site, parts, self.copied)
        return self._refuse() if self.growth else result

    def length(self, tx: Any) -> Variable:
        total = constant(sum(not isinstance(part, Stack) for part in self.parts))
        for stack in (part for part in self.parts if isinstance(part, Stack)):
            total = call(tx, operator.add, total, call(tx, len, stack.rows))
        return self._refuse() if self.growth else total

    def join(self, tx: Any, dim: int, flatten: bool) -> Variable:
        """`torch.stack` of the items, or `torch.cat`."""
        version_of = self.site.attempts.version_of
        if self.growth or any(version_of(tensor) != version for tensor, version in self.copied):
            self._refuse()
        examples = self._examples()
        try:
            with examples[0].fake_mode:
                like = (torch.cat if flatten else torch.stack)(examples * 2, dim)
        except (RuntimeError, IndexError):
            self._refuse()
        pieces = []
        for part in self.parts:
            if isinstance(part, Stack):
                args = part.rows.as_proxy(), dim, flatten
                part = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", joined, args, {}))
            elif not flatten:
                part = part.call_method(tx, "unsqueeze", [constant(dim)], {})
            pieces.append(part)
        whole = call(tx, torch.cat, variables.ListVariable(pieces), dim)
        if like.is_contiguous():
            return whole
        layout = {"memory_format": constant(_CHANNELS_LAST[like.dim()])}
        return whole.call_method(tx, "contiguous", [], layout)

    def _examples(self) -> list[Any]:
        return [x.example if isinstance(x, Stack) else value_of(node_of(x)) for x in self.parts]

    @property
    def is_trained(self) -> bool:
        """Then all rows must be read. One that is skipped would get a gradient of 0, not none."""
        return any(each.requires_grad for each in self._examples())

    def as_tensor(self, tx: Any) -> Variable:
        """The items as rows, for another loop to read."""
        if len(set(map(type_of, self._examples()))) > 1:
            self._refuse()
        whole, attempts = self.join(tx, 0, flatten=False), self.site.attempts
        singles = [value_of(node_of(x)) for x in [whole, *self.parts] if not isinstance(x, Stack)]
        versions = [*self.copied, *[(x, attempts.version_of(x)) for x in singles]]
        attempts.copied += [(self.site, *each) for each in versions]
        return whole


class Growth:
    """A list during the trip that stands for many: it has the items of all the trips before."""

    def __init__(self, site: Site, variable: Variable, at_front: bool, trips_before: Any) -> None:
        if not isinstance(variable.items, LongList):
            if variable.source or not all(is_tensor(x.realize()) for x in variable.items):
                site.give_up("it adds to a list that outlives the call, or holds more than tensors")
            variable.items = LongList(site, [x.realize() for x in variable.items], [])
        self._list: LongList = variable.items
        self._site, self.at_front, self._trips_before = site, at_front, trips_before
        if self._list.growth:
            site.give_up("it adds to the list of the loop around it")
        self._list.growth = self
        assert site.plan is not None
        self._plan = site.plan
        newest = self._list.parts[:: 1 if at_front else -1][: self._plan.depth]
        self.recent = list(itertools.takewhile(lambda x: not isinstance(x, Stack), newest))
        # The trackers of carried tensors are about to be pointed at other nodes.
        self._list.parts = [x if isinstance(x, Stack) else copy.copy(x) for x in self._list.parts]
        self.added: Variable = None

    def add(self, item: Variable, at_front: bool) -> None:
        if at_front != self.at_front:  # A list of one item does not show where it grows.
            self._site.retry(self._plan._replace(first=2), "it adds to both ends of a list")
        if self.added is not None or self._site.attempts.open_loops[-1] is not self._site:
            self._site.give_up("each trip adds several items to one list")
        self.added = item

    @property
    def newest(self) -> list[Variable]:
        """What `recent` is for the next trip."""
        if self.added is None:
            self._site.retry(
                self._plan._replace(first=self._plan.first + 1), "a list stops growing"
            )
        return [self.added, *self.recent[:-1]]

    def item(self, index: Variable) -> Variable | None:
        """An item that is a fixed number of places from the growing end, or else None."""
        position = vars(index.realize()).get("sym_num", integer(index))
        is_plain = not self.at_front and not any(isinstance(x, Stack) for x in self._list.parts)
        if isinstance(position, torch.SymInt) and is_plain:
            length = len(self._list.parts) + self._trips_before + (self.added is not None)
            offset = (position - length).node.expr
            position = int(offset) if offset.is_Integer and offset < 0 else None
        if type(position) is not int:
            self._site.give_up("it reads a list at an index that follows no simple rule")
        if (position >= 0) != self.at_front:
            return None
        age, items = max(position, ~position), [*filter(None, [self.added]), *self.recent]
        if age >= len(items):
            plan = self._plan._replace(depth=age + 1)
            plan = plan._replace(first=plan.first + 1) if plan.depth <= self._plan.depth else plan
            self._site.retry(plan, "it reads too far back in a list")
        return items[age]

    def close(self, tx: Any, stack: Variable, example: Any, has_first_trip: bool) -> None:
        """Puts in the items of all the trips that this one stood for."""
        if has_first_trip:
            self._list.parts.pop(0 if self.at_front else -1)
        part = Stack(stack, (None, self.added), example)
        self._list.growth = None
        version = self._site.attempts.version_of(example)
        self._list.copied = [*self._list.copied, (example, version)]
        if self.at_front:
            self._list.parts.insert(0, part.flipped(tx))
        else:
            self._list.parts.append(part)
