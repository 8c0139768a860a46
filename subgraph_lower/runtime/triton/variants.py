"""Which binary of a launch suits a call's sizes, worked out by generated Python, not by sympy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from ...index import Expr, spell
from ...launches import ROUND, Launch, Script

_NARROW_REACH = 2**31 - 2**24  # the lanes of a last tile pass the end


class Variant(NamedTuple):
    """What a binary assumes about its arguments."""

    is_wide: bool
    multiples: tuple[bool, ...]  # for each buffer's address and each size: is it one of 16?


def variant_for(launch: Launch, addresses: Sequence[int], sizes: Mapping[str, int]) -> Variant:
    symbols = tuple(map(sympy.Symbol, sizes))
    is_wide, is_round = _function(_questions(launch), symbols)(*sizes.values())
    return _variant(launch, is_wide, [address % ROUND == 0 for address in addresses], is_round)


def usual_variants(launch: Launch) -> set[Variant]:
    """All that aligned tensors of under 2^31 elements can need: one, or two with symbolic sizes."""
    constant = [each for each in map(sympy.sympify, launch.reach) if each.is_Integer]
    is_wide = any(abs(each) >= _NARROW_REACH for each in constant)
    aligned = [True] * len(launch.buffers)
    return {_variant(launch, is_wide, aligned, is_round) for is_round in (False, True)}


def case_of(script: Script) -> Callable[..., tuple[Any, ...]]:
    """A function of the script's sizes. Where it agrees, the same binaries are launched."""
    questions = []
    for launch in script.launches:
        # A grid that is empty in one configuration is so in all.
        bound = ", ".join(f"{name}={n}" for name, n in launch.configs[0].constants.items())
        questions += [f"(lambda {bound}: {_spelt(launch.programs)} > 0)()", *_questions(launch)]
    return _function(tuple(questions), script.sizes)


@functools.lru_cache(maxsize=1 << 12)
def formulas(
    exprs: tuple[Expr, ...],
    sizes: tuple[sympy.Symbol, ...],
    constants: tuple[tuple[str, int], ...] = (),
) -> Callable[..., tuple[int, ...]]:
    """A function from the values of `sizes` to those of `exprs`."""
    return _function(tuple(map(_spelt, exprs)), sizes, constants)


def _variant(launch: Launch, is_wide: Any, aligned: list[bool], is_round: Any) -> Variant:
    promised = (is_round and launch.row_sizes) or ()
    return Variant(bool(is_wide), (*aligned, *(size in promised for size in launch.sizes)))


def _questions(launch: Launch) -> tuple[str, str]:
    """Python that says whether indices need 64 bits, and whether all row sizes are round."""
    is_wide = [f"abs({_spelt(each)}) >= {_NARROW_REACH}" for each in launch.reach]
    is_round = [f"{size} % {ROUND} == 0" for size in launch.row_sizes or ()]
    return " or ".join(is_wide) or "False", " and ".join(is_round) or "True"


def _spelt(expr: Expr | int) -> str:
    return spell(sympy.sympify(expr))


@functools.lru_cache(maxsize=1 << 12)
def _function(
    texts: tuple[str, ...],
    sizes: tuple[sympy.Symbol, ...],
    constants: tuple[tuple[str, int], ...] = (),
) -> Callable[..., tuple[Any, ...]]:
    lines = [f"def values({', '.join(size.name for size in sizes)}):"]
    for n, text in enumerate(texts):
        # Only a loop with no iterations divides by zero.
        lines += [f" try: _{n} = {text}", f" except ZeroDivisionError: _{n} = 0"]
    lines.append(f" return ({''.join(f'_{n}, ' for n in range(len(texts)))})")
    namespace: dict[str, Any] = dict(constants)
    exec("\n".join(lines), namespace)
    function: Callable[..., tuple[Any, ...]] = namespace["values"]
    return function
