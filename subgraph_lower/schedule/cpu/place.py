"""Says at which depth each instruction of a unit runs, and where its locals and states live."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import torch

from ...index import Expr, product, symbols
from ...ir import Buffer, Leaf, Level, Loop, Mark, Nest, Storage
from ...ir.loops import Placement

_STACK_BYTES = 64 << 10  # a thread's stack may be small, and is not ours alone
_MOST_IN_REGISTERS = 32  # entries of a fold's state
_NOT_LOOPS = Mark.THREADS, Mark.SEQUENTIAL, Mark.SQUARES  # nothing is hoisted just out of these


def placed(unit: Nest) -> Nest:
    """The states of folds are used most often, so they get the stack first."""
    stack = _Stack()
    placements = iter([_placement(*each, stack) for each in zip(unit.leaves, _exits(unit, ()))])
    lanes = {b: leaf.lanes_around(b) for leaf in unit.leaves for b in leaf.depths}
    storage = {b: stack.claim(b.span, _item_bytes(b.dtype, lanes.get(b))) for b in unit.all_locals}
    place = lambda loop: dataclasses.replace(loop, placement=next(placements))
    return unit.with_loops(place).with_storage(storage)


class _Stack:
    def __init__(self) -> None:
        self.bytes_left = _STACK_BYTES

    def claim(self, count: Expr, item_bytes: int) -> Storage:
        if not count.is_Integer or count * item_bytes > self.bytes_left:
            return Storage.HEAP
        self.bytes_left -= int(count) * item_bytes
        return Storage.STACK


def _item_bytes(dtype: torch.dtype, lanes: Level | None) -> int:
    return int(lanes.lanes) * max(dtype.itemsize, 4) if lanes else dtype.itemsize


def _exits(nest: Nest, path: tuple[Level, ...]) -> Iterator[dict[int, set[Buffer]]]:
    """For each leaf, the depths that it can hoist to, with what is written under each.

    Only the first leaf under a level can move anything in front of it.
    """
    inner = path + nest.levels
    written = {buffer for leaf in nest.leaves for buffer in leaf.loop.writes}
    joins_outer = lambda d: inner[d].mark is inner[d - 1].mark is Mark.DISTRIBUTED
    depths = range(len(path), len(inner))
    own = {d: written for d in depths if inner[d].mark not in _NOT_LOOPS and not joins_outer(d)}
    for child in nest.children:
        for exits in [{}] if isinstance(child, Loop) else _exits(child, inner):
            yield own | exits
            own = {}


def _placement(leaf: Leaf, exits: Mapping[int, set[Buffer]], stack: _Stack) -> Placement:
    body, innermost = leaf.loop.body, len(leaf.path)
    inside = {depth: {level.variable for level in leaf.path[depth:]} for depth in exits}

    def outermost(indices: tuple[Expr, ...], reads: set[Buffer], least: int) -> int:
        used = frozenset().union(*map(symbols, indices))
        free = (d for d in exits if d >= least and not (used & inside[d] or reads & exits[d]))
        return min(free, default=innermost)

    depths: list[int] = []
    storage: list[tuple[int, Storage]] = []
    for number, each in body.numbered():
        stays = each.op in ("store", "reduce", "scan")
        least = innermost if stays else max((depths[n] for n in each.inputs), default=0)
        depths.append(outermost(each.indices, {buffer for buffer, _ in each.elements}, least))
        if each.op in ("reduce", "scan"):
            count = product(level.passes for level in leaf.state_levels(each))
            size = sum(_item_bytes(dtype, leaf.lanes) for dtype in each.attrs[0].dtypes)
            is_small = count.is_Integer and count <= _MOST_IN_REGISTERS
            storage.append((number, Storage.REGISTERS if is_small else stack.claim(count, size)))
        elif each.op == "load" and _is_shared_vector(leaf, number, depths[-1]):
            storage.append((number, Storage.REGISTERS))
    ahead = [outermost((offset,), set(), 0) for _, offset in leaf.loop.hints.prefetches]
    return Placement(tuple(depths), tuple(ahead), tuple(storage))


def _is_shared_vector(leaf: Leaf, number: int, depth: int) -> bool:
    """Whether several unrolled trips of a reduction use it. A compiler would load it for each."""
    body, (buffer, offset) = leaf.loop.body, leaf.loop.body.instructions[number].attrs[0]
    if not (leaf.lanes and buffer.dtype.is_floating_point and body.having("reduce")):
        return False
    unrolled = {level.variable for level in leaf.path if level.mark is Mark.UNROLLED}
    beside = leaf.path[min(depth, len(leaf.path) - 1)]
    is_vector = leaf.lanes.variable in symbols(offset) or leaf.lanes_around(buffer)
    return bool(is_vector and beside.variable in unrolled and unrolled - symbols(offset))
