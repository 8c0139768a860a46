"""From FX graphs to the IR."""

from . import attention, control_flow, rules, scan
from .decompositions import decompositions, keep_resampling_whole
from .graph import lower_graph
from .partition import partition
from .standalone import InputDescriptor, lower_pointwise_subgraph
from .subgraph import PointwiseSubgraphLowering
