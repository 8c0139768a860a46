import collections
import gc
import logging
import os
import random
import subprocess

# Idle threads would spin on the cores that other workers need. Read as the libraries load.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch

os.environ["SUBGRAPH_LOWER_VERIFY"] = "1"  # the verifier runs after every pass
# Tests watch and patch the compiler, which a cached graph skips. test_graph_cache.py turns it on.
os.environ["SUBGRAPH_LOWER_CACHE_GRAPHS"] = "0"


def _version_of_the_package():
    """Its hash in git, so that a change to the docs or the tests chooses the same cases."""
    command = "git", "-C", os.path.dirname(__file__), "rev-parse", "--short", "HEAD:subgraph_lower"
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


# Through the environment, parallel workers get the same one.
SEED = os.environ.setdefault(
    "SAMPLE_SEED", os.environ.get("SAMPLE_SEED") or _version_of_the_package() or "0"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is `sampled(count, always=[...])`, that many cases stay quick.

    For each word in `always`, one of them has it in its id. The seed chooses the rest.
    """
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            cases[item.parent, item.originalname].append(item)
    for (_, name), group in cases.items():
        mark = group[0].get_closest_marker("sampled")
        random.Random(f"{SEED} {name}").shuffle(group)
        pinned = []
        for word in mark.kwargs.get("always", ()):
            pinned += [item for item in group if f"-{word}-" in f"-{item.callspec.id}-"][:1]
        ordered = list(dict.fromkeys(pinned + group))
        for item in ordered[max(mark.args[0], len(set(pinned))) :]:
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and item.get_closest_marker("sampled"):
        report.sections.append(("sampled", f"SAMPLE_SEED={SEED} chooses this case again"))
    return report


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
