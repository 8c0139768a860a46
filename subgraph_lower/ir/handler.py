"""The protocol that a `Body` is replayed into."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from ..faults import Fault
from ..index import Expr, Variable
from .body import Combiner
from .buffer import Buffer, Element
from .dtypes import Number
from .instruction import Origin
from .primitives import PRIMITIVES

T = TypeVar("T")


class OpsHandler(Generic[T]):
    """Gives a meaning to each scalar operation, over values of the handler's own type `T`.

    Every name in `PRIMITIVES` is a method too: `ops.add(a, b)` is `ops.apply("add", a, b)`
    unless a subclass defines `add`. A handler needs only the methods that its bodies use.
    """

    def __getattr__(self, name: str) -> Callable[..., T]:
        if name in PRIMITIVES:
            return functools.partial(self.apply, name)
        raise AttributeError(f"{type(self).__name__} has no operation {name!r}")

    def apply(self, op: str, *operands: Any) -> T:
        """One of `PRIMITIVES`."""
        raise self._missing(op)

    def constant(self, value: Number, dtype: torch.dtype) -> T:
        raise self._missing("constant")

    def cast(self, value: T, dtype: torch.dtype) -> T:
        """Converts as `Tensor.to` does. A cast to half precision rounds, and gives float32."""
        raise self._missing("cast")

    def bitcast(self, value: T, dtype: torch.dtype, source: torch.dtype) -> T:
        """What loading `dtype` would give where `value` was stored as `source`."""
        raise self._missing("bitcast")

    def index_value(self, index: Expr, dtype: torch.dtype) -> T:
        """An expression of loop variables and sizes, as a value."""
        raise self._missing("index_value")

    def nonnegative(self, index: Expr) -> T:
        """`index >= 0`. Passes can reason about this, unlike a comparison of values."""
        raise self._missing("nonnegative")

    def as_index(self, value: T, size: Expr) -> Expr:
        """An int64 value as an index. It must lie in `[0, size)`, even where it is masked."""
        raise self._missing("as_index")

    def load(self, buffer: Buffer, index: Expr, mask: T | None = None) -> T:
        """Where `mask` is false, nothing is read and the value is unspecified."""
        raise self._missing("load")

    def store(self, buffer: Buffer, index: Expr, value: T, mask: T | None = None) -> None:
        raise self._missing("store")

    def check(self, holds: T, fault: Fault) -> None:
        """Reports `fault` unless `holds`. The kernel goes on, so what follows must be safe."""
        raise self._missing("check")

    def reduce(
        self, combiner: Combiner, values: Sequence[T], targets: Sequence[Element | None]
    ) -> None:
        """Folds `values` over the axes that the targets' indices leave out, and stores them.

        The combiner commutes and has an identity. A part of the state with no target is dropped.
        """
        raise self._missing("reduce")

    def scan(
        self, combiner: Combiner, axis: Variable, values: Sequence[T], captures: Sequence[T] = ()
    ) -> tuple[T, ...]:
        """The fold of `values` from the start of `axis` up to and including this iteration."""
        raise self._missing("scan")

    def locate(self, origin: Origin | None) -> None:
        """Says where in the user's program the operations that follow come from."""

    def _missing(self, op: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not handle {op}")
