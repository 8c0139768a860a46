"""A `torch.compile` backend that lowers scans, flex attention and the graph around them."""

import importlib as _importlib
import typing as _typing

from . import counters
from .api import capture, lower
from .custom_rules import register_pointwise
from .dynamo_backend import backend
from .errors import (
    BuildError,
    FallbackError,
    InternalError,
    SubgraphLowerError,
    SubgraphLoweringException,
)
from .ir import Body, OpsHandler, TracingOpsHandler
from .lowering import InputDescriptor, PointwiseSubgraphLowering, lower_pointwise_subgraph
from .operators.associative_scan import associative_scan
from .operators.enable import disable, enable
from .operators.flex_attention import flex_attention
from .report.fallbacks import Fallback
from .report.graph import LoweredGraph
from .report.kernels import Kernel
from .runtime.memory import release as release_memory
from .runtime.triton_launch import check_faults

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
    "testing",
]


def __getattr__(name: str) -> object:
    """Programs that only compile do not pay for importing `testing`."""
    if name == "testing":
        return _importlib.import_module(".testing", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
