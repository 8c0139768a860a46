"""Says what this machine offers, and tries a kernel."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Callable, Mapping

import torch

from .. import host_machine
from ..errors import BuildError
from ..report.text import byte_size
from ..runtime import cache, compiler
from ..runtime.triton.compile import require_triton
from ..testing import check


def doctor() -> int:
    """Returns 1 if something that CPU kernels need is broken."""
    examinations: dict[str, Callable[[], Mapping[str, str]]] = {
        "versions": _versions,
        "machine": _machine,
        "compiler": compiler.describe,
        "triton": _triton,
        "cache": _cache,
        "settings": _settings,
        "trial": _trial,
    }
    failures = 0
    for name, examine in examinations.items():
        try:
            facts = examine()
        except Exception as error:  # the other examinations may show why
            facts, failures = {name: f"FAILED: {error}"}, failures + 1
        for label, fact in facts.items():
            print(f"{label:15} {fact}".replace("\n", "\n" + " " * 16), flush=True)
    return min(failures, 1)


def _versions() -> dict[str, str]:
    try:
        ours = importlib.metadata.version("subgraph_lower")
    except importlib.metadata.PackageNotFoundError:
        ours = "not installed, so torch.compile will not find it by name"
    threads = f"{torch.__version__}, with {torch.get_num_threads()} threads"
    return {"subgraph_lower": ours, "python": platform.python_version(), "torch": threads}


def _machine() -> dict[str, str]:
    host = host_machine.cpu()
    caches = ", ".join(map(byte_size, filter(None, (host.l1_bytes, host.l2_bytes, host.l3_bytes))))
    system = f"{platform.system()} on {platform.machine()}"
    if host_machine.is_macos():
        system += ". Kernels were cross-built for it, but subgraph_lower was not tested on a Mac"
    return {"system": system, "caches": caches}


def _triton() -> dict[str, str]:
    try:
        version = require_triton().__version__
    except BuildError as error:
        version = f"not usable. {error}"
    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return {"triton": version, "gpus": ", ".join(gpus) or "none"}


def _cache() -> dict[str, str]:
    return {"cache": f"{cache.folder()}, {byte_size(cache.size())} of {byte_size(cache.limit())}"}


def _settings() -> dict[str, str]:
    names = sorted(name for name in os.environ if name.startswith("SUBGRAPH_LOWER_"))
    return {"settings": "\n".join(f"{name}={os.environ[name]}" for name in names) or "none"}


def _trial() -> dict[str, str]:
    x = torch.linspace(-3, 3, 1000).view(10, 100)
    check(lambda x: x.sin().softmax(-1), x, targets=["cpp"])
    return {"trial": "a C++ kernel builds, runs and agrees with eager"}
