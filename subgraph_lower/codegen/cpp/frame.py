"""The loops and arrays of one generated function."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ...index import Expr
from ...ir.cpu_plan import Level
from ..source import Writer
from .spelling import ScalarSpeller

_STACK_BYTES = 64 << 10  # a thread's stack may be small, and is not ours alone


class Frame:
    def __init__(self, out: Writer, spell: ScalarSpeller) -> None:
        self.out, self.spell = out, spell
        self._stack_left = _STACK_BYTES

    @contextlib.contextmanager
    def loops(self, levels: Iterable[Level]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for level in levels:
                stack.enter_context(self._loop(level))
            yield

    @contextlib.contextmanager
    def _loop(self, level: Level) -> Iterator[None]:
        out, step = self.out, level.step
        name = f"{level.variable}_next" if level.steps_back else level.variable
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        start, end = self.spell(level.start), self.spell(level.end)
        out.origin = None
        header = f"for (i64 {name} = {start}; {name} < {end}; {advance}) {{"
        with out.block("SL_UNROLL " * level.is_unrolled + header, "}"):
            if level.steps_back:
                out.line(f"const i64 {level.variable} = sl::min({name}, {level.end - step});")
            elif level.is_ragged:
                out.line(f"const i64 n = sl::min({self.spell(level.end - name)}, {step});")
            yield

    def array(self, name: str, kind: str, count: Expr, item_bytes: int) -> None:
        """Declares an array of one thread, on its stack while there is room."""
        if count.is_Integer and count * item_bytes <= self._stack_left:
            self._stack_left -= int(count) * item_bytes
            self.out.line(f"alignas(64) {kind} {name}[{max(int(count), 1)}];")
        else:
            self.on_heap(name, kind, self.spell(count))

    def on_heap(self, name: str, kind: str, count: str) -> None:
        owner = self.out.fresh(f"{name.rstrip('_')}_memory")
        self.out.line(f"const sl::Scratch<{kind}> {owner}({count});")
        self.out.line(f"{kind}* const {name} = {owner}.data;")
        self.out.line(f"if (!{name}) return sl::kOutOfMemory;")
