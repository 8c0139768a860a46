"""Reads and writes of a tensor at an index that changes with the trip."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir import leaves
from .notes import Unrollable
from .numbers import Affine, Arithmetic, Changing, Series

_FARTHEST = 8  # How many rows apart a trip's accesses to a tensor that it writes may be.


class Cut(NamedTuple):
    """A changing index along one axis. A slice has a `width`."""

    axis: int
    start: Affine | Series
    width: Any = None


class Access(NamedTuple):
    """`tensor[index]` as the cuts that change, and then an index into what they leave."""

    changing: tuple[tuple[Any, ...], ...]  # each an axis, and a slice or a start and a width
    rest: tuple[Any, ...]

    @property
    def cuts(self) -> list[Cut]:
        return [
            Cut(axis, at.start, _width(at)) if isinstance(at, slice) else Cut(axis, at, *width)
            for axis, at, *width in self.changing
        ]

    @staticmethod
    def of(name: str, args: Sequence[Any]) -> Access:
        """From the arguments of `getitem`, `setitem`, `select` or `narrow`."""
        rank = args[0].dim()
        if any(isinstance(x, Series) and x.sample is False for x in leaves(args[1:2])):
            raise Unrollable("it indexes by a truth value that changes with the trip")
        if name in ("select", "narrow"):
            return Access(((args[1] % rank, *args[2:]),), (...,))
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        cuts: list[tuple[int, Any]] = []
        rest, axis = [], 0
        for item in index:
            if isinstance(item, Changing):
                cuts.append((axis, item))
            elif isinstance(item, slice) and _changes(item.start, item.stop, item.step):
                cuts.append((axis, item))
                rest.append(slice(None))
            elif isinstance(item, (list, tuple)) and _changes(*item):
                raise Unrollable("a list of indices changes with the trip")
            else:
                rest.append(item)
            axis += rank - sum(map(_axes_taken, index)) if item is ... else _axes_taken(item)
        return Access(tuple(cuts), tuple(rest) or (...,))


def _changes(*items: Any) -> bool:
    return any(isinstance(item, Changing) for item in items)


def _width(span: slice) -> Any:
    start, stop = span.start, span.stop
    if not (type(start) is type(stop) is Affine and start.step == stop.step and span.step is None):
        raise Unrollable("the length of a slice may change with the trip")
    return stop.start - start.start


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def gathered(tensor: Tensor, cuts: Sequence[Cut], indices: Sequence[Tensor]) -> Tensor:
    """A copy of the parts at these indices, which have one axis, along a new first axis."""
    if any(cut.width is not None for cut in cuts):
        raise Unrollable("it takes a slice at a position that follows no simple rule")
    return tensor.movedim([cut.axis for cut in cuts], list(range(len(cuts))))[tuple(indices)]


def rows_of(tensor: Tensor, cuts: Sequence[Cut], numbers: Arithmetic) -> Tensor:
    """What the cuts leave of `tensor` in each row of the loop, along a new first axis."""
    line = _within(tensor, cuts[0], numbers.count) if len(cuts) == 1 else None
    if line is None:
        return gathered(tensor, cuts, [numbers.table(cut.start) for cut in cuts])
    axis, _, width = cuts[0]
    if width is not None and width != abs(line.step) and width != 1:
        window = numbers.table(line)[:, None] + torch.arange(width, device=numbers.device)
        return tensor[(slice(None),) * axis + (window,)].movedim(axis, 0)
    rows = _strided(tensor, Cut(axis, line, width), numbers.count)
    return rows.flip(0) if line.step < 0 else rows


def _within(tensor: Tensor, cut: Cut, count: Any) -> Affine | None:
    """The cut's index, counted from the start, if it moves evenly and stays inside the tensor."""
    if not isinstance(line := cut.start, Affine) or line.step == 0:
        return None
    size, ends = tensor.size(cut.axis), (line.start, line.at(count - 1))
    low, high = ends if line.step > 0 else ends[::-1]
    if cut.width is not None:
        return line if cut.width > 0 and low >= 0 and high + cut.width <= size else None
    if low >= 0:
        return line if high < size else None
    return Affine(line.start + size, line.step) if high < 0 and low >= -size else None


