"""Python numbers that change with the trip, and the operations that may be given one."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ...lowering.nodes import size_hint
from ..dynamo_nodes import name_of, value_of
from .notes import Unrollable

_BASIC = "add", "sub", "mul", "truediv"
_ARITHMETIC = {
    name + suffix if prefix == "" else prefix + name
    for name in (*_BASIC, "div")
    for prefix, suffix in (("", ""), ("", "_"), ("i", ""))
}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
# For each function that makes a tensor of one number, where that number is among its arguments.
_FILLS = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "new_tensor": 1}
_FILLS |= {"full": 1, "full_like": 1, "new_full": 2}
_INDICES = {"getitem": 1, "setitem": 1, "select": 2, "narrow": 2}
_IN_PLACE = {getattr(operator, f"i{x}"): getattr(operator, x) for x in _BASIC}
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TOO_LARGE = "an integer in it grows beyond 64 bits"
_LARGEST_SIZE = 2**24  # what a dynamic size counts as, in asking whether an integer can overflow


def changing_positions(node: fx.Node) -> tuple[int, ...]:
    """The positional arguments in which a number may differ from one trip to the next."""
    name = name_of(node)
    if name in _ARITHMETIC | _COMPARISONS and not node.kwargs:
        return 0, 1
    if name == "where" and not node.kwargs:
        return 1, 2
    if name in _FILLS and set(node.kwargs) <= {"dtype", "device"}:
        return (_FILLS[name],) if not isinstance(_at(node, _FILLS[name]), (list, tuple)) else ()
    if name in _INDICES and isinstance(value_of(node.args[0]), Tensor) and not node.kwargs:
        return (_INDICES[name],)
    return ()


def is_access(node: fx.Node) -> bool:
    """Whether it reads or writes a part of a tensor that an index names."""
    return name_of(node) in _INDICES and bool(changing_positions(node))


def _at(node: fx.Node, position: int) -> Any:
    return node.args[position] if position < len(node.args) else ()


def function_of(node: fx.Node) -> Any:
    """What it calls, if its first argument is a number. `n += x` changes none in place."""
    if node.kwargs:
        raise Unrollable(f"{name_of(node) or node.name} takes a number that changes with the trip")
    if node.op == "call_method":
        return lambda number, *args: getattr(number, name_of(node))(*args)
    return _IN_PLACE.get(node.target, node.target)


def at_trip(table: Sequence[int | float], trip: int) -> int | float:
    """How a body names a number that follows no formula."""
    return table[trip]


@dataclasses.dataclass(frozen=True)
class Affine:
    """The integer `start + step * row`, for each row of a loop's inputs."""

    start: Any
    step: int

    def at(self, row: Any) -> Any:
        return self.start + self.step * row


@dataclasses.dataclass(frozen=True)
class Series:
    """A number as a tensor of its full width: for all rows, or with no axes for the current one."""

    values: Tensor
    at: Callable[[int], Any] | None = None  # Python's own value in a row
    largest: int = 2**31  # a bound on its magnitude, if it is an integer

    @property
    def sample(self) -> int | float:
        """A number that promotes as this one does."""
        return next(kind(0) for kind, dtype in _DTYPES.items() if dtype == self.values.dtype)  # type: ignore[no-any-return]


Changing = (Affine, Series)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """Python's arithmetic on the numbers of all of a loop's rows at once."""

    count: Any
    device: torch.device

    def table(self, number: Affine | Series) -> Tensor:
        if isinstance(number, Series):
            return number.values.to(self.device).expand(self.count)
        return torch.arange(self.count, device=self.device) * number.step + number.start

    def apply(self, function: Callable[..., Any], args: Sequence[Any]) -> Affine | Series:
        if (line := _affine(function, args)) and self._largest(line) < 2**63:
            return line
        at, bounds = _in_python(function, args), list(map(self._largest, args))
        try:
            if max(largest := _bound(function, bounds), *bounds) >= 2**63:
                raise Unrollable(_TOO_LARGE)
            series = [Series(self.table(x)) if type(x) is Affine else x for x in args]
            values = computed(function, series).values
        except Unrollable:
            if at is None:
                raise
            return self._listed(at)
        return Series(values, at, 0 if values.is_floating_point() else largest)

    def _largest(self, number: Any) -> int:
        if isinstance(number, Affine):
            return self._largest(number.start) + abs(number.step) * self._largest(self.count)
        if isinstance(number, (tuple, list)):
            return max(map(self._largest, number))
        if isinstance(number, torch.SymInt):
            return max(abs(size_hint(number)), _LARGEST_SIZE)
        if isinstance(number, Series):
            return number.largest
        return abs(number) if isinstance(number, int) else 0

    def _listed(self, at: Callable[[int], Any]) -> Series:
        """Has Python work out every row, which fixes their count."""
        try:
            values = [at(row) for row in range(self.count)]
        except (ArithmeticError, ValueError) as error:
            raise Unrollable(f"its arithmetic fails in some trip ({error})") from None
        kind, *others = set(map(type, values))
        if others or kind not in _DTYPES:
            raise Unrollable("a number in it changes its type")
        if (largest := self._largest(values)) >= 2**63:
            raise Unrollable(_TOO_LARGE)
        return Series(torch.tensor(values, dtype=_DTYPES[kind], device=self.device), at, largest)


