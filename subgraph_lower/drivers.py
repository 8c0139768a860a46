"""Drivers for control flow. Each takes nested programs as functions from a list to a list."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .twister import TwisterState

Run = Callable[[list[Any]], Sequence[Any]]
Row = tuple[Sequence[int], torch.dtype, torch.device]

_lending = threading.Lock()


def scalar_on(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A fill takes the number as an argument, where a copy would make the host wait."""
    return torch.scalar_tensor(scalar.item(), dtype=scalar.dtype, device=device)


def conform(
    tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """`tensor` with the layout that the kernels were compiled for, copied if it has another."""
    if tensor.shape != tuple(sizes) or tensor.dtype != dtype:
        raise RuntimeError(
            f"an operator returned {tensor.dtype} of sizes {tuple(tensor.shape)} where its fake "
            f"implementation promised {dtype} of sizes {tuple(sizes)}"
        )
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_neg().resolve_conj()
    if not tensor.numel() or all(
        size == 1 or have == want for size, have, want in zip(sizes, tensor.stride(), strides)
    ):
        return tensor
    distinct = [size if stride else 1 for size, stride in zip(sizes, strides)]
    copy = torch.empty_strided(distinct, strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor[tuple(map(slice, distinct))]).expand(sizes)


def invoke(body: Run, operands: Sequence[Any]) -> Sequence[Any]:
    return body(list(operands))


def cond(predicate: Any, if_true: Run, if_false: Run, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(list(operands))


def switch(index: Any, branches: Sequence[Run], operands: Sequence[Any]) -> Sequence[Any]:
    return branches[int(index)](list(operands))


def _trips(test: Run, body: Run, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    while _only(test([*carried, *extra])):
        carried = body([*carried, *extra])
        yield carried


def _only(result: Any) -> Any:
    return result[0] if isinstance(result, (list, tuple)) else result


def _copies(values: Sequence[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]


def while_loop(test: Run, body: Run, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    last = None
    for last in _trips(test, body, carried, extra):  # noqa: B007
        pass
    return _copies(carried) if last is None else last


def in_bursts(burst: Run, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    """`burst` runs some trips of a `while_loop`, and then says whether more are due."""
    goes_on = True
    while goes_on:
        *carried, goes_on = burst([*carried, *extra])
    return carried


def lend_generator() -> list[torch.Tensor]:
    """The state of the CPU's generator: all of it, and then the parts that a kernel takes.

    Meanwhile the generator goes on from elsewhere, so that no thread gets the kernel's numbers.
    """
    with _lending:
        state = TwisterState.of(torch.default_generator)
        state.branched().put_in(torch.default_generator)
    start, spare = state.position
    numbers = (start, torch.int64), (spare, torch.float64)
    return [
        state.bytes,
        *(torch.scalar_tensor(x, dtype=t, device="cpu") for x, t in numbers),
        state.words,
    ]


def return_generator(
    loan: torch.Tensor, start: torch.Tensor, spare: torch.Tensor, words: torch.Tensor
) -> None:
    state = TwisterState(loan)
    state.words.copy_(words)
    state.position = int(start), float(spare)
    with _lending:
        if torch.default_generator.initial_seed() == state.seed:  # or a thread has seeded it anew
            state.put_in(torch.default_generator)


def while_loop_stacked(test: Run, body: Run, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    """The carries after each trip, or with no trips the initial ones, as torch defines it."""
    return _stack(list(_trips(test, body, carried, extra)) or [carried])


def scan(body: Run, carried: Sequence[Any], xs: Sequence[Any], extra: Sequence[Any]) -> Any:
    count, rows = len(carried), []
    for slices in zip(*(x.unbind() for x in xs)):
        results = body([*carried, *slices, *extra])
        carried = results[:count]
        rows.append(results[count:])
    return [*carried, *_stack(rows)]


def map_rows(body: Run, xs: Sequence[Any], extra: Sequence[Any]) -> Any:
    return scan(body, (), xs, extra)


def steps(
    step: Run,
    carries: Sequence[Any],
    xs: Sequence[Any],
    captures: Sequence[Any],
    length: int,
    reverse: bool,
    chunk: int,
    rows: Sequence[Row] = (),
) -> list[Any]:
    """The operator of that name. `rows` describes one step's outputs, in case there is no step."""
    count, outputs, kept = len(carries), [], []
    for trip, t in enumerate(_order(length, reverse)):
        carries = _contiguous(carries)
        if chunk and trip % chunk == 0:
            kept.append(carries)
        results = step([*carries, *(x[t] for x in xs), *captures])
        carries = results[:count]
        outputs.append(results[count:])
    none_kept = [carry.new_empty(0, *carry.shape) for carry in carries if chunk]
    return [
        *_results(carries, outputs[::-1] if reverse else outputs, rows),
        *(_stack(kept) or none_kept),
    ]


def steps_back(
    advance: Run,
    back: Run,
    kept: Sequence[Any],
    carries: Sequence[Any],
    xs: Sequence[Any],
    captures: Sequence[Any],
    length: int,
    reverse: bool,
    chunk: int,
    rows: Sequence[Row] = (),
) -> list[Any]:
    count, outputs = len(carries), []
    for start in reversed(range(0, length, chunk)):
        trips = [[*(x[t] for x in xs), *captures] for t in _order(length, reverse)[start:][:chunk]]
        states = [_contiguous([each[start // chunk] for each in kept])]
        for inputs in trips[:-1]:
            states.append(_contiguous(advance([*states[-1], *inputs])))
        for inputs in reversed(trips):
            results = back([*_contiguous(carries), *states.pop(), *inputs])
            carries = results[:count]
            outputs.append(results[count:])
    return _results(carries, outputs if reverse else outputs[::-1], rows)


def _order(length: int, reverse: bool) -> range:
    return range(length)[::-1] if reverse else range(length)


def _contiguous(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.contiguous() for tensor in tensors]


def _results(carries: Sequence[Any], outputs: Sequence[Any], rows: Sequence[Row]) -> list[Any]:
    empty = [torch.empty(0, *sizes, dtype=dtype, device=device) for sizes, dtype, device in rows]
    return [*_copies(_contiguous(carries)), *(_stack(outputs) or empty)]


def sequential_scan(combine: Run, xs: Sequence[Any], extra: Sequence[Any]) -> Any:
    """An associative scan by any combiner, one slice at a time."""
    rows: list[Sequence[Any]] = []
    for slices in zip(*(x.unbind() for x in xs)):
        rows.append(combine([*rows[-1], *slices, *extra]) if rows else slices)
    return _stack(rows) if rows else _copies(xs)


def _stack(rows: Sequence[Sequence[Any]]) -> list[Any]:
    stacked: list[Any] = []
    for column in zip(*rows):
        if column[0] is None:
            stacked.append(None)
            continue
        first = torch.as_tensor(column[0]) if isinstance(column[0], int) else column[0]
        stacked.append(first.new_empty((len(column), *first.shape)))
        for destination, item in zip(stacked[-1].unbind(), column):
            destination.copy_(item)
    return stacked
