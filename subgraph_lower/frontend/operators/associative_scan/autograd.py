"""A pointwise scan, with a backward pass that is linear in time and memory.

With `y[t] = f(y[t-1], x[t])` and `g[t]` the gradient that arrives for `y[t]`, the whole gradient
of `y[t]` is

    total[t] = g[t] + (df/dleft at y[t], x[t+1])^T total[t+1]

That is a scan of affine maps from the other end, and it never divides, so zero gates are exact.
One more derivative of `f`, at `y[t-1], x[t]`, takes `total` to `x` and the captures.

Every tensor keeps the full length, and the two ends are patched by `where`, so that a backend can
fuse all of it into one pass over memory.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from ....compat.operators import associative_scan_op
from ....compat.tracing import FunctionalTensor, innermost_dispatch_mode, without_innermost_mode
from .combiner import PointwiseCombiner

__all__ = ["outside_checkpoints", "pointwise_scan", "snapshot"]

_Part = tuple[int, complex]  # A leaf, and 1 for its real part or 1j for its imaginary part.
_Entry = tuple[_Part, _Part]  # (i, j): how much of part j's total flows back into part i's.


def pointwise_scan(
    combiner: PointwiseCombiner,
    xs: Sequence[Tensor],
    captures: Sequence[Any],
    differentiable: Sequence[bool],
    dim: int,
    reverse: bool,
) -> Sequence[Tensor]:
    """Scans tensors of one shape along axis 0, which was axis `dim` of the user's."""
    if not any(differentiable):
        return _scan_node(combiner, xs, captures, reverse)
    return _Scan.apply(_Plan(combiner, differentiable, dim, reverse), *xs, *captures)


@dataclass(frozen=True)
class _Plan:
    combiner: PointwiseCombiner
    differentiable: Sequence[bool]
    dim: int
    reverse: bool


class _Scan(torch.autograd.Function):
    # The flips of a reverse scan are inside, since the partitioner would save a flipped input
    # where it recomputes a plain one.
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Any) -> tuple[Tensor, ...]:
        count = len(plan.differentiable)
        ys = _scan_node(plan.combiner, inputs[:count], inputs[count:], plan.reverse)
        ctx.plan = plan
        ctx.numbers = [None if isinstance(value, Tensor) else value for value in inputs]
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        ctx.save_for_backward(*map(snapshot, ys), *tensors)
        ctx.mark_non_differentiable(*[y for y, flag in zip(ys, plan.differentiable) if not flag])
        ctx.set_materialize_grads(False)  # An unused result must not add 0 * inf.
        return tuple(ys)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = len(grads), ctx.saved_tensors
        inputs = [n if tensor is None else tensor for tensor, n in zip(saved[count:], ctx.numbers)]
        ys, xs, captures = saved[:count], inputs[:count], inputs[count:]
        with _only_in_backward():
            totals = _totals(ctx.plan, ys, xs, captures, grads)
            return None, *_input_grads(ctx.plan, ys, xs, captures, totals, ctx.needs_input_grad[1:])


def snapshot(y: Tensor) -> Tensor:
    """The value that `y` has now, even if the user goes on to change it in place. It is no copy."""
    if not isinstance(y, FunctionalTensor):
        return y
    return FunctionalTensor.to_functional(y.from_functional())


@contextlib.contextmanager
def _only_in_backward() -> Iterator[None]:
    """Else the partitioner may shift and flip in the forward pass, and save those copies."""
    with traceback.preserve_node_meta(traceback.has_preserved_node_meta()):
        traceback.get_current_meta()["partitioner_tag"] = "must_be_in_backward"
        yield


@contextlib.contextmanager
def outside_checkpoints() -> Iterator[None]:
    """The modes that checkpoints trace with, one for each, do not know torch's loop operators."""
    modes = _CachingTorchDispatchMode, _CachedTorchDispatchMode
    with contextlib.ExitStack() as stack:
        while isinstance(innermost_dispatch_mode(), modes):
            stack.enter_context(without_innermost_mode())
        yield


