"""From FX graphs to the IR."""

from . import conditions, control_flow, rules, scan, sequences
from .attention import flex, region
from .graph import lower_graph
from .subgraph import PointwiseSubgraphLowering
