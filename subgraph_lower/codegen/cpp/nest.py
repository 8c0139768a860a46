"""Prints a planned `Nest` as one C++ function."""

from __future__ import annotations

import contextlib
from collections import defaultdict

from ...index import ZERO, Expr, Range, product, ranges_of, stride_of, substitute, variables
from ...ir import Body, Element, Loop, Nest, Replay, arguments_of
from ...ir.cpu_plan import PER_CHUNK, WORK_PER_THREAD, CpuPlan, StagePlan
from ...ir.printer import Line
from .body import BodyPrinter
from .folds import Reduction, Scan
from .frame import Frame
from .spelling import ScalarSpeller, cpp_writer, storage_type


def nest_function(nest: Nest, name: str) -> list[Line]:
    """`int name(buffers..., sizes..., threads)`, which returns the faults."""
    return _NestPrinter(nest).print(name)


class _NestPrinter:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.out = nest, cpp_writer()
        self.plan: CpuPlan = nest.plan
        self.names = {b: self.out.fresh(b.name.rstrip("_")) for b in nest.buffers + nest.locals}
        self.tile_ranges = frozenset(Range(x.variable, ZERO, x.end - 1) for x in self.plan.outer)
        self.spell = ScalarSpeller(lambda: self.tile_ranges)
        self.frame = Frame(self.out, self.spell)
        self.stages = [_StagePrinter(self, *pair) for pair in zip(nest.stages, self.plan.stages)]
        self.folds = [fold for stage in self.stages for fold in stage.folds.values()]

    def address(self, element: Element) -> tuple[str, Expr]:
        return self.names[element.buffer], self.plan.scratch_offsets.get(element, element.offset)

    def print(self, name: str) -> list[Line]:
        buffers, sizes = arguments_of(self.nest)
        params = [
            f"{'const ' * (b not in self.nest.writes)}{storage_type(b.dtype)}* {self.names[b]}"
            for b in buffers
        ] + [f"i64 {size}" for size in (*sizes, "threads")]
        with self.out.block(f"SL_OUTLINE int {name}({', '.join(params)}) {{", "}"):
            self._threads() if self.plan.parallel else self._chunk()
        return self.out.lines

    def _threads(self) -> None:
        out, plan = self.out, self.plan
        tasks = product(level.trips for level in plan.outer[: plan.parallel])
        out.line(f"const i64 tasks = {self.spell(tasks)};")
        most = "tasks - 1" if plan.splits_scan else "tasks"
        worthwhile = f"{self.spell.tight(plan.work)} / {WORK_PER_THREAD}"
        out.line(f"const i64 chunks = sl::chunk_count(threads, {most}, {worthwhile});")
        for fold in self.folds:
            fold.states[-1].allocate_for_all_chunks()
        out.line("int faults = 0;")
        passes = "for (i64 pass = 0; pass < 1 + (chunks > 1); ++pass) {"
        with out.block(passes, "}") if plan.splits_scan else contextlib.nullcontext():
            with out.block("faults |= sl::parallel(chunks, [=](i64 chunk) {", "});"):
                self._chunk()
            if plan.splits_scan:
                (scan,) = self.folds
                assert isinstance(scan, Scan)
                with out.block("if (pass == 0) {", "}"):
                    scan.join_chunks()
        for fold in self.folds:
            fold.leave(PER_CHUNK)
        out.origin = None
        out.line("return faults;")

    def _chunk(self) -> None:
        self.out.line("int faults = 0;")
        for buffer, count in self.plan.scratch.items():
            kind = storage_type(buffer.dtype)
            self.frame.array(self.names[buffer], kind, count, buffer.dtype.itemsize)
        for fold in self.folds:
            for state in fold.states:
                state.allocate()
            fold.enter(PER_CHUNK)
        self._tasks() if self.plan.parallel else self._outer(0)
        self.out.origin = None
        for fold in self.folds:
            fold.states[-1].publish()
        if any(stage.streamed for stage in self.plan.stages):
            self.out.line("sl::finish_streaming();")
        self.out.line("return faults;")

    def _tasks(self) -> None:
        out, levels = self.out, self.plan.outer[: self.plan.parallel]
        piece, pieces = "chunk", "chunks"
        if self.plan.splits_scan:
            # There is one more piece than chunks: the first needs no carry, the last gives none.
            piece, pieces = "chunk + pass", "chunks + (chunks > 1)"
            out.line("const bool stores = pass == 1 || chunk == 0;")
            begin = f"sl::share(tasks, chunk, {pieces}) * {levels[0].step}"
            out.line(f"const i64 first = pass == 0 ? {begin} : -1;")
        last = out.fresh("last")
        out.line(f"const i64 {last} = sl::share(tasks, {piece} + 1, {pieces});")
        with out.block(
            f"for (i64 task = sl::share(tasks, {piece}, {pieces}); task < {last}; ++task) {{", "}"
        ):
            for number, level in enumerate(levels):
                inner = product(each.trips for each in levels[number + 1 :])
                text = "task" + (f" / {self.spell.tight(inner)}" if inner != 1 else "")
                text += f" % {self.spell.tight(level.trips)}" if number else ""
                text += f" * {level.step}" if level.step != 1 else ""
                out.line(f"const i64 {level.variable} = {text};")
            self._outer(len(levels))

    def _outer(self, depth: int) -> None:
        if depth == len(self.plan.outer):
            for stage in self.stages:
                stage.print(0)
            return
        for fold in self.folds:
            fold.enter(depth)
        with self.frame.loops([self.plan.outer[depth]]):
            self._outer(depth + 1)
        for fold in self.folds:
            fold.leave(depth)


