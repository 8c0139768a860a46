"""Which binary of a launch suits a call's sizes, worked out by generated Python, not by sympy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from ...index import Expr, spell
from ...launches import Launch, Script

_NARROW_REACH = 2**31 - 2**24  # the lanes of a last tile pass the end
_ROUND = 16  # Triton's widest loads need addresses, strides and bounds that this divides


class Variant(NamedTuple):
    """What a binary assumes about its arguments."""

    is_wide: bool
    multiples: tuple[bool, ...]  # for each buffer's address and each size: is it one of 16?


def variant_for(launch: Launch, addresses: Sequence[int], sizes: Mapping[str, int]) -> Variant:
    symbols = tuple(map(sympy.Symbol, sizes))
    is_wide, is_round = _function(_questions(launch), symbols)(*sizes.values())
    return _variant(launch, is_wide, [address % _ROUND == 0 for address in addresses], is_round)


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
    promised = _row_sizes(launch) if is_round else ()
    return Variant(bool(is_wide), (*aligned, *(size in promised for size in launch.sizes)))


def _questions(launch: Launch) -> tuple[str, str]:
    """Python that says whether indices need 64 bits, and whether all row sizes are round."""
    is_wide = [f"abs({_spelt(each)}) >= {_NARROW_REACH}" for each in launch.reach]
    is_round = [f"{size} % {_ROUND} == 0" for size in _row_sizes(launch)]
    return " or ".join(is_wide) or "False", " and ".join(is_round) or "True"


def _row_sizes(launch: Launch) -> list[sympy.Symbol]:
    """The sizes that decide whether rows start and end at round places, and so the width of loads.

    They are promised to be round all together or not at all, and other sizes never are. So a
    sequence of any length over rows of 768 has one binary.
    """
    found: set[sympy.Symbol] = set()

    def require_round(expr: Expr) -> None:
        for coefficient, rest in (term.as_coeff_Mul() for term in sympy.Add.make_args(expr)):
            if coefficient % _ROUND and found.isdisjoint(sympy.Mul.make_args(rest)):
                found.update(rest.free_symbols)

    dims = [dim for buffer in launch.buffers for dim in zip(buffer.sizes, buffer.strides)]
    for size in [size for size, stride in dims if stride == 1] + [stride for _, stride in dims]:
        require_round(size)
    return [size for size in launch.sizes if size in found]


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
