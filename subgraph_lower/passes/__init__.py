"""Functions from `Program` to `Program`. `pipeline` lists them in order."""

from .bundle import bundle, plan_releases
from .cut import cut_at_conditions
from .divisions import remove_divisions
from .freeze import freeze, mark_frozen
from .fuse import fuse
from .inline import inline
from .layout import follow_layouts
from .reuse import reuse_operands
from .trips import also_in_trips
from .update import update_inputs
from .workspace import plan_workspaces
