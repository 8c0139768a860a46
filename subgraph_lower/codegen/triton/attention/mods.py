"""Prints the mods of an `Attention` step as Triton functions over a tile of scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from ....index import Expr, Variable, ranges_of
from ....ir import Body, Buffer, Fault, Replay
from ....ir.attention import HEAD, KEY, POSITION, QUERY, Attention
from ..body import BodyPrinter, Lanes, Operand
from ..function import Function

_POSITION = (*map(str, POSITION), "q_live", "kv_live")  # the fields of `attention_tiles.Scores`
_PARAMETERS = ("score", "visible", "gradient")


def print_mod(
    function: Function,
    step: Attention,
    body: Body,
    effects: Sequence[str],
    sums: Mapping[Buffer, Buffer],
) -> None:
    """The function returns the last result of `body`, and the faults so far.

    Of the stores and checks it keeps the kinds in `effects`. Stores add to the buffers in `sums`.
    """
    printer = _ModPrinter(function, step, sums)
    if printer.packs_heads:  # not in the kernel for the keys, which uses this text too
        function.out.line(f"{HEAD} += tl.zeros_like({QUERY})")
    axes = frozenset(printer.lanes)
    parameters = [Operand(name, dtype, axes) for name, dtype in zip(_PARAMETERS, body.params)]
    replay, result = Replay(body, printer, parameters), body.results[-1]
    kept = [number for number, instruction in body.numbered() if instruction.op in effects]
    for number in body.needed_by([result, *kept]):
        if number >= len(parameters):
            replay.run(number)
    function.out.origin = None
    function.out.line(f"return {replay.values[result].text}, failed")


def leading_parameters(body: Body) -> tuple[str, ...]:
    return (*_PARAMETERS[: len(body.params)], "failed", *_POSITION)


class _ModPrinter(BodyPrinter):
    """The same text serves a tile of queries by keys, and its transpose."""

    def __init__(self, function: Function, step: Attention, sums: Mapping[Buffer, Buffer]) -> None:
        lanes = {QUERY: Lanes("", "q_live"), KEY: Lanes("", "kv_live")}
        super().__init__(function, lanes, ranges_of(step.axes))
        self.packs_heads = step.tiling is not None and step.tiling.packed_heads != 1
        self._sums = sums

    def axes_of(self, index: Expr) -> frozenset[Variable]:
        follows_queries = self.packs_heads and index.has(HEAD)
        return super().axes_of(index).union([QUERY] * follows_queries)

    def shape(self, axes: Iterable[Variable]) -> str:
        names = sorted(map(str, axes))
        return f"({' + '.join(names)}).shape" if names else "[1, 1]"

    def store(
        self, buffer: Buffer, index: Expr, value: Operand, mask: Operand | None = None
    ) -> None:
        assert mask is not None
        self.function.pointer(self._sums[buffer], is_written=True)
        place = self.address(self._sums[buffer], index, self.axes_of(index))
        self.out.line(f"tiles.accumulate({place}, {value.text}, {mask.text})")

    def check(self, holds: Operand, fault: Fault) -> None:
        fails = self.live(self.lanes, Operand(f"~{holds.text}", torch.bool))
        self.out.line(f"failed = tiles.noted(failed, {fails}, {int(fault)})  # {fault.name}")
