"""From FX graphs to the IR."""

from . import attention, control_flow, rules, scan
from .graph import lower_graph
from .subgraph import PointwiseSubgraphLowering
