"""Remembers that AOTAutograd sent a graph back to Dynamo, which it finds out only by tracing it.

It does so where a float that Dynamo made a variable must be a constant after all, as is usual
under `dynamic=True`. Making one a constant is always right.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...compat.speed import ConstantFloats, RestartForFloats
from ...runtime import cache


@contextlib.contextmanager
def remembered(key: str) -> Iterator[None]:
    name = f"{key}.floats"
    if floats := set((cache.read_text(name) or "").split()) - ConstantFloats.force_specializations:
        for each in floats:
            ConstantFloats.specialize(each)
        raise RestartForFloats
    try:
        yield
    except RestartForFloats:
        cache.write_text(name, " ".join(sorted(ConstantFloats.force_specializations)))
        raise
