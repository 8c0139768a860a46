"""Lets a large result take the memory of an operand that its nest reads for the last time."""

from __future__ import annotations

import dataclasses

from ..ir import Buffer, Nest, Program
from .handover import is_made_here
from .rename import renamed, renamed_views
from .update import can_share_memory

_WORTHWHILE_BYTES = 8 << 20  # smaller buffers add little to the peak


def reuse_operands(program: Program) -> Program:
    users = program.users()
    unavailable = {*program.inputs, *program.constants, *program.kept_buffers, *program.frozen}
    renames: dict[Buffer, Buffer] = {}
    for nest in program.steps:
        for new in nest.writes if isinstance(nest, Nest) else ():
            is_large = program.estimate(new.numel) * new.dtype.itemsize >= _WORTHWHILE_BYTES
            if not is_large or users[new][0] is not nest or new in program.inputs:
                continue
            for old in nest.reads:
                maker, last = users[old][0], users[old][-1]
                is_ours = maker is not nest and is_made_here(maker, old)
                if (
                    is_ours
                    and last is nest
                    and old not in unavailable
                    and old.is_laid_out_like(new)
                    and can_share_memory(old, new, users[old][:-1] + users[new])
                ):
                    renames[new] = renames.get(old, old)
                    unavailable.add(old)
                    break
    steps = (renamed(step, renames) for step in program.steps)
    outputs = renamed_views(program.outputs, renames)
    return dataclasses.replace(program, steps=tuple(filter(None, steps)), outputs=outputs)