def _scan_node(
    combine: Callable[..., list[Tensor]],
    xs: Sequence[Tensor],
    captures: Sequence[Any],
    reverse: bool,
) -> list[Tensor]:
    def combine_fn(*args: Any) -> list[Tensor]:
        # The node refuses aliases, and strides other than those of its contiguous slices.
        return [result.clone(memory_format=torch.contiguous_format) for result in combine(*args)]

    plain = lambda x: x.resolve_conj().resolve_neg() if isinstance(x, Tensor) else x
    xs, captures = [plain(x.flip(0) if reverse else x) for x in xs], list(map(plain, captures))
    length = xs[0].size(0)
    may_be_empty = not guard_or_false(length > 0)  # The node refuses that, so add a spare step.
    if may_be_empty:
        xs = [torch.cat([x, x.new_ones(1, *x.shape[1:])]) for x in xs]
    if sum(isinstance(value, Tensor) for value in captures) > 1:  # They may be views of one.
        captures = [value.clone() if isinstance(value, Tensor) else value for value in captures]
    with outside_checkpoints(), torch.no_grad():
        ys = associative_scan_op(combine_fn, xs, tuple(captures))
    ys = [y[:length] if may_be_empty else y for y in ys]
    return [y.flip(0) if reverse else y for y in ys]


def _totals(
    plan: _Plan,
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    captures: Sequence[Any],
    grads: Sequence[Tensor | None],
) -> dict[int, Tensor]:
    """The whole gradient of each result. Those that are zero by structure are left out."""
    arriving = {j: g for j, g in enumerate(grads) if g is not None and plan.differentiable[j]}
    # At the last step there is no next input. The scan below starts there and ignores that map.
    following = [_shift(x, plan.dim, toward_start=not plan.reverse) for x in xs]
    with torch.enable_grad():
        left = [y.detach().requires_grad_(flag) for y, flag in zip(ys, plan.differentiable)]
        results = plan.combiner(*left, *following, *map(_detached, captures))
    offsets = {part: x for j, grad in arriving.items() for part, x in _parts(j, grad).items()}
    active = list(offsets)
    matrix: dict[_Entry, Tensor] = {}
    units = set()
    for j in active:  # The list grows as more leaves turn out to be reached.
        leaf, unit = j
        one = _filled(unit, ys[leaf], plan.dim, ys[leaf].dtype)
        for source, derivative in _pull_back({leaf: one}, results, left).items():
            for i, entry in _parts(source, derivative).items():
                if derivative is not one or i[1] == unit:
                    matrix[i, j] = entry
                if i == j and derivative is one:
                    units.add((i, j))
                if i not in active:
                    active.append(i)
    if not matrix:
        return arriving
    dtypes = [ys[leaf].dtype.to_real() for leaf, _ in active]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    maps = _AffineMaps(active, set(matrix), units, plan.combiner.selects)
    parts = [matrix.get(entry) for entry in maps.entries] + [offsets.get(i) for i in active]
    dense = [_filled(0, ys[0], plan.dim, dtype) if p is None else p.to(dtype) for p in parts]
    scanned = _scan_node(maps.compose, dense, (), not plan.reverse)
    totals = dict(zip(active, scanned[len(maps.entries) :]))
    whole = lambda i, x: torch.complex(x, totals[i, 1j]) if (i, 1j) in totals else x
    return {i: whole(i, total) for (i, unit), total in totals.items() if unit == 1}


def _parts(leaf: int, x: Tensor) -> dict[_Part, Tensor]:
    """A derivative need not be linear over the complex numbers, as that of `conj` is not."""
    return {(leaf, 1): x.real, (leaf, 1j): x.imag} if x.is_complex() else {(leaf, 1): x}


