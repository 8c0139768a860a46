"""From FX graphs to the IR."""

from . import attention, attention_region, control_flow, rules, scan, sequences
from .graph import lower_graph
from .subgraph import PointwiseSubgraphLowering
