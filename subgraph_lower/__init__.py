"""A `torch.compile` backend that lowers scans, flex attention and the graph around them."""

import importlib as _importlib
import sys as _sys
import typing as _typing

if _sys.platform == "win32":
    raise ImportError(
        "subgraph_lower runs on Linux and macOS, and not on Windows itself. Install it under the "
        "Windows Subsystem for Linux: run `wsl --install`, and see "
        "https://learn.microsoft.com/windows/wsl/install"
    )

from . import counters
from .api import capture, lower
from .custom_rules import register_pointwise
from .errors import (
    BuildError,
    FallbackError,
    InternalError,
    SubgraphLowerError,
    SubgraphLoweringException,
)
from .frontend.backend import backend
from .frontend.fallbacks import Fallback
from .frontend.operators.associative_scan.entry import associative_scan
from .frontend.operators.flex_attention import flex_attention
from .frontend.operators.loops.scan import scan
from .frontend.operators.loops.until import while_loop
from .frontend.saving.guards import savable_guards
from .frontend.standalone import InputDescriptor, lower_pointwise_subgraph
from .integrations.enable import disable, enable
from .ir import Body, OpsHandler, TracingOpsHandler
from .lowering import PointwiseSubgraphLowering
from .report.graph import LoweredGraph
from .report.kernels import Kernel
from .runtime.memory import release as release_memory
from .runtime.triton.faults import check_faults

if _typing.TYPE_CHECKING:
    from . import testing

__all__ = [
    "Body",
    "BuildError",
    "Fallback",
    "FallbackError",
    "InputDescriptor",
    "InternalError",
    "Kernel",
    "LoweredGraph",
    "OpsHandler",
    "PointwiseSubgraphLowering",
    "SubgraphLowerError",
    "SubgraphLoweringException",
    "TracingOpsHandler",
    "associative_scan",
    "backend",
    "capture",
    "check_faults",
    "counters",
    "disable",
    "enable",
    "flex_attention",
    "lower",
    "lower_pointwise_subgraph",
    "register_pointwise",
    "release_memory",
    "savable_guards",
    "scan",
    "testing",
    "while_loop",
]


def __getattr__(name: str) -> object:
    """Programs that only compile do not pay for importing `testing`."""
    if name == "testing":
        return _importlib.import_module(".testing", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
