"""The operators on complex numbers that have a formula over their parts. Others stay in ATen.

A formula gets the builder and the schema's arguments, with a `Pair` for each complex tensor and a
`Real` for each other one. Like eager, it multiplies by the zero that a real operand is given, so an
infinite part makes its neighbour NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ....ir import leaves
from ....lowering.nodes import aten, by_schema, example
from .parts import Builder, Pair, Real

_DTYPES = torch.complex64, torch.complex128
_SATURATED = 20.0  # beyond which `tanh` is 1


class Formula(NamedTuple):
    apply: Callable[..., Any]
    holds: Callable[[dict[str, Any]], bool]  # for these arguments, by name


FORMULAS: dict[Any, Formula] = {}
PRODUCTS = {
    aten.mm.default,
    aten.bmm.default,
    aten.mv.default,
    aten.dot.default,
    aten.addmm.default,
}


def is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def can_be_split(value: Any) -> bool:
    return value.dtype in _DTYPES and value.layout == torch.strided and not value.is_nested


def has_formula(node: fx.Node) -> bool:
    """Whether it takes or gives complex numbers, and can do so in parts."""
    if node.target not in FORMULAS:
        return False
    result, (args, kwargs) = example(node), example((node.args, node.kwargs))
    tensors = [x for x in leaves((result, args, kwargs)) if isinstance(x, Tensor)]
    return (
        any(map(is_complex, tensors))
        and all(can_be_split(x) for x in tensors if is_complex(x))
        and all(x.device == result.device and x.layout == torch.strided for x in tensors)
        and not kwargs.get("pin_memory")
        and FORMULAS[node.target].holds(by_schema(node.target, args, kwargs))
    )


def formula(names: str, holds: Callable[..., bool] = lambda _: True) -> Callable[..., Any]:
    """Each name is like `add.Tensor`, or like `neg` for the default overload."""

    def register(apply: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            packet, _, overload = name.partition(".")
            FORMULAS[getattr(getattr(aten, packet), overload or "default")] = Formula(apply, holds)
        return apply

    return register


def _is_number(x: Any, *choices: float) -> bool:
    return isinstance(x, (int, float)) and x in choices


@formula("mul.Tensor mul.Scalar")
def multiply(ops: Builder, x: Any, y: Any) -> Pair:
    (a, b), (c, d) = ops.pair(x), ops.pair(y)
    return Pair(a * c - b * d, a * d + b * c)


def _combined(ops: Builder, combine: Any, x: Any, y: Any, alpha: Any) -> Pair:
    (a, b), (c, d) = ops.pair(x), ops.pair(y)
    if not _is_number(alpha, 1):
        c, d = multiply(ops, Pair(c, d), alpha)
    elif isinstance(y, (Pair, Real)):  # Eager multiplies by 1 + 0j all the same.
        c, d = ops.sub(c, d, alpha=0), ops.add(d, c, alpha=0)
    return Pair(combine(a, c), combine(b, d))


@formula("add.Tensor add.Scalar")
def add(ops: Builder, x: Any, y: Any, alpha: Any = 1) -> Pair:
    return _combined(ops, ops.add, x, y, alpha)


@formula("sub.Tensor sub.Scalar")
def subtract(ops: Builder, x: Any, y: Any, alpha: Any = 1) -> Pair:
    return _combined(ops, ops.sub, x, y, alpha)


@formula("div.Tensor div.Scalar true_divide.Tensor")
def divide(ops: Builder, x: Any, y: Any) -> Pair:
    """By Smith's method, in which no square can overflow."""
    a, b = ops.pair(x)
    if not isinstance(y, (Pair, complex)):
        scale = ops.reciprocal(ops.real(y))
        return Pair(ops.add(a, b, alpha=0) * scale, ops.sub(b, a, alpha=0) * scale)
    c, d = ops.pair(y)
    is_wide = ops.abs(c) >= ops.abs(d)
    large, small = ops.where(is_wide, c, d), ops.where(is_wide, d, c)
    ratio = ops.where(ops.eq(large, 0), small, small / large)
    scale = ops.reciprocal(large + small * ratio)
    p, q = ops.where(is_wide, 1, ratio), ops.where(is_wide, ratio, 1)
    return Pair((a * p + b * q) * scale, (b * p - a * q) * scale)


@formula("neg")
def negate(ops: Builder, z: Pair) -> Pair:
    return z.map(ops.neg)


