"""Hands a large state's memory on to the next trip, in place of the copies that end a trip."""

from __future__ import annotations

from collections.abc import Collection

from ...index import expand
from ...ir import Buffer, Carry, Loop, Nest
from ..context import Context

_LEAST_BYTES = 2048  # A smaller copy costs little, and lets the compiler keep to registers.


def with_carries(context: Context, nest: Nest, states: Collection[Buffer]) -> Nest:
    """The carries take their values all at once, and no two take the same."""
    children, local = list(nest.children), list(nest.locals)
    sources: dict[Buffer, Buffer] = {}
    while isinstance(last := children[-1], Nest) and not last.is_sequential:
        *stages, final = last.stages
        if not (copy := _whole_copy(context, final)) or not (stages or children[1:]):
            break
        target, source = copy
        # From the last copy back: those after this one saw `target` as it leaves it.
        earlier = {a: source if b == target else b for a, b in sources.items()} | {target: source}
        # What no trip reads, such as the result of a branch, has had no first value.
        is_state = target in states and target in nest.reads and target not in sources
        is_free = source in (*local, *last.locals, *earlier)  # nothing needs it after the trip
        if not (is_state and is_free and len(set(earlier.values())) == len(earlier)):
            break
        sources = earlier
        local += [source] * (source in last.locals)
        others = [buffer for buffer in last.locals if buffer != source]
        children[-1:] = [Nest.of(last.shared, stages, others)] if stages else []
    carries = tuple(Carry(*pair) for pair in sources.items())
    return nest.but(children=tuple(children), locals=tuple(local), carries=carries)


def _whole_copy(context: Context, loop: Loop) -> tuple[Buffer, Buffer] | None:
    if [each.op for each in loop.body.instructions] != ["load", "store"]:
        return None
    (source, read), (target, written) = *loop.body.reads, *loop.body.writes
    is_whole = read == written and expand(loop.iterations) == expand(target.span) == expand(
        source.span
    )
    is_large = context.estimate(target.span) * target.dtype.itemsize >= _LEAST_BYTES
    return (target, source) if is_whole and is_large and source.dtype == target.dtype else None
