"""Random loops must agree with Python's, in values, gradients and the generator's state."""

import math
import random
from unittest import mock

import pytest
from loop_support import FrontEnd
from random_loops import OUTPUTS, STEPS, TOTALS, RandomLoop

from subgraph_lower.frontend.operators.loops.totals import Totals


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled(4)
def test_the_rewrites_of_a_random_loop(seed):
    RandomLoop(seed).check(FrontEnd(), dynamic=seed % 6 == 0)


GROUPS = max(math.ceil(len(STEPS) / 3), len(OUTPUTS), len(TOTALS))


@pytest.mark.parametrize("group", range(GROUPS))
@pytest.mark.sampled(3)
def test_each_kind_as_kernels(group):
    kinds = [kind for table in (STEPS, OUTPUTS, TOTALS) for kind in list(table)[group::GROUPS]]
    RandomLoop(100 + group, including=kinds).check("subgraph_lower")


@pytest.mark.parametrize("seed", range(202, 209))
@pytest.mark.sampled(1)
def test_tiny_products_over_a_wide_batch(seed):
    steps = random.Random(seed).sample(["cell", "linear", "pairs", "columns"], 4)
    total = ["outer product", "wide products", "half products"][seed // 3 % 3]
    loop = RandomLoop(seed, including=[*steps, total], batch=(16, 17, 40)[seed // 2 % 3])
    by_rows = Totals._carried_by_rows
    with mock.patch.object(Totals, "_carried_by_rows", autospec=True, side_effect=by_rows) as spy:
        loop.check("subgraph_lower", batch_is_dynamic=seed % 2 == 1)
    assert spy.called or loop.is_while  # whose forward moves nothing
