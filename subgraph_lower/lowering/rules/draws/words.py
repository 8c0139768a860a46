"""What all draws share: how they are registered, and which words each element takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ....index import ZERO, Expr, Max, estimate, expand, simplify
from ....ir import FoldingTracer, Value, View, leaves
from ....twister import draws_as_known
from ...generator import Generator, extended, shortened, tempered
from ...nodes import Unsupported, example
from ...registry import DRAWS, Draw
from ...site import Position, Site
from ...sizes import Sizes

Rule = Callable[..., Generator]
Words = Callable[[int], Value]  # the raw words of one number


def draw(*operators: Any, words: int = 2, extra: int = 0) -> Callable[[Rule], Rule]:
    """Registers `rule(site, generator, ...)`, which gives the generator after its draw.

    It uses at most two words for each element, and `extra`. Contiguous float32 uses `words`.
    """

    def register(rule: Rule) -> Rule:
        def most_words(node: fx.Node, sizes: Sizes) -> Expr:
            tensors = [x for x in leaves(example((node, node.args))) if isinstance(x, torch.Tensor)]
            count = functools.reduce(Max, (sizes(each.numel()) for each in tensors))
            is_narrow = all(x.dtype.itemsize <= 4 and x.is_contiguous() for x in tensors)
            return simplify(count * (words if is_narrow else 2) + extra)

        def lower(site: Site, *args: Any, generator: Any = None, **kwargs: Any) -> None:
            if generator is not None:
                raise Unsupported("it draws from a generator of its own")
            if not draws_as_known(site.result.dtype):
                raise Unsupported("this build of torch draws it in a way of its own")
            own = site.program.generator
            assert own is not None
            if own.is_ample:
                site.program.generator = rule(site, own, *args, **kwargs)
            else:
                ample = extended(site, own, most_words(site.node, site.program.sizes))
                site.program.generator = shortened(site, rule(site, ample, *args, **kwargs))

        DRAWS.update(dict.fromkeys(operators, Draw(lower, most_words)))
        return rule

    return register


def require_numbers(*values: Any) -> None:
    if not all(isinstance(each, (int, float)) for each in values):
        raise Unsupported("a parameter of its distribution is not a constant")


def words_from(ops: FoldingTracer, generator: Generator, first: Expr) -> Words:
    return lambda number: generator.raw(ops, first + number)


def width_of(dtype: torch.dtype) -> int:
    """The words of one uniform number."""
    return 2 if dtype == torch.float64 else 1


def fraction(ops: FoldingTracer, words: Words, dtype: torch.dtype = torch.float64) -> Value:
    """In [0, 1), from the low 24 bits of a word or the low 53 of two."""
    high = tempered(ops, words(0))
    if dtype != torch.float64:
        return ops.cast(high & 0xFFFFFF, torch.float32) * 2.0**-24
    low = ops.cast(tempered(ops, words(1)) ^ 0x80000000, dtype) + 2.0**31
    return ops.cast(high & 0x1FFFFF, dtype) * 2.0**-21 + low * 2.0**-53


def place_of(site: Site, view: View, at: Position) -> Expr:
    """How many elements draw before this one."""
    if expand(view.buffer.span - view.numel) == 0:
        return view.at(at).offset
    place = ZERO  # There are gaps, as in a slice that is filled in place.
    hints = site.program.sizes.hints
    for dim in sorted(range(view.rank), key=lambda d: -estimate(view.strides[d], hints)):
        place = place * view.sizes[dim] + at[dim]
    return expand(place)


def fill(
    site: Site,
    generator: Generator,
    width: int,
    formula: Callable[[FoldingTracer, Words, Position], Value],
    target: View | None = None,
) -> Generator:
    """Fills the result with a formula of `width` words for each element."""
    view = target or site.result
    words = lambda ops, at: words_from(ops, generator, width * place_of(site, view, at))
    site.define(view, lambda ops, at: formula(ops, words(ops, at), at))
    return generator.after(width * view.numel)
