"""Index arithmetic: sympy integer expressions with known ranges."""

from .bounds import (
    Range,
    Ranges,
    always_nonnegative,
    always_within,
    bounds,
    fits_32_bits,
    is_nonnegative,
    largest_magnitude,
    narrowed,
    ranges_of,
)
from .collisions import magnitude, separates
from .expr import (
    ONE,
    ZERO,
    Constant,
    Expr,
    FloorDiv,
    IndirectIndex,
    Max,
    Min,
    Mod,
    Operation,
    Variable,
    as_expr,
    ceil_div,
    dot,
    estimate,
    exact_quotient,
    expand,
    from_linear,
    linear,
    operation_count,
    operations,
    power_of_two,
    product,
    round_up,
    size_symbol,
    stride_of,
    substitute,
    symbols,
    variables,
)
from .simplify import simplify
from .spell import Speller, spell
