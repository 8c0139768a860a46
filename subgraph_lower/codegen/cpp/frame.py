"""The loops, names and arrays of one generated function."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...index import Expr, Ranges, Variable, bounds, product, ranges_of
from ...ir import Level, Mark, Storage
from ..source import Writer
from .spelling import ScalarSpeller


def _is_counted(level: Level) -> bool:
    """Signed arithmetic wraps here, so only a count from zero tells the compiler the trips."""
    return not level.start.is_Integer and (level.end - level.start).is_Integer


def progress(level: Level) -> Expr:
    """How far an open loop is past its start, in the form that is a constant once unrolled."""
    if _is_counted(level) and not level.overlaps:
        return Variable(f"{level.variable}_next")
    return level.variable - level.start


class HeapArray(NamedTuple):
    kind: str
    length: Expr
    is_per_thread: bool


class Frame:
    def __init__(self, out: Writer) -> None:
        self.out = out
        self.names: dict[Expr, str] = {}
        self.ranges: Ranges = frozenset()
        self.spell = ScalarSpeller(lambda: self.ranges)
        self.spell.names = self.names
        self._on_heap: list[tuple[str, str, Expr]] = []
        self.heap: list[HeapArray] = []
        self._serial = itertools.count()

    @contextlib.contextmanager
    def naming(self, formulas: Iterable[Expr]) -> Iterator[None]:
        fresh = [each for each in formulas if each not in self.names]
        for formula in fresh:
            name = self.out.fresh(f"x{next(self._serial)}")
            self.out.line(f"const i64 {name} = {self.spell(formula)};")
            self.names[formula] = name
        yield
        for formula in fresh:
            del self.names[formula]

    @contextlib.contextmanager
    def loops(self, levels: Iterable[Level]) -> Iterator[None]:
        """Plain loops, whatever threads the levels are marked for.

        Their names are left out, since those may use the variables of levels that have ended.
        """
        with contextlib.ExitStack() as stack:
            for level in levels:
                stack.enter_context(self.loop(level.but(names=())))
            yield

    @contextlib.contextmanager
    def loop(self, level: Level, condition: str = "") -> Iterator[None]:
        out, axis, step = self.out, level.variable, int(level.step * level.lanes)
        start, end, name = level.start, level.end, str(axis)
        is_counted = _is_counted(level)
        if is_counted or level.overlaps:
            name, start, end = f"{axis}_next", start - start, end - start
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        test = " && ".join(filter(None, [f"{name} < {self.spell(end)}", condition]))
        header = f"for (i64 {name} = {self.spell(start)}; {test}; {advance}) {{"
        out.origin = None
        with out.block("SL_UNROLL " * (level.mark is Mark.UNROLLED) + header, "}"):
            if level.overlaps:
                out.line(f"const i64 {axis} = sl::min({name}, {end - step});")
            elif is_counted:
                out.line(f"const i64 {axis} = {self.spell(level.start)} + {name};")
            if level.is_ragged:
                out.line(f"const i64 n = sl::min({self.spell(end)} - {name}, {step});")
            with self.within([level]):
                yield

    @contextlib.contextmanager
    def threads(self, level: Level, function: str = "sl::parallel") -> Iterator[None]:
        out, count = self.out, self.spell(level.end - level.start)
        name = level.variable if level.start == 0 else "chunk"
        out.origin = None
        with out.block(f"if (const i64 chunks = {count}; chunks > 0) {{", "}"):  # noqa: SIM117
            with out.block(f"faults |= {function}(chunks, threads, [=](i64 {name}) {{", "});"):
                out.line("int faults = 0;")
                if level.start != 0:
                    out.line(f"const i64 {level.variable} = {self.spell(level.start)} + chunk;")
                with self.within([level]):
                    yield
                out.origin = None
                out.line("return faults;")

    @contextlib.contextmanager
    def distributed(self, levels: Sequence[Level], thread: Level) -> Iterator[None]:
        out, spell = self.out, self.spell
        out.origin = None
        out.line(f"const i64 tasks = {spell(product(level.trips for level in levels))};")
        out.line(f"const i64 last = sl::share(tasks, {thread.variable} + 1, chunks);")
        first = f"sl::share(tasks, {thread.variable}, chunks)"
        with out.block(f"for (i64 task = {first}; task < last; ++task) {{", "}"):
            for number, level in enumerate(levels):
                inner = product(each.trips for each in levels[number + 1 :])
                text = "task" + (f" / {spell.tight(inner)}" if inner != 1 else "")
                text += f" % {spell.tight(level.trips)}" if number else ""
                text += f" * {level.step}" if level.step != 1 else ""
                out.line(f"const i64 {level.variable} = {text};")
            with self.within(levels):
                yield

    @contextlib.contextmanager
    def within(self, levels: Sequence[Level]) -> Iterator[None]:
        outside = self.ranges
        self.ranges |= ranges_of(level.axis for level in levels)
        with self.naming(formula for level in levels for formula in level.names):
            yield
        self.ranges = outside

    def array(self, name: str, kind: str, count: Expr, storage: Storage, is_shared: bool) -> None:
        """Threads would copy an array that they captured, so they share a pointer to it."""
        if storage is Storage.HEAP:
            return self._on_heap.append((name, kind, count))
        owner = self.out.fresh(f"{name.rstrip('_')}_memory") if is_shared else name
        self.out.line(f"alignas(64) {kind} {owner}[{max(int(count), 1)}];")
        if is_shared:
            self.out.line(f"{kind}* {name} = {owner};")

    def allocate_heap(self, is_per_thread: bool) -> None:
        """One block for the arrays so far. Several would go back to the system after each call."""
        arrays, self._on_heap = self._on_heap, []
        if not arrays:
            return
        for _, kind, count in arrays:
            self.heap.append(HeapArray(kind, bounds(count, self.ranges)[1] or count, is_per_thread))
        out, owner = self.out, self.out.fresh("scratch")
        sizes = ", ".join(f"sl::bytes_for<{kind}>({self.spell(n)})" for _, kind, n in arrays)
        out.line(f"const sl::Arena<{len(arrays)}> {owner}(heap, {{{sizes}}});")
        out.line(f"if (!{owner}.memory.data) return sl::kOutOfMemory;")
        for number, (name, kind, _) in enumerate(arrays):
            out.line(f"{kind}* {name} = {owner}.part<{kind}>({number});")
