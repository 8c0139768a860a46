"""How each kernel's loops run, and which other ways the cost model ranked lower."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from .. import ir
from ..ir.tree import Choice
from ..lowering.nodes import operator_name
from ..lowering.rules.products import PRODUCTS
from ..pipeline import CompiledGraph
from .kernels import kernels_of, launches
from .text import table

_SHOWN = 6  # candidates of each nest


def explain_schedules(compiled: CompiledGraph) -> str:
    """Each kernel once: its loop tree, and under it the candidates of each nest."""
    steps = {step.name: step for step, _ in launches(compiled)}
    sections = []
    for name, kernel in {each.name: each for each in kernels_of(compiled)}.items():
        parts, nests = [kernel.plan], _nests(steps[name])
        for number, nest in enumerate(nests, 1):
            header = "candidates" + f" for nest {number}" * (len(nests) > 1), "cycles", ""
            rows = [
                (each.name, f"{each.cost:,.0f}", _verdict(each, nest.choices[0]))
                for each in nest.choices[:_SHOWN]
            ]
            parts += [table(header, rows, right=(1,))] if rows else []
        sections.append(f"{name}\n" + textwrap.indent("\n\n".join(parts), "  "))
    return "\n\n".join(sections)


def own_products(compiled: CompiledGraph) -> Iterator[tuple[ir.Origin, str, str]]:
    """Each product or convolution that a kernel computes, with the kernel, and how it runs."""
    operators = set(map(operator_name, PRODUCTS))
    for step, _ in launches(compiled):
        found = {}
        # A product may also have nests that pack its operands, which cost less.
        for nest in sorted(_nests(step), key=lambda x: x.choices[0].cost if x.choices else 0):
            found.update({x: _why(nest.choices) for x in nest.origins if x.operator in operators})
        yield from ((origin, step.name, why) for origin, why in found.items())


def _nests(step: object) -> tuple[ir.Nest, ...]:
    return step.nests if isinstance(step, ir.KernelStep) else ()


def _verdict(choice: Choice, chosen: Choice) -> str:
    return (
        "chosen" if choice is chosen else f"{choice.cost / max(chosen.cost, 1):.2f} times as long"
    )


def _why(choices: tuple[Choice, ...]) -> str:
    if len(choices) < 2:
        return choices[0].name if choices else "a fused sum"
    chosen, second = choices[:2]
    return f"{chosen.name}; the next best ({second.name}) takes about {_verdict(second, chosen)}"