class _AffineMaps:
    """Maps `v -> M v + offset`, stored as the entries of M that can vary and then the offsets."""

    def __init__(
        self, leaves: list[_Part], nonzero: set[_Entry], units: set[_Entry], selects: bool
    ) -> None:
        reachable = set(nonzero)  # A product of matrices fills in every path.
        for k in leaves:
            reachable |= {(i, j) for i in leaves for j in leaves if {(i, k), (k, j)} <= reachable}
        on_a_cycle = {i for i, j in reachable if i != j and (j, i) in reachable}
        self.leaves = leaves
        self.units = {(i, j) for i, j in units if i not in on_a_cycle}  # These stay 1.
        self.entries = [(i, j) for i in leaves for j in leaves if (i, j) in reachable - self.units]
        self.selects = selects

    def compose(self, *args: Tensor) -> list[Tensor]:
        """The map that applies the first half of `args`, and then the second."""
        first, first_offset = self._unpack(args[: len(args) // 2])
        then, then_offset = self._unpack(args[len(args) // 2 :])
        matrix = []
        for i, j in self.entries:
            column = {k: first[k, j] for k in self.leaves if (k, j) in first}
            matrix.append(self._row_times(then, i, column, []))
        offsets = [self._row_times(then, i, first_offset, [then_offset[i]]) for i in self.leaves]
        return matrix + offsets

    def _unpack(self, parts: Sequence[Tensor]) -> tuple[dict[_Entry, Any], dict[_Part, Tensor]]:
        matrix = {**dict.fromkeys(self.units), **dict(zip(self.entries, parts))}
        return matrix, dict(zip(self.leaves, parts[len(self.entries) :]))

    def _row_times(
        self, matrix: dict[_Entry, Any], i: _Part, column: dict[_Part, Any], terms: list[Tensor]
    ) -> Tensor:
        terms = terms + [
            self._times(matrix[i, k], v) for k, v in column.items() if (i, k) in matrix
        ]
        if not terms:  # One step reaches this entry, but no two do.
            return torch.zeros_like(matrix[self.entries[0]])
        return functools.reduce(torch.add, terms)

    def _times(self, factor: Any, value: Any) -> Tensor:
        """The product, where None stands for 1."""
        if factor is None or value is None:
            return value if factor is None else factor
        return torch.where(factor == 0, factor, factor * value) if self.selects else factor * value


def _input_grads(
    plan: _Plan,
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    captures: Sequence[Any],
    totals: dict[int, Tensor],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    shape, inputs = ys[0].shape, [*xs, *captures]
    previous = [_shift(y, plan.dim, toward_start=plan.reverse) for y in ys]
    with torch.enable_grad():
        # A capture gets a gradient for each step, so that the first can be left out of the sum.
        sources = [
            value.detach().expand(shape).requires_grad_() if flag else _detached(value)
            for value, flag in zip(inputs, wanted)
        ]
        results = plan.combiner(*previous, *sources)
    totals = {j: total.to(ys[j].dtype) for j, total in totals.items()}
    pulled = _pull_back(totals, results, sources)
    steps = torch.arange(shape[0], device=ys[0].device).view(-1, *[1] * (len(shape) - 1))
    is_first = steps == (shape[0] - 1 if plan.reverse else 0)
    grads: list[Tensor | None] = [None] * len(inputs)
    for i, flag in enumerate(wanted):
        # The first result is the first input itself, and the combiner has no part in it.
        at_first, later = totals.get(i), pulled.get(i)
        if flag and (at_first is not None or later is not None):
            grad = later if later is at_first else _where(is_first, at_first, later)
            grads[i] = grad.sum_to_size(inputs[i].shape)  # type: ignore[union-attr]
    return grads


def _pull_back(
    cotangents: dict[int, Tensor], results: Sequence[Tensor], sources: Sequence[Any]
) -> dict[int, Tensor]:
    """The vector-Jacobian product, by position in `sources`, without its structural zeros."""
    used = [j for j in cotangents if results[j].requires_grad]
    live = [i for i, source in enumerate(sources) if getattr(source, "requires_grad", False)]
    if not used or not live:
        return {}
    grads = torch.autograd.grad(
        [results[j] for j in used],
        [sources[i] for i in live],
        [cotangents[j] for j in used],
        retain_graph=True,
        allow_unused=True,
    )
    return {i: grad for i, grad in zip(live, grads) if grad is not None}


def _shift(x: Tensor, dim: int, toward_start: bool) -> Tensor:
    """`x` moved one step along axis 0. The element that comes in is arbitrary."""
    x = x.detach().movedim(0, dim)  # `cat` lays its result out in the order of the axes.
    length = x.size(dim)
    if x.is_floating_point() or x.is_complex() or not guard_or_false(length > 0):
        shape = [*x.shape[:dim], 1, *x.shape[dim + 1 :]]
        filler = torch.ones(shape, dtype=x.dtype, device=x.device)
    else:  # An integer that is made up could be a bad index.
        filler = x.narrow(dim, 0, 1)
    # Slicing last means that no size is `length - 1`, which would recompile when it is 1.
    padded = torch.cat([x, filler] if toward_start else [filler, x], dim)
    return padded.narrow(dim, int(toward_start), length).movedim(dim, 0)


def _filled(value: complex, like: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Unlike `full_like`, this does not make the forward pass save `like`."""
    shape = [*like.shape[1 : dim + 1], like.size(0), *like.shape[dim + 1 :]]
    return torch.full(shape, value, dtype=dtype, device=like.device).movedim(dim, 0)


def _where(condition: Tensor, x: Tensor | None, y: Tensor | None) -> Tensor:
    return torch.where(condition, 0.0 if x is None else x, 0.0 if y is None else y)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
