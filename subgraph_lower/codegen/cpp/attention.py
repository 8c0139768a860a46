"""Prints an `Attention` step: its mods, and a call of the tile code in `attention.h`.

The text does not mention the step's or the buffers' names, so repeated layers build one library.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence

import torch

from ...index import (
    ZERO,
    Expr,
    Min,
    Variable,
    fits_32_bits,
    product,
    ranges_of,
    simplify,
    variables,
)
from ...ir import Body, Buffer, Element, Replay, View, arguments_of
from ...ir.attention import BATCH, HEAD, KEY, QUERY, Attention, BlockList, Gradients
from ...ir.body_text import Line
from .body import BodyPrinter, Operand, headers_for
from .spelling import ScalarSpeller, cpp_writer, literal, storage_type

_FEW_ROWS = 16  # up to this many queries for each head of keys, packing the keys does not pay
_INLINE = "__attribute__((always_inline))"
_ROW = f"i64 {BATCH}, i64 {HEAD}, i64 {QUERY}"
_SCORE, _GRADIENT = 0, 2  # their places among a mod's parameters


def attention_function(step: Attention, linkage: str) -> tuple[str, list[str], list[Line]]:
    """The entry point's name, the headers that it needs, and its definition."""
    name = "attention_backward" if step.gradients else "attention_forward"
    lines = _AttentionPrinter(step).print(f"{linkage} int {name}")
    return name, ["attention.h", *headers_for(step.mods)], lines


def attention_demand(step: Attention) -> str:
    """What the forward pass takes from the heap, as an `sl::Demand`."""
    printer = _AttentionPrinter(step)
    kinds = f"sl::attention::{printer._operands()}, {printer.dims}, {printer.storage}"
    sizes = printer._list([product(step.query.sizes[1:3]), step.key.sizes[2]])
    return f"sl::attention::forward_demand<{kinds}>(threads, {sizes})"


class _ModPrinter(BodyPrinter):
    """A mod's stores add to the sums of a captured tensor's gradient."""

    def nonnegative(self, index: Expr) -> Operand:
        # In this form the lanes' keys stay out of the mask's loop over rows.
        if self._varies(index) and fits_32_bits(index, self.ranges):
            return self.define(f"{self._by_lane(index)[0]} > -1", torch.bool, True)
        return super().nonnegative(index)

    def store(
        self, buffer: Buffer, index: Expr, value: Operand, mask: Operand | None = None
    ) -> None:
        assert mask is not None
        start, index = self.address(Element(buffer, index))
        if self._lane_stride(index) == 1:
            arguments = f"{self._at(start, index)}, n, {self.vector(value)}, {mask.text}"
            return self.out.line(f"at::accumulate_along({arguments});")
        offset = self._by_lane(index)[0] if self._varies(index) else f"i64({self.spell(index)})"
        self.out.line(f"at::accumulate({start}, {offset}, {self.vector(value)}, {mask.text});")