def _strided(tensor: Tensor, cut: Cut, count: Any) -> Tensor:
    """A view of rows that do not overlap, from the lowest index up."""
    axis, line, width = cut
    assert isinstance(line, Affine)
    low, step = line.start if line.step > 0 else line.at(count - 1), abs(line.step)
    if width is not None and width != 1:
        return (
            tensor.narrow(axis, low, count * step).unflatten(axis, (count, step)).movedim(axis, 0)
        )
    rows = tensor.narrow(axis, low, step * (count - 1) + 1).movedim(axis, 0)
    rows = rows[::step] if step > 1 else rows
    return rows if width is None else rows.unsqueeze(axis + 1)


@dataclasses.dataclass
class Window:
    """The rows that one trip touches of a tensor that the loop writes to.

    The window moves on by a row in each trip. The row in front is read from memory, where no trip
    has changed it yet. The one behind leaves as an output, and those between are carries.
    """

    tensor: Tensor
    cells: list[Cut]  # from the one behind to the one in front
    places: list[int]  # for each access, its cell
    count: Any
    reverse: bool

    @staticmethod
    def of(tensor: Tensor, accesses: Sequence[Access], count: Any, reverse: bool) -> Window:
        lines = [_within(tensor, x.cuts[0], count) for x in accesses if len(x.cuts) == 1]
        axis, _, width = accesses[0].cuts[0]
        if len(lines) < len(accesses) or not (first := lines[0]) or None in lines:
            raise Unrollable("it writes to a tensor at an index that follows no simple rule")
        travel = -first.step if reverse else first.step
        ahead = [int(line.start - first.start) for line in lines if line]
        is_even = all(line and line.step == first.step for line in lines) and all(
            (x.cuts[0].axis, x.cuts[0].width) == (axis, width) for x in accesses
        )
        if not is_even or width not in (None, 1, abs(travel)) or any(n % travel for n in ahead):
            raise Unrollable("it reads and writes one tensor at indices that do not move together")
        ahead = [n // travel for n in ahead]
        if max(ahead) - min(ahead) > _FARTHEST:
            raise Unrollable("it reads what a trip long before it wrote")
        starts = [first.start + n * travel for n in range(min(ahead), max(ahead) + 1)]
        cells = [Cut(axis, Affine(start, first.step), width) for start in starts]
        return Window(tensor, cells, [n - min(ahead) for n in ahead], count, reverse)

    def read(self, numbers: Arithmetic) -> tuple[list[Tensor], Tensor]:
        """The first carries, and the rows that enter in front."""
        before = self.tensor.clone()  # The backward may need it after the tensor has changed.
        carries = [self._row(before, cell, is_last=False) for cell in self.cells[:-1]]
        return carries, rows_of(before, self.cells[-1:], numbers)

    def write(self, carries: Sequence[Tensor], left_behind: Tensor) -> None:
        behind = self.cells[0]
        is_falling = isinstance(behind.start, Affine) and behind.start.step < 0
        rows = left_behind.flip(0) if is_falling else left_behind
        _strided(self.tensor, behind, self.count).copy_(rows)
        for cell, carry in zip(self.cells[1:], carries):
            self._row(self.tensor, cell, is_last=True).copy_(carry)

    def _row(self, tensor: Tensor, cell: Cut, is_last: bool) -> Tensor:
        assert isinstance(cell.start, Affine)
        index = cell.start.at(self.count - 1 if is_last != self.reverse else 0)
        if cell.width is None:
            return tensor.select(cell.axis, index)
        return tensor.narrow(cell.axis, index, cell.width)
