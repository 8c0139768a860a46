"""From FX graphs to the IR."""

from . import attention, control_flow, rules, scan
from .composites import replace_composites
from .decompositions import decompositions
from .graph import lower_graph
from .partition import partition
from .standalone import InputDescriptor, lower_pointwise_subgraph
from .subgraph import PointwiseSubgraphLowering
