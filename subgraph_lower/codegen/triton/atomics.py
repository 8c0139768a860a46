"""Prints a scatter that adds. Its terms may collide, in one program or across programs."""

from __future__ import annotations

from ...ir import Leaf, Replay
from .body import BodyPrinter


def add_atomically(ops: BodyPrinter, leaf: Leaf, replay: Replay) -> None:
    """Takes the target for zeros, and adds what the loop would store."""
    loop, target = leaf.loop, leaf.loop.writes[0]
    axes = frozenset(level.variable for level in leaf.path).intersection(ops.lanes)
    for number, instruction in loop.body.numbered():
        if instruction.op == "store":
            # Every lane adds, even along an axis that neither the place nor the term follows.
            term = replay.values[instruction.args[0]]
            ops.function.pointer(target, is_written=True)
            place = ops.address(*replay.element(instruction.attrs[0]), axes)
            arguments = place, term.text, ops.live(axes) or "None", 'sem="relaxed"'
            ops.out.line(f"tl.atomic_add({', '.join(arguments)})")
        elif instruction.op == "load" and instruction.attrs[0].buffer == target:
            replay.values[number] = ops.constant(0, target.dtype)
        else:
            replay.run(number)
