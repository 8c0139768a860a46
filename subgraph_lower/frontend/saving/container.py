"""Format 1: a line that names the format, a line of JSON, and a pickle of plain data.

The JSON says what the contents are tied to, so that a mismatch is named before any of them is read.
Users store these bytes. A later release may add formats, and must still read this one.
"""

from __future__ import annotations

import hashlib
import json
import pickle
import platform
from collections.abc import Iterable
from typing import Any

import torch

from ... import host_machine
from ...errors import SubgraphLowerError

FORMAT = 1
_MAGIC = b"subgraph_lower program"
_PROTOCOL = 4


class Unloadable(SubgraphLowerError):
    """A saved program is damaged, or was made for another system."""


def pack(contents: Any, instructions: Iterable[str], machine: str) -> bytes:
    """`instructions` are those that its kernels may use, which were built for `machine`."""
    payload = pickle.dumps(contents, _PROTOCOL)
    header = {"format": FORMAT, **_system(), "machine": machine}
    header["instructions"] = sorted(instructions)
    body = json.dumps(header).encode() + b"\n" + payload
    return b"%s %d %s\n%s" % (_MAGIC, len(body), _checksum(body), body)


def unpack(data: bytes) -> Any:
    first, _, body = data.partition(b"\n")
    if not first.startswith(_MAGIC):
        raise Unloadable("This is not a program that subgraph_lower saved, or it is truncated.")
    if first != b"%s %d %s" % (_MAGIC, len(body), _checksum(body)):
        raise Unloadable("The saved program is truncated or damaged: its checksum does not match.")
    line, _, payload = body.partition(b"\n")
    _require_fit(json.loads(line))
    return pickle.loads(payload)


def _require_fit(header: dict[str, Any]) -> None:
    if header["format"] > FORMAT:
        raise Unloadable(
            f"The saved program has format {header['format']}, and this subgraph_lower reads up "
            f"to format {FORMAT}. Upgrade subgraph_lower."
        )
    for part, ours in _system().items():
        if header[part] != ours:
            raise Unloadable(
                f"The program was saved with {part} {header[part]}, and this is {part} {ours}. "
                f"Use the same {part}, or compile and save it again."
            )
    processor = host_machine.processor()
    if missing := sorted(set(header["instructions"]) - processor.features - processor.extensions):
        raise Unloadable(
            f"The saved program was built for machine={header['machine']!r}, and this processor "
            f"({processor.name}) has no {', '.join(missing)}. Save it again with an option "
            "`machine` that this processor can run."
        )


def _system() -> dict[str, Any]:
    python = ".".join(platform.python_version_tuple()[:2])
    return {"torch": str(torch.__version__), "Python": python, "system": platform.system()}


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
