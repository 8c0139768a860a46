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
                name, start, end = level.variable, self.spell(level.start), self.spell(level.end)
                advance = f"++{name}" if level.step == 1 else f"{name} += {level.step}"
                header = f"for (i64 {name} = {start}; {name} < {end}; {advance}) {{"
                stack.enter_context(self.out.block(header, "}"))
                if level.is_ragged:
                    self.out.origin = None
                    self.out.line(
                        f"const i64 n = sl::min({self.spell(level.end - name)}, {level.step});"
                    )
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