class _AttentionPrinter:
    def __init__(self, step: Attention) -> None:
        self.step, self.out, self.spell = step, cpp_writer(), ScalarSpeller()
        self.buffers, self.sizes = arguments_of(step)
        self.names = {buffer: f"tensor{n}" for n, buffer in enumerate(self.buffers, 1)}
        self.storage, self.dtype = storage_type(step.query.dtype), step.score.params[_SCORE]
        self.dims = f"{step.query.sizes[3]}, {step.value.sizes[3]}"
        captured = step.gradients.captured if step.gradients else ()
        ends = itertools.accumulate((buffer.numel for buffer in captured), initial=ZERO)
        *starts, self.captured_size = ends
        self.captured_starts = dict(zip(captured, starts))

    def print(self, head: str) -> list[Line]:
        step, out = self.step, self.out
        with out.block(f"{head}(const i64* args) {{", "}"):
            out.line("namespace at = sl::attention;")
            out.line(f"constexpr int N = sl::kPanel<{storage_type(self.dtype)}>;")
            for slot, buffer in enumerate(self.buffers, 1):
                kind = f"{'const ' * (buffer not in step.writes)}{storage_type(buffer.dtype)}*"
                out.line(f"const auto {self.names[buffer]} = ({kind})args[{slot}];")
            for slot, size in enumerate(self.sizes, 1 + len(self.buffers)):
                out.line(f"const i64 {size} = args[{slot}];")
            self._problem()
            self._mask()
            self._score()
            self._factor()
            out.line("const at::Mods mods{mask, score, factor};")
            self._backward(step.gradients) if step.gradients else self._forward()
        return out.lines

    def _problem(self) -> None:
        step = self.step
        batches, heads, queries, _ = step.query.sizes
        key_batches, key_heads, keys, _ = step.key.sizes
        sizes = self._list([batches, heads, key_batches, key_heads, queries, keys])
        numbers = step.scale, step.log_unit, step.empty_weight
        fields = [
            f"sl::Heap(args), args[0], {sizes}",
            ", ".join(literal(number, torch.float64) for number in numbers),
            *map(self._tensor, (step.query, step.key, step.value)),
            self._blocks(),
        ]
        self._aggregate(f"at::Problem<{self.storage}> problem", fields)

    def _blocks(self) -> str:
        if not (blocks := self.step.blocks):
            return "{at::kAll, at::kAll}"
        lists = map(self._block_list, (blocks.partial, blocks.full))
        return f"{{{self._list(blocks[:2])}, {', '.join(lists)}}}"

    def _block_list(self, blocks: BlockList | None) -> str:
        if blocks is None:
            return "{}"
        reach = []  # of both tensors; a batch or head of one broadcasts, so it has no end
        for dim, sizes in enumerate(zip(blocks.counts.sizes, blocks.indices.sizes)):
            ends = [size for size in sizes if dim == 2 or size != 1]
            reach.append(self.spell(simplify(Min(ends[0], ends[-1]))) if ends else "at::kAll")
        fields = [*map(self._tensor, blocks), *reach, self.spell(blocks.indices.sizes[3])]
        return f"{{{', '.join(fields)}}}"

    def _forward(self) -> None:
        step = self.step
        results = map(self._tensor, (step.out, step.logsumexp, step.max_score))
        self._aggregate(f"at::ForwardResults<{self.storage}> results", list(results))
        operands = self._operands()
        self.out.line(f"return at::forward<at::{operands}, {self.dims}>(problem, results, mods);")

    def _operands(self) -> str:
        query, key, value = self.step.query, self.step.key, self.step.value
        group = query.sizes[1] / key.sizes[1]
        rows = product([query.sizes[2], group]) if group.is_Integer else query.sizes[2]
        if rows.is_Integer and rows <= _FEW_ROWS and key.strides[3] == value.strides[3] == 1:
            return "OneRowOperands" if rows == 1 else "DirectOperands"
        return "TileOperands"

    def _backward(self, gradients: Gradients) -> None:
        step, out = self.step, self.out
        self._joint(gradients.joint)
        saved = step.logsumexp if self.dtype == torch.float32 else None  # float64 needs more bits
        views = step.out, gradients.out, saved, gradients.logsumexp, *gradients[2:5]
        kind = storage_type(gradients.logsumexp.dtype) if gradients.logsumexp else "f32"
        tensors = f"at::BackwardTensors<{self.storage}, {kind}> tensors"
        self._aggregate(tensors, list(map(self._tensor, views)))
        with out.block("const auto write_captured = [=](const at::CapturedSums& sums) {", "};"):
            for buffer, start in self.captured_starts.items():
                out.line(f"sums.write({self.names[buffer]}, {self._list([start, buffer.numel])});")
        arguments = f"mods, joint, {self.spell(self.captured_size)}, write_captured"
        recounts = str(gradients.recounts).lower()
        out.line(f"return at::backward<{self.dims}, {recounts}>(problem, tensors, {arguments});")

    def _mask(self) -> None:
        if not (body := self.step.mask):
            return self.out.line("const at::NoMask mask{};")
        outer, inner = f"i64 {BATCH}, i64 {KEY}, int n", f"i64 {HEAD}, i64 {QUERY}"
        with self._mod("mask", body, outer, inner, {HEAD, QUERY}) as (printer, replay):
            _run(replay)
            self._return(printer, replay.values[body.results[0]])

    def _score(self) -> None:
        body = self.step.score
        if body.results == (_SCORE,) and not body.instructions:
            return self.out.line("const at::NoScoreMod score{};")
        with self._mod("score", body, _ROW, self._panel, {KEY}) as (printer, replay):
            _run(replay)
            self._return(printer, replay.values[body.results[0]])

    def _factor(self) -> None:
        if not (body := self.step.factor):
            return self.out.line("const at::NoFactor factor{};")
        with self._mod("factor", body, _ROW, f"i64 {KEY}, int n", {KEY}) as (printer, replay):
            _run(replay)
            self._return(printer, replay.values[body.results[0]])

    def _joint(self, body: Body) -> None:
        outer, inner = f"{_ROW}, f64* sums", f"{self._panel}, auto softmax"
        with self._mod("joint", body, outer, inner, {KEY}) as (printer, replay):
            _run(replay, _depending_on(body, {_GRADIENT}, set()))
            modified = printer.vector(replay.values[body.results[0]])
            replay.values[_GRADIENT] = printer.define(f"softmax({modified})", self.dtype, True)
            _run(replay)
            self._return(printer, replay.values[body.results[1]])

    @property
    def _panel(self) -> str:
        return f"Vec<{storage_type(self.dtype)}, N> raw, i64 {KEY}, int n, Vec<bool, N> visible"

    @contextlib.contextmanager
    def _mod(
        self, name: str, body: Body, outer: str, inner: str, varying: set[Variable]
    ) -> Iterator[tuple[BodyPrinter, Replay]]:
        """Prints what needs no parameter and nothing `varying`, and opens the inner function."""
        out = self.out
        printer = _ModPrinter(out, self._address, ranges_of(self.step.axes), KEY, "N", "n")
        params = Operand("raw", self.dtype, True), Operand("visible", torch.bool, True)
        replay = Replay(body, printer, params[: len(body.params)])
        with out.block(f"const auto {name} = [=]({outer}, int& faults) {_INLINE} {{", "};"):
            _run(replay, _depending_on(body, set(range(len(body.params))), varying))
            with out.block(f"return [=, &faults]({inner}) {_INLINE} {{", "};"):
                yield printer, replay

    def _return(self, printer: BodyPrinter, result: Operand) -> None:
        self.out.origin = None
        self.out.line(f"return {printer.vector(result)};")

    def _address(self, element: Element) -> tuple[str, Expr]:
        if element.buffer in self.captured_starts:
            return (
                f"sums + {self.spell.tight(self.captured_starts[element.buffer])}",
                element.offset,
            )
        return self.names[element.buffer], element.offset

    def _tensor(self, view: View | None) -> str:
        if view is None:
            return "{}"
        strides = [ZERO if size == 1 else step for size, step in zip(view.sizes, view.strides)]
        offset = "" if view.offset == 0 else f" + {self.spell.tight(view.offset)}"
        return f"{{{self.names[view.buffer]}{offset}, {self._list(strides)}}}"

    def _aggregate(self, declaration: str, fields: Sequence[str]) -> None:
        with self.out.block(f"const {declaration}{{", "};"):
            for field in fields:
                self.out.line(f"{field},")

    def _list(self, sizes: Sequence[Expr]) -> str:
        return ", ".join(map(self.spell, sizes))


def _depending_on(body: Body, values: set[int], positions: set[Variable]) -> set[int]:
    """The numbers of `values`, and of all that is computed from them or from `positions`."""
    found = set(values)
    for number, instruction in body.numbered():
        mentioned = {v for index in instruction.indices for v in variables(index)}
        if found.intersection(instruction.inputs) or mentioned & positions:
            found.add(number)
    return found


def _run(replay: Replay, later: Collection[int] = ()) -> None:
    """Prints the instructions that have not been printed, but for those that must come `later`."""
    for number, _ in replay.body.numbered():
        if number not in replay.values and number not in later:
            replay.run(number)
