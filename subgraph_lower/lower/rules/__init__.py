"""One rule per operator. Importing this package registers them."""

from . import (
    activations,
    arithmetic,
    bitwise,
    division,
    elementary,
    indexing,
    movement,
    reductions,
)