def _in_python(function: Callable[..., Any], args: Sequence[Any]) -> Callable[[int], Any] | None:
    if any(isinstance(x, Series) and x.at is None for x in args):
        return None

    def value(x: Any, row: int) -> Any:
        x = x.at(row) if isinstance(x, Changing) else x  # type: ignore[misc]
        return x if size_hint(x) is x else guard_scalar(x)

    return functools.cache(lambda row: function(*[value(x, row) for x in args]))


def _bound(function: Callable[..., Any], bounds: Sequence[int]) -> int:
    """On the magnitude of an integer that `computed` gives, from those on its operands."""
    if function is operator.mul:
        return bounds[0] * bounds[1]
    return bounds[1] if function is operator.mod else sum(bounds)


def _affine(function: Callable[..., Any], args: Sequence[Any]) -> Affine | None:
    if not all(isinstance(x, (Affine, int, torch.SymInt)) for x in args):
        return None
    lines = [x if isinstance(x, Affine) else Affine(x, 0) for x in args]
    if function in (operator.add, operator.sub, operator.neg):
        return Affine(function(*[x.start for x in lines]), function(*[x.step for x in lines]))
    if function is operator.mul and any(isinstance(x, int) for x in args):
        a, b = lines if isinstance(args[1], int) else lines[::-1]
        return Affine(a.start * b.start, a.step * b.start)
    return None


_EXACT: dict[Any, Callable[..., Tensor]] = {
    operator.add: torch.add,
    operator.sub: torch.sub,
    operator.mul: torch.mul,
    operator.neg: torch.neg,
    operator.abs: torch.abs,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
}
_DIVISIONS: dict[Any, Callable[..., Tensor]] = {
    operator.truediv: lambda a, b: a.double() / b,
    operator.floordiv: torch.floor_divide,
    operator.mod: torch.remainder,
}
_REAL: dict[str, Any] = {"sym_float": Tensor.double, "_sym_sin": torch.sin, "_sym_cos": torch.cos}
_REAL |= {"sym_sin": torch.sin, "sym_cos": torch.cos}


def computed(function: Callable[..., Any], args: Sequence[Any]) -> Series:
    """What Python's `function` gives for numbers of which some are a `Series`."""
    like = next(x.values for x in args if isinstance(x, Series))
    if function is at_trip:
        dtype = torch.float64 if isinstance(args[0][0], float) else torch.int64
        return Series(torch.tensor(args[0], dtype=dtype, device=like.device).take(like))
    kinds = [x.sample if isinstance(x, Series) else x for x in args]
    is_real = any(isinstance(x, (float, torch.SymFloat)) for x in kinds)
    dtype = torch.float64 if is_real else torch.int64
    tensors = [
        x.values.to(dtype) if isinstance(x, Series) else like.new_ones((), dtype=dtype) * x
        for x in args
    ]
    if function in _EXACT:
        return Series(_EXACT[function](*tensors))
    if function in _DIVISIONS:
        if isinstance(args[1], Series) or args[1] == 0:
            torch._assert_async((tensors[1] != 0).all(), "division by zero")
        return Series(_DIVISIONS[function](*tensors))
    if function is operator.pow and isinstance(args[0], float) and 0 < args[0] <= 1:
        return Series(torch.pow(*tensors))
    if (name := getattr(function, "__name__", "")) in _REAL:
        return Series(_REAL[name](tensors[0].double()))
    raise Unrollable(f"it calls {name} on a number that changes with the trip")


def with_numbers(node: fx.Node, run: Callable[[Sequence[Any]], Tensor], args: Sequence[Any]) -> Any:
    """What `run` gives with a Python number for each `Series` of one value in `args`."""
    positions = [n for n, x in enumerate(args) if isinstance(x, Series)]
    if not positions or not set(positions) <= set(changing_positions(node)):
        raise Unrollable(f"{name_of(node) or node.name} takes a number that changes with the trip")
    name, samples = name_of(node), [x.sample if isinstance(x, Series) else x for x in args]
    if name in _FILLS:
        return torch.empty_like(run(samples)).copy_(args[positions[0]].values)
    operands = samples[::2] if name == "where" and node.op == "call_method" else samples[-2:]
    common = torch.result_type(*operands)
    device = next(x.device for x in samples if isinstance(x, Tensor))
    # Eager rounds a number to a half's precision in order to compare it, but not for arithmetic.
    wide = torch.promote_types(common, torch.float32) if name in _ARITHMETIC else common
    dtype = wide if common.is_floating_point or common.is_complex else torch.int64
    result = run([x.values.to(device, dtype) if isinstance(x, Series) else x for x in args])
    is_promoted = result.dtype == dtype and name not in _COMPARISONS
    return result.to(common) if is_promoted and result is not args[0] else result
