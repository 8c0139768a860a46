"""What surrounds the trips of any loop: its first and last state, and its random words."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..index import ZERO, Expr, Min, as_expr, ceil_div, estimate, expand, simplify
from ..ir import Element, Level, View, leaves
from .generator import Generator, borrowed, extended, settled, shortened
from .graph import GraphLowering
from .nodes import Unsupported, example
from .reasons import require_supported
from .registry import DRAWS
from .site import Site
from .sizes import Unbound
from .trip import Trip

ENDLESS = as_expr(2**62)  # the length of a loop that only its condition ends
_BATCH_WORDS = 1 << 15  # they stay in the second cache, and are worth waking a thread for
_OPEN_BATCH_WORDS = 1 << 12  # the same for a loop that may end at any trip, and waste them


class Span(NamedTuple):
    """`count` trips from `first`, which are never more than `most`."""

    first: Expr
    count: Expr
    most: Expr


Run = Callable[[Trip, list[View], Span], Trip]


def in_kernel(
    graph: GraphLowering, node: fx.Node, rule: Callable[..., None], args: Sequence[Any]
) -> Any:
    """Runs the rule of an operator with subgraphs, with a generator if those draw."""
    require_supported(example(node.args), node.meta["val"], graph.options)
    is_empty = lambda result: statically_known_true(result.numel() == 0)
    if draws(args) and all(map(is_empty, leaves(node.meta["val"]))):
        raise Unsupported("its step draws random numbers, but gives no result")

    def with_generator(site: Site) -> None:
        needs_one = draws(args) and site.program.generator is None
        with borrowed(site) if needs_one else contextlib.nullcontext():
            rule(site, *args)

    return graph.at_site(node, with_generator)


def draws(args: Any) -> bool:
    """Whether a subgraph among these draws random numbers, at any depth."""
    modules = [each for each in leaves(args) if isinstance(each, fx.GraphModule)]
    nodes = (node for module in modules for node in module.graph.nodes)
    return any(node.target in DRAWS or draws(_subgraphs(node)) for node in nodes)


def _subgraphs(node: fx.Node) -> list[Any]:
    names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
    return [getattr(node.graph.owning_module, name, None) for name in names]


def _most_words(site: Site, modules: Sequence[Any]) -> Expr | None:
    """For one run of each subgraph. None if they hold a loop that draws."""
    total = ZERO
    for node in (node for module in modules for node in module.graph.nodes):
        if node.target in DRAWS:
            try:
                total += DRAWS[node.target].most_words(node, site.program.sizes)
            except Unbound:
                return None
        elif draws(inner := _subgraphs(node)):
            is_branch = node.target is torch.ops.higher_order.cond
            if not is_branch or (more := _most_words(site, inner)) is None:
                return None
            total += more
    return expand(total)


def with_state(
    site: Site,
    modules: Sequence[fx.GraphModule],
    first: Sequence[View],
    lasts: Sequence[View],
    run: Run,
    length: Expr,
    multiple: int = 1,
    has_flag: bool = False,
) -> None:
    """Adds a loop. `run(whole, states, span)` gives the trip that takes `states` through a span.

    A loop that draws is cut into batches of a `multiple` of trips, whose words are made together.
    If it `has_flag`, it ends when its last state is false.
    """
    everything = Span(ZERO, length, length)
    if not draws(modules):
        _held(site, None, first, lasts, run, everything)
        return
    words = _most_words(site, modules)

    def in_batches(whole: Trip, states: list[View], _: Span) -> Trip:
        assert words is not None
        each = max(estimate(words, site.program.sizes.hints), 1) * multiple
        trips = max((_OPEN_BATCH_WORDS if has_flag else _BATCH_WORDS) // each, 1) * multiple
        if length.is_Integer:
            trips = min(trips, max(-(-int(length) // multiple), 1) * multiple)
        level = site.sequential(simplify(ceil_div(length, trips)))
        batch = whole.inner(until_false(level, states[-1]) if has_flag else level)
        begin, most = level.variable * trips, as_expr(trips)
        span = Span(begin, most if length == ENDLESS else simplify(Min(most, length - begin)), most)
        with batch.collecting():
            assert batch.generator is not None
            ample = extended(site, batch.generator, span.count * words, most * words)
            following = [site.temporary(x.sizes, x.dtype, "next") for x in states]
            after = _held(site, ample, states, following, run, span)
            batch.generator = after and shortened(site, after)
        batch.carry(states, following)
        return batch

    trips = run if words is None else in_batches
    site.program.generator = _held(site, site.program.generator, first, lasts, trips, everything)


def until_false(level: Level, flag: View) -> Level:
    return level.but(condition=Element(flag.buffer, ZERO))


def _held(
    site: Site,
    generator: Generator | None,
    first: Sequence[View],
    lasts: Sequence[View],
    run: Run,
    span: Span,
) -> Generator | None:
    """Keeps the state in locals while the trips run, and gives the generator after them."""
    whole = Trip(site)
    states = whole.states(first)
    generator = generator and settled(site, generator)
    parts = whole.states(generator.parts) if generator else []
    whole.generator = generator and generator.holding(parts)
    whole.children.append(run(whole, states, span).nest())
    after = [site.temporary(each.sizes, each.dtype, "twister") for each in parts]
    whole.copy([*lasts, *after], [*states[: len(lasts)], *parts])
    site.steps.append(whole.nest())
    return generator and generator.holding(after)
