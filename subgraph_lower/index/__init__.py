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
from .expr import (
    ONE,
    ZERO,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    Operation,
    Variable,
    as_expr,
    dot,
    estimate,
    exact_quotient,
    expand,
    from_linear,
    linear,
    operations,
    product,
    size_symbol,
    stride_of,
    substitute,
    symbols,
    variables,
)
from .simplify import simplify
from .spell import Speller, spell
