"""Notices when an argument that is written in place overlaps another, as it did not when traced.

AOTAutograd merges the arguments that overlap in the call that it traces, and guards little else.
"""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir.buffer import span_of
from ..lowering.nodes import is_plain
from ..runtime.inputs import Diversion

REASON = "an argument that it writes in place overlaps another, and not as when it was traced"

Function = Callable[..., Any]
Pair = tuple[int, int, int, int]  # two arguments' positions, and their offsets in one storage

_ORDINARY = torch.Tensor, torch.nn.Parameter
_storage = torch._C._storage_id  # type: ignore[attr-defined]
_guards: Any = torch._C._dynamo.guards  # type: ignore[attr-defined]


class Aliasing(NamedTuple):
    """By position, the tensors that a graph writes and those that it only reads."""

    written: tuple[int, ...]
    read: tuple[int, ...]
    pairs: tuple[Pair, ...]  # those that overlapped when it was traced


def aliasing_of(traced: fx.GraphModule, inputs: Sequence[Any], facts: Any) -> Aliasing:
    """`traced` is Dynamo's graph, and `facts` is AOTAutograd's metadata."""
    tensors = [n for n, x in enumerate(inputs) if type(x) in _ORDINARY and is_plain(x)]
    if facts is not None and len(facts.input_info) == len(inputs):
        is_written = [use.mutates_data for use in facts.input_info]
    else:  # AOTAutograd has merged or unwrapped some, so ask Dynamo's stand-ins.
        examples = [x.meta.get("example_value") for x in traced.graph.find_nodes(op="placeholder")]
        is_written = [is_plain(x) and (x.is_inference() or x._version > 0) for x in examples]
    written = tuple(n for n in tensors if is_written[n])
    read = tuple(n for n in tensors if not is_written[n])
    return Aliasing(written, read, _pairs(inputs, written, read))


def guarded(function: Function, aliasing: Aliasing, otherwise: Function) -> Function:
    """`function` where the arguments overlap as they did, and else `otherwise`."""
    written, read, pairs = aliasing
    if not written or len(written + read) < 2:
        return function
    pick, count = operator.itemgetter(*written, *read), len(written)
    passed = None

    def call(*args: Any) -> Any:
        nonlocal passed
        tensors = pick(args)
        storages = [*map(_storage, tensors)]
        own = set(storages[:count])
        if pairs or len(own) < count or not own.isdisjoint(storages[count:]):
            # Pieces of one flat buffer come here on every call, and are nearly always the same.
            windows = [(x.data_ptr(), x.shape, x.stride()) for x in tensors]
            if windows != passed:
                if _pairs(args, written, read) != pairs:
                    return otherwise(*args)
                passed = windows
        return function(*args)

    return call


def eagerly(traced: fx.GraphModule) -> Function:
    """Dynamo's graph still has the user's in-place operators, and so is right for any overlap."""
    diversion = Diversion("a call")

    def call(*args: Any) -> Any:
        diversion.report(REASON)
        return traced(*args)

    return call


def _pairs(args: Sequence[Any], written: Sequence[int], read: Sequence[int]) -> tuple[Pair, ...]:
    by_storage = defaultdict(list)
    for number in (*written, *read) if written else ():
        by_storage[_storage(args[number])].append(number)
    found, changes = [], set(written)
    for numbers in by_storage.values():
        extents = sorted((*_extent(args[number]), number) for number in numbers)
        for place, (_, end, a) in enumerate(extents, 1):
            for _, _, b in extents[place : bisect.bisect_left(extents, (end,))]:
                if changes & {a, b} and _may_overlap(args[a], args[b]):
                    found.append((a, b, args[a].storage_offset(), args[b].storage_offset()))
    return tuple(sorted(found))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + span_of(tensor.shape, tensor.stride()) * tensor.itemsize


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Torch's own test, which tells the column blocks of a matrix apart."""
    return a.itemsize != b.itemsize or bool(_guards.compute_overlapping_tensors([a, b], False))
