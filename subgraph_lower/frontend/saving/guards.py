"""Chooses which of Dynamo's guards go into a saved program."""

from __future__ import annotations

import enum
import pickle
import re
import types
from collections.abc import Sequence
from typing import Any

from ...compat.tracing import forget_key_orders, guard_attribute_instead, unsavable_guard_types

_PACKAGE = __name__.partition(".")[0]
# What a guard's name holds if it reads the insides of torch, of Python or of this package.
_LIBRARY = re.compile(
    rf"__import__\('torch'\)|G\['(__builtins_dict|(__import_)?(torch|{_PACKAGE})('|_dot_))"
)


def savable_guards(guards: Sequence[Any]) -> list[bool]:
    """A `guard_filter_fn` for `aot_compile` that drops only what torch cannot save.

    Those are the guards on an object's identity, and on the insides of torch and subgraph_lower.
    The loaded program still checks tensors, Python values, globals and the grad mode.
    """
    forget_key_orders(_LIBRARY.search)
    return list(map(_keep, guards))


def _keep(guard: Any) -> bool:
    if _LIBRARY.search(guard.name) or isinstance(guard.value, types.ModuleType):
        return False
    if not _loads(guard.orig_guard.originating_source):
        return False
    if unsavable_guard_types().isdisjoint((guard.guard_type, *guard.derived_guard_types)):
        return True
    # Dynamo knows an enum's member by its identity, but its name says as much.
    is_choice = isinstance(guard.value, enum.Enum) and not guard.name.endswith(
        f".{guard.value.name}"
    )
    if is_choice:
        guard_attribute_instead(guard.orig_guard, "_name_")
    return is_choice


def _loads(source: Any) -> bool:
    """Torch 2.11 cannot load a guard on the default of a function's parameter."""
    try:
        pickle.loads(pickle.dumps(source))
    except (TypeError, AttributeError, pickle.PickleError):
        return False
    return True
