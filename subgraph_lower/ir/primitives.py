"""The scalar primitives: for each, its arity, the dtypes it takes, and its meaning in torch.

All operands of a primitive share one dtype, but for the condition of `where`. Integers wrap,
NaN propagates as in eager, and no primitive can fail: a zero divisor gives some value, and the
rule that divides adds a `check`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

BOOLS = frozenset({torch.bool})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
FLOATS = frozenset({torch.float32, torch.float64})
NUMBERS = INTEGERS | FLOATS
BITS = BOOLS | INTEGERS
ANY = BOOLS | NUMBERS


class Primitive(NamedTuple):
    arity: int
    dtypes: frozenset[torch.dtype]
    meaning: Callable[..., torch.Tensor]
    cost: int = 1  # roughly, in vector instructions
    compares: bool = False  # the result is bool


def _total_division(mode: str) -> Callable[..., torch.Tensor]:
    def divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        negates = (b == -1) & b.dtype.is_signed  # the lowest integer over -1 would trap
        safe = torch.where((b == 0) | negates, torch.ones_like(b), b)
        return torch.where(negates, -a, torch.div(a, safe, rounding_mode=mode))

    return divide


def _polygamma(n: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.polygamma(int(n.flatten()[0]), x)


def _named(module: object, names: str, arity: int, cost: int) -> dict[str, Primitive]:
    return {name: Primitive(arity, FLOATS, getattr(module, name), cost) for name in names.split()}


_POLYNOMIALS = " ".join(
    [f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"]
    + ["hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"]
)

BASIC = {
    "add": Primitive(2, NUMBERS, torch.add),
    "sub": Primitive(2, NUMBERS, torch.sub),
    "mul": Primitive(2, NUMBERS, torch.mul),
    "neg": Primitive(1, NUMBERS, torch.neg),
    "abs": Primitive(1, NUMBERS, torch.abs),
    "div": Primitive(2, FLOATS, torch.div, 6),
    "fma": Primitive(3, FLOATS, lambda a, b, c: a * b + c),  # may round once or twice
    "truncdiv": Primitive(2, INTEGERS, _total_division("trunc"), 30),
    "floordiv": Primitive(2, INTEGERS, _total_division("floor"), 30),
    "maximum": Primitive(2, ANY, torch.maximum, 2),
    "minimum": Primitive(2, ANY, torch.minimum, 2),
    "where": Primitive(3, ANY, torch.where),
    "and_": Primitive(2, BITS, torch.bitwise_and),
    "or_": Primitive(2, BITS, torch.bitwise_or),
    "xor": Primitive(2, BITS, torch.bitwise_xor),
    "not_": Primitive(1, BITS, torch.bitwise_not),
    "shl": Primitive(2, INTEGERS, torch.bitwise_left_shift, 2),
    "shr": Primitive(2, INTEGERS, torch.bitwise_right_shift, 2),
    "sqrt": Primitive(1, FLOATS, torch.sqrt, 8),
    "copysign": Primitive(2, FLOATS, torch.copysign, 2),
    **_named(torch, "floor ceil trunc round", 1, 1),
    **{
        name: Primitive(2, ANY, getattr(torch, name), compares=True)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
}
ELEMENTARY = {
    **_named(torch, "exp exp2 expm1 log log2 log10 log1p tanh erf erfc", 1, 18),
    **_named(torch, "sin cos tan asin acos atan sinh cosh asinh acosh atanh", 1, 30),
    **_named(torch, "atan2 pow fmod hypot nextafter", 2, 50),
    # Promises that the operand is not positive; results too small to be normal may be zero.
    "exp_nonpositive": Primitive(1, FLOATS, torch.exp, 14),
}
SPECIAL = {
    **_named(torch, "erfinv lgamma digamma", 1, 100),
    **_named(torch, "igamma igammac", 2, 400),
    **_named(torch.special, "erfcx ndtri log_ndtr i0 i0e i1 i1e airy_ai", 1, 100),
    **_named(torch.special, "bessel_j0 bessel_j1 bessel_y0 bessel_y1", 1, 200),
    **_named(torch.special, "modified_bessel_k0 modified_bessel_k1", 1, 200),
    **_named(torch.special, "scaled_modified_bessel_k0 scaled_modified_bessel_k1", 1, 200),
    **_named(torch.special, f"zeta {_POLYNOMIALS}", 2, 400),
    "polygamma": Primitive(2, FLOATS, _polygamma, 400),  # the order is a constant
    "gcd": Primitive(2, INTEGERS, torch.gcd, 200),
}
PRIMITIVES = BASIC | ELEMENTARY | SPECIAL


def result_dtype(op: str, operands: list[torch.dtype]) -> torch.dtype:
    """Raises TypeError unless the primitive takes these operands."""
    primitive = PRIMITIVES[op]
    alike = operands[1:] if op == "where" else operands
    if (
        len(operands) != primitive.arity
        or len(set(alike)) != 1
        or alike[0] not in primitive.dtypes
        or (op == "where" and operands[0] != torch.bool)
    ):
        raise TypeError(f"{op} does not take ({', '.join(map(str, operands))})")
    return torch.bool if primitive.compares else alike[0]
