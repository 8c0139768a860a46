"""Keeps compiled functions in our cache, and offers them to `torch.compiler`'s cache bundles."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ...compat import speed
from ...compat.tracing import functorch_config
from ...errors import SubgraphLowerError
from ...runtime import cache, compiler
from . import container

_MOST_VARIANTS = 8  # under one key, for different ranges of symbolic sizes
# A kind that torch knows, so that a bundle loads before anyone has imported subgraph_lower.
_ARTIFACT = "aot_autograd"

_log = logging.getLogger("subgraph_lower")


def is_enabled() -> bool:
    choice = os.environ.get("SUBGRAPH_LOWER_CACHE_GRAPHS") or "1"
    if choice not in ("0", "1"):
        raise SubgraphLowerError(f"SUBGRAPH_LOWER_CACHE_GRAPHS must be 0 or 1, not {choice!r}")
    allowed = speed.can_cache_graphs and functorch_config.enable_autograd_cache
    return choice == "1" and allowed and not torch.compiler.config.force_disable_caches


def candidates(key: str, inputs: Sequence[Any]) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """The intact entries that serve these sizes, as bytes and unpacked."""
    stored = (cache.read(name) for name in _names(key))
    for source in stored, _from_bundles(key):
        for data in filter(None, source):
            try:
                contents = container.unpack(data)
            except container.Unloadable as error:
                _log.info("skipped a cached graph: %s", error)
                continue
            if _sizes_fit(contents, inputs) and not _prefers_other_compiler(contents):
                yield data, contents


def adopt(key: str, data: bytes, contents: dict[str, Any], inputs: Sequence[Any]) -> None:
    """Has Dynamo guard what the entry assumes of sizes, which evaluating it on symbols does."""
    positions, guards = contents["guards"]
    if guards:
        sizes = [inputs[number] for number in positions]
        sizes[0].node.shape_env.evaluate_guards_expression(guards, sizes)
    speed.add_to_bundle(_ARTIFACT, key, data)


def add(key: str, data: bytes) -> None:
    names = _names(key)
    free = (name for name in names if cache.read(name) is None)
    cache.write(next(free, names[-1]), data)
    speed.add_to_bundle(_ARTIFACT, key, data)


def compiler_name() -> str | None:
    """Without its folder and date, which differ between machines that have the same one."""
    with contextlib.suppress(SubgraphLowerError):
        return " ".join(map(os.path.basename, compiler.find().command))
    return None


def _names(key: str) -> list[str]:
    return [f"{key}-{number}.graph" for number in range(_MOST_VARIANTS)]


def _from_bundles(key: str) -> Iterator[bytes]:
    """`load_cache_artifacts` unpacks into torch's folder. No key of Inductor's looks like ours."""
    with contextlib.suppress(OSError):
        for path in sorted(Path(speed.bundle_folder(key)).iterdir()):
            if path.lstat().st_uid in (os.geteuid(), 0):
                yield path.read_bytes()


def _sizes_fit(contents: dict[str, Any], inputs: Sequence[Any]) -> bool:
    positions, guards = contents["guards"]
    nodes = [inputs[number].node for number in positions]
    hints = [node.hint for node in nodes]
    return not guards or bool(nodes[0].shape_env.evaluate_guards_expression(guards, hints))


def _prefers_other_compiler(contents: dict[str, Any]) -> bool:
    """An entry needs no compiler, but a user who names another that works expects it to run."""
    if not os.environ.get("CXX") or contents["compiler"] in (None, compiler_name()):
        return False
    with contextlib.suppress(SubgraphLowerError, compiler.Rejected):
        return bool(compiler.find().build(compiler.TRIVIAL_SOURCE, Path(os.curdir)))
    return False
