"""Writes a library's files into a folder, and replaces none that it did not write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from ..codegen.library import project
from ..codegen.library.interface import require_name
from ..errors import SubgraphLowerError
from ..ir import Call
from ..ir.attention import Attention
from ..options import Options
from ..runtime.compiler import code_flags
from .closing import close
from .tracing import trace

_FEW_SCORES = 48 * 48  # of one head


def save_library(
    function: Callable[..., Any],
    args: Sequence[Any],
    dynamic: bool,
    options: Options,
    folder: Path,
    name: str,
) -> Path:
    require_name(name)
    if options.target == "triton":
        raise SubgraphLowerError("A library is C++ for a CPU. Lower it without target='triton'.")
    traced = trace(function, args, dynamic, options)
    if any(map(_is_better_written_out, traced.compiled.program.all_steps())):
        with sdpa_kernel(SDPBackend.MATH):
            traced = trace(function, args, dynamic, options)
    program, interface = close(traced, name)
    texts, weights = project.files(program, interface, code_flags(interface.machine))

    for path in (folder / each for each in texts):
        if path.exists() and not _is_ours(path):
            raise FileExistsError(f"subgraph_lower did not write {path}, so it will not replace it")
    for file, text in texts.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text, encoding="utf-8", errors="backslashreplace")
    if weights is None:
        (folder / project.weights_file(name)).unlink(missing_ok=True)
    else:
        (folder / project.weights_file(name)).write_bytes(weights)
    return folder / f"{name}.h"


def _is_better_written_out(step: Any) -> bool:
    """Attention that is left to ATen, or so small that packing its tiles takes most of its time."""
    if not isinstance(step, (Call, Attention)) or "scaled_dot_product" not in step.origin.operator:
        return False
    if isinstance(step, Call):
        return True
    scores = step.query.sizes[2] * step.key.sizes[2]
    return bool(scores.is_Integer and scores <= _FEW_SCORES)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return project.MARK.encode() in file.readline(200)
