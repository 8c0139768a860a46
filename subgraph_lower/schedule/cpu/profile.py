"""A loop as plain numbers, which the cost model can go through for many candidates."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from ...index import Expr, IndirectIndex, Variable, operations, stride_of, symbols, variables
from ...ir import PRIMITIVES, Buffer, Element, Instruction, Loop
from ...ir.body import index_cost
from ...ir.products import Axes, axes_of_values, multiplied
from ..context import Context

_MANY_TAPS = 16  # with fewer, a window is bound by memory, which is best walked in order
STREAMED_WEIGHT_BYTES = 256 << 10


class Access(NamedTuple):
    element: Element
    moving: Axes
    strides: Mapping[Expr, int | None]  # None where each position has an index of its own
    is_store: bool
    is_masked: bool
    is_local: bool
    can_pack: bool  # nothing writes it while the nest runs, so a copy would do as well
    is_frozen: bool

    @property
    def itemsize(self) -> int:
        return self.element.buffer.dtype.itemsize


class Fold(NamedTuple):
    along: Axes
    is_scan: bool
    cost: int  # of one combination
    words: int  # of 32 bits, in its state
    target: Access | None


class Window(NamedTuple):
    """A factor's access that moves along `taps`, and `step` taps at a time along `positions`."""

    access: Access
    positions: Variable
    taps: Variable
    step: int


