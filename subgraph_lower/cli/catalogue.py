"""Every ATen overload of the installed torch, and what this backend does with it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..ir import unique
from ..ir.dtypes import dtype_name
from ..lower import decompositions
from ..lower.nodes import aten, is_view, mutates
from ..lower.reasons import missing_rule
from ..lower.registry import LOOPS, POINTWISE
from ..targets import TARGETS
from .probe import fused_dtypes

SCHEMA = Path(__file__).with_name("ops.schema.json")
_SCHEMA_VERSION = 1
_STATUSES = {
    **dict.fromkeys(("pointwise", "loops", "view"), "fused"),
    **dict.fromkeys(("decomposition", "composite", "functionalized"), "decomposed"),
    **dict.fromkeys(("library", "bookkeeping", "no rule"), "called"),
}


def catalogue(containing: str = "") -> dict[str, Any]:
    """What `ops.schema.json` describes."""
    decomposed = decompositions()
    operators = [_entry(op, decomposed) for op in _overloads() if containing in str(op)]
    return {
        "schema_version": _SCHEMA_VERSION,
        "torch": str(torch.__version__),
        "targets": list(TARGETS),
        "operators": operators,
    }


def _overloads() -> Iterator[Any]:
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, name), overload or "default")


def _entry(op: Any, decomposed: dict[Any, Any]) -> dict[str, Any]:
    kind, reason = _classify(op, decomposed)
    dtypes = fused_dtypes(op) if kind in ("pointwise", "loops") else None
    return {
        "name": str(op),
        "signature": str(op._schema),
        "kind": kind,
        "reason": reason,
        "dtypes": dtypes and list(map(dtype_name, dtypes)),
        # Rules are written once, over primitives that every back end has.
        "targets": dict.fromkeys(TARGETS, _STATUSES[kind]),
    }


def _classify(op: Any, decomposed: dict[Any, Any]) -> tuple[str, str | None]:
    """In the order in which tracing and lowering meet the operator."""
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd) and not (
        op in POINTWISE or op in LOOPS
    ):
        return "composite", None
    if mutates(op):
        return "functionalized", None
    if op in POINTWISE or op in LOOPS:
        return "pointwise" if op in POINTWISE else "loops", None
    if op in decomposed:
        return "decomposition", None
    if is_view(op):
        return "view", None
    why = missing_rule(op)
    if why is None:
        return "bookkeeping", None
    return "library" if why.expected else "no rule", why.reason


def coverage_tables(listing: dict[str, Any]) -> str:
    """The part of the manual that is made from a catalogue."""
    operators = listing["operators"]
    counts = collections.Counter(op["kind"] for op in operators)
    lines = [f"Torch {listing['torch'].partition('+')[0]} has {len(operators)} ATen overloads.", ""]
    lines += ["| Status | Kind | Overloads |", "|---|---|--:|"]
    lines += [f"| {status} | {kind} | {counts[kind]} |" for kind, status in _STATUSES.items()]
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for op in operators:
        groups[op["reason"] or op["kind"]].append(op["name"].split(".")[1])
    named = lambda group: " ".join(f"`{name}`" for name in unique(groups[group]))
    lines += ["", "| Kind | Operators |", "|---|---|"]
    lines += [f"| {kind} | {named(kind)} |" for kind in ("pointwise", "loops", "decomposition")]
    reasons = sorted({op["reason"] for op in operators if op["kind"] == "library"})
    lines += ["", "| Why it is left to ATen | Operators |", "|---|---|"]
    return "\n".join(lines + [f"| {reason} | {named(reason)} |" for reason in reasons])