@formula("_conj_physical")
def conjugate(ops: Builder, z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


@formula("abs")
def modulus(ops: Builder, z: Pair) -> Real:
    return ops.hypot(*z)


@formula("angle")
def angle(ops: Builder, z: Pair) -> Real:
    return ops.atan2(z.imag, z.real)


@formula("sgn")
def direction(ops: Builder, z: Pair) -> Pair:
    is_zero = ops.eq(size := modulus(ops, z), 0)
    return z.map(lambda part: ops.where(is_zero, 0, part / size))


@formula("polar")
def polar(ops: Builder, size: Real, turn: Real) -> Pair:
    return Pair(size * ops.cos(turn), size * ops.sin(turn))


@formula("exp")
def exp(ops: Builder, z: Pair) -> Pair:
    root = ops.exp(z.real * 0.5)  # Its square may overflow where a part of the result does not.
    turn = ops.where(ops.eq(z.real, -math.inf), 0, z.imag)
    real, imag = polar(ops, root, turn)
    return Pair(real * root, ops.where(ops.eq(turn, 0), turn, imag * root))


@formula("sqrt")
def sqrt(ops: Builder, z: Pair) -> Pair:
    large = ops.sqrt(ops.abs(z.real) * 0.5 + modulus(ops, z) * 0.5)
    small = ops.where(ops.eq(large, 0), 0, ops.abs(z.imag) * 0.5 / large)
    large, small = (ops.where(ops.isinf(z.imag), math.inf, each) for each in (large, small))
    is_left = z.real < 0
    imag = ops.copysign(ops.where(is_left, large, small), z.imag)
    return Pair(ops.where(is_left, small, large), imag)


@formula("tanh")
def tanh(ops: Builder, z: Pair) -> Pair:
    """As Kahan does it, with no cancellation near the poles."""
    s, t = ops.sinh(ops.call(aten.clamp.default, z.real, -_SATURATED, _SATURATED)), ops.tan(z.imag)
    weighted = (t * t + 1) * s
    divisor = weighted * s + 1
    return Pair(weighted * ops.sqrt(s * s + 1) / divisor, t / divisor)


def _wave(ops: Builder, even: Real, odd: Real, y: Real) -> Pair:
    return Pair(even * ops.cosh(y), ops.where(ops.eq(y, 0), y, odd * ops.sinh(y)))


_POWERS: dict[float, Callable[[Builder, Pair], Pair]] = {
    0: lambda ops, z: ops.pair(ops.ones_like(z.real)),
    1: lambda ops, z: z,
    2: lambda ops, z: multiply(ops, z, z),
    3: lambda ops, z: multiply(ops, multiply(ops, z, z), z),
    -1: lambda ops, z: divide(ops, 1, z),
    -2: lambda ops, z: divide(ops, 1, multiply(ops, z, z)),
    -3: lambda ops, z: divide(ops, 1, _POWERS[3](ops, z)),
    0.5: sqrt,
    -0.5: lambda ops, z: divide(ops, 1, sqrt(ops, z)),
}
formula("pow.Tensor_Scalar", lambda given: _is_number(given["exponent"], *_POWERS))(
    lambda ops, z, exponent: _POWERS[exponent](ops, ops.pair(z))
)
formula("reciprocal")(_POWERS[-1])
formula("rsub.Tensor rsub.Scalar")(lambda ops, x, y, alpha: subtract(ops, y, x, alpha))
formula("addcmul")(lambda ops, x, y, z, value: add(ops, x, multiply(ops, y, z), value))
formula("_conj", lambda given: isinstance(given["self"], complex))(  # Autograd does that.
    lambda ops, number: ops.pair(number.conjugate())
)
formula("complex")(lambda ops, *parts: Pair(*parts))
formula("log")(lambda ops, z: Pair(ops.log(modulus(ops, z)), angle(ops, z)))
formula("sin")(lambda ops, z: _wave(ops, ops.sin(z.real), ops.cos(z.real), z.imag))
formula("cos")(lambda ops, z: _wave(ops, ops.cos(z.real), -ops.sin(z.real), z.imag))
formula("isnan")(lambda ops, z: ops.isnan(z.real) | ops.isnan(z.imag))
formula("isinf")(lambda ops, z: ops.isinf(z.real) | ops.isinf(z.imag))


@formula("tanh_backward")
def tanh_backward(ops: Builder, grad: Any, y: Pair) -> Pair:
    return multiply(ops, grad, conjugate(ops, subtract(ops, 1, multiply(ops, y, y))))


@formula("eq.Tensor eq.Scalar")
def equal(ops: Builder, x: Any, y: Any) -> Real:
    real, imag = map(ops.eq, ops.pair(x), ops.pair(y))
    return real & imag


formula("ne.Tensor ne.Scalar")(lambda ops, x, y: ops.logical_not(equal(ops, x, y)))


@formula("where.self")
def where(ops: Builder, condition: Real, x: Any, y: Any) -> Pair:
    return Pair(*[ops.where(condition, *parts) for parts in zip(ops.pair(x), ops.pair(y))])


@formula("masked_fill.Scalar masked_fill.Tensor", lambda given: is_complex(given["self"]))
def masked_fill(ops: Builder, z: Pair, mask: Real, value: Any) -> Pair:
    return where(ops, mask, value, z)


@formula("clone lift_fresh_copy")
def clone(ops: Builder, z: Pair, **memory_format: Any) -> Pair:
    return z  # Whatever needs it in memory gets a copy.


@formula("_to_copy", lambda given: given["dtype"] in (None, *_DTYPES))
def convert(ops: Builder, x: Any, **placement: Any) -> Pair:
    return ops.pair(x)


@formula("copy", lambda given: is_complex(given["self"]))
def copy(ops: Builder, old: Pair, new: Any, non_blocking: bool) -> Pair:
    return ops.pair(new).map(functools.partial(ops.copy, old.real))


def _filled(ops: Builder, like: Any, value: Any) -> Any:
    """`like` is a tensor or its sizes."""
    fill = ops.full_like if isinstance(like, (Pair, Real)) else ops.full
    like, dtype = like.real if isinstance(like, Pair) else like, example(ops.origin).dtype
    part = lambda number: fill(like, number, dtype=dtype.to_real(), device=ops.device)
    if not dtype.is_complex:
        return part(value)
    return Pair(*map(part, (value.real, value.imag) if isinstance(value, complex) else (value, 0)))


formula("full full_like fill.Scalar")(lambda ops, like, value, **_: _filled(ops, like, value))
formula("ones ones_like")(lambda ops, like, **_: _filled(ops, like, 1))
formula("zeros zeros_like zero empty.memory_format empty_strided empty_permuted")(
    lambda ops, like, *_, **placement: _filled(ops, like, 0)
)
formula("scalar_tensor")(lambda ops, value, **_: ops.pair(value))


def _for_each_part(ops: Builder, *args: Any, **kwargs: Any) -> Pair:
    def part(k: int) -> Real:
        pick = lambda x: ops.real(x[k]) if isinstance(x, Pair) else x
        given = [list(map(pick, x)) if isinstance(x, list) else pick(x) for x in args]
        return ops.call(ops.origin.target, *given, **kwargs | dtype)

    dtype = {"dtype": None} if "dtype" in kwargs else {}
    return Pair(part(0), part(1))


def _is_linear(given: dict[str, Any]) -> bool:
    """All its data are complex, and it adds and multiplies by no number."""
    data = [x for name, x in given.items() if name not in ("index", "indices")]
    return (
        all(is_complex(x) for x in data if isinstance(x, Tensor))
        and given.get("dtype") in (None, *_DTYPES)
        and _is_number(given.get("value", 0), 0)
        and _is_number(given.get("alpha", 1), 1)
    )


formula(
    """
    constant_pad_nd cumsum diagonal_scatter flip gather index.Tensor index_add index_put
    index_select mean mean.dim repeat roll scatter.src scatter_add select_scatter slice_scatter sum
    sum.dim_IntList tril triu
    """,
    _is_linear,
)(_for_each_part)
formula("cat stack")(lambda ops, tensors, dim: _for_each_part(ops, [*map(ops.pair, tensors)], dim))


@formula("mm bmm mv dot", _is_linear)
def product(ops: Builder, x: Pair, y: Pair, op: Any = None) -> Pair:
    times = functools.partial(ops.call, op or ops.origin.target)
    (a, b), (c, d) = x, y
    return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


@formula("addmm", lambda given: _is_linear(given) and _is_number(given["beta"], 1))
def add_product(ops: Builder, bias: Pair, x: Pair, y: Pair, **ones: Any) -> Pair:
    return Pair(*map(ops.add, product(ops, x, y, aten.mm.default), bias))
