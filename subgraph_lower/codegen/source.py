"""Source text as every back end writes it: lines that remember where they came from."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from ..ir import Origin
from ..ir.body_text import Line, as_text

_LONGEST_COMMENT = 110


@dataclasses.dataclass(frozen=True)
class KernelSource:
    """A kernel's whole text. Its launcher takes what `ir.arguments_of` lists for the step."""

    name: str
    target: str
    lines: tuple[Line, ...]

    @property
    def text(self) -> str:
        return as_text(self.lines) + "\n"


def comment_text(text: str) -> str:
    """Users' text, unable to end or to extend the line comment that it is put in."""
    plain = "".join(c if c.isprintable() else " " for c in text)
    if len(plain) > _LONGEST_COMMENT:
        plain = plain[: _LONGEST_COMMENT - 3] + "..."
    return plain.rstrip("\\ ")


class Writer:
    """Collects indented lines, notes the user's line above its code, and hands out names."""

    def __init__(self, comment: str, indent: str, reserved: Iterable[str] = ()) -> None:
        self.lines: list[Line] = []
        self.origin: Origin | None = None
        self._comment, self._indent = comment, indent
        self._depth = 0
        self._noted = ""
        self._taken = set(reserved)
        self._values = itertools.count()

    def line(self, text: str = "") -> None:
        if self.origin and self.origin.source and self.origin.source != self._noted:
            self._noted = self.origin.source
            self._append(f"{self._comment} {comment_text(self._noted)}")
        self._append(text)

    @contextlib.contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        origin, self.origin = self.origin, None
        self.line(opening)
        self._depth += 1
        self.origin = origin
        yield
        self._depth -= 1
        if closing is not None:
            self.lines.append(Line(self._indent * self._depth + closing))

    def fresh(self, stem: str) -> str:
        numbered = (f"{stem.rstrip('_')}_{number}" for number in itertools.count(1))
        name = next(n for n in itertools.chain([stem], numbered) if n not in self._taken)
        self._taken.add(name)
        return name

    def value_name(self) -> str:
        return f"v{next(self._values)}"

    def _append(self, text: str) -> None:
        self.lines.append(Line(self._indent * self._depth + text if text else "", self.origin))
