"""Every ATen overload of the installed torch, and what this backend does with it."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..compat.operators import DispatchKey, registered_names
from ..frontend.decompositions.eager_strides import stride_corrections
from ..frontend.decompositions.table import decompositions
from ..ir import unique
from ..ir.dtypes import dtype_name
from ..lowering.nodes import aten, is_view, mutates
from ..lowering.reasons import missing_rule
from ..lowering.registry import DRAWS, LOOPS, POINTWISE
from ..lowering.rules.products import PRODUCTS
from ..targets import TARGETS
from .probe import fused_dtypes

SCHEMA = Path(__file__).with_name("ops.schema.json")
_SCHEMA_VERSION = 1
_STATUSES = {
    **dict.fromkeys(("pointwise", "loops", "view"), "fused"),
    **dict.fromkeys(("decomposition", "composite", "functionalized"), "decomposed"),
    **dict.fromkeys(("library", "bookkeeping", "no rule"), "called"),
}
_INTRODUCTION = """\
# Operators

Every operator runs: what is not fused into a kernel is called in ATen. This page counts the {count}
ATen overloads of torch {version}, and holds for both targets. A rule may still leave one call to
ATen, for complex or sparse tensors for example, and [`explain()`](inspecting.md) then says why.

```sh
python -m subgraph_lower ops softmax                         # with signatures and dtypes
python -m subgraph_lower ops --json                          # follows `ops --schema`
python -m subgraph_lower ops --markdown > docs/operators.md  # makes this page
```
"""


def catalogue(containing: str = "") -> dict[str, Any]:
    """What `ops.schema.json` describes."""
    # A correction of its strides does not split a random operator.
    draws = stride_corrections().keys() & DRAWS
    decomposed = {op: how for op, how in decompositions().items() if op not in draws}
    operators = [_entry(op, decomposed) for op in _overloads() if containing in str(op)]
    return {
        "schema_version": _SCHEMA_VERSION,
        "torch": str(torch.__version__),
        "targets": list(TARGETS),
        "operators": operators,
    }


def _overloads() -> Iterator[Any]:
    for qualified in sorted(registered_names()):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, name), overload or "default")


def _entry(op: Any, decomposed: dict[Any, Any]) -> dict[str, Any]:
    kind, reason = _classify(op, decomposed)
    dtypes = fused_dtypes(op) if kind in ("pointwise", "loops") else None
    if (dtypes == [] or op in PRODUCTS) and (why := missing_rule(op)) and why.expected:
        kind, reason = "library", f"{why.reason} (special cases are fused)"
    return {
        "name": str(op),
        "signature": str(op._schema),
        "kind": kind,
        "reason": reason,
        "dtypes": list(map(dtype_name, dtypes)) if dtypes else None,
        # Rules are written once, over primitives that every back end has.
        "targets": dict.fromkeys(TARGETS, _STATUSES[kind]),
    }


def _classify(op: Any, decomposed: dict[Any, Any]) -> tuple[str, str | None]:
    """In the order in which tracing and lowering meet the operator."""
    if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd) and not (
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


def coverage_page(listing: dict[str, Any]) -> str:
    """The manual's page on operators."""
    operators = listing["operators"]
    counts = collections.Counter(op["kind"] for op in operators)
    schema = json.loads(SCHEMA.read_text(encoding="utf-8"))
    lines = [_INTRODUCTION.format(version=listing["torch"].partition("+")[0], count=len(operators))]
    lines += ["| Status | Kind | Overloads | Meaning |", "|---|---|--:|---|"]
    for each in schema["$defs"]["operator"]["properties"]["kind"]["oneOf"]:
        kind = each["const"]
        lines.append(f"| {_STATUSES[kind]} | {kind} | {counts[kind]} | {each['description']} |")
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for op in operators:
        groups[op["reason"] or op["kind"]].append(op["name"].split(".")[1])
    named = lambda group: " ".join(f"`{name}`" for name in unique(groups[group]))
    lines += ["", "## Fused or decomposed", "", "| Kind | Operators |", "|---|---|"]
    lines += [f"| {kind} | {named(kind)} |" for kind in ("pointwise", "loops", "decomposition")]
    reasons = sorted({op["reason"] for op in operators if op["kind"] == "library"})
    lines += ["", "## Left to ATen on purpose", "", "| Why | Operators |", "|---|---|"]
    return "\n".join(lines + [f"| {reason} | {named(reason)} |" for reason in reasons])
