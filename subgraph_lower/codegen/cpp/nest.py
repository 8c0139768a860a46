"""Prints a scheduled `Nest` as one C++ function."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from ...ir import Buffer, Carry, Level, Loop, Mark, Nest, Storage, arguments_of
from ...ir.body_text import Line
from ...ir.dtypes import value_dtype
from .frame import Frame, HeapArray
from .leaf import LeafPrinter
from .spelling import cpp_writer, storage_type, value_type

_PATIENCE = "i64 patience = sl::Alarm::kPatience;"


def nest_function(nest: Nest, name: str) -> tuple[list[Line], list[HeapArray]]:
    """`int name(buffers..., sizes..., threads)`, which returns the faults, and its large arrays.

    If it has any of those, it also takes the heap.
    """
    printer = _NestPrinter(nest)
    return printer.print(name), printer.frame.heap


def uses_heap(nest: Nest) -> bool:
    states = (place for leaf in nest.leaves for _, place in leaf.loop.placement.storage)
    return Storage.HEAP in (*nest.all_storage.values(), *states)


class _NestPrinter:
    def __init__(self, nest: Nest) -> None:
        self.root, self.out = nest, cpp_writer()
        self.frame = Frame(self.out)
        self.names = {b: self.out.fresh(b.name.strip("_")) for b in nest.buffers + nest.all_locals}

    def print(self, name: str) -> list[Line]:
        root, out = self.root, self.out
        buffers, sizes = arguments_of(root)
        params = [
            f"{'const ' * (b not in root.writes)}{storage_type(b.dtype)}* {self.names[b]}"
            for b in buffers
        ] + [f"i64 {size}" for size in (*sizes, "threads")]
        params += ["sl::Heap heap"] * uses_heap(root)
        printers = [LeafPrinter(leaf, self.frame, self.names) for leaf in root.leaves]
        with out.block(f"SL_OUTLINE int {name}({', '.join(params)}) {{", "}"):
            out.line("int faults = 0;")
            if any(level.trip_work != 0 for level in root.all_levels):
                out.line("sl::Alarm alarm_memory, *const alarm = &alarm_memory;")
                out.line(_PATIENCE)
            with self.frame.naming(root.names):
                self._allocate(printers, 0)
                self._nest(root, root.levels, printers, 0)
                self._finish_streaming(printers)
            out.line("return faults;")
        return out.lines

    def _allocate(self, printers: Sequence[LeafPrinter], first: int) -> None:
        """What one thread keeps, all at its start, so that nothing is allocated in a loop."""
        found: dict[Buffer, tuple[Level | None, bool]] = {}
        for printer in printers:
            path = printer.leaf.path
            threads = [d for d, x in enumerate(path) if x.mark is Mark.THREADS and d >= first]
            for buffer, depth in printer.leaf.depths.items():
                if first <= depth <= min(threads, default=depth):
                    is_shared = bool(threads) or (buffer in found and found[buffer][1])
                    found[buffer] = printer.leaf.lanes_around(buffer), is_shared
            for fold in printer.folds.values() if not threads else ():
                fold.state.allocate()
        moves = {buffer for nest in self.root.walk() for pair in nest.carries for buffer in pair}
        for buffer, (lanes, is_shared) in found.items():
            kind, storage = storage_type(buffer.dtype), self.root.all_storage[buffer]
            if lanes:
                kind = f"Vec<{value_type(value_dtype(buffer.dtype))}, {lanes.lanes}>"
            self.frame.array(
                self.names[buffer], kind, buffer.span, storage, is_shared or buffer in moves
            )
        self.frame.allocate_heap(is_per_thread=first > 0)

    def _finish_streaming(self, printers: Sequence[LeafPrinter]) -> None:
        self.out.origin = None
        if any(printer.streamed for printer in printers):
            self.out.line("sl::finish_streaming();")

    def _nest(
        self, nest: Nest, levels: Sequence[Level], printers: Sequence[LeafPrinter], depth: int
    ) -> None:
        """`levels` are those of the nest's that are not open yet, and `printers` its leaves'."""
        if not levels:
            remaining = iter(printers)
            for child in nest.children:
                if isinstance(child, Loop):
                    next(remaining).finish()
                else:
                    own = list(itertools.islice(remaining, len(child.leaves)))
                    self._nest(child, child.levels, own, depth)
            return self._exchange(nest.carries)
        mark = levels[0].mark
        if mark is Mark.SQUARES:
            return printers[0].transpose()
        if levels[0].is_dot:
            return printers[0].multiply_tiles()
        count = sum(level.mark is mark for level in levels) if mark is Mark.DISTRIBUTED else 1
        printers[0].prefetch(depth)
        printers[0].run(depth)
        self.out.origin = None
        for printer in printers:
            printer.enter(depth)
        with self._opened(levels[:count], printers, depth):
            self._nest(nest, levels[count:], printers, depth + count)
        for printer in printers:
            printer.leave(depth)

    def _exchange(self, carries: Sequence[Carry]) -> None:
        """Each state takes its next value's memory, and what is given up goes to the rest."""
        sources = dict(carries)
        spare = [state for state in sources if state not in sources.values()]
        sources |= zip([each for each in sources.values() if each not in sources], spare)
        self.out.origin = None
        kept = {each: self.out.fresh(f"{self.names[each].rstrip('_')}_was") for each in sources}
        for buffer, name in kept.items():
            self.out.line(f"auto* const {name} = {self.names[buffer]};")
        for buffer, source in sources.items():
            self.out.line(f"{self.names[buffer]} = {kept[source]};")

    @contextlib.contextmanager
    def _opened(
        self, levels: Sequence[Level], printers: Sequence[LeafPrinter], depth: int
    ) -> Iterator[None]:
        level, frame = levels[0], self.frame
        if level.mark is Mark.THREADS:
            long = [x for each in printers for x in each.leaf.path[depth:] if x.trip_work != 0]
            may_never_end = any(each.condition for each in long)
            with frame.threads(level, "alarm->parallel" if may_never_end else "sl::parallel"):
                self._allocate(printers, depth + 1)
                if long:
                    self.out.line(_PATIENCE)
                yield
                self._finish_streaming(printers)
        elif level.mark is Mark.DISTRIBUTED:
            with frame.distributed(levels, printers[0].leaf.path[depth - 1]):
                yield
        else:
            # A fault ends a loop with state, which might otherwise never end.
            tests = ["!faults"] * (level.mark is Mark.SEQUENTIAL)
            if level.condition:
                tests.append(
                    f"sl::any({self.names[level.condition.buffer]}[{frame.spell(level.condition.offset)}])"
                )
            if level.trip_work != 0:
                tests.append(f"alarm->allows({frame.spell(level.trip_work)}, patience, faults)")
            with frame.loop(level, " && ".join(tests)):
                yield
