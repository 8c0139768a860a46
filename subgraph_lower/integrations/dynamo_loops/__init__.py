"""Has Dynamo trace the body of a `for` loop once, in place of once for each trip.

The first trip is traced as usual. The second gets an index that has no value, and if it leaves
Python's state as it found it, but for the values of tensors, it stands for all the rest. If not,
Dynamo starts again and unrolls that loop.
"""

from __future__ import annotations

import logging
from typing import Any


def patches() -> list[tuple[Any, str, Any]]:
    """None in a torch that lacks what they need. There, loops are unrolled and rolled up again."""
    try:
        from . import hooks

        return list(hooks.patches())
    except (ImportError, AttributeError) as error:
        logging.getLogger("subgraph_lower").info("loops cannot be traced once: %s", error)
        return []
