"""The loop-level IR: plain data that knows nothing of FX or of any target."""

from .body import Body, Combiner, Instruction, Origin, Replay
from .buffer import Buffer, Element, View, contiguous_strides
from .faults import Fault
from .fold import FoldingTracer
from .handler import OpsHandler
from .loops import Axis, Kernel, Loop, Nest, arguments_of, axis_variable, structure_of, unique
from .primitives import PRIMITIVES
from .program import Binding, Call, HostValue, Program, leaves, map_leaves
from .trace import TracingOpsHandler, Value
