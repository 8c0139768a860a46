"""A `torch.compile` backend that lowers scans, flex attention and the graph around them."""

from .dynamo_backend import backend
from .errors import (
    BuildError,
    FallbackError,
    InternalError,
    SubgraphLowerError,
    SubgraphLoweringException,
)
from .ir import Body, OpsHandler, TracingOpsHandler
from .lower import InputDescriptor, PointwiseSubgraphLowering, lower_pointwise_subgraph
from .operators.associative_scan import associative_scan
from .operators.enable import disable, enable
from .operators.flex_attention import flex_attention

__all__ = [
    "Body",
    "BuildError",
    "FallbackError",
    "InputDescriptor",
    "InternalError",
    "OpsHandler",
    "PointwiseSubgraphLowering",
    "SubgraphLowerError",
    "SubgraphLoweringException",
    "TracingOpsHandler",
    "associative_scan",
    "backend",
    "disable",
    "enable",
    "flex_attention",
    "lower_pointwise_subgraph",
]
