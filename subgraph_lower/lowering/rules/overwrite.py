"""A write into part of a tensor, as a copy of it and a loop that overwrites that part.

Where nothing reads the original afterwards, a pass drops the copy, so the write costs what it
touches. A write through a view is traced as one into the view, which is then written back into its
base. The two are joined here, or each would cost as much as the view.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...index import ZERO, Expr, expand, product
from ...ir import FoldingTracer, View
from ..builder import Patch, Store
from ..site import Position, Site

_SMALLEST = 2048  # elements, below which a formula that fuses with its neighbours is cheaper
_LONGEST_FUSED_CHAIN = 4  # of writes to a temporary: each adds a test to every element


def overwrite(site: Site, x: View, sizes: Sequence[Expr], store: Store) -> None:
    """The result is `x`, but for what `store(ops, position, tensor)` writes at each position."""
    result = site.result
    site.define(result, lambda ops, at: site.read(ops, x, at if result.rank else [ZERO] * x.rank))
    site.loop(sizes, lambda ops, at: store(ops, at, result), overwrites=True)
    site.program.patches[result.buffer] = Patch(x, result, tuple(sizes), store)
    count_write(site, x)


def count_write(site: Site, x: View) -> None:
    """Notes that the result is the next value of `x`."""
    program, buffer = site.program, site.result.buffer
    program.versions[buffer] = program.versions.get(x.buffer, 0) + 1
    if x.buffer in program.updated:
        program.updated.add(buffer)


def is_better_in_place(site: Site, x: View, touched: Expr) -> bool:
    """Than as a formula for every element, which fuses with what comes before and after."""
    program, whole = site.program, x.numel
    if whole.is_Integer and (whole < _SMALLEST or (touched.is_Integer and 2 * touched > whole)):
        return False
    return x.buffer in program.updated or program.versions.get(x.buffer, 0) >= _LONGEST_FUSED_CHAIN


def write_through(site: Site, x: View, part: View, windows: Sequence[View]) -> bool:
    """If `part` is a window of `x` with a patch, applies just that patch to `x`.

    `windows` are the ways to spell the one window that `part` goes into.
    """
    patch = site.program.patches.get(part.buffer)
    if patch is None or _steps(x, x) != _steps(x, site.result):
        return False
    base, pairing = patch.base, _steps(patch.result, patch.base)
    if part.offset != 0 or not any(
        (base.buffer, expand(base.offset), pairing) == (w.buffer, expand(w.offset), _steps(part, w))
        for w in windows
    ):
        return False

    def store(ops: FoldingTracer, at: Position, target: View) -> None:
        offset = target.offset + base.offset - x.offset
        patch.store(ops, at, View(target.buffer, base.sizes, base.strides, offset))

    if is_joined := is_better_in_place(site, x, product(patch.sizes)):
        overwrite(site, x, patch.sizes, store)
    return is_joined


def _steps(a: View, b: View) -> set[tuple[Expr, Expr, Expr]]:
    """How the elements of two views of one shape pair up, whatever the order and split of dims."""
    steps = {step for step in zip(a.sizes, a.strides, b.strides) if step[0] != 1}
    while True:
        for inner, outer in itertools.permutations(steps, 2):
            if all(expand(inner[0] * inner[k] - outer[k]) == 0 for k in (1, 2)):
                steps = steps - {inner, outer} | {(expand(inner[0] * outer[0]), *inner[1:])}
                break
        else:
            return steps