class Profile:
    """`written` is all that the nest writes. `inner` has the stride that each local keeps last."""

    def __init__(
        self,
        context: Context,
        loop: Loop,
        written: Collection[Buffer] = (),
        inner: Mapping[Buffer, int | None] | None = None,
        lengths: Mapping[Variable, int] | None = None,
    ) -> None:
        self.context, self.loop, self._inner = context, loop, inner or {}
        self._written = {*written, *loop.writes, *context.changing}
        self.sizes = {v: max(context.estimate(size), 1) for v, size in loop.axes}
        self.sizes |= {
            v: min(n, self.sizes[v]) for v, n in (lengths or {}).items() if v in self.sizes
        }
        self.static = frozenset(
            v for v, size in loop.axes if size.is_Integer or (lengths or {}).get(v) == 1
        )
        self.arithmetic: dict[Axes, float] = collections.defaultdict(float)
        self.accesses: list[Access] = []
        self.folds: list[Fold] = []
        body = loop.body
        self.words = 2 if any(i.dtype and i.dtype.itemsize == 8 for i in body.instructions) else 1
        self._moving = axes_of_values(body, self.sizes)
        for number, instruction in body.numbered():
            self._add(number, instruction)
        self.folded: Axes = frozenset().union(*(fold.along for fold in self.folds))
        for operation in {each for index in body.indices for each in operations(index)}:
            self.arithmetic[self._behind(operation)] += index_cost(operation)
        self.cost = sum(self.arithmetic.values())

    @functools.cached_property
    def iterations(self) -> int:
        return math.prod(self.sizes.values())

    @functools.cached_property
    def window(self) -> Window | None:
        """The closest of the windows that overlap, in a product whose factor is read only so."""
        found = (
            Window(access, positions, taps, far // near)
            for access in (self.accesses if self.loop.products else ())
            if self.reuse(access) == 1 and self.count(self.folded) >= _MANY_TAPS
            for taps in access.moving & self.folded & self.static
            for positions in access.moving - self.folded
            if (near := access.strides[taps]) and (far := access.strides[positions])
            if far % near == 0 and 0 < far // near < self.sizes[taps]
        )
        pitch = lambda w: (abs(w.access.strides[w.taps] or 0), w.taps.name, w.positions.name)
        return min(found, key=pitch, default=None)

    @property
    def signature(self) -> Hashable:
        """Equal for loops that differ only in their buffers."""
        context, loop = self.context, self.loop
        plain = lambda a: a and (a.itemsize, frozenset(a.strides.items()), *a[3:])
        elements = [access.element for access in self.accesses]
        return (
            tuple(map(elements.index, elements)),
            (*self.sizes.items(), self.static, self.words, frozenset(self.arithmetic.items())),
            (*map(plain, self.accesses), *((*f[:-1], plain(f.target)) for f in self.folds)),
            (frozenset(loop.ordered), bool(loop.accumulates), loop.overwrites, bool(loop.products)),
            (context.repeats, bool(context.changing), context.has_lanes, context.has_threads),
        )

    def count(self, axes: Collection[Variable]) -> int:
        return math.prod(self.sizes[v] for v in axes)

    def reuse(self, access: Access) -> int:
        """How many iterations touch each element."""
        return self.iterations // self.count(access.moving)

    def is_streamed(self, access: Access) -> bool:
        """Whether it reads a frozen weight that a model's other layers will have evicted."""
        size = self.count(access.moving) * access.itemsize
        return access.is_frozen and self.context.repeats == 1 and size >= STREAMED_WEIGHT_BYTES

    def shares_columns(self, columns: Variable) -> bool:
        """Whether a product's streamed weight is its largest operand, for threads to divide."""
        largest = max(self.accesses, key=lambda access: self.count(access.moving))
        results = self.count(self.sizes.keys() - self.folded)
        is_weight = columns in largest.moving and self.is_streamed(largest)
        return is_weight and self.count(largest.moving) > results

    def _add(self, number: int, instruction: Instruction) -> None:
        op, dtype, args, attrs = instruction
        moving, loop = self._moving[number], self.loop
        if op in PRIMITIVES:
            self.arithmetic[moving] += PRIMITIVES[op].cost * (
                2 if dtype and dtype.itemsize == 8 else 1
            )
        elif op in ("cast", "index_value", "nonnegative", "check"):
            self.arithmetic[moving] += 1.5
        elif op in ("load", "store"):
            is_store = op == "store"
            self.accesses.append(self._access(attrs[0], is_store, len(args) > is_store))
        elif op in ("reduce", "scan"):
            combiner, is_scan = attrs[0], op == "scan"
            along = frozenset(attrs[1:]) if is_scan else loop.reduced_by(instruction)
            target = None if is_scan else self._access(instruction.elements[0], True, False)
            words = sum(max(each.itemsize // 4, 1) for each in combiner.dtypes)
            self.folds.append(Fold(along, is_scan, combiner.body.cost, words, target))
            if multiplied(loop.body, instruction):
                self.arithmetic[self._moving[args[0]]] -= words  # it is part of the addition

    def _behind(self, index: object) -> Axes:
        """The axes that an index moves along, also through indices that are read from tensors."""
        found = variables(index)
        read = (self._moving[v.number] for v in found if isinstance(v, IndirectIndex))
        return found.intersection(self.sizes).union(*read)

    def _access(self, element: Element, is_store: bool, is_masked: bool) -> Access:
        buffer, offset = element
        indirect = [v for v in variables(offset) if isinstance(v, IndirectIndex)]
        looked_up = frozenset().union(*map(self._behind, indirect))
        strides: dict[Variable, int | None] = {}
        for v in self._behind(offset):
            stride = None if v in looked_up else stride_of(offset, v)
            known = None if stride is None else self.context.estimate(stride)
            is_known = stride is None or stride.is_Integer
            strides[v] = known if is_known or abs(known or 0) > 2 else 3
        if not is_store and (last := self._inner.get(buffer)) not in (None, 1):
            strides = {v: 1 if s == last else s and s * 64 for v, s in strides.items()}
        outer = {
            s
            for s in symbols(offset)
            if s not in self.sizes and s not in self.context.program.hints
        }
        can_pack = not (is_store or is_masked or outer or buffer in self._written)
        kinds = buffer in self._inner, can_pack, buffer in self.context.program.frozen
        return Access(element, frozenset(strides), strides, is_store, is_masked, *kinds)
