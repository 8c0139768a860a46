"""Notices when an argument that is written in place overlaps another, as it did not when traced.

AOTAutograd merges the arguments that overlap in the call that it traces, and guards little else.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..compat import speed
from ..ir.buffer import span_of
from ..lowering.nodes import is_ordinary, is_plain
from ..runtime.inputs import Diversion

REASON = "an argument that it writes in place overlaps another, and not as when it was traced"

Function = Callable[..., Any]
# Two arguments' positions, their offsets in one storage, and its size. The first release left
# that out. Arguments in two storages over one piece of memory have positions only.
Pair = tuple[int, ...]

_storage = torch.Tensor.untyped_storage
_owns_memory = torch.UntypedStorage.resizable


class Aliasing(NamedTuple):
    """By position, the tensors that a graph writes and those that it only reads."""

    written: tuple[int, ...]
    read: tuple[int, ...]
    pairs: tuple[Pair, ...]  # those that overlapped when it was traced


def aliasing_of(traced: fx.GraphModule, inputs: Sequence[Any], facts: Any) -> Aliasing:
    """`traced` is Dynamo's graph, and `facts` is AOTAutograd's metadata."""
    tensors = [n for n, x in enumerate(inputs) if is_ordinary(x) and is_plain(x)]
    if facts is not None and len(facts.input_info) == len(inputs):
        is_written = [use.mutates_data for use in facts.input_info]
    else:  # AOTAutograd has merged or unwrapped some, so ask Dynamo's stand-ins.
        examples = [x.meta.get("example_value") for x in traced.graph.find_nodes(op="placeholder")]
        is_written = [is_plain(x) and (x.is_inference() or x._version > 0) for x in examples]
    written = tuple(n for n in tensors if is_written[n])
    read = tuple(n for n in tensors if not is_written[n])
    return Aliasing(written, read, _pairs(inputs, written, read, by_address=False))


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
        if pairs or len(own) < count or not own.isdisjoint(storages[count:]) or _meet(storages):
            # Pieces of one flat buffer come here on every call, and are nearly always the same.
            windows = [(x.data_ptr(), x.shape, x.stride()) for x in tensors]
            if windows != passed:
                found = _pairs(args, written, read, by_address=True)
                if len(found) != len(pairs) or any(a[: len(b)] != b for a, b in zip(found, pairs)):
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


def _meet(storages: Sequence[torch.UntypedStorage]) -> bool:
    """Whether two cover the same memory. One must have borrowed it, as from numpy or DLPack."""
    if all(map(_owns_memory, storages)):
        return False
    spans = sorted((each.data_ptr(), each.nbytes()) for each in set(storages))
    return any(start + size > later for (start, size), (later, _) in itertools.pairwise(spans))


def _pairs(
    args: Sequence[Any], written: Sequence[int], read: Sequence[int], by_address: bool
) -> tuple[Pair, ...]:
    """Those that overlap, with one of them written. AOTAutograd does not look `by_address`."""
    groups = defaultdict(list)
    for number in (*written, *read) if written else ():
        x = args[number]
        if by_address and not x.is_meta:
            memory, start = x.device, x.data_ptr()
        else:
            memory, start = _storage(x), int(x.storage_offset()) * x.itemsize
        groups[memory].append((start, start + span_of(x.shape, x.stride()) * x.itemsize, number))
    found, changes = [], set(written)
    for extents in map(sorted, groups.values()):
        for place, (start, end, a) in enumerate(extents, 1):
            for later, _, b in extents[place : bisect.bisect_left(extents, (end,))]:
                if changes & {a, b} and _may_overlap(args[a], args[b], later - start):
                    found.append((a, b, *_places(args[a], args[b])))
    return tuple(sorted(found))


def _places(a: torch.Tensor, b: torch.Tensor) -> tuple[Any, ...]:
    if _storage(a) is not _storage(b):
        return ()
    return a.storage_offset(), b.storage_offset(), _storage(a).nbytes()


def _may_overlap(a: torch.Tensor, b: torch.Tensor, bytes_apart: int) -> bool:
    """By torch's own test, which tells the column blocks of a matrix apart."""
    if a.itemsize != b.itemsize or bytes_apart % a.itemsize:
        return True
    if _storage(a) is not _storage(b):  # The test reads only layouts.
        memory = torch.empty(0, device="meta")
        a, b = (
            memory.as_strided(x.shape, x.stride(), offset)
            for x, offset in ((a, 0), (b, bytes_apart // a.itemsize))
        )
    return bool(speed.overlapping([a, b], False))
