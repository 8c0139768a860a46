"""Runs one trip on made-up tensors, to see what it writes to and what shares memory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...compat.tracing import (
    DataDependentOutputException,
    FunctionalTensorMode,
    detect_fake_mode,
    enable_python_dispatcher,
    has_data_mutation,
)
from ...lowering.nodes import size_hint
from ..dynamo_nodes import storage_of
from ..operators.loops.graph import apart
from .notes import Unrollable, Unsettled
from .numbers import Series

_MOST_ROUNDS = 6


class Kind(NamedTuple):
    """All that a trip can tell of a tensor, but for its values."""

    shape: Any
    strides: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> Kind:
        return Kind(x.shape, x.stride(), x.dtype, x.device, x.requires_grad)

    @property
    def layout(self) -> dict[int, int]:
        """The stride of each axis that has more than one element."""
        pairs = zip(map(size_hint, self.shape), map(size_hint, self.strides))
        return {axis: stride for axis, (size, stride) in enumerate(pairs) if size > 1}

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        strides = {axis: stride for axis, stride in self.layout.items() if stride}
        moved = iter(sorted(strides, key=lambda axis: -strides[axis]))
        return [next(moved) if axis in strides else axis for axis in range(len(self.shape))]

    def made_up(self) -> Tensor:
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if self.requires_grad:  # It must be no leaf, or nothing could write to it.
            with torch.enable_grad():
                return _Alias.apply(x.requires_grad_())  # type: ignore[no-any-return]
        return x

    def imposed_on(self, x: Tensor) -> Tensor:
        """`x` with the axes in this order in memory, and with no gradient if this has none."""
        order = self.order
        if order != sorted(order):
            x = x.permute(order).contiguous().permute([order.index(n) for n in sorted(order)])
        return x if self.requires_grad or not x.requires_grad else x.detach()


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_empty_strided(x.shape, x.stride())


class Probe:
    """A trip whose carries are as they will be once the loop has settled."""

    def __init__(self, body: fx.GraphModule, trip: Any, carried: int, operands: Sequence[Any]):
        self._body, self._trip, self.carried = body, trip, carried
        self.kinds = [Kind.of(x) if isinstance(x, Tensor) else x for x in operands]
        self._fake_mode = detect_fake_mode([x for x in operands if isinstance(x, Tensor)])
        devices = {x.device.type for x in operands if isinstance(x, Tensor)}
        self._autocast = [
            torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False)
            for kind in devices
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ]
        self._is_recording = torch.is_grad_enabled()
        self._written: set[int | None] = set()
        ever_written: set[int] = set()
        for _ in range(_MOST_ROUNDS):
            self._run()
            ever_written.update(self.written)
            if not self._advance():
                break
        else:
            raise Unrollable("the layout of its state in memory never settles")
        if ever_written != set(self.written):
            raise Unsettled("its first trip writes to other tensors than the rest do")

    @property
    def written(self) -> list[int]:
        """The positions of the operands that it writes to."""
        return [n for n, x in enumerate(self.inputs) if self.is_written(x)]

    def is_written(self, value: Any) -> bool:
        return isinstance(value, Tensor) and storage_of(value) in self._written

    def _run(self) -> None:
        assert self._fake_mode is not None
        with contextlib.ExitStack() as stack:
            for mode in apart(), self._fake_mode, enable_python_dispatcher():
                stack.enter_context(mode)
            if shapes := self._fake_mode.shape_env:
                stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
            stack.enter_context(FunctionalTensorMode())
            stack.enter_context(torch.set_grad_enabled(self._is_recording))
            for autocast in self._autocast:
                stack.enter_context(autocast)
            self.inputs = [_stand_in(kind) for kind in self.kinds]
            interpreter = fx.Interpreter(self._body, garbage_collect_values=False)
            interpreter.extra_traceback = False
            try:
                self.outputs = list(interpreter.run(self._trip, *self.inputs))
            except (GuardOnDataDependentSymNode, DataDependentOutputException):
                # Dynamo knew the value, as it does for `torch.tensor(0) + 1`.
                raise Unrollable("it needs the value of a tensor in Python") from None
            if torch.is_grad_enabled() != self._is_recording:
                raise Unrollable("it switches gradients on or off for good")
        self.values = interpreter.env
        tensors = [x for x in self.values.values() if isinstance(x, Tensor)]
        self._written = {storage_of(x) for x in tensors if has_data_mutation(x)}

    def _advance(self) -> bool:
        """Takes the kinds that the next trip would be given. Whether any is new."""
        is_new = False
        for n, old in enumerate(self.kinds):
            if isinstance(old, Kind):
                new = Kind.of(self.outputs[n] if n < self.carried else self.inputs[n])
                if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                    raise Unsettled("the shape or the dtype of its state changes")
                new = new._replace(requires_grad=new.requires_grad or old.requires_grad)
                is_new |= (new.layout, new.requires_grad) != (old.layout, old.requires_grad)
                self.kinds[n] = new
        return is_new


def _stand_in(kind: Any) -> Any:
    if isinstance(kind, Series):
        return kind.sample
    return kind.made_up() if isinstance(kind, Kind) else kind
