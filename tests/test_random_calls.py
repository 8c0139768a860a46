"""A compiled model agrees with eager, whatever has changed since its last call."""

import pytest
from random_calls import CallSequence


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(4, always=["2", "4"])
def test_a_random_sequence_of_calls(seed, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_GRAPHS", "1")
    CallSequence(seed).run(length=10)