class _ScratchReplay(Replay):
    """Indices read from a tensor get new names, under which the plan would not know a local."""

    def __init__(self, body: Body, printer: BodyPrinter, plan: CpuPlan) -> None:
        super().__init__(body, printer)
        self._offsets = plan.scratch_offsets

    def element(self, element: Element) -> Element:
        if element in self._offsets and super().element(element) != element:
            element = Element(element.buffer, self._offsets[element])
        return super().element(element)


class _StagePrinter(BodyPrinter):
    """Puts each instruction in the outermost of the stage's loops that has all its inputs."""

    def __init__(self, nest: _NestPrinter, stage: Loop, plan: StagePlan) -> None:
        ragged = any(level.is_ragged for level in plan.levels)
        ranges = ranges_of(stage.axes)
        super().__init__(nest.out, nest.address, ranges, plan.lane_axis, plan.lanes, "n" * ragged)
        self._body, self._plan, self._frame = stage.body, plan, nest.frame
        self._outer_depth, self._gates_stores = len(nest.plan.outer), nest.plan.splits_scan
        self._replay = _ScratchReplay(stage.body, self, nest.plan)
        self.streamed = plan.streamed
        self._placed = self._place()
        self.folds: dict[int, Reduction | Scan] = {}
        for number, states in plan.states.items():
            fold = stage.body.instructions[number]
            if fold.op == "reduce":
                by_lanes = plan.lane_axis in stage.reduced_by(fold)
                self.folds[number] = Reduction(states, fold.attrs[1:], by_lanes, self, nest.frame)
            else:
                used = [each.attrs[0] for each in stage.body.having("part") if number in each.args]
                self.folds[number] = Scan(states[0], fold.attrs[1], used, self, nest.frame)

    def print(self, depth: int) -> None:
        if self._plan.transposes:
            return self._transpose()
        for element in self._plan.prefetches if depth == len(self._plan.levels) else ():
            self.out.line(f"sl::prefetch<{self.lanes}>({self._at(*self.address(element))});")
        for number in self._placed[depth]:
            self._instruction(number)
        if depth < len(self._plan.levels):
            self.out.origin = None
            for fold in self.folds.values():
                fold.enter(self._outer_depth + depth)
            with self._frame.loops([self._plan.levels[depth]]):
                self.print(depth + 1)
            for number, fold in self.folds.items():
                self.locate(self._body.origin(number))
                fold.leave(self._outer_depth + depth)
        self.out.origin = None

    def _transpose(self) -> None:
        columns, rows = self._plan.levels
        corner = {level.variable: level.start for level in (columns, rows)}
        args = []
        for element, level in (self._body.writes[0], columns), (self._body.reads[0], rows):
            pointer, offset = self.address(element)
            stride = stride_of(offset, level.variable)
            args += [self._at(pointer, substitute(offset, corner)), self.spell(stride)]
        args += [self.spell(level.end - level.start) for level in (rows, columns)]
        self.locate(self._body.origin(0))
        self.out.line(f"sl::copy_transposed({', '.join(args)});")

    def _instruction(self, number: int) -> None:
        instruction, fold = self._body.instructions[number], self.folds.get(number)
        values = self._replay.values
        args = [values[arg] for arg in instruction.args]
        self.locate(self._body.origin(number))
        if isinstance(fold, Reduction):
            fold.step(args)
        elif isinstance(fold, Scan):
            width = len(fold.combiner.dtypes)
            values[number] = fold.step(args[:width], args[width:])
        elif instruction.op == "store" and self._gates_stores:
            with self.out.block("if (stores) {", "}"):
                self._replay.run(number)
        else:
            self._replay.run(number)

    def _place(self) -> dict[int, list[int]]:
        levels = self._plan.levels
        level_depth = {level.variable: depth + 1 for depth, level in enumerate(levels)}
        depths: dict[int, int] = {}
        placed, written = defaultdict(list), {each.buffer for each in self._body.writes}
        for number, instruction in self._body.numbered():
            moving = [v for index in instruction.indices for v in variables(index)]
            needs = [depths[n] for n in instruction.inputs] + [
                level_depth.get(v, 0) for v in moving
            ]
            sees_stores = instruction.op == "load" and instruction.attrs[0].buffer in written
            is_repeated = sees_stores or instruction.op in ("store", "reduce", "scan")
            depths[number] = len(levels) if is_repeated else max(needs, default=0)
            placed[depths[number]].append(number)
        return placed
