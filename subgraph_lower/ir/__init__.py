"""The loop-level IR: plain data that knows nothing of FX or of any target."""

from ..faults import Fault
from .body import Body, Combiner, Replay
from .buffer import Buffer, Element, Storage, View, contiguous_strides
from .fold import FoldingTracer
from .handler import OpsHandler
from .instruction import Instruction, Origin
from .level import Level, Mark
from .loops import Axis, Loop, axis_variable, unique
from .primitives import PRIMITIVES
from .program import Binding, Call, HostValue, LibraryCall, Program, Step, leaves, map_leaves
from .trace import TracingOpsHandler, Value
from .tree import Carry, KernelStep, Leaf, Nest, arguments_of, loops_in, structure_of, tree_of
