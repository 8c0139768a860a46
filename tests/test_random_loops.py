"""Random loops must agree with Python's, in values, gradients and the generator's state."""

import pytest
from loop_support import FrontEnd
from random_loops import OUTPUTS, STEPS, TOTALS, RandomLoop


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(4)
def test_the_rewrites_of_a_random_loop(seed):
    RandomLoop(seed).check(FrontEnd(), dynamic=seed % 6 == 0)


@pytest.mark.parametrize("seed, kind", list(enumerate([*STEPS, *OUTPUTS, *TOTALS], 100)))
@pytest.mark.sampled(3)
def test_each_kind_as_kernels(seed, kind):
    RandomLoop(seed, including=[kind]).check("subgraph_lower")
