"""What became of each Python loop, for `explain()` and for the warning about a long one."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import linecache
import logging
import os
import re
from collections.abc import Iterable, Sequence

from torch import fx

_log = logging.getLogger("subgraph_lower")

FEWEST_TRIPS = 8  # A shorter loop compiles soon enough as it is.
LONG = 32  # From so many trips on, an unrolled loop is worth a warning.

TRACED_ONCE, ROLLED, UNROLLED, BUILT_IN = "traced once", "rolled", "unrolled", "recurrent layers"
TAKES_A_GRADIENT = "its graph calls torch.autograd.grad"
_KEY = "subgraph_lower_loop"
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class Unrollable(Exception):
    """Says, as a clause that starts with "it" or "its", why a loop cannot be kept as one."""


class Unsettled(Unrollable):
    """The reason may be gone after one more trip."""


@dataclasses.dataclass
class Note:
    file: str
    line: int
    trips: int
    became: str
    why: str = ""

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def attach(self, body: fx.GraphModule) -> None:
        body.meta[_KEY] = self

    @staticmethod
    def of(body: fx.GraphModule) -> Note | None:
        return body.meta.get(_KEY)

    def __deepcopy__(self, memo: object) -> Note:
        return self  # torch copies graphs with their `meta`


def left_unrolled(body: fx.GraphModule, why: str) -> None:
    if note := Note.of(body):
        note.became, note.why = UNROLLED, why
        warn_if_long(note)


def warn_if_long(note: Note) -> None:
    if note.trips >= LONG:
        _warn_once(note.file, note.line, note.why)


@functools.cache
def _warn_once(file: str, line: int, why: str) -> None:
    _log.warning(
        "The loop at %s:%d is compiled trip by trip, which is slow, because %s. It would be "
        "compiled once if every trip did the same to tensors of the same shapes, and kept its "
        "results in a list or wrote them to `y[t]`. Or write it with subgraph_lower.scan.",
        *(file, line, why),
    )


def loop_around(traces: Iterable[str]) -> tuple[str, int] | None:
    """The innermost loop in the source that holds what ran at all of these stack traces."""
    stacks = [[(file, int(line)) for file, line in _FRAME.findall(x)] for x in set(traces) if x]
    shared = len(list(itertools.takewhile(lambda x: len(set(x)) == 1, zip(*stacks))))
    for depth in reversed(range(min([shared + 1, *map(len, stacks)]) if stacks else 0)):
        files, lines = zip(*[stack[depth] for stack in stacks])
        spans = _loops_in(files[0]) if len(set(files)) == 1 else ()
        if around := [start for start, end in spans if start <= min(lines) and max(lines) <= end]:
            return files[0], max(around)
    return None


def first_frame(trace: str) -> tuple[str, int]:
    found = _FRAME.search(trace)
    return (found[1], int(found[2])) if found else ("", 0)


@functools.lru_cache(16)
def _loops_in(file: str) -> Sequence[tuple[int, int]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed, or is a notebook's cell with commands in it.
        return ()
    return [(x.lineno, x.end_lineno or x.lineno) for x in ast.walk(tree) if isinstance(x, _LOOPS)]
