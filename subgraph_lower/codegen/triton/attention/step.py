"""Prints an `Attention` step: its mods, and kernels that describe it to the hand-written tile code.

The text does not mention the step's or the buffers' names, so repeated layers compile once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ....index import (
    ONE,
    ZERO,
    Constant,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    as_expr,
    ceil_div,
    exact_quotient,
    expand,
    power_of_two,
    product,
)
from ....ir import Body, Buffer, View, contiguous_strides
from ....ir.attention import Attention, BlockList, Gradients, ScoreTile
from ....launches import Config
from ..function import Function, Module, TritonModule
from ..spelling import type_name
from .mods import leading_parameters, print_mod

_QUERIES, _KEYS = Constant("QUERIES"), Constant("KEYS")  # the sides of a tile
_TRANSPOSED_COLUMNS, _ROUNDED_TILE = 32, 1024
_FEWEST_LANES = 16  # that `tl.dot` sums over

_Lists = Sequence[BlockList | None]


def attention_module(step: Attention) -> TritonModule:
    printer = _AttentionPrinter(step)
    if step.gradients:
        printer.backward(step.gradients)
    elif printer.plan.splits == 1:
        printer.forward(step.out, step.logsumexp, step.max_score)
    else:
        printer.split_forward()
    return printer.module.finish()


class _Call(NamedTuple):
    """A call that is printed with one argument on each line."""

    function: str
    arguments: Mapping[str, str | _Call]


class _Kernel(Function):
    """Names each pointer after its role, and spells the operands of the tile code."""

    def __init__(
        self, roles: dict[Buffer, str], constants: Sequence[str] = (), leading: Sequence[str] = ()
    ) -> None:
        super().__init__(constants, leading)
        self._roles = roles

    def stem_for(self, buffer: Buffer) -> str:
        return self._roles.get(buffer, "captured")

    def listed(self, *numbers: Expr | int) -> str:
        return ", ".join(self.spell(as_expr(number)) for number in numbers)

    def tensor(self, view: View | None, is_written: bool = False, is_tiled: bool = True) -> str:
        if view is None:
            return "None"
        start = self.pointer(view.buffer, is_written)
        start += f" + {self.spell.tight(view.offset)}" if view.offset != 0 else ""
        self.reach[view.at([size - 1 for size in view.sizes]).offset] = None
        numbers = [ZERO if size == 1 else step for size, step in zip(view.sizes, view.strides)]
        if view.rank == 4 and is_tiled:
            width = int(view.sizes[3])
            numbers += [width, max(power_of_two(width), _FEWEST_LANES)]
        else:
            numbers += [0] * (4 - view.rank) + [1, 1]
        return f"tiles.Tensor({start}, {self.listed(*numbers)})"

    def print(self, call: _Call, before: str = "", after: str = "") -> None:
        with self.out.block(f"{before}{call.function}(", f"){after}"):
            for name, argument in call.arguments.items():
                if isinstance(argument, _Call):
                    self.print(argument, f"{name}=", ",")
                else:
                    self.out.line(f"{name}={argument},")


class _AttentionPrinter:
    def __init__(self, step: Attention) -> None:
        assert step.tiling is not None
        self.step, self.plan, self.module = step, step.tiling, Module(step)
        self.batches, self.heads, self.queries, self.keys = (size for _, size in step.axes)
        self.dtype = step.score.params[0]
        self.lists: _Lists = step.blocks[2:] if step.blocks else (None, None)
        self.roles = _roles(step)
        self.mask = self._mod("mask_mod", step.mask, ["check"])
        self.score = self._mod("score_mod", step.score, ["check"])
        self.factor = self._mod("weight_factor", step.factor, [])
        if step.blocks and step.may_repeat_blocks:
            self.lists = self._distinct_lists()

    def forward(self, out: View | None, logsumexp: View | None, max_score: View | None) -> None:
        kernel = self._kernel()
        arguments = {"results": self._results(kernel, out, logsumexp, max_score)}
        self._launch(kernel, "forward.forward", arguments, self._query_tiles, self.plan.forward)

    def split_forward(self) -> None:
        step, splits = self.step, self.plan.splits
        rows = expand(self.batches * splits), self.heads, self.queries
        weighted = self._scratch("weighted", (*rows, step.value.sizes[3]))
        views = weighted, self._scratch("top", rows), self._scratch("total", rows)

        def parts(kernel: _Kernel, is_written: bool) -> _Call:
            tensors = [kernel.tensor(view, is_written) for view in views]
            fields = zip(("splits", "weighted", "top", "total"), [kernel.listed(splits), *tensors])
            return _Call("forward.Parts", dict(fields))

        kernel, programs = self._kernel(), self._query_tiles * splits
        arguments = {"parts": parts(kernel, True)}
        self._launch(kernel, "forward.forward_part", arguments, programs, self.plan.forward)
        kernel, most = (
            _Kernel(self.roles),
            int(splits) if splits.is_Integer else self.plan.most_splits,
        )
        merged: dict[str, str | _Call] = {
            "heads": kernel.listed(self.heads),
            "queries": kernel.listed(self.queries),
            **self._units,
            "parts": parts(kernel, False),
            "results": self._results(kernel, step.out, step.logsumexp, step.max_score),
            "MOST_SPLITS": str(power_of_two(most)),
        }
        self._run(kernel, "forward.merge", merged, self.batches * self.heads * self.queries)

    def backward(self, gradients: Gradients) -> None:
        step, rows = self.step, self.step.query.sizes[:3]
        mean, rest = self._scratch("mean", rows), self._scratch("rest", rows)
        top = self._scratch("top", rows) if gradients.recounts else None
        sums = {buffer: self._sums_for(buffer) for buffer in gradients.captured}
        self.module.zeroed += sums.values()

        def shared(kernel: _Kernel, name: str, effects: Sequence[str]) -> _Call:
            fields = {
                "of_out": kernel.tensor(gradients.out),
                "logsumexp": kernel.tensor(step.logsumexp),
                "mean": kernel.tensor(mean, is_written=bool(effects)),
                "top": kernel.tensor(top, is_written=bool(effects)),
                "rest": kernel.tensor(rest, is_written=bool(effects)),
                "joint": _use(kernel, self._mod(name, gradients.joint, effects, sums)),
            }
            return _Call("backward.Backward", fields)

        kernel = self._kernel()
        arguments: dict[str, str | _Call] = {
            "g": shared(kernel, "all_gradients", ["check", "store"]),
            "out": kernel.tensor(step.out),
            "of_logsumexp": kernel.tensor(gradients.logsumexp),
            "of_query": kernel.tensor(gradients.query, is_written=True),
        }
        tilings = self.plan.query_gradients
        self._launch(kernel, "backward.query_gradients", arguments, self._query_tiles, tilings)

        transposed, kernel = self._transposed_lists(), self._kernel()
        key_batches, key_heads = step.key.sizes[:2]
        sharers = _quotient(self.batches, key_batches) * _quotient(self.heads, key_heads)
        arguments = {
            "g": shared(kernel, "score_gradient", []),
            "key_heads": kernel.listed(key_heads),
            "sharers": kernel.listed(sharers),
            "of_key": kernel.tensor(gradients.key, is_written=True),
            "of_value": kernel.tensor(gradients.value, is_written=True),
        }
        programs = key_batches * key_heads * _count_tiles(self.keys, self.plan.key_block, _KEYS)
        tilings = self.plan.key_gradients
        self._launch(kernel, "backward.key_gradients", arguments, programs, tilings, transposed)
        for buffer, summed in sums.items():
            if summed != buffer:
                self._round(summed, buffer)

    def _sums_for(self, gradient: Buffer) -> Buffer:
        if gradient.dtype == self.dtype:
            return gradient
        return self._scratch("sums", (gradient.span,)).buffer

    def _round(self, sums: Buffer, gradient: Buffer) -> None:
        kernel = _Kernel(self.roles)
        kernel.reach[gradient.span] = None
        arguments = {
            "sums": kernel.pointer(sums),
            "gradient": kernel.pointer(gradient, is_written=True),
            "count": kernel.listed(gradient.span),
            "TILE": str(_ROUNDED_TILE),
        }
        self._run(kernel, "backward.round_sums", arguments, ceil_div(gradient.span, _ROUNDED_TILE))

    @property
    def _grid_of_blocks(self) -> tuple[Expr, ...]:
        """Batches and heads, or 1 where all share their lists; then rows and columns."""
        views = [view for lists in self.step.block_lists for view in lists]
        outer = enumerate((self.batches, self.heads))
        return (
            *(size if any(view.sizes[dim] != 1 for view in views) else ONE for dim, size in outer),
            ceil_div(self.queries, self.plan.query_block),
            ceil_div(self.keys, self.plan.key_block),
        )

    def _scratch_lists(self, role: str, sizes: Sequence[Expr]) -> BlockList:
        counts = self._scratch(f"{role}_counts", sizes[:3], torch.int32)
        return BlockList(counts, self._scratch(f"{role}_indices", sizes, torch.int32))

    def _distinct_lists(self) -> _Lists:
        kernel, sizes = _Kernel(self.roles), self._grid_of_blocks
        made = [lists and self._scratch_lists("distinct", sizes) for lists in self.lists]
        arguments: dict[str, str | _Call] = {"heads": kernel.listed(sizes[1])}
        for name, given, distinct in zip(("partial", "full"), self.lists, made):
            arguments[name] = self._lists(kernel, given)
            arguments[f"distinct_{name}"] = self._lists(kernel, distinct, is_written=True)
        arguments["faults"] = kernel.fault_word()
        self._run(kernel, "lists.without_repeats", arguments, product(sizes[:3]))
        return made

    def _transposed_lists(self) -> _Lists:
        """The lists by columns of blocks. One launch makes both."""
        given = [lists for lists in self.lists if lists]
        if not given:
            return None, None
        batches, heads, rows, columns = self._grid_of_blocks
        kernel, transposed = _Kernel(self.roles), []
        programs = batches * heads * ceil_div(columns, _TRANSPOSED_COLUMNS)
        kernel.out.line("program = tl.program_id(0).to(INDEX)")
        for number, lists in enumerate(given):
            transposed.append(self._scratch_lists("column", (batches, heads, columns, rows)))
            arguments: dict[str, str | _Call] = {
                "program": f"program // {len(given)}",
                "by_rows": self._lists(kernel, lists),
                "by_columns": self._lists(kernel, transposed[-1], is_written=True),
                "heads": kernel.listed(heads),
                "COLUMNS": str(_TRANSPOSED_COLUMNS),
            }
            with kernel.out.block(f"if program % {len(given)} == {number}:"):
                kernel.print(_Call("backward.turn_lists", arguments))
        kernel.libraries |= {"tiles", "backward"}
        self.module.launch("attention_turn_lists", kernel, programs * len(given), [Config({})])
        return [*transposed, None][:2]

    @property
    def _query_tiles(self) -> Expr:
        packed = self.plan.packed_heads
        tiles = _count_tiles(self.queries, self.plan.query_block, _QUERIES, packed)
        return self.batches * _quotient(self.heads, packed) * tiles

    @property
    def _scale_and_unit(self) -> tuple[float, float]:
        """With no score_mod, a positive scale joins the factor in the exponent."""
        scale = self.step.scale
        return (1.0, scale) if self.score is None and 1e-30 < scale < 1e30 else (scale, 1.0)

    @property
    def _units(self) -> dict[str, str]:
        numbers = self._scale_and_unit[1], self.step.log_unit, self.step.empty_weight
        return dict(zip(("unit", "log_unit", "empty_weight"), map(_number, numbers)))

    def _kernel(self) -> _Kernel:
        return _Kernel(self.roles, (_QUERIES.name, _KEYS.name))

    def _scratch(self, role: str, sizes: Sequence[Expr], dtype: torch.dtype | None = None) -> View:
        name = f"{self.step.name}_{role}_{len(self.module.workspace)}"
        layout = tuple(sizes), contiguous_strides(sizes)
        buffer = Buffer(name, dtype or self.dtype, self.step.device, *layout)
        self.module.workspace.append(buffer)
        self.roles[buffer] = role
        return buffer.whole

    def _mod(
        self,
        name: str,
        body: Body | None,
        effects: Sequence[str],
        sums: Mapping[Buffer, Buffer] | None = None,
    ) -> tuple[str, Function] | None:
        """None for a mod that only hands on its score, or its gradient."""
        if body is None or (not body.instructions and body.results in ((0,), (0, 2))):
            return None
        function = _Kernel(self.roles, leading=leading_parameters(body))
        print_mod(function, self.step, body, effects, sums or {})
        return self.module.define(name, function), function

    def _launch(
        self,
        kernel: _Kernel,
        function: str,
        arguments: Mapping[str, str | _Call],
        programs: Expr,
        tilings: Sequence[ScoreTile],
        transposed: _Lists | None = None,
    ) -> None:
        problem = self._problem(kernel, transposed)
        configs = [
            Config(
                {_QUERIES.name: queries, _KEYS.name: keys}, warps, stages, keeps_threads=warps > 4
            )
            for queries, keys, warps, stages in tilings
        ]
        self._run(kernel, function, {"p": problem, **arguments}, programs, configs)

    def _run(
        self,
        kernel: _Kernel,
        function: str,
        arguments: Mapping[str, str | _Call],
        programs: Expr,
        configs: Sequence[Config] = (Config({}),),
    ) -> None:
        library, name = function.split(".")
        kernel.libraries |= {"tiles", library}
        kernel.out.origin = self.step.origin
        kernel.print(_Call(function, {"program": "tl.program_id(0).to(INDEX)", **arguments}))
        self.module.launch(f"attention_{name}", kernel, programs, configs)

    def _problem(self, kernel: _Kernel, transposed: _Lists | None) -> _Call:
        step, plan = self.step, self.plan
        checks = step.blocks or any(mod.having("check") for mod in step.mods)
        packed = plan.packed_heads if transposed is None else ONE
        partial, full = transposed or self.lists
        fields: dict[str, str | _Call] = {
            "query": kernel.tensor(step.query),
            "key": kernel.tensor(step.key),
            "value": kernel.tensor(step.value),
            "heads": kernel.listed(self.heads),
            "group": kernel.listed(Max(_quotient(self.heads, step.key.sizes[1]), 1)),
            "queries": _axis(kernel, self.queries, plan.query_block, _QUERIES, packed),
            "keys": _axis(kernel, self.keys, plan.key_block, _KEYS, ONE),
            "partial": self._lists(kernel, partial),
            "full": self._lists(kernel, full),
            "mask": _use(kernel, self.mask),
            "score": _use(kernel, self.score),
            "factor": _use(kernel, self.factor),
            "scale": _number(self._scale_and_unit[0]),
            **self._units,
            "dtype": type_name(self.dtype),
            "precision": repr(plan.precision),
            "faults": kernel.fault_word() if checks and transposed is None else "None",
        }
        return _Call("tiles.Problem", fields)

    def _lists(
        self, kernel: _Kernel, lists: BlockList | None, is_written: bool = False
    ) -> str | _Call:
        if lists is None:
            return "None"
        fields = {n: kernel.tensor(v, is_written, False) for n, v in lists._asdict().items()}
        for dim, name in enumerate(("batches", "heads", "rows")):
            # A batch or head of one broadcasts, so it reaches as far as the query does.
            ends = [view.sizes[dim] for view in lists if dim == 2 or view.sizes[dim] != 1]
            ends = ends or [self.step.query.sizes[dim]]
            fields[name] = kernel.listed(ends[0] if ends[0] == ends[-1] else Min(*ends))
        return _Call("tiles.Lists", {**fields, "capacity": kernel.listed(lists.indices.sizes[3])})

    def _results(self, kernel: _Kernel, *views: View | None) -> _Call:
        tensors = [kernel.tensor(view, is_written=True) for view in views]
        return _Call("forward.Results", dict(zip(("out", "logsumexp", "max_score"), tensors)))


def _roles(step: Attention) -> dict[Buffer, str]:
    names = "query", "key", "value", "out", "logsumexp", "max_score"
    views = [(name, getattr(step, name)) for name in names]
    if gradients := step.gradients:
        views += [(f"of_{name}", getattr(gradients, name)) for name in names[:-1]]
        views += [("of_captured", buffer.whole) for buffer in gradients.captured]
    for kind, lists in zip(("partial", "full"), step.block_lists):
        views += [(f"{kind}_{name}", view) for name, view in lists._asdict().items()]
    return {view.buffer: name for name, view in reversed(views) if view}


def _use(kernel: _Kernel, mod: tuple[str, Function] | None) -> str:
    if mod is None:
        return "None"
    captures = "".join(f"{each}, " for each in kernel.pass_on(mod[1])).rstrip()
    return f"tiles.Mod({mod[0]}, ({captures}))"


def _axis(kernel: _Kernel, size: Expr, block: Expr, tile: Expr, packed: Expr) -> str:
    kernel.note_reach((size + block) * packed)
    # A walk takes whole blocks, so the last one must be whole too.
    is_even = (block * packed).is_Integer and exact_quotient(size, block) is not None
    is_ragged = f"{block * packed} % {tile} != 0" if is_even else "True"
    heads = "None" if packed == 1 else kernel.listed(packed)
    return f"tiles.Axis({kernel.listed(size, block, tile)}, {heads}, {is_ragged})"


def _count_tiles(size: Expr, block: Expr, tile: Expr, packed: Expr = ONE) -> Expr:
    """As `attention_tiles.count_tiles`."""
    whole = FloorDiv(size, block) * ceil_div(block * packed, tile)
    return whole + ceil_div(Mod(size, block) * packed, tile)


def _quotient(size: Expr, divisor: Expr) -> Expr:
    exact = exact_quotient(size, divisor)
    return FloorDiv(size, Max(divisor, 1)) if exact is None else exact


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'
