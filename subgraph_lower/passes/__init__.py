"""Functions from `Program` to `Program`. `pipeline` lists them in order."""

from .axes import remove_divisions
from .bundle import bundle, plan_releases
from .cpu import plan_for_cpu
from .cut import cut_at_conditions
from .freeze import freeze, mark_frozen
from .fuse import fuse
from .inline import inline
from .reuse import reuse_operands
from .update import update_inputs
