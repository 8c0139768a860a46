import collections
import gc
import logging
import os
import random

# Idle threads would spin on the cores that other workers need. Read as the libraries load.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch

os.environ["SUBGRAPH_LOWER_VERIFY"] = "1"  # the verifier runs after every pass
# Tests watch and patch the compiler, which a cached graph skips. test_graph_cache.py turns it on.
os.environ["SUBGRAPH_LOWER_CACHE_GRAPHS"] = "0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is `sampled(count)`, that many cases stay quick, and always the same ones."""
    cases = collections.defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            cases[item.parent, item.originalname, mark.args[0]].append(item)
    for (_, name, count), group in cases.items():
        for item in random.Random(name).sample(group, len(group))[count:]:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and sympy have imported
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Given pytest's handlers, torch would print every graph and guard into its trace log."""
    logging.getLogger("torch.__trace").handlers.clear()


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
