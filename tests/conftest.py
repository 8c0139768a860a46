import os

import pytest
import torch

os.environ["SUBGRAPH_LOWER_VERIFY"] = "1"  # the verifier runs after every pass


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
