"""Kernels that run without the host in between, and the workspace that holds their temporaries."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..index import ZERO, Expr, FloorDiv, Max, expand, is_nonnegative
from .buffer import Buffer
from .tree import KernelStep

ALIGNMENT = 64  # bytes: a cache line, and the widest register


class KernelRun(NamedTuple):
    """Neighbouring steps that are one native call, and their workspace.

    A temporary has `room_for` bytes from its offset on, and starts at `aligned(offset)`. The
    workspace has `aligned(nbytes)`. Until they are rounded, both are polynomials of the sizes,
    which can be compared.
    """

    steps: range
    offsets: Mapping[Buffer, Expr]
    nbytes: Expr


def room_for(buffer: Buffer) -> Expr:
    nbytes = expand(buffer.span * buffer.dtype.itemsize)
    if _is_aligned(nbytes) or nbytes.is_Integer:
        nbytes = aligned(nbytes)
    else:
        nbytes += ALIGNMENT
    return nbytes if is_nonnegative(nbytes) else Max(ZERO, nbytes)


def aligned(offset: Expr) -> Expr:
    if _is_aligned(offset):
        return offset
    if offset.is_Integer:
        return offset + -offset % ALIGNMENT
    return ALIGNMENT * FloorDiv(offset + ALIGNMENT - 1, ALIGNMENT)


def _is_aligned(offset: Expr) -> bool:
    return all(factor % ALIGNMENT == 0 for factor in offset.as_coefficients_dict().values())


def lifetimes(steps: Iterable[Any]) -> dict[Buffer, range]:
    """Counted in the parts that run one after another: nests, teams of nests, and other steps."""
    parts = (p for s in steps for p in (s.tree.children if isinstance(s, KernelStep) else [s]))
    found: dict[Buffer, range] = {}
    for moment, part in enumerate(parts):
        for buffer in part.reads + part.writes:
            found[buffer] = range(found[buffer].start if buffer in found else moment, moment + 1)
    return found
