"""Loops that other people wrote, from PyPI, train under `enable()` as they stand."""

import importlib
from pathlib import Path

import pytest
import torch

import subgraph_lower

TRACED_ONCE = {"snntorch": 1, "torchcrf": 2, "ncps_cfc": 1, "ncps_ltc": 1, "torchdiffeq": 0}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TRACED_ONCE)
def test_a_library_trains_unmodified(name, monkeypatch):
    pytest.importorskip(name.partition("_")[0])
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    libraries = importlib.import_module("libraries")
    model, loss = libraries.PROGRAMS[name](12)
    want = libraries.gradients(model, loss)
    with subgraph_lower.enable(), subgraph_lower.capture() as graphs:
        got = libraries.gradients(model, torch.compile(loss, backend="subgraph_lower"))
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-4)
    kept = {x.place for graph in graphs for x in graph.loops if x.became == "traced once"}
    assert graphs and len(kept) == TRACED_ONCE[name]
