import os

import pytest
import torch

os.environ["SUBGRAPH_LOWER_VERIFY"] = "1"  # the verifier runs after every pass
# Tests watch and patch the compiler, which a cached graph skips. test_graph_cache.py turns it on.
os.environ["SUBGRAPH_LOWER_CACHE_GRAPHS"] = "0"


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
