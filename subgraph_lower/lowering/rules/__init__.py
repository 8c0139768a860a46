"""One rule per operator. Importing this package registers them."""

from . import (
    activations,
    arithmetic,
    bitwise,
    creation,
    cumulative,
    division,
    elementary,
    indexing,
    losses,
    movement,
    normalization,
    padding,
    pooling,
    products,
    reductions,
    representation,
    resampling,
    sdpa,
    softmax,
    special,
)
