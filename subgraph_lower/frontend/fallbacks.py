"""What a graph leaves unfused, and why."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import fx

from ..errors import FallbackError
from ..ir import Call, Origin, unique
from ..lowering.nodes import origin_of
from ..pipeline import CompiledGraph
from .operators.associative_scan.dispatch import FALLBACK_MARK
from .operators.flex_attention import not_compiled


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An operator that runs in ATen, or a subgraph that runs unfused."""

    operator: str  # such as "aten.mm.default" or "associative_scan"
    source: str  # the user's line, as "model.py:12: return x @ w"
    reason: str
    expected: bool  # False where fusion should have happened, which `strict` refuses

    def __str__(self) -> str:
        return f"{self.operator}: {self.reason}" + (f"\n  {self.source}" if self.source else "")


def fallbacks_of(compiled: CompiledGraph) -> tuple[Fallback, ...]:
    calls = [
        Fallback(step.origin.operator, step.origin.source, step.reason, step.expected)
        for step in compiled.program.all_steps()
        if isinstance(step, Call) and step.reason
    ]
    scans: dict[str, Fallback] = {}
    for origin, reason in generic_scan_nodes(compiled.module):
        scans.setdefault(reason, Fallback("associative_scan", origin.source, reason, False))
    reasons = unique(filter(None, map(not_compiled, nodes_of(compiled.module))))
    attentions = [Fallback("flex_attention", "", reason, False) for reason in reasons]
    return (*scans.values(), *attentions, *calls)


def generic_scan_nodes(module: fx.GraphModule) -> Iterator[tuple[Origin, str]]:
    """A scan that could not be fused arrives as ordinary operators, each marked with the reason."""
    for node in nodes_of(module):
        if reason := node.meta.get("custom", {}).get(FALLBACK_MARK):
            yield origin_of(node), reason


def nodes_of(module: fx.GraphModule) -> Iterator[fx.Node]:
    """The nodes of a graph and of all its subgraphs."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            yield from each.graph.nodes


def refuse_unexpected(compiled: CompiledGraph) -> None:
    if refused := unique(str(each) for each in fallbacks_of(compiled) if not each.expected):
        raise FallbackError(
            "strict=True, and subgraph_lower could not fuse:\n"
            + "\n".join(refused)
            + "\nRewrite that code, name the operator in fallback_ops, or turn strict off."
        )
