"""Which loops run faster as separate trips than as one kernel.

In a step, a convolution cannot choose its layouts, attention needs the host, and the backward
computes more again. That outweighs a loop's gains once a trip is large.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import Tensor, fx

from ...lowering.nodes import size_hint
from ..dynamo_nodes import name_of, value_of

FEW_AND_LARGE = "its trips are few and large, and run faster apart"

_MOST_TRIPS = 64  # More would take too long to compile.
_FEWEST_MULTIPLICATIONS = 2**26
_CONVOLUTIONS_COUNT = 4  # times as much
_PRODUCTS = "linear", "matmul", "mm", "bmm", "scaled_dot_product_attention"


def are_few_and_large(trip: Iterable[fx.Node], count: int) -> bool:
    return count < _MOST_TRIPS and sum(map(_multiplications, trip)) >= _FEWEST_MULTIPLICATIONS


def _multiplications(node: fx.Node) -> int:
    name, result, operands = name_of(node), value_of(node), [*map(value_of, node.args[:2])]
    if len(operands) < 2 or not all(isinstance(x, Tensor) for x in [result, *operands]):
        return 0
    if name in ("conv1d", "conv2d", "conv3d"):
        return _CONVOLUTIONS_COUNT * size_hint(result.numel() * math.prod(operands[1].shape[1:]))
    return size_hint(result.numel() * operands[0].size(-1)) if name in _PRODUCTS else 0
