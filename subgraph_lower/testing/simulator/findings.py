"""Words what stopped a kernel, with the user's line, the kernel's and the instruction."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import re
from collections.abc import Iterator

from .control import Stopped
from .memory import Violation

_USERS_LINE = re.compile(r"\s*# (.+:\d+: .*)")


@contextlib.contextmanager
def explained(kernel: str, source_file: str) -> Iterator[None]:
    try:
        yield
    except Stopped as stopped:
        instruction, violation = stopped.instruction, stopped.__cause__
        place = f"{_quoted(source_file, instruction.line)}\n  PTX:    {instruction.text}"
        if not isinstance(violation, Violation):
            message = f"The simulator lacks an instruction of the kernel {kernel}."
            raise NotImplementedError(message + place) from None
        if violation.earlier_line:
            place += f"\nThe earlier access:{_quoted(source_file, violation.earlier_line)}"
        raise AssertionError(f"The kernel {kernel} has {violation}.{place}") from None


def _quoted(source_file: str, line: int) -> str:
    """Generated code notes the user's line in a comment above, and a saved program has no more."""
    upwards = linecache.getlines(source_file)[:line][::-1]
    in_function = itertools.takewhile(lambda text: not text.startswith("def "), upwards)
    users = next(filter(None, map(_USERS_LINE.match, in_function)), None)
    own = f"\n  Triton: {upwards[0].strip()}" if upwards else ""
    return f"\n  {users[1]}{own}" if users else own
