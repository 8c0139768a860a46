"""The `Program` under construction: its names, buffers, sizes and steps."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch

from ..compat.operators import outside_tracing
from ..drivers import scalar_on
from ..index import Expr
from ..ir import (
    Binding,
    Buffer,
    Call,
    FoldingTracer,
    HostValue,
    LibraryCall,
    Loop,
    Origin,
    Program,
    View,
    contiguous_strides,
    leaves,
    map_leaves,
)
from ..options import Options
from .nodes import is_plain
from .sizes import Sizes, is_size

if TYPE_CHECKING:
    from .generator import Generator

# Names that generated code gives to axes, kernels, values, sizes and macros, or calls.
_TAKEN = re.compile(r"([abijkstuvx]|size)\d+(_.*)?|min|max|SL_.*")

Store = Callable[[FoldingTracer, tuple[Expr, ...], View], None]
InLibrary = Callable[[LibraryCall], str | None]  # why the library runs a product, if it does


def never(call: LibraryCall) -> None:
    return None


class Patch(NamedTuple):
    """`result` is `base`, but for what `store` writes into it at each position within `sizes`."""

    base: View
    result: View
    sizes: tuple[Expr, ...]
    store: Store


class ProgramBuilder:
    def __init__(
        self,
        name: str,
        options: Options,
        outer: ProgramBuilder | None = None,
        in_library: InLibrary = never,
    ) -> None:
        self.options = options
        self.in_library = in_library
        self.is_step = False  # of a loop with state, which a call of the host's would end
        self.generator: Generator | None = None  # in a step that draws random numbers
        self.trips: Iterator[int] = outer.trips if outer else itertools.count()
        self._names: dict[str, int] = outer._names if outer else {}
        self.name = self.fresh_name(name)
        self.sizes: Sizes = Sizes(self._compute_size, outer.sizes if outer else None)
        self.steps: list[Any] = []
        self.constants: dict[Buffer, torch.Tensor] = {}
        self.kept_if_frozen: set[Buffer] = set()  # made of frozen weights, and larger than they are
        self.looped: dict[Buffer, list[Loop]] = {}  # the loops that fill each buffer
        self.updated: set[Buffer] = set()  # inputs that will be overwritten, and their next values
        self.versions: dict[Buffer, int] = {}  # how many partial writes led to each buffer
        self.patches: dict[Buffer, Patch] = {}
        self._numbers: dict[tuple[HostValue | View, torch.device], View] = {}
        self._number_dtypes: dict[HostValue, torch.dtype] = {}

    def fresh_name(self, wish: str) -> str:
        """An ASCII identifier that no other buffer or nested program of this graph has."""
        stem = re.sub(r"\W", "_", wish, flags=re.ASCII).strip("_") or "t"
        stem = re.sub("__+", "_", stem)
        if stem[0].isdigit() or keyword.iskeyword(stem) or _TAKEN.fullmatch(stem):
            stem = "t_" + stem
        name = stem
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem]}_"
        self._names[name] = 0
        return name

    def release_names(self, names: Iterable[str]) -> None:
        for name in names:
            del self._names[name]

    def buffer_like(self, name: str, example: torch.Tensor) -> Buffer:
        sizes, strides = self.sizes.of(example.shape), self.sizes.of(example.stride())
        return Buffer(self.fresh_name(name), example.dtype, example.device, sizes, strides)

    def dense(
        self, name: str, sizes: Sequence[Expr], dtype: torch.dtype, device: torch.device
    ) -> View:
        strides = contiguous_strides(sizes)
        return Buffer(self.fresh_name(name), dtype, device, tuple(sizes), strides).whole

    def constant(self, name: str, tensor: torch.Tensor) -> View:
        buffer = self.buffer_like(name, tensor)
        with outside_tracing():
            self.constants[buffer] = tensor.detach()
        return buffer.whole

    def add(self, steps: Sequence[Any]) -> None:
        self.steps += steps
        for loop in steps:
            for buffer in loop.writes if isinstance(loop, Loop) else ():
                self.looped.setdefault(buffer, []).append(loop)

    def original(self, buffer: Buffer) -> Buffer:
        """The first of the loops' results that `buffer` is an exact copy of, or else itself."""
        while len(loops := self.looped.get(buffer, [])) == 1:
            body = loops[0].body
            if [each.op for each in body.instructions] != ["load", "store"]:
                break
            (source, read), (_, written) = *body.reads, *body.writes
            if read != written or source not in self.looped or not source.is_laid_out_like(buffer):
                break
            buffer = source
        return buffer

    def holders(self, names: Sequence[str], examples: Sequence[Any]) -> tuple[Any, Any]:
        """A holder for each value that comes from outside, and the sizes that those bind."""
        plain_first = sorted(range(len(examples)), key=lambda n: not _is_symbol(examples[n]))
        found = {number: self.sizes.learn(examples[number]) for number in plain_first}
        holders = [self._holder(name, example) for name, example in zip(names, examples)]
        bindings = [b for n in plain_first for b in self.sizes.bindings(found[n], holders[n])]
        return holders, tuple(bindings)

    def value_of(self, holder: Any, example: Any) -> Any:
        """What later nodes see of a holder."""
        if isinstance(holder, Buffer):
            return holder.whole
        return self.sizes(example) if is_size(example) else holder

    def call(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        example: Any,
        origin: Origin,
        **facts: Any,
    ) -> Any:
        """Adds a call that returns something like `example`, and gives its lowered value."""
        examples = [each for each in leaves(example) if each is not None]
        before = len(self.steps)
        holders, bindings = self.holders([origin.node] * len(examples), examples)
        values = iter([self.value_of(*pair) for pair in zip(holders, examples)])
        remaining = iter(holders)
        results = map_leaves(lambda each: None if each is None else next(remaining), example)
        call = Call(target, tuple(args), dict(kwargs), results, origin, bindings=bindings, **facts)
        # Sizes that were computed on the way may need what the call binds.
        self.steps.insert(before if bindings else len(self.steps), call)
        return map_leaves(lambda each: None if each is None else next(values), example)

    def allocate(self, buffer: Buffer, origin: Origin) -> None:
        """For a buffer with no elements, or whose elements are left undefined."""
        kwargs = {"dtype": buffer.dtype, "device": buffer.device}
        layout = (list(buffer.sizes), list(buffer.strides))
        self.steps.append(Call(torch.empty_strided, layout, kwargs, buffer, origin))

    def number_in_memory(self, number: HostValue, device: torch.device, origin: Origin) -> View:
        """A float or bool that is known only at run time, where a kernel can load it."""
        if (number, device) not in self._numbers:
            dtype = self._number_dtypes[number]
            view = self._numbers[number, device] = self.dense(number.name, (), dtype, device)
            kwargs = {"dtype": dtype, "device": device}
            self.steps.append(Call(torch.scalar_tensor, (number,), kwargs, view.buffer, origin))
        return self._numbers[number, device]

    def scalar_on(self, scalar: View, device: torch.device, origin: Origin) -> View:
        """A CPU tensor with no dims, which eager lets stand beside tensors of any device."""
        if (scalar, device) not in self._numbers:
            name = f"{scalar.buffer.name}_{device.type}"
            view = self._numbers[scalar, device] = self.dense(name, (), scalar.dtype, device)
            self.steps.append(Call(scalar_on, (scalar, device), {}, view.buffer, origin))
        return self._numbers[scalar, device]

    def is_number(self, value: HostValue) -> bool:
        return value in self._number_dtypes

    def finish(
        self, inputs: Sequence[Any], bindings: Sequence[Binding], outputs: Any, updates: Any
    ) -> Program:
        parts = tuple(inputs), tuple(bindings), self.constants, tuple(self.steps), outputs
        return Program(self.name, *parts, tuple(updates), self.sizes.hints)

    def _holder(self, name: str, example: Any) -> Buffer | HostValue:
        if is_plain(example):
            return self.buffer_like(name, example)
        holder = HostValue(self.fresh_name(name))
        for kinds, dtype in _NUMBER_KINDS:
            if isinstance(example, kinds):
                self._number_dtypes.setdefault(holder, dtype)
        return holder

    def _compute_size(
        self, function: Callable[..., int], args: Sequence[Expr], symbol: sympy.Symbol
    ) -> None:
        holder, origin = HostValue(self.fresh_name("computed")), Origin(symbol.name, "size")
        bindings = (Binding(symbol, holder),)
        self.steps.append(Call(function, tuple(args), {}, holder, origin, bindings=bindings))


_NUMBER_KINDS = [
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float64),
]


def _is_symbol(example: Any) -> bool:
    return isinstance(example, torch.SymInt) and example.node.expr.is_Symbol
